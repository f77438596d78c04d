"""The rules of the 2026-07-28 Streamable HTTP page, and the translation of ordinary calls."""

import base64
import json

import pytest

from tests.support.clients.modern import META, VERSION, Client
from tests.support.waiting import background, eventually, gather


def sentinel(text):
    return f"=?base64?{base64.b64encode(text.encode()).decode()}?="


def reply_with(text):
    return ["raw", f'{{"jsonrpc":"2.0","id":$ID,{text}}}'], ["hang"]


async def test_discover_comes_from_the_initialize_result(rig):
    it = rig("--list-ttl", 2, capabilities={"tools": [], "prompts": None, "tasks": {}, "vendor": {"a": 1}})
    assert (await it.send("server/discover")).result == {
        "resultType": "complete",
        "supportedVersions": [VERSION],
        "capabilities": {"tools": {}, "vendor": {"a": 1}},
        "instructions": "Pull the strings.",
        "ttlMs": 2000,
        "cacheScope": "private",
        "_meta": {META + "serverInfo": {"name": "puppet", "version": "1"}},
    }


async def test_results_carry_cache_hints_where_they_are_required(rig):
    it = rig()
    completion = {"ref": {"type": "ref/prompt", "name": "p"}, "argument": {"name": "a", "value": "py"}}
    results = [
        (await it.send(*request)).result
        for request in [
            ("tools/list",),
            ("resources/read", {"uri": "a://b"}),
            ("completion/complete", completion),
        ]
    ]
    hints = [(result.get("ttlMs"), result.get("cacheScope")) for result in results]
    assert hints == [(30000, "private"), (0, "private"), (None, None)]
    assert results[2]["completion"] == {"values": ["python"]}


async def test_what_need_not_change_passes_on_as_it_was_sent(rig, over):
    it = rig(over=over)
    trace = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-00f067aa0ba902b7-01", "vendor/key": [1]}
    request = it.client.request(
        "vendor/echo", {"numbers": "@", "extra": {}}, trace | {META + "clientInfo": {}}
    )
    numbers = "[12345678901234567890123,1.10,1e999]"
    echo = await it.client.post(request, content=json.dumps(request, indent=2).replace('"@"', numbers))
    assert echo.status == 200
    [seen] = it.received("vendor/echo")
    assert numbers in seen["line"]
    assert "\n" not in seen["line"].strip()
    assert (seen["params"]["_meta"], seen["params"]["extra"]) == (trace, {})
    done = await it.call(*reply_with(f'"result":{{"numbers":{numbers},"_meta":{{"vendor/key":1}}}}'))
    assert numbers in done.text
    assert done.result["_meta"]["vendor/key"] == 1


async def test_notifications_are_accepted_and_unknown_ones_passed_on(rig, era):
    it = rig(era=era)
    for method in ("notifications/cancelled", "vendor/hello"):
        accepted = await it.client.post({"jsonrpc": "2.0", "method": method, "params": {"requestId": 1}})
        assert (accepted.status, accepted.text) == (202, "")
    await eventually(lambda: it.received("vendor/hello"))
    assert it.received("notifications/cancelled") == []


async def test_ids_come_back_as_sent_even_when_they_overlap(rig):
    it = rig("--interactive", "false")
    ids = [0, 1, 1, "1", "a-1", "", 2**70]
    requests = [it.client.call_request(["meet", len(ids)]) | {"id": id} for id in ids]
    replies = await gather(*map(it.client.post, requests))
    assert [reply.body["id"] for reply in replies] == ids
    assert sorted(run["id"] for run in it.received("tools/call")) == list(range(4, 4 + len(ids)))


async def test_half_a_surrogate_pair_does_not_stop_a_call(rig, client_era):
    it = rig()
    client = await it.connect(client_era)
    assert (await client.send("vendor/echo", {"text": "a\ud83d"})).result["echo"] == {"text": "a\ufffd"}
    done = await client.call(*reply_with(r'"result":{"text":"\ude00 \\ud83d \ud83d\ude00"}'))
    assert done.result["text"] == "\ufffd \\ud83d 😀"


async def test_sloppy_protocol_fields_are_put_right_and_user_data_is_not(rig):
    it = rig()
    for sent, expected in [
        ('"result":[]', {"content": []}),
        ('"result":null,"error":null', {"content": []}),
        ('"result":{"content":null,"isError":null,"_meta":[],"resultType":"x"}', {"content": []}),
        (
            '"result":{"content":[],"structuredContent":{"a":[],"b":null}}',
            {"content": [], "structuredContent": {"a": [], "b": None}},
        ),
    ]:
        result = (await it.call(*reply_with(sent))).result
        assert list(result.pop("_meta")) == [META + "serverInfo"]
        assert result == expected | {"resultType": "complete"}
    assert (await it.call(*reply_with('"error":"boom"'))).error["data"] == "boom"


async def test_a_servers_errors_keep_their_meaning_in_the_modern_era(rig):
    it = rig(on={"resources/read": [["finish", {"error": {"code": -32002, "message": "gone"}}]]})
    missing = await it.send("resources/read", {"uri": "a://b"})
    assert missing.error == {"code": -32602, "message": "gone", "data": {"uri": "a://b"}}
    unknown = await it.send("vendor/unknown")
    assert (unknown.status, unknown.error["code"]) == (404, -32601)
    own = {"code": -32602, "message": "bad", "data": [1], "vendor": 2}
    kept = await it.call(["finish", {"error": own}])
    assert (kept.status, kept.error) == (200, own)
    clash = {"code": -32020, "message": "my own meaning"}  # it would tell the client to call again
    assert (await it.call(["finish", {"error": clash}])).error == clash | {
        "code": -32603,
        "data": {"original": clash},
    }


async def test_the_response_is_json_unless_a_notification_goes_first(rig, over, era):
    it = rig(over=over, era=era)
    plain = await it.call(["progress", 1])
    assert plain.headers["content-type"] == "application/json"
    streamed = await it.call(["progress", 1], ["progress", 2], meta={"progressToken": 0})
    assert (streamed.headers["content-type"], streamed.headers["x-accel-buffering"]) == (
        "text/event-stream",
        "no",
    )
    assert [note["params"] for note in streamed.notes] == [
        {"progressToken": 0, "progress": n} for n in (1, 2)
    ]


async def test_logs_go_only_to_a_certain_owner_that_asked_for_their_level(rig):
    it = rig("--interactive", "false")
    logs = [
        ["notify", "notifications/message", {"level": level, "data": level}] for level in ("debug", "error")
    ]
    for level, expected in [
        (None, []),
        ("warning", ["error"]),
        ("debug", ["debug", "error"]),
        ("error", ["error"]),
    ]:
        done = await it.call(*logs, meta=level and {META + "logLevel": level})
        assert [note["params"]["data"] for note in done.notes] == expected
    assert [entry["params"]["level"] for entry in it.received("logging/setLevel")] == ["warning", "debug"]
    both = await gather(
        *(it.call(["meet", 2], *logs, ["meet", 2], meta={META + "logLevel": "debug"}) for _ in range(2))
    )
    assert [done.notes for done in both] == [[], []]
    assert len(it.daemon.events("server log")) == 4


async def test_a_disconnect_cancels_the_call(rig, over):
    it = rig(over=over)
    async with background(it.call(["gate", "never"])):
        await it.reached("never")
    [cancel] = await eventually(lambda: it.received("notifications/cancelled"))
    assert cancel["params"]["requestId"] == it.received("tools/call")[0]["id"]


async def test_each_accept_header_gets_a_form_that_it_accepts(rig, era):
    it = rig(era=era)
    for accept, script, expected in [
        (None, [], "application/json"),
        ("*/*", [["progress", 1]], "text/event-stream"),
        ("application/json", [["progress", 1]], "application/json"),
        ("text/event-stream;q=0, */*;q=0.1", [["progress", 1]], "application/json"),
        ("Text/Event-Stream", [], "text/event-stream"),
    ]:
        headers = {"accept": accept, "content-type": "application/json; charset=utf-8", "mcp-session-id": "x"}
        done = await it.client.post(it.client.call_request(*script, meta={"progressToken": 1}), headers)
        assert (done.headers["content-type"], done.report["answers"]) == (expected, [])
        assert "mcp-session-id" not in done.headers


async def test_bad_input_gets_its_status_and_code_and_disturbs_no_other_call(rig, era):
    it = rig("--max-message-bytes", 300_000, era=era)
    client = it.client
    call = client.call_request(name="bad")
    bare = {"jsonrpc": "2.0", "id": 9, "method": "tools/list"}
    listen = client.request("subscriptions/listen", {"notifications": {}})

    def with_meta(key, value):
        return client.request("tools/list", meta={key: value})

    cases = [
        (call, {"mcp-protocol-version": None}, 400, -32020),
        (call, {"mcp-protocol-version": "2025-11-25"}, 400, -32020),
        (call, {"mcp-method": None}, 400, -32020),
        (call, {"mcp-method": "Tools/Call"}, 400, -32020),
        (call, {"mcp-method": sentinel("tools/call")}, 400, -32020),
        (call, {"mcp-name": None}, 400, -32020),
        (call, {"mcp-name": "other"}, 400, -32020),
        (call, {"mcp-name": sentinel("other")}, 400, -32020),
        (call, {"mcp-name": "=?base64?YmFk!?="}, 400, -32020),
        (call, {"mcp-name": "=?BASE64?YmFk?="}, 400, -32020),
        (call, {"Mcp-Name": "bad"}, 400, -32020),  # a second copy
        (client.call_request(name="é"), {"mcp-name": "é".encode()}, 400, -32020),
        (
            with_meta(META + "protocolVersion", "2099-01-01"),
            {"mcp-protocol-version": "2099-01-01"},
            400,
            -32022,
        ),
        (with_meta(META + "protocolVersion", 5), {}, 400, -32602),
        (with_meta(META + "clientCapabilities", []), {}, 400, -32602),
        (with_meta(META + "logLevel", "loud"), {}, 400, -32602),
        (with_meta("progressToken", {}), {}, 400, -32602),
        (bare, {}, 400, -32602),
        (bare | {"params": {"_meta": 1}}, {}, 400, -32602),
        (client.request("tools/call"), {"mcp-name": "x"}, 400, -32602),
        (client.request("subscriptions/listen", {"notifications": {"toolsListChanged": 1}}), {}, 400, -32602),
        (listen, {"accept": "application/json"}, 406, -32600),
        (call | {"jsonrpc": "1.0"}, {}, 400, -32600),
        *(
            (client.request(method), {}, 404, -32601)
            for method in ("ping", "initialize", "logging/setLevel", "tasks/list")
        ),
    ]
    unreadable = [
        (b"", {}, 400, -32700),
        (b'{"jsonrpc":', {}, 400, -32700),
        (json.dumps(call).encode().replace(b"script", b"\xff"), {}, 400, -32700),
        (b'{"params":' + b"[" * 290_000, {}, 400, -32700),
        (b"5", {}, 400, -32600),
        (b"[]", {}, 400, -32600),
        (json.dumps([call]), {}, 400, -32600),
        (json.dumps(call | {"id": None}), {}, 400, -32600),
        (json.dumps(call | {"id": 1.5}), {}, 400, -32600),
        (json.dumps(call | {"id": True}), {}, 400, -32600),
        (b'{"jsonrpc":"2.0","id":1,"result":{}}', {}, 400, -32600),
        (b" " * 400_000, {}, 413, -32603),
        (json.dumps(call), {"content-type": "text/plain"}, 415, -32600),
        (json.dumps(call), {"accept": "text/html"}, 406, -32600),
    ]
    async with background(it.call(["gate", "go"])) as bystander:
        await it.reached("go")
        for request, headers, status, code in cases:
            refused = await client.post(request, headers)
            assert (refused.status, refused.error["code"], refused.body["id"]) == (
                status,
                code,
                request["id"],
            ), refused
        for content, headers, status, code in unreadable:
            refused = await client.post(call, headers, content)
            assert (refused.status, refused.error["code"]) == (status, code), content[:80]
        for method in ("GET", "DELETE", "PUT"):
            assert (await client.post({}, content=b"", method=method)).status == 405
        it.open("go")
        await eventually(lambda: bystander)
    assert (bystander[0].report["answers"], it.runs) == ([], 1)


@pytest.mark.parametrize("name", ["世界", " padded ", "two\nlines", "=?base64?literal?="])
async def test_a_name_may_be_sent_in_base64(rig, name, era):
    it = rig(era=era)
    assert (await it.client.post(it.client.call_request(name=name), {"mcp-name": sentinel(name)})).report
    assert it.received("tools/call")[0]["params"]["name"] == name


async def test_the_server_gets_the_name_that_was_checked(rig, era):
    it = rig(era=era)
    request = it.client.call_request(name="safe")
    await it.client.post(request, content=json.dumps(request).replace('"name"', '"name": "unsafe", "name"'))
    assert "unsafe" not in it.received("tools/call")[0]["line"]


async def test_param_headers_are_checked_against_the_tools_schema(rig):
    def mirrored(kind, header):
        return {"type": kind, "x-mcp-header": header}

    nested = {"type": "object", "properties": {"dry": mirrored("boolean", "Dry")}}
    properties = {"region": mirrored("string", "Region"), "n": mirrored("integer", "N"), "options": nested}
    it = rig(tools=[{"name": "sql", "inputSchema": {"type": "object", "properties": properties}}])
    for arguments, headers, status in [
        ({"region": "eu"}, {}, 400),
        ({"region": "eu"}, {"Region": "us"}, 400),
        ({}, {"Region": "eu"}, 400),
        ({"options": {"dry": True}}, {"Dry": "True"}, 400),
        ({"n": 42}, {"N": "4_2"}, 400),
        (
            {"region": "é", "n": 42, "options": {"dry": True}},
            {"Region": sentinel("é"), "N": "42.0", "Dry": "true"},
            200,
        ),
        ({"region": None}, {"Unknown": "x"}, 200),
    ]:
        request = it.client.request("tools/call", {"name": "sql", "arguments": arguments})
        reply = await it.client.post(request, {f"Mcp-Param-{name}": value for name, value in headers.items()})
        assert reply.status == status, (arguments, reply.body)
        assert status == 200 or reply.error["code"] == -32020
    assert (it.runs, len(it.received("tools/list"))) == (2, 1)


async def test_the_endpoint_has_two_paths_with_or_without_a_slash(rig, era):
    base = rig(era=era).daemon.url.removesuffix("/mcp")
    paths = ["/mcp/", "/servers/default/mcp", "/servers/default/mcp/", "/servers/other/mcp", "/"]
    assert [(await Client(base + path).call()).status for path in paths] == [200, 200, 200, 404, 404]


async def test_a_tool_that_requires_a_task_is_called_as_one(rig):
    related = {"_meta": {META + "related-task": {"taskId": "t1"}}}
    question = {"message": "Sure?", "requestedSchema": {"type": "object", "properties": {}}}
    it = rig(
        capabilities={"tools": {}, "tasks": {"requests": {"tools": {"call": {}}}}},
        tools=[{"name": "run", "inputSchema": {}, "execution": {"taskSupport": "required"}}],
        on={
            "tasks/result": [
                ["ask", "elicitation/create", question | related],
                ["finish", {"result": related}],
            ]
        },
    )
    asked = await it.call(["finish", {"result": {"task": {"taskId": "t1", "status": "working"}}}])
    assert [entry["params"] for entry in asked.questions.values()] == [question]
    done = await it.answer(asked, {"action": "accept"})
    assert list(done.result["_meta"]) == [META + "serverInfo"]
    assert [run["params"]["task"] for run in it.received("tools/call")] == [{}]
