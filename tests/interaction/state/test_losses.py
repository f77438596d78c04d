"""A loss of state is logged, counted and told to the client, and a client's pings prevent one."""

import pytest

from tests.support.clients.sse import sse_client
from tests.support.observe import state_losses
from tests.support.waiting import advance, gather, settle


async def test_an_idle_session_that_had_run_a_call_is_a_loss(rig, era, client_era):
    it = rig("--idle-timeout", 60, era=era)
    await (await it.connect(client_era)).call()
    await advance(80)
    assert await state_losses(it.daemon) == {"idle": 1}


async def test_a_crash_is_a_loss(rig, era, client_era):
    it = rig(era=era)
    client = await it.connect(client_era)
    await client.call()
    await client.call(["exit"])
    assert await state_losses(it.daemon) == {"crash": 1}


async def test_a_session_that_the_server_forgot_is_a_loss(rig, client_era):
    it = rig(over="http")
    client = await it.connect(client_era)
    await client.call()
    it.http.forget()
    assert (await client.call()).report
    assert await state_losses(it.daemon) == {"forgotten": 1}


async def test_a_replaced_server_is_a_loss(site, era, client_era):
    site.add("a", era=era)
    await (await site.start().connect(client_era, "a")).call()
    site.config["servers"]["a"]["env"] = {"NEW": "1"}
    await site.reload()
    await advance(1)
    assert await state_losses(site.daemon) == {"reload": 1}


async def test_nothing_is_lost_with_a_session_that_only_listed_or_that_its_client_ended(rig):
    it = rig("--idle-timeout", 60)
    await it.send("tools/list")
    client = await it.legacy_client()
    await client.call()
    await client.delete()
    await advance(80)
    assert (await it.status())["sessions"] == 0
    assert await state_losses(it.daemon) == {}


async def test_nor_with_a_modern_server_at_a_url(rig, client_era):
    it = rig("--idle-timeout", 60, era="modern", over="http")
    await (await it.connect(client_era)).call()
    await advance(80)
    assert await state_losses(it.daemon) == {}


async def test_nor_with_a_legacy_server_that_gives_no_session_id(rig, client_era):
    it = rig("--idle-timeout", 60, over="http")

    def hide_session(request):
        begin = request.begin
        request.begin = lambda status, headers: begin(status, headers | {"mcp-session-id": ""})
        request.headers["mcp-session-id"] = next(reversed(it.http.sessions), "")

    it.http.intercept = hide_session
    client = await it.connect(client_era)
    await client.call()
    await advance(80)
    assert "stateLost" not in (await client.call()).text
    assert (it.runs, await state_losses(it.daemon)) == (2, {})


@pytest.mark.parametrize("cause", ["idle", "forgotten"])
async def test_on_a_channel_the_next_call_of_a_sticky_client_fails_once(rig, cause):
    it = rig("--sessions", "sticky", "--idle-timeout", 60, over="http")
    async with sse_client(it.daemon.url) as client:
        before = (await client.call()).report["session"]
        await advance(61) if cause == "idle" else it.http.forget()
        assert (await client.call()).why == ("expired", "not_run")
        assert (await client.call()).report["session"] != before
        assert it.runs == 2
        assert await state_losses(it.daemon) == {cause: 1}


async def test_but_not_if_it_had_no_state_or_has_been_told_of_the_crash(rig):
    it = rig("--sessions", "sticky", "--idle-timeout", 60)
    async with sse_client(it.daemon.url) as client:
        await advance(61)
        assert (await client.call()).report
        assert (await client.call(["exit"])).why == ("server_exited", "unknown")
        assert (await client.call()).report


async def test_nor_if_a_call_that_was_waiting_has_been_told(site):
    site.add("a", {"sessions": "sticky", "max_concurrent_calls": 1})
    async with sse_client(site.start().url("a")) as client:
        await client.submit(client.call_request(["gate", "never"]))
        await settle()
        await client.submit(client.call_request())
        await site.until("a", queued=1)
        site.add("a", {"sessions": "sticky"})
        await site.reload()
        while "id" not in (message := await client.receive()):
            pass
        assert message["error"]["data"]["reason"] == "expired"
        assert (await client.call()).report


@pytest.mark.parametrize("mode", ["pooled", "sticky", "single"])
async def test_pings_keep_the_session_alive_in_the_bridge_and_in_the_server(rig, over, mode):
    it = rig("--sessions", mode, "--idle-timeout", 60, over=over)
    client = await it.legacy_client()
    session = (await client.call()).report["session"]
    for _ in range(4):
        await advance(50)
        assert (await client.send("ping")).result == {}
    assert (await client.call()).report["session"] == session
    assert [ping["session"] for ping in it.received("ping")] == [session] * 4


async def test_they_keep_a_modern_servers_process_too(rig):
    it = rig("--idle-timeout", 60, era="modern")
    client = await it.legacy_client()
    session = (await client.call()).report["session"]
    for _ in range(4):
        await advance(50)
        await client.send("ping")
    assert (await client.call()).report["session"] == session


async def test_a_ping_waits_for_no_server_and_a_flood_of_them_is_not_passed_on(rig):
    it = rig(on={"ping": [["hang"]]})
    client = await it.legacy_client()
    assert [reply.result for reply in await gather(*(client.send("ping") for _ in range(20)))] == [{}] * 20
    await advance(60)
    assert len(it.received("ping")) == 2


async def test_a_ping_starts_no_session(rig):
    it = rig("--idle-timeout", 60)
    client = await it.legacy_client()
    await advance(80)
    assert (await client.send("ping")).result == {}
    await settle()
    assert len(it.pids) == 1
