"""Real signals that reload, drain and restart a bridge. The details are in interaction/operations/."""

import trio

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import accept, elicit
from tests.support.real.daemon import alive
from tests.support.waiting import eventually


async def test_sighup_swaps_a_server_and_the_old_one_finishes_its_parked_call(site):
    old = site.add("a")
    client = site.start().client("a")
    asked = await client.call(elicit())
    new = site.add("a", era="modern")
    assert (await site.reload())["changed"] == ["a"]
    assert [int((await client.call()).report["session"])] == new.pids
    assert [int((await client.answer(asked, accept())).report["session"])] == old.pids
    await eventually(lambda: not alive(old.pids[0]))


async def test_sigterm_closes_the_connections_of_new_calls_and_finishes_a_parked_one(site):
    puppet = site.add("a")
    site.start(drain_timeout=600)
    client, legacy, newcomer = site.client("a"), await site.legacy_client("a"), LegacyClient(site.url("a"))
    parked = await client.call(elicit())
    await site.drain()
    for refused in await client.call(), await legacy.call(), await newcomer.post(newcomer.greeting()):
        assert (refused.status, refused.why) == (503, ("draining", "not_run"))
        assert (refused.body["id"], refused.headers["connection"]) == (refused.request["id"], "close")
    assert (await client.answer(parked, accept())).report["answers"] == [accept()]
    assert await site.exited() == 0
    assert not any(map(alive, puppet.pids))


async def test_a_new_process_honours_what_the_last_left_in_the_state_directory(rig, serve, tmp_path):
    flags = "--state-dir", tmp_path / "state"
    it = rig(*flags)
    kept, deleted, parked = await it.legacy_client(), await it.legacy_client(), await it.call(elicit())
    await deleted.delete()
    assert it.daemon.stop() == 0
    it.attach(serve(*flags, *it.target))
    kept.url = deleted.url = it.daemon.url
    assert [(await client.call()).status for client in (kept, deleted)] == [200, 404]
    assert (await it.answer(parked, accept())).why == ("interrupted", "unknown")


async def test_a_drain_waits_for_a_slow_reader(site):
    site.add("a")
    client = site.start(drain_timeout=600).client("a")
    async with client.open(client.call_request(["big", 20_000_000, False])) as response:
        await site.drain()
        await trio.sleep(3)  # this is the slowness, not a wait for the bridge
        assert len(await response.aread()) > 20_000_000
    assert await site.exited() == 0
