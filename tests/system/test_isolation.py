"""One client's mistake or bad luck harms no other, and is never mistaken for a reason to call again."""

import json
from contextlib import AsyncExitStack

import psutil
import trio

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import elicit
from tests.support.puppet.intercept import error_body, intercept, posts
from tests.support.real.daemon import alive
from tests.support.waiting import background, eventually

TOOLS, UPDATED = "notifications/tools/list_changed", "notifications/resources/updated"


def own_error(message, code):
    return lambda request: error_body(message, code, request.message["id"])


async def test_a_greeting_that_the_server_refuses_fails_only_its_own_client(rig):
    it = rig("--era", "legacy", "--transport", "http", over="http")
    intercept(it, lambda request: "nameless" in request.body, 200, own_error("Invalid params", -32602))
    bad = LegacyClient(it.daemon.url, capabilities={"nameless": {}})
    for _ in range(6):
        assert "Invalid params" in (await bad.post(bad.greeting())).error["message"]
    assert (await it.get("/servers/default/healthz")).status_code == 200
    assert (await it.call()).report
    assert (await (await it.legacy_client()).call()).report


async def test_a_request_that_a_proxy_refuses_leaves_the_running_calls_alone(rig):
    it = rig(over="http", era="modern")
    intercept(it, lambda request: "mcp-param-big" in request.headers, 400, "<html>Header too large</html>")
    async with background(it.call(["gate", "slow"], ["sleep", 2.5])) as innocent:
        await it.reached("slow")
        assert (await it.client.post(it.client.call_request(), {"mcp-param-big": "x"})).error
        it.open("slow")
        await eventually(lambda: innocent)
    assert innocent[0].report


async def test_a_tools_own_error_with_a_4xx_status_is_its_outcome_whatever_it_says(rig, era):
    it = rig(over="http", era=era)
    errors = [
        (400, "charged, then failed", -32000),
        (400, "no column user_metadata", -32602),
        (400, "backend: unsupported TLS protocol version", -32602),
        (400, "backend: unsupported TLS protocol version", -32000),
        (400, "Browser session not found", -32000),
        (404, "Order not found", -32001),
    ]
    for status, message, code in errors:
        intercept(it, "tools/call", status, own_error(message, code))
        assert (await it.call()).error == {"code": code, "message": message}
    assert len(posts(it, "tools/call")) == len(errors)


async def test_a_lost_session_is_replaced_though_the_refusal_names_the_request(rig):
    it = rig(over="http")
    first = (await it.call()).report["session"]
    intercept(
        it,
        lambda request: request.command == "POST" and request.headers["mcp-session-id"] == first,
        404,
        lambda request: error_body("Session not found", -32001, request.message.get("id")),
    )
    assert (await it.call()).report["session"] != first
    assert it.runs == 2


async def test_a_call_that_fails_on_a_large_notification_is_cancelled_and_keeps_its_lease(rig):
    it = rig("--interactive", "true", "--max-message-bytes", 10_000, over="http", on={"tools/call": []})
    it.options["on"]["tools/call"] = [["notify", "notifications/message", {"data": "x" * 20_000}], ["hang"]]
    assert (await it.call()).why == ("too_large", "unknown")
    [cancel] = await eventually(lambda: it.received("notifications/cancelled"))
    assert (await it.call(["mark", "next"])).report["session"] != cancel["session"]


async def test_a_question_that_may_be_from_an_unknown_method_reaches_no_tool_call(rig):
    it = rig("--interactive", "true")
    async with background(it.call(["gate", "bystander"])) as bystander:
        await it.reached("bystander")
        await it.send("vendor/echo", {"arguments": {"script": [elicit()]}})
        assert it.answers[0]["code"] == -32603
        it.open("bystander")
        await eventually(lambda: bystander)
    assert bystander[0].report["answers"] == []


async def test_nor_does_one_from_an_unknown_method_that_was_cancelled(rig):
    it = rig("--interactive", "true", on={"vendor/echo": [["gate", "late"], elicit()]})
    async with background(it.send("vendor/echo")):
        await it.reached("late")
    await eventually(lambda: it.received("notifications/cancelled"))
    async with background(it.call(["gate", "bystander"])) as bystander:
        await it.reached("bystander")
        it.open("late")
        await eventually(lambda: it.answers or not alive(it.pids[0]))
        it.open("bystander")
        await eventually(lambda: bystander)
    assert bystander[0].report["answers"] == []


async def test_a_legacy_client_gets_no_question_on_the_stream_of_another_of_its_calls(rig, era):
    it = rig(era=era)
    client = await it.legacy_client()
    gone = client.call_request(["gate", "late"], elicit("late"))
    async with background(client.post(gone)):
        await it.reached("late")
        if era == "legacy":  # the server goes on regardless; for a modern one, the client just disconnects
            await client.tell("notifications/cancelled", requestId=gone["id"])
            await eventually(lambda: it.received("notifications/cancelled"))
    async with AsyncExitStack() as stack:
        receive = await stack.enter_async_context(client.stream()) if era == "legacy" else None
        bystander = await stack.enter_async_context(background(client.call(["gate", "bystander"])))
        await it.reached("bystander")
        it.open("late")
        await trio.sleep(0.3)
        receive = receive or await stack.enter_async_context(client.stream())
        assert (await receive())["params"]["message"] == "late"
        it.open("bystander")
        await eventually(lambda: bystander)
    assert bystander[0].notes == []


async def test_a_server_that_ignores_a_subscription_holds_up_no_listener_for_its_lists(rig):
    it = rig(on={"resources/subscribe": [["gate", "go"]]})
    wanted = {"notifications": {"resourceSubscriptions": ["x://1", "x://2", "x://3"]}}
    async with background(it.send("subscriptions/listen", wanted)):
        await it.reached("go")
        async with it.client.listen(toolsListChanged=True) as receive:
            assert (await receive())["params"]["notifications"] == {"toolsListChanged": True}
        assert len(it.received("resources/subscribe")) == 1


async def test_notifications_for_a_server_that_is_not_reading_end_no_call(rig):
    it = rig("--interactive", "false")
    note = json.dumps({"jsonrpc": "2.0", "method": "vendor/note", "params": {"text": "x" * 25_000_000}})
    async with background(it.call(["gate", "bystander"])) as bystander:
        await it.reached("bystander")
        (child := psutil.Process(it.pids[0])).suspend()
        try:
            for _ in range(4):
                assert (await it.client.post({"method": "vendor/note"}, content=note)).status == 202
        finally:
            child.resume()
        await eventually(lambda: len(it.received("vendor/note")) == 3)
        it.open("bystander")
        await eventually(lambda: bystander)
    assert bystander[0].report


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


async def test_subscribers_past_max_sessions_do_not_take_each_others_sessions_for_ever(rig):
    it = rig("--max-sessions", 2, "--era", "legacy")
    for _ in range(3):
        await (await it.legacy_client()).send("resources/subscribe", {"uri": "x://a"})
    await trio.sleep(1.5)
    assert len(it.pids) == 3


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


async def test_an_unforeseen_failure_to_start_is_answered(rig, tmp_path):
    it = rig(over="http", env={"SSL_CERT_FILE": str(tmp_path / "missing.pem")})
    assert (await it.call()).why == ("start_failed", "not_run")
    assert (await it.get("/servers/default/healthz")).status_code == 503
