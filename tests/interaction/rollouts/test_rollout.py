"""How `[servers.NAME.next]` shares calls between two versions of a server."""

import trio

from tests.support.clients.modern import accept, elicit
from tests.support.clients.tasks import WITH_TASKS, offering, start, until
from tests.support.real.daemon import alive
from tests.support.waiting import eventually

TOOLS = "notifications/tools/list_changed"
CALLERS = [f"user{number}" for number in range(30)]


def roll_out(site, keys=(), **options):
    """Two servers that tell themselves apart by the shape of their sessions' names."""
    old, new = site.add("a", keys, over="http", **options), site.puppet(**options)
    site.config["servers"]["a"]["next"] = new.table | {"percent": 50}
    return old, new


async def share(site, **keys):
    site.config["servers"]["a"]["next"] |= keys
    assert (await site.reload())["changed"] == ["a"]


async def on_next(client):
    return (await client.call()).report["session"].isdecimal()


async def test_a_caller_keeps_its_side_and_a_larger_share_only_adds_callers(site, era):
    roll_out(site, {"isolate_callers": False}, era=era)
    site.start(auth={"tokens": {name: name for name in CALLERS}})

    async def moved():
        return {name for name in CALLERS if await on_next(site.client("a", name))}

    half = await moved()
    assert 5 < len(half) < 25
    assert await moved() == half
    await share(site, percent=80)
    assert half < await moved()
    await share(site, percent=0, callers=["user3"])
    assert await moved() == {"user3"}
    metrics = await site.metrics()
    series = 'calls_total{{client_era="modern",method="tools/call",outcome="ok",server="a",side="{}"}}'
    assert metrics[series.format("current")] + metrics[series.format("next")] == 120


async def test_anonymous_modern_calls_go_one_by_one_and_a_legacy_session_stays_put(site, era):
    roll_out(site, era=era)
    client, old = site.start().client("a"), await site.legacy_client("a")
    assert {await on_next(client) for _ in range(40)} == {True, False}
    assert len({await on_next(old) for _ in range(10)}) == 1


async def test_a_retry_task_and_cursor_stay_with_the_side_that_issued_them(site, era):
    old, new = roll_out(site, **offering(era))
    client = site.start().client("a", capabilities=WITH_TASKS)
    await share(site, percent=100)
    asked, task, page = (
        await client.call(elicit()),
        await start(client, ["gate", "end"]),
        await client.send("prompts/list"),
    )
    await share(site, percent=0)
    assert (await client.answer(asked, accept())).report["session"].isdecimal()
    new.open("end")
    await until(client, task, status="completed")
    await client.send("prompts/list", {"cursor": page.result["nextCursor"]})
    assert (
        new.received("prompts/list")[-1]["params"]["cursor"] == f"after-{page.result['prompts'][0]['name']}"
    )
    assert old.journal == []

    del site.config["servers"]["a"]["next"]
    await site.reload()
    await eventually(lambda: not any(map(alive, new.pids)))
    assert (await client.send("prompts/list", {"cursor": page.result["nextCursor"]})).why == (
        "invalid_state",
        "not_run",
    )


async def test_a_handle_stays_with_its_side(site, era):
    roll_out(site, {"sessions": "handles"}, era=era)
    client = site.start().client("a")
    await share(site, percent=100)
    handle = (await client.send("tools/call", {"name": "open_session"})).result["structuredContent"]
    await share(site, percent=0)
    assert (
        (await client.send("tools/call", {"name": "run", "arguments": handle})).report["session"].isdecimal()
    )


async def test_a_listener_moves_with_its_share_and_promoting_next_keeps_its_sessions(site, era):
    _, new = roll_out(site, era=era)
    site.config["servers"]["a"]["next"]["percent"] = 0
    client = site.start().client("a")
    async with client.listen(toolsListChanged=True) as receive:
        await receive()
        await share(site, percent=100)
        assert (await receive())["method"] == TOOLS
        session = (await client.call()).report["session"]
        site.config["servers"]["a"] = new.table
        await site.reload()
        assert (await client.call(["announce", TOOLS, {"n": 1}])).report["session"] == session
        assert (await receive())["params"]["n"] == 1


async def test_a_rollback_does_not_hold_up_a_single_server_or_hand_it_the_other_sides_cursor(site):
    puppet = site.add("a", {"sessions": "single", "queue_timeout": 1})
    site.config["servers"]["a"]["next"] = puppet.table | {"env": {"V": "2"}, "percent": 100}
    client = site.start().client("a")
    asked, page = await client.call(elicit()), await client.send("prompts/list")
    del site.config["servers"]["a"]["next"]
    await site.reload()
    assert (await client.call()).report
    await client.answer(asked, accept())
    await eventually(lambda: not alive(puppet.pids[0]))
    assert (await client.send("prompts/list", {"cursor": page.result["nextCursor"]})).why[
        0
    ] == "invalid_state"


async def test_a_side_cannot_be_the_bridges_own_route_for_that_server(site):
    site.add("a")
    site.start()
    site.config["servers"]["a"]["next"] = {"url": site.url("a").replace("127.0.0.1", "localhost")}
    assert "the bridge's own address" in (await site.reload())["why"]


async def test_a_subscriber_follows_a_rollout_while_its_old_server_hangs_in_starting(site):
    old, new = (
        site.add("a", {"era": "legacy"}, on={"initialize": [["gate", "start"]]}),
        site.puppet(era="modern"),
    )
    old.open("start")
    client = site.start().client("a")
    async with client.listen(toolsListChanged=True) as receive:
        await receive()
        (old.home / "start").unlink()
        await client.call(["exit"])
        await old.reached("start", 2)
        site.config["servers"]["a"]["next"] = new.table | {"percent": 100}
        await site.reload()
        with trio.fail_after(1):  # on the mock clock; the old server has 60 s to start
            assert (await receive())["method"] == TOOLS
        assert new.received("subscriptions/listen")
