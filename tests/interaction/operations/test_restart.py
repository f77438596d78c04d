"""`restart NAME` replaces a server's sessions, answers every call, and loses no state in silence."""

import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.groups import TOOLS_CHANGED, changes, having, names, tool
from tests.support.memory.control import restart
from tests.support.observe import state_losses
from tests.support.puppet.intercept import intercept
from tests.support.real.daemon import alive
from tests.support.rollouts import answering, roll_out
from tests.support.waiting import advance, background, eventually, settle


def ended(verdict):
    assert verdict.ok, verdict.why
    return verdict.restarted.sessions, verdict.restarted.interrupted


async def test_the_session_is_replaced_and_its_client_is_told(site, era, client_era):
    a, _ = site.add("a", era=era), site.add("b")
    client, other = await site.start().connect(client_era, "a"), site.client("b")
    before, others = (await client.call()).report["session"], (await other.call()).report["session"]
    assert ended(await restart(site.daemon, "a")) == (1, 0)
    assert not any(map(alive, a.pids))
    after = await client.call()
    assert after.report["session"] != before
    assert after.result["_meta"]["mcp-bridge/stateLost"] == "restarted"
    assert (await other.call()).report["session"] == others
    assert await state_losses(site.daemon) == {"restarted": 1}
    assert site.daemon.events("restarted the server")[0]["sessions"] == 1


async def test_both_sides_of_a_rollout_are_restarted(site):
    new = site.puppet()
    old = site.add("a", {"next": new.table | {"callers": ["bob"]}})
    site.start(auth={"tokens": {"alice": "alice-token", "bob": "bob-token"}})
    for token in "alice-token", "bob-token":
        await site.client("a", token).call()
    assert ended(await restart(site.daemon, "a")) == (2, 0)
    assert not any(map(alive, old.pids + new.pids))


async def test_a_call_that_ends_soon_may_finish(rig, era, client_era, over):
    it = rig(era=era, over=over)
    async with background((await it.connect(client_era)).call(["mark", "at x"], ["sleep", 3])) as replies:
        await it.reached("x")
        assert ended(await restart(it.daemon)) == (1, 0)
        assert (await eventually(lambda: replies))[0].report


async def test_hung_calls_are_interrupted_soon_and_that_is_no_failure_of_the_servers(rig, era, client_era):
    it = rig(era=era, stubborn=True)
    for round in range(1, 4):
        async with background((await it.connect(client_era)).call(["gate", "never"])) as replies:
            await it.reached("never", round)
            with trio.fail_after(10):
                assert ended(await restart(it.daemon)) == (1, 1)
            assert replies[0].why == ("interrupted", "unknown")
    assert it.runs == 3 and not any(map(alive, it.pids))
    assert (await it.status())["health"] == "idle"


async def test_a_hung_call_to_a_url_is_interrupted_too(rig, era):
    it = rig(era=era, over="http")
    async with background(it.call(["gate", "never"])) as replies:
        await it.reached("never")
        assert ended(await restart(it.daemon)) == (1, 1)
        assert (await eventually(lambda: replies))[0].why == ("interrupted", "unknown")
    assert (await it.call()).report and it.runs == 2


async def test_a_parked_call_is_interrupted_and_never_runs_again(rig):
    it = rig()
    asked = await it.call(elicit())
    assert ended(await restart(it.daemon)) == (1, 1)
    assert (await it.answer(asked, accept())).why == ("interrupted", "unknown")
    assert it.runs == 1


async def test_a_start_that_hangs_is_abandoned_and_its_call_gets_the_next(rig):
    it = rig("--era", "legacy", "--queue-timeout", 2, at_start=[["gate", "start"]], stubborn=True)
    async with background(it.call()) as replies:
        await it.reached("start")
        await advance(20)
        assert ended(await restart(it.daemon)) == (1, 0)
        await it.reached("start", 2)
        it.open("start")
        assert (await eventually(lambda: replies))[0].report
    assert not it.daemon.events("the server failed to start", "the server is down")


async def test_a_server_in_back_off_is_tried_at_once(site):
    puppet = site.add("a", {"era": "legacy"})
    client = site.start().client("a")
    puppet.become("modern")
    for _ in range(8):
        assert (await client.call()).why == ("start_failed", "not_run")
        await advance(5)
    verdict = await restart(site.daemon, "a")
    assert not verdict.ok and verdict.why.startswith("It still fails to start.")
    assert (await site.status("a"))["health"] == "down"
    puppet.become("legacy")
    assert ended(await restart(site.daemon, "a")) == (0, 0)
    assert (await site.status("a"))["health"] == "idle"
    with trio.fail_after(1):
        assert (await client.call()).report


@pytest.mark.parametrize(
    ("sessions", "script"), [("single", ["gate", "never"]), ("pooled", ["mark", "at never"])]
)
async def test_no_process_starts_beside_a_single_one_or_one_that_is_being_stopped(rig, sessions, script):
    it = rig("--sessions", sessions, stubborn=True)
    async with background(it.call(script)):
        await it.reached("never")
        await settle()
        [old] = it.pids
        async with background(restart(it.daemon)):
            await settle()
            assert int((await it.call()).report["session"]) != old
            assert not alive(old)


async def test_a_handle_and_a_sticky_client_session_end(site):
    site.add("h", {"sessions": "handles"}), site.add("s", {"sessions": "sticky"})
    modern, legacy = site.start().client("h"), await site.legacy_client("s")
    handle = (await modern.send("tools/call", {"name": "open_session"})).result["structuredContent"]
    await legacy.call()
    for name in "hs":
        await restart(site.daemon, name)
    refused = await modern.send("tools/call", {"name": "run", "arguments": handle | {"script": []}})
    assert refused.result["isError"]
    assert (await legacy.call()).status == 404


async def test_new_lists_are_seen_and_subscribers_go_on(site, era, client_era):
    site.add("a", era=era, **having("run", "new"))
    client = await site.start().connect(client_era, "a")
    await client.call(["set_tools", [tool("run")]])
    async with changes(client) as receive:
        assert await names(client) == ["run"]
        await restart(site.daemon, "a")
        assert {(await receive())["method"] for _ in range(2)} >= {TOOLS_CHANGED}
        assert await names(client) == ["run", "new"]
        await advance(2)
        await client.call(["announce", TOOLS_CHANGED, {"after": True}])
        while not (await receive()).get("params", {}).get("after"):
            pass


async def test_a_description_is_not_served_from_before(rig):
    it = rig()
    await (await it.legacy_client()).call()
    await restart(it.daemon)
    asked = len(it.received("initialize"))
    await it.legacy_client()
    assert len(it.received("initialize")) == asked + 1


async def test_only_a_server_can_be_restarted(site):
    site.add("a")
    site.group().start()
    assert (await restart(site.daemon, "b")).why == "There is no server named 'b'. The bridge has: a."
    assert (await restart(site.daemon, "team")).why.endswith("Name one of its servers: a.")


async def test_a_failing_command_gets_a_clean_slate_and_can_fail_again(site, era):
    site.add("a", era=era)
    client = site.start().client("a")
    for _ in range(2):
        for _ in range(3):
            assert (await site.status("a"))["health"] == "idle"
            await client.call(["exit"])
        assert (await site.status("a"))["health"] == "failing"
        assert ended(await restart(site.daemon, "a")) == (0, 0)
        assert (await site.get("/servers/a/healthz")).status_code == 200


async def test_a_failing_url_is_well_after_a_restart_only_if_it_answers(site, era):
    puppet = site.add("a", over="http", era=era)
    client = site.start().client("a")
    await client.call()
    intercept(puppet, "POST", 500)
    for _ in range(3):
        await client.call()
    verdict = await restart(site.daemon, "a")
    assert not verdict.ok and "HTTP 500" in verdict.why
    assert (await site.status("a"))["health"] == "down"
    puppet.http.intercept = lambda request: False
    assert (await restart(site.daemon, "a")).ok
    assert (await site.status("a"))["health"] == "idle"


async def test_a_url_that_has_gone_is_not_called_restarted(site):
    puppet = site.add("a", over="http")
    await site.start().client("a").call()
    puppet.http.close()
    await advance(30)
    assert (await site.status("a"))["health"] == "down"
    assert not (await restart(site.daemon, "a")).ok


async def test_a_command_that_is_missing_is_not_called_restarted(site, tmp_path):
    (program := tmp_path / "program").touch(0o755)
    site.add("a", {"command": str(program)})
    await site.start().status("a")
    program.unlink()
    verdict = await restart(site.daemon, "a")
    assert not verdict.ok and str(program) in verdict.why


async def test_a_mirrors_copy_is_not_counted_as_an_interrupted_call(site):
    tools = {"tools": [{"name": "run", "inputSchema": {}, "annotations": {"readOnlyHint": True}}]}
    _, new = roll_out(site, tools, tools | answering(run=[["gate", "never"]]), percent=0, mirror=True)
    assert (await site.start().client("a").call()).report
    await new.reached("never")
    assert ended(await restart(site.daemon, "a"))[1] == 0
    assert not any(map(alive, new.pids))
