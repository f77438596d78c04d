"""What changes, and what goes on undisturbed, when SIGHUP reloads the configuration."""

import itertools

import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.clients.tasks import WITH_TASKS, offering, start, until
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, eventually, gather

TOOLS = "notifications/tools/list_changed"


async def test_swapping_a_legacy_server_for_a_modern_one_under_load_fails_no_call(site):
    old, new = site.add("a", {"interactive": True}), site.puppet(era="modern", over="http")
    site.start()
    modern, legacy = site.client("a"), [await site.legacy_client("a") for _ in range(4)]
    parked = await gather(*(modern.call(elicit()) for _ in range(4)))
    served, numbers = [], itertools.count()

    async def load(client):
        for _ in range(2000):
            answer = accept(str(next(numbers)))
            done = await client.converse(elicit(), answers=[answer])
            assert done.report["answers"] == [answer]
            served.append(done.report["session"])
            if served.count("modern") >= 30:
                break
            await trio.sleep(0.01)  # a call takes no mock time, and the reload needs some

    async with legacy[0].stream(legacy[0].call_request(elicit())) as receive:
        question = await receive()
        with trio.fail_after(60):
            async with trio.open_nursery() as nursery:
                for client in [*legacy[1:], modern, modern, modern]:
                    nursery.start_soon(load, client)
                await eventually(lambda: len(served) >= 30)
                site.config["servers"]["a"] = new.table
                assert (await site.reload())["changed"] == ["a"]
        await legacy[0].respond(question, accept())
        assert "result" in await receive()
    for asked in parked:
        assert int((await modern.answer(asked, accept())).report["session"]) in old.pids
    assert old.runs == len(served) - served.count("modern") + 5
    await eventually(lambda: not any(map(alive, old.pids)))


async def test_an_unchanged_server_keeps_its_sessions_and_listeners_of_a_changed_one_hear_it(site):
    site.add("same")
    site.add("changed")
    site.start(auth={"tokens": {"ada": "t"}})
    same, changed = site.client("same", "t"), site.client("changed", "t")
    session, old = (await same.call()).report["session"], await site.legacy_client("changed", "t")
    async with changed.listen(toolsListChanged=True) as modern_hears, old.stream() as legacy_hears:
        await modern_hears()
        site.config["servers"]["same"]["allow"] = ["ada"]
        site.add("changed", era="modern")
        site.add("added")
        verdict = await site.reload()
        assert (verdict["added"], verdict["changed"], verdict["removed"]) == (["added"], ["changed"], [])
        assert (await modern_hears())["method"] == (await legacy_hears())["method"] == TOOLS
        await changed.call(["announce", TOOLS, {"from": "the new one"}])
        assert (await modern_hears())["params"]["from"] == "the new one"
    assert (await same.call()).report["session"] == session
    assert (await site.client("added", "t").call()).report


async def test_a_removed_server_takes_no_new_call_and_finishes_the_parked_one(site, era):
    removed = site.add("removed", era=era)
    site.add("kept", era=era)
    client = site.start().client("removed")
    asked = await client.call(elicit())
    del site.config["servers"]["removed"]
    assert (await site.reload())["removed"] == ["removed"]
    refused = await client.call()
    assert (refused.status, refused.why) == (503, ("draining", "not_run"))
    assert (await client.answer(asked, accept())).report["answers"] == [accept()]
    await eventually(lambda: not alive(removed.pids[0]))
    assert (await client.call()).status == 404


async def test_a_server_that_is_put_back_before_it_has_left_has_lost_nothing(site, era):
    site.add("a", era=era)
    site.add("b", era=era)
    client = site.start().client("a")
    asked, table = await client.call(elicit()), site.config["servers"].pop("a")
    await site.reload()
    site.config["servers"]["a"] = table
    await site.reload()
    assert (await client.answer(asked, accept())).report["session"] == (await client.call()).report["session"]


async def test_a_modern_servers_retry_goes_back_to_it(site):
    old = site.add("a", era="modern")
    client = site.start().client("a")
    asked = await client.call(elicit())
    new = site.add("a", era="modern")
    await site.reload()
    assert (await client.answer(asked, accept())).report["session"] == str(old.pids[0])
    await eventually(lambda: not alive(old.pids[0]))
    assert (await client.answer(asked, accept())).why == ("interrupted", "unknown")
    assert new.runs == 0


async def test_a_sticky_legacy_client_finishes_its_call_and_then_learns_that_its_state_is_gone(site):
    site.add("a", {"sessions": "sticky"})
    client = await site.start().legacy_client("a")
    async with client.stream(client.call_request(elicit())) as receive:
        question = await receive()
        site.add("a", {"sessions": "sticky"})
        await site.reload()
        assert (await client.call()).status == 404
        await client.respond(question, accept())
        assert "result" in await receive()


async def test_a_single_server_never_runs_beside_its_old_self(site, era):
    puppet = site.add("a", {"sessions": "single"}, era=era)
    client = site.start().client("a")
    asked = await client.call(elicit())
    site.config["servers"]["a"]["env"] = {"NEW": "1"}
    await site.reload()
    async with background(client.call()) as waiting:
        await advance(5)
        assert len(puppet.pids) == 1
        await client.answer(asked, accept())
        await eventually(lambda: waiting)
    assert waiting[0].report["session"] == str(puppet.pids[1])
    assert not alive(puppet.pids[0])


@pytest.mark.parametrize(
    "text",
    ["[servers.a", '[servers.a]\ncomand = "x"', 'tls_cert = "x"\ntls_key = "x"\n[servers.a]\ncommand = "x"'],
)
async def test_a_bad_file_is_refused_and_the_old_one_stays(site, text, era, client_era):
    site.add("a", era=era)
    client = await site.start().connect(client_era, "a")
    session = (await client.call()).report["session"]
    assert (await site.reload(text))["event"] == "refused the new configuration"
    assert (await client.call()).report["session"] == session
    assert (await site.metrics())['reloads_total{outcome="refused"}'] == 1


async def test_a_key_that_needs_a_restart_is_named(site):
    site.add("a")
    site.start().config["listen"] = "127.0.0.1:1"
    await site.reload()
    assert site.daemon.events("these keys take effect only at a restart")[0]["keys"] == ["listen"]


async def test_a_servers_own_task_is_followed_through_a_reload_and_its_undoing(site, era):
    puppet = site.add("a", **offering(era))
    site.start()
    client = site.client("a", capabilities=WITH_TASKS) if era == "modern" else await site.legacy_client("a")
    task = await start(client, ["gate", "end"], task={})
    for env in {"NEW": "1"}, {}:
        site.config["servers"]["a"]["env"] = env
        await site.reload()
        assert (await client.call()).report["session"] != str(puppet.pids[0])
        await until(client, task, status="working")
    await client.send("tasks/cancel", {"taskId": task["taskId"]})
    await eventually(lambda: not alive(puppet.pids[0]))


async def test_the_old_server_stays_for_just_the_rounds_that_are_still_open(site):
    old = site.add("a", era="modern")
    client, legacy = site.start().client("a"), await site.legacy_client("a")
    waiting, repeated = await client.call(elicit()), await client.call(elicit())
    for _ in range(2):
        await client.answer(repeated, accept())
    assert (await legacy.converse(elicit(), answers=[{"code": -1, "message": "No"}])).error
    site.add("a", era="modern")
    await site.reload()
    await advance(5)
    assert (await client.answer(waiting, accept())).report
    await eventually(lambda: not alive(old.pids[0]))


async def test_a_directory_that_cannot_be_looked_at_spoils_only_its_own_server(site):
    site.add("a")
    site.start()
    site.add("b", {"cwd": "/" + "x" * 300})
    site.add("c", {"roots": ["/" + "x" * 300]})
    assert (await site.reload())["added"] == ["b", "c"]
    assert (await site.client("b").call()).why == ("start_failed", "not_run")
    assert (await site.client("a").call()).report


async def test_a_call_finishes_on_the_new_server_though_its_client_session_lost_the_old_ones_state(site):
    """The old server was still starting at the reload, so it is lost only while the new one starts."""
    old = site.add("a", {"sessions": "sticky", "idle_timeout": 3}, on={"initialize": [["gate", "start"]]})
    new = site.puppet(on={"initialize": [["gate", "start"]]})
    site.start()
    async with background(site.legacy_client("a")) as clients:
        await old.reached("start")
        site.config["servers"]["a"] |= new.table
        await site.reload()
        old.open("start")
        [client] = await eventually(lambda: clients)
    async with background(client.call(["sleep", 5])) as replies:
        await new.reached("start")
        await eventually(lambda: not alive(old.pids[0]))
        new.open("start")
        assert (await eventually(lambda: replies))[0].report["session"] == str(new.pids[0])
    assert (await client.call()).status == 404
    await advance(1)
    assert not alive(new.pids[0])
