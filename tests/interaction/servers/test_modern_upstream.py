"""A modern server, behind legacy clients and modern ones."""

import base64
import json

import jsonschema
import pytest

from tests.support.clients.modern import LIST_ROOTS, META, ROOTS, SAMPLE, SAMPLED, Client, accept, elicit
from tests.support.puppet.intercept import error_body, intercept, own_error, posts
from tests.support.waiting import background, eventually, gather, settle

TOOLS, UPDATED = "notifications/tools/list_changed", "notifications/resources/updated"


@pytest.fixture
def modern(rig):
    return lambda *flags, **options: rig(*flags, era="modern", **options)


def complete(**result):
    return ["finish", {"result": {"resultType": "complete", **result}}]


def tool(name, **properties):
    return {"name": name, "inputSchema": {"type": "object", "properties": properties}}


async def test_a_legacy_request_gains_the_envelope_and_its_result_loses_it(modern, over):
    it = modern(over=over)
    client = await it.legacy_client(capabilities={"sampling": {}, "tasks": {}, "experimental": {"x": {}}})
    await client.send("logging/setLevel", {"level": "info"})
    done = await client.call(["progress", 1], meta={"progressToken": "t", "traceparent": "00-a"})
    assert (done.notes[0]["params"]["progressToken"], done.result.keys()) == ("t", {"content"})
    meta = it.received("tools/call")[0]["params"]["_meta"]
    assert type(meta.pop("progressToken")) is int
    assert meta.pop("mcp-bridge/clientRevision", None) == ("2025-11-25" if over == "http" else None)
    assert meta == {
        "traceparent": "00-a",
        META + "protocolVersion": "2026-07-28",
        META + "clientCapabilities": {"sampling": {}, "experimental": {"x": {}}},
        META + "clientInfo": {"name": "old-client", "version": "1"},
        META + "logLevel": "info",
    }
    assert (await client.send("tools/list")).result == {"tools": []}
    assert it.received("logging/setLevel") == []


async def test_questions_go_out_together_and_the_retry_has_a_new_id_and_the_exact_state(modern, over):
    it = modern("--roots", "client", over=over)
    client = await it.legacy_client()
    async with client.stream(client.call_request(["together", elicit(), SAMPLE], LIST_ROOTS)) as receive:
        form, sample = await receive(), await receive()
        await client.respond(sample, SAMPLED)
        await client.respond(form, accept())
        await client.respond(await receive(), ROOTS)
        assert json.loads((await receive())["result"]["content"][0]["text"])["answers"] == [
            accept(),
            SAMPLED,
            ROOTS,
        ]
    rounds = it.received("tools/call")
    assert len({run["id"] for run in rounds}) == 3
    assert [run["params"].get("requestState") for run in rounds][:2] == [None, "[]"]


async def test_a_url_question_gets_an_id_and_a_completion(modern):
    client = await modern().legacy_client()
    visit = ["ask", "elicitation/create", {"mode": "url", "message": "Sign in", "url": "https://example.com"}]
    [note] = (await client.converse(visit, answers=[{"action": "accept"}])).notes
    assert note["method"] == "notifications/elicitation/complete"
    assert note["params"] == {"elicitationId": client.asked[0]["params"]["elicitationId"]}


async def test_a_client_that_cannot_answer_gets_an_error_that_a_person_can_act_on(modern):
    it = modern()
    client = await it.legacy_client(capabilities={"sampling": {}})
    missing = {"code": -32021, "message": "m", "data": {"requiredCapabilities": {"elicitation": {}}}}
    for step in (elicit(), ["finish", {"error": missing}]):
        failed = await client.call(step)
        assert (failed.status, failed.error["code"], failed.why[0]) == (200, -32603, "unanswerable")
        assert "needs elicitation" in failed.error["message"]
    refused = await client.converse(SAMPLE, answers=[{"code": -1, "message": "The user said no"}])
    assert "The user said no" in refused.error["message"]
    assert (await client.converse(SAMPLE, answers=[{"role": 5}])).why[0] == "invalid_answer"
    assert it.runs == 4


async def test_input_required_for_ever_stops_at_the_round_limit(modern):
    it = modern()
    again = {
        "resultType": "input_required",
        "inputRequests": {"k": {"method": SAMPLE[1], "params": SAMPLE[2]}},
    }
    failed = await (await it.legacy_client()).converse(["finish", {"result": again}], answers=[SAMPLED] * 32)
    assert (failed.why, it.runs) == (("too_many_rounds", "unknown"), 32)
    assert not any("requestState" in run["params"] for run in it.received("tools/call"))


async def test_a_result_with_only_state_is_retried_and_an_unknown_one_is_an_error(modern):
    it = modern()
    client = await it.legacy_client()
    later = ["finish", {"result": {"resultType": "input_required", "requestState": "[]"}}]
    assert (await client.call(["until_attempt", 3, later])).report
    assert it.runs == 3
    for result in (
        {"resultType": "task"},
        {"resultType": "input_required", "inputRequests": {"k": {"method": "ping"}}},
    ):
        assert (await client.call(["finish", {"result": result}])).why[0] == "bad_response"


async def test_errors_reach_a_legacy_client_in_its_own_era(modern):
    gone = {"code": -32602, "message": "gone", "data": {"uri": "a://b"}}
    client = await modern(on={"resources/read": [["finish", {"error": gone}]]}).legacy_client()
    assert (await client.send("resources/read", {"uri": "a://b"})).error == gone | {"code": -32002}
    assert (await client.call(["finish", {"error": gone}])).error == gone
    assert (await client.call(["finish", {"error": {"code": -32022, "message": "m"}}])).error[
        "code"
    ] == -32603
    unknown = await client.send("vendor/unknown")
    assert (unknown.status, unknown.error["code"]) == (200, -32601)


async def test_output_that_is_not_an_object_is_wrapped_with_its_schema(modern):
    schema = {
        "$defs": {"n": {"type": "integer"}},
        "anyOf": [{"items": {"$ref": "#/$defs/n"}, "type": "array"}, {"type": "object"}],
    }
    it = modern(tools=[tool("run", anything=True) | {"outputSchema": schema}])
    client = await it.legacy_client()
    values = [[1, 2], {"a": 1}]
    results = [(await client.call(complete(content=[], structuredContent=value))).result for value in values]
    assert [result["structuredContent"] for result in results] == [{"result": value} for value in values]
    [listed] = (await client.send("tools/list")).result["tools"]
    assert (listed["outputSchema"]["type"], listed["inputSchema"]["properties"]) == (
        "object",
        {"anything": {}},
    )
    validator = jsonschema.Draft202012Validator(listed["outputSchema"])
    assert [validator.is_valid({"result": value}) for value in (*values, ["x"])] == [True, True, False]
    assert (await it.send("tools/list")).result["tools"][0]["outputSchema"] == schema


async def test_content_that_a_revision_lacks_becomes_text_without_loss(modern):
    it = modern()
    blocks = [
        {"type": "audio", "data": "AA==", "mimeType": "audio/wav"},
        {"type": "resource_link", "uri": "a://b", "name": "b"},
    ]
    for revision, kinds in [
        ("2025-06-18", ["audio", "resource_link"]),
        ("2025-03-26", ["audio", "text", "text"]),
        ("2024-11-05", ["text"] * 3),
    ]:
        client = await it.legacy_client(revision=revision)
        content = (await client.call(complete(content=blocks, structuredContent={"n": 1}))).result["content"]
        assert [block["type"] for block in content] == kinds
        restored = [json.loads(block["text"]) if block["type"] == "text" else block for block in content]
        assert restored == [*blocks, {"n": 1}][: len(kinds)]


async def test_param_headers_come_from_the_schema_and_invalid_tools_are_dropped(modern):
    region, count = {"type": "string", "x-mcp-header": "Region"}, {"type": "integer", "x-mcp-header": "N"}
    it = modern(
        over="http",
        tools=[tool("é", region=region, n=count), tool("bad", x={"type": "number", "x-mcp-header": "X"})],
    )
    client = await it.legacy_client()
    await client.send("tools/call", {"name": "é", "arguments": {"region": " eu", "n": 42.0}})
    headers = posts(it, "tools/call")[0].headers
    encoded = [f"=?base64?{base64.b64encode(text.encode()).decode()}?=" for text in ("é", " eu")]
    assert [headers[f"mcp-{name}"] for name in ("method", "name", "param-region", "param-n")] == [
        "tools/call",
        *encoded,
        "42",
    ]
    assert [listed["name"] for listed in (await client.send("tools/list")).result["tools"]] == ["é"]
    assert it.daemon.events("dropped a tool")[0]["tool"] == "bad"


async def test_a_header_mismatch_lists_the_tools_again_and_retries_once(modern):
    it = modern(over="http", tools=[tool("run")])
    client = await it.legacy_client()
    await client.call()
    it.http.options["tools"] = [tool("run", region={"type": "string", "x-mcp-header": "Region"})]
    intercept(
        it,
        lambda request: (
            request.headers["mcp-method"] == "tools/call" and "mcp-param-region" not in request.headers
        ),
        400,
        lambda request: error_body("missing", -32020, request.message["id"]),
    )
    assert (await client.send("tools/call", {"name": "run", "arguments": {"region": "eu"}})).report
    assert (await client.call()).error["code"] == -32603
    assert (len(posts(it, "tools/call")), it.runs) == (5, 2)


async def test_one_listen_stream_feeds_every_client_and_is_opened_again_after_a_break(modern, over):
    it = modern(over=over)
    first, second = await it.legacy_client(), await it.legacy_client(capabilities={})
    async with first.stream() as one, second.stream() as other:
        await first.call(["announce", TOOLS])
        assert [await one(), await other()] == [{"jsonrpc": "2.0", "method": TOOLS}] * 2
        assert len(it.received("subscriptions/listen")) == 1
        await first.call(["end_listeners"])
        assert (await one())["method"] == TOOLS
        await first.call(["announce", TOOLS, {"n": 1}])
        while "params" not in await one():
            pass
        assert len(it.received("subscriptions/listen")) == 2


async def test_a_server_that_refuses_to_listen_serves_calls_and_is_asked_again(modern):
    refuse = ["finish", {"error": {"code": -32603, "message": "not now"}}]
    it = modern(on={"subscriptions/listen": [["until_attempt", 3, refuse]]})
    client = await it.legacy_client()
    async with client.stream() as receive:
        assert (await client.call()).report
        await eventually(lambda: len(it.received("subscriptions/listen")) == 3)
        await settle()
        await client.call(["announce", TOOLS])
        assert (await receive())["method"] == TOOLS


async def test_modern_to_modern_passes_results_on_and_keeps_no_state(modern, serve, tmp_path, over):
    it = modern("--state-dir", tmp_path / "state", over=over)
    listed = (await it.send("tools/list")).result
    assert (listed["ttlMs"], listed["cacheScope"]) == (0, "public")
    assert (await it.send("server/discover")).result["ttlMs"] == 0
    asked = await it.call(elicit())
    assert list(asked.questions) == ["q0"]
    await it.daemon.stop()
    it.attach(serve("--state-dir", tmp_path / "state", *it.target))
    assert (await it.client.retry(asked, {"q0": accept()}, requestState="[]")).why[0] == "invalid_state"
    assert (await it.client.retry(asked, {"q0": accept()}, arguments={})).why[0] == "invalid_state"
    assert (await it.answer(asked, accept())).report["answers"] == [accept()]
    assert it.received("tools/call")[-1]["params"]["requestState"] == "[]"


async def test_a_modern_clients_param_headers_and_disconnect_reach_the_server(modern):
    it = modern(over="http")
    async with background(it.client.post(it.client.call_request(["gate", "never"]), {"Mcp-Param-Any": "x"})):
        await it.reached("never")
    await eventually(lambda: it.marks("disconnected"))
    assert posts(it, "tools/call")[0].headers["mcp-param-any"] == "x"
    assert it.received("tools/list") == []


async def test_the_roots_setting_holds_for_a_modern_server(modern, tmp_path):
    it = modern()
    assert "roots" not in (await it.call()).report["offered"]
    assert (await it.call(LIST_ROOTS)).why[0] == "unanswerable"
    unasked = {"name": "x", "arguments": {"script": [LIST_ROOTS]}, "inputResponses": {"q0": ROOTS}}
    assert (await it.send("tools/call", unasked)).why[0] == "unanswerable"

    it = modern("--roots", tmp_path)
    configured = {"roots": [{"uri": tmp_path.as_uri(), "name": tmp_path.name}]}
    assert (await Client(it.daemon.url, {}).call(LIST_ROOTS)).report["answers"] == [configured]
    script, client = ["together", LIST_ROOTS, elicit()], await it.legacy_client()
    replies = await gather(
        it.answer(await it.call(script), accept()), client.converse(script, answers=[accept()])
    )
    assert [reply.report["answers"] for reply in replies] == [[configured, accept()]] * 2


async def test_progress_never_goes_back_when_a_round_starts_the_tool_again(modern):
    client = await modern().legacy_client()
    script = ["progress", 1], ["progress", 2], elicit(), ["progress", 3]
    done = await client.converse(*script, answers=[accept()], meta={"progressToken": "t"})
    assert [note["params"]["progress"] for note in done.notes] == [1, 2, 3]


async def test_a_request_that_a_proxy_refuses_leaves_the_running_calls_alone(rig):
    it = rig(over="http", era="modern")
    intercept(it, lambda request: "mcp-param-big" in request.headers, 400, "<html>Header too large</html>")
    async with background(it.call(["gate", "slow"], ["sleep", 2.5])) as innocent:
        await it.reached("slow")
        assert (await it.client.post(it.client.call_request(), {"mcp-param-big": "x"})).error
        it.open("slow")
        await eventually(lambda: innocent)
    assert innocent[0].report


async def test_a_resource_that_the_server_will_not_watch_spoils_no_other_subscription(rig):
    it = rig(over="http", era="modern")
    intercept(it, lambda request: "x://bad" in request.body, 200, own_error("Bad URI", -32602))
    client = await it.legacy_client()
    async with client.stream() as receive:
        await client.send("resources/subscribe", {"uri": "x://good"})
        assert (await client.send("resources/subscribe", {"uri": "x://bad"})).error["code"] == -32002
        async with it.client.listen(resourceSubscriptions=["x://other"]) as other:
            assert (await other())["params"]["notifications"] == {"resourceSubscriptions": ["x://other"]}
            await it.call(["announce", UPDATED, {"uri": "x://good"}])
            assert (await receive())["params"] == {"uri": "x://good"}
