"""Who keeps a session at `max_sessions`, and who makes room."""

from contextlib import AsyncExitStack

import pytest

from tests.support.clients.modern import Client, accept, elicit
from tests.support.clients.sse import sse_client
from tests.support.observe import state_losses
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, eventually

BUSY = ("busy", "not_run")


async def session_of(client):
    return (await client.call()).report["session"]


async def test_the_33rd_connected_client_waits_and_the_others_keep_their_state(rig):
    it = rig("--era", "legacy")
    async with AsyncExitStack() as streams:
        sessions = {}
        for _ in range(32):
            client = await it.legacy_client()
            await streams.enter_async_context(client.stream())
            sessions[client] = await session_of(client)
        newcomer = await it.legacy_client()
        assert (await newcomer.call()).why == BUSY
        assert {client: await session_of(client) for client in sessions} == sessions
        async with background(newcomer.call()) as replies:
            await it.until(queued=1)
            await client.delete()
            assert (await eventually(lambda: replies))[0].report
    assert await state_losses(it.daemon) == {}


@pytest.mark.parametrize("channel", ["GET", "HTTP+SSE"])
async def test_a_connected_client_makes_room_after_five_minutes_without_a_call(rig, over, channel):
    it = rig("--max-sessions", 1, "--queue-timeout", 5, over=over)
    async with AsyncExitStack() as streams:
        if channel == "GET":
            await streams.enter_async_context((client := await it.legacy_client()).stream())
        else:
            client = await streams.enter_async_context(sse_client(it.daemon.url))
        await client.call()
        await advance(290)
        assert (await it.call()).why == BUSY
        await advance(10)
        assert (await it.call()).report
        assert await state_losses(it.daemon) == {"reclaimed": 1}
    assert it.daemon.events("a session's state was lost")[0]["level"] == "warning"


async def test_a_session_that_nobody_will_miss_goes_before_an_older_one_with_state(rig):
    it = rig("--max-sessions", 2, "--era", "legacy")
    worker, browser = await it.legacy_client(), await it.legacy_client()
    async with worker.stream(), browser.stream():
        session = await session_of(worker)
        await advance(400)
        await browser.send("prompts/list")
        assert (await it.call()).report
        assert await session_of(worker) == session
    assert await state_losses(it.daemon) == {}


async def test_a_listening_client_keeps_its_modern_process(site, client_era):
    site.add("a", {"max_sessions": 1}, era="modern")
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    ada = await site.connect(client_era, "a", "ada")
    async with ada.stream() if client_era == "legacy" else ada.listen(toolsListChanged=True):
        session = await session_of(ada)
        assert (await site.client("a", "bob").call()).why == BUSY
        assert await session_of(ada) == session


@pytest.mark.parametrize("mode", ["sticky", "handles"])
async def test_clients_that_have_come_and_gone_make_room_and_their_ids_get_404(rig, over, mode):
    it = rig("--sessions", mode, "--max-sessions", 3, over=over)
    gone = []
    for _ in range(3):
        gone.append(await it.legacy_client())
        await gone[-1].call()
        await advance(1)
    async with background((await it.legacy_client()).call()) as replies:
        await advance(6)
        assert replies == []
        await advance(2)
        assert replies[0].report
    assert [(await client.call()).status for client in gone] == [404, 200, 200]
    assert await state_losses(it.daemon) == {"reclaimed": 1}


@pytest.mark.parametrize("first", ["has gone", "has gone from its stream", "listens", "pings", "is modern"])
async def test_a_modern_process_makes_room_when_its_legacy_clients_have_gone(site, first):
    site.add("a", {"sessions": "sticky", "max_sessions": 1}, era="modern")
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    ada = await site.connect("modern" if first == "is modern" else "legacy", "a", "ada")
    await ada.call()
    await (await site.connect("legacy", "a", "ada")).call()
    async with AsyncExitStack() as streams:
        if first in ("listens", "has gone from its stream"):
            await streams.enter_async_context(ada.stream())
        if "gone" in first:
            await streams.aclose()
        async with background(site.client("a", "bob").call()) as replies:
            for _ in range(4):
                await advance(8)
                if first == "pings":
                    await ada.send("ping")
    assert replies[0].report if "gone" in first else replies[0].why == BUSY
    assert await state_losses(site.daemon) == ({"reclaimed": 1} if "gone" in first else {})


async def test_a_sticky_client_with_an_open_stream_never_makes_room(rig):
    it = rig("--sessions", "sticky", "--max-sessions", 1)
    client = await it.legacy_client()
    async with client.stream():
        session = await session_of(client)
        await advance(600)
        assert (await it.call()).why == BUSY
        assert await session_of(client) == session


async def test_nor_does_one_that_pings(rig):
    it = rig("--sessions", "sticky", "--max-sessions", 1)
    client = await it.legacy_client()
    await client.call()
    async with background(it.call()) as replies:
        for _ in range(4):
            await advance(8)
            await client.send("ping")
    assert replies[0].why == BUSY


async def test_a_modern_command_with_a_form_open_counts_as_parked(site, client_era):
    puppet = site.add("a", {"max_sessions": 1}, era="modern")
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    ada, bob = await site.connect(client_era, "a", "ada"), site.client("a", "bob")
    async with ada.asked_call(elicit()) as asked:
        assert (await bob.call()).why == BUSY
        assert (await asked.answer(accept())).report["session"] == str(puppet.pids[0])
    assert (await bob.call()).report["session"] == str(puppet.pids[1])


async def test_like_any_parked_call_it_makes_room_after_a_minute(site):
    site.add("a", {"max_sessions": 1}, era="modern")
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    await site.client("a", "ada").call(elicit())
    await advance(61)
    assert (await site.client("a", "bob").call()).report
    assert site.daemon.events("reclaimed a session at max_sessions")[0]["parked"]
    assert await state_losses(site.daemon) == {"reclaimed": 1}


async def test_and_it_is_not_idle_until_answer_timeout(rig):
    it = rig("--idle-timeout", 10, "--answer-timeout", 100, era="modern")
    await Client(it.daemon.url).call(elicit())
    await advance(99)
    assert alive(it.pids[0])
    await advance(2)
    assert not alive(it.pids[0])
