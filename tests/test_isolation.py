"""One client's mistake or bad luck harms no other, and is never mistaken for a reason to call again."""

import pytest
import trio

from tests.support.client import elicit
from tests.support.intercept import error_body, intercept, posts
from tests.support.legacy_client import LegacyClient
from tests.support.rig import background, eventually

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


@pytest.mark.parametrize(
    ("era", "message", "code"),
    [("modern", "charged, then failed", -32000), ("legacy", "no column user_metadata", -32602)],
)
async def test_a_tools_own_error_with_status_400_is_its_outcome(rig, era, message, code):
    it = rig(over="http", era=era)
    intercept(it, "tools/call", 400, own_error(message, code))
    assert (await it.call()).error == {"code": code, "message": message}
    assert len(posts(it, "tools/call")) == 1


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
