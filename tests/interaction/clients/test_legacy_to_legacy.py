"""A legacy client has a legacy server's session to itself, as if the bridge were not there."""

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import LIST_ROOTS, ROOTS, SAMPLED, accept, elicit
from tests.support.puppet.intercept import intercept, own_error
from tests.support.waiting import background, eventually, gather

TOOLS = "notifications/tools/list_changed"


async def test_each_client_has_its_own_session_opened_with_its_own_greeting(rig, over):
    it = rig(over=over)
    declared = {"sampling": {}, "tasks": {"list": {}}, "experimental": {"x": {"y": 1}}}
    clients = [await it.legacy_client(capabilities=declared, revision="2025-06-18") for _ in range(2)]
    reports = [(await client.call()).report for client in clients * 2]
    assert reports[0] == reports[2] != reports[1] == reports[3]
    assert [run["params"] for run in it.received("initialize")] == [clients[0].greeting()["params"]] * 2
    assert it.received("tools/list") == []


async def test_results_errors_tasks_and_unknown_messages_pass_untouched(rig):
    it = rig()
    client = await it.legacy_client()
    for reply in [
        {"error": {"code": code, "message": "m", "data": 1}} for code in (-32042, -32002, -32021)
    ] + [{"result": {"task": {"taskId": "t"}, "isError": None}}]:
        request = client.call_request(["finish", reply], meta={"progressToken": "mine", "x": 1})
        request["params"]["task"] = {"ttl": 5}
        assert (await client.post(request)).body == {"jsonrpc": "2.0", "id": request["id"], **reply}
        assert it.received("tools/call")[-1]["params"] == request["params"]
    done = await client.converse(["ask", "vendor/question", {"a": 1}], answers=[{"code": 7, "message": "no"}])
    assert (client.asked[0]["params"], done.report["answers"]) == ({"a": 1}, [{"code": 7, "message": "no"}])
    await client.tell("notifications/roots/list_changed")
    await eventually(lambda: it.received("notifications/roots/list_changed"))
    assert it.received("tasks/cancel") == []


async def test_calls_that_ask_run_side_by_side_in_one_process(rig):
    it = rig()
    client = await it.legacy_client()
    async with client.stream() as receive:

        async def answer_both():
            for _ in range(2):
                question = await receive()
                await client.respond(question, accept(question["params"]["message"]))

        calls = [client.call(["meet", 2], elicit(name), ["meet", 2]) for name in "ab"]
        *replies, _ = await gather(*calls, answer_both())
    assert [reply.report["answers"] for reply in replies] == [[accept("a")], [accept("b")]]
    assert len(it.pids) == 1


async def test_roots_asked_outside_any_call_reach_the_client_that_owns_the_session(rig):
    it = rig("--roots", "client", on={"notifications/initialized": [LIST_ROOTS]})
    client = await it.legacy_client()
    async with client.stream() as receive:
        await client.respond(await receive(), ROOTS)
    assert await eventually(lambda: it.answers) == [ROOTS]


async def test_under_upfront_a_first_call_waits_for_the_roots_even_without_a_get_stream(rig):
    it = rig("--roots", "upfront", on={"notifications/initialized": [LIST_ROOTS]})
    for _ in range(2):  # the first session opens at `initialize`, and the second at the call
        await (await it.legacy_client()).converse(answers=[ROOTS])
    order = [
        entry.get("method", "answer")
        for entry in it.journal
        if "answered" in entry or "tools/call" in str(entry)
    ]
    assert order == ["answer", "tools/call"] * 2


async def test_the_roots_setting_still_guards_a_command(rig):
    done = await (await rig().legacy_client()).call(LIST_ROOTS)
    assert "roots" not in done.report["offered"]
    assert done.report["answers"][0]["code"] == -32601


async def test_under_single_clients_of_both_eras_share_the_process_and_get_their_own_questions(rig):
    it = rig("--sessions", "single", capabilities={"tools": {}, "tasks": {}})
    clients = [await it.legacy_client(revision="2024-11-05") for _ in range(5)]
    replies = await gather(
        *(c.converse(elicit(f"{n}?"), answers=[accept(f"{n}!")]) for n, c in enumerate(clients))
    )
    assert [client.asked[0]["params"]["message"] for client in clients] == [f"{n}?" for n in range(5)]
    assert [reply.report["answers"] for reply in replies] == [[accept(f"{n}!")] for n in range(5)]
    assert (await it.call()).report["session"] == replies[0].report["session"]
    assert clients[0].opening.result["capabilities"] == {"tools": {}}
    assert (await clients[0].send("tasks/list")).error["code"] == -32601
    audio = {"type": "audio", "data": "AA==", "mimeType": "audio/wav"}
    done = await clients[0].converse(["finish", {"result": {"content": [audio]}}], answers=[SAMPLED])
    assert done.result["content"][0]["type"] == "text"


async def test_the_server_sees_only_the_subscriptions_that_the_client_made(rig):
    it = rig()
    client = await it.legacy_client()
    sent = [
        ("resources/subscribe", "x://a"),
        ("resources/subscribe", "x://b"),
        ("resources/unsubscribe", "x://a"),
    ]
    for method, uri in sent:
        await client.send(method, {"uri": uri})
    await client.call()
    seen = [entry for entry in it.journal if entry.get("method", "").startswith("resources/")]
    assert [(entry["method"], entry["params"]["uri"]) for entry in seen] == sent


async def test_a_null_structured_result_gains_nothing_for_an_older_client(rig):
    client = await rig("--sessions", "single").legacy_client(revision="2025-03-26")
    result = {"content": [], "structuredContent": None}
    assert (await client.call(["finish", {"result": result}])).result == result


async def test_a_greeting_that_the_server_refuses_fails_only_its_own_client(rig):
    it = rig("--era", "legacy", "--transport", "http", over="http")
    intercept(it, lambda request: "nameless" in request.body, 200, own_error("Invalid params", -32602))
    bad = LegacyClient(it.daemon.url, name="nameless")
    for _ in range(6):
        assert "Invalid params" in (await bad.post(bad.greeting())).error["message"]
    assert (await it.get("/servers/default/healthz")).status_code == 200
    assert (await it.call()).report
    assert (await (await it.legacy_client()).call()).report


async def test_a_client_that_cancels_its_first_call_still_hears_its_session(rig):
    it = rig("--era", "legacy", on={"initialize": [["gate", "start"]]})
    it.open("start")
    await it.legacy_client()
    (it.home / "start").unlink()
    client = await it.legacy_client()
    async with background(client.post(request := client.call_request())) as cancelled:
        await it.reached("start", 2)
        await client.tell("notifications/cancelled", requestId=request["id"])
        await eventually(lambda: cancelled)
    it.open("start")
    await eventually(lambda: len(it.received("notifications/initialized")) == 2)
    async with client.stream() as receive:
        await client.call(["announce", TOOLS])
        assert (await receive())["method"] == TOOLS
