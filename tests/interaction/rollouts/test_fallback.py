"""`next.fallback`: a call that next did not run goes to current, and no other call does."""

import pytest

from tests.support.clients.modern import accept, elicit
from tests.support.clients.tasks import offering
from tests.support.rollouts import FAILURE, calls_and_errors, change_next, report_of, roll_out
from tests.support.waiting import advance, background

NEXT = {"percent": 100, "fallback": True}
DOWN = [{"command": "no-such-command"}, {"url": "http://127.0.0.1:1/mcp"}]


@pytest.mark.parametrize("target", DOWN, ids=["command", "url"])
async def test_current_serves_everything_while_next_is_down(site, client_era, era, target):
    old = site.add("a", {"next": target | NEXT}, era=era)
    client = await site.start().connect(client_era, "a")
    assert (await client.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
    page = await client.send("prompts/list")
    assert (await client.send("prompts/list", {"cursor": page.result["nextCursor"]})).result
    assert old.runs == (2 if era == "modern" else 1)  # a modern server is sent the retry
    report = await report_of(site)
    assert report["comparison"]["fallbacks"]["count"] == len(site.daemon.events("fell back to current")) >= 2
    assert [side["real_percent"] for side in report["sides"]] == [100, 0]
    assert (await calls_and_errors(site))["run"] == (1, 0, 1, 1)
    assert (await site.get("/servers/a/healthz")).status_code == 200
    assert (await site.status("a"))["next_health"] == "down"


async def test_without_the_key_the_call_fails(site):
    old = site.add("a", {"next": DOWN[0] | {"percent": 100}})
    assert (await site.start().client("a").call()).why == ("start_failed", "not_run")
    assert old.runs == 0
    assert (await site.get("/servers/a/healthz")).status_code == 503


async def test_a_busy_next_falls_back_and_takes_calls_again_when_it_is_free(site):
    old, new = roll_out(site, **NEXT, max_concurrent_calls=1, max_sessions=1, queue_timeout=1)
    client = site.start().client("a")
    async with background(client.call(["gate", "end"])):
        await new.reached("end")
        assert (await client.call()).report["session"] == str(old.pids[0])
        new.open("end")
        await advance(1)
    assert (await client.call()).report["session"] == str(new.pids[0])


@pytest.mark.parametrize(
    "script",
    [["exit"], ["hang"], ["finish", FAILURE], ["finish", {"error": {"code": -32601, "message": "No"}}]],
)
async def test_a_call_that_may_have_run_is_never_moved(site, client_era, era, script):
    old, new = roll_out(site, next_side={"era": era}, **NEXT, call_timeout=5)
    reply = await (await site.start().connect(client_era, "a")).call(script)
    assert "error" in reply.body or reply.result["isError"]
    assert (old.runs, new.runs) == (0, 1)


async def test_a_retry_is_never_moved(site):
    old, new = roll_out(site, {"era": "modern"}, {"era": "modern", "over": "http"}, **NEXT)
    client = site.start().client("a")
    asked = await client.call(elicit())
    new.http.close()
    assert (await client.answer(asked, accept())).why[0] == "unreachable"
    assert old.runs == 0


@pytest.mark.parametrize("mode", ["sticky", "single", "handles"])
@pytest.mark.parametrize("side", ["current", "next"])
async def test_a_mode_that_keeps_state_rules_it_out(site, mode, side):
    other = mode if mode == "handles" else "pooled"
    modes = (mode, other) if side == "current" else (other, mode)
    site.add("a", {"sessions": modes[0], "next": DOWN[0] | NEXT | {"sessions": modes[1]}})
    assert (await site.start().client("a").send("tools/list")).why == ("start_failed", "not_run")
    [warning] = site.daemon.events("fallback has no effect, since a side keeps state")
    assert warning["server"] == "a"


async def test_a_legacy_client_stays_with_the_session_that_has_its_state(site):
    old, new = roll_out(site, next_side={"over": "http"}, **NEXT)
    site.start()
    used, unused = await site.legacy_client("a"), await site.legacy_client("a")
    await used.call()
    new.http.close()
    assert (await used.call()).why == ("unreachable", "not_run")
    assert (await unused.call()).report["session"] == str(old.pids[0])
    assert old.runs == 1


async def test_a_legacy_client_that_fell_back_keeps_its_session_when_next_returns(site):
    old, new = roll_out(site, next_side={"at_start": [["gate", "start"]]}, **NEXT, start_timeout=1)
    client = await site.start().legacy_client("a")
    first = (await client.call()).report["session"]
    new.open("start")
    await advance(60)
    assert (await site.client("a").call()).report["session"] == str(new.pids[-1])
    await change_next(site, call_timeout=77)
    await client.tell("notifications/roots/list_changed")
    assert (await client.call()).report["session"] == first == str(old.pids[0])
    assert old.received("notifications/roots/list_changed")


async def test_a_legacy_clients_task_is_not_moved(site):
    old = site.add("a", {"next": DOWN[0] | NEXT}, **offering("legacy"))
    client = await site.start().legacy_client("a")
    assert (await client.send("tools/call", {"name": "job", "task": {}})).why == ("start_failed", "not_run")
    assert old.runs == 0


async def test_fallbacks_count_as_nexts_errors_and_so_lead_to_a_rollback(site):
    site.add("a", {"next": DOWN[1] | NEXT | {"max_error_percent": 5}})
    client = site.group().start().client("team")
    for _ in range(25):
        assert (await client.call(name="a__run")).report
    report = await report_of(site)
    assert (report["rollback"]["tool"], report["comparison"]["fallbacks"]["count"]) == ("run", 20)
