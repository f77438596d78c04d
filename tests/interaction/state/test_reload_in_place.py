"""A reload replaces a server only when how it is reached or shared has changed."""

import pytest

from tests.support.clients.modern import accept, elicit
from tests.support.observe import state_losses
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, eventually

IN_PLACE = {
    "start_timeout": 61,
    "queue_timeout": 31,
    "call_timeout": 601,
    "answer_timeout": 601,
    "idle_timeout": 901,
    "list_ttl": 0,
    "max_sessions": 5,
    "max_concurrent_calls": 5,
    "max_message_bytes": 1_000_000,
    "header_params": {"run": {"region": "Region"}},
}
TOOL = {"name": "run", "inputSchema": {"type": "object", "properties": {"region": {"type": "string"}}}}


async def change(site, **keys):
    site.config["servers"]["a"] |= keys
    assert (await site.reload())["changed"] == ["a"]


async def session_of(client):
    return (await client.call()).report["session"]


@pytest.mark.parametrize("mode", ["pooled", "sticky", "single"])
async def test_sessions_last_through_a_change_to_each_key_that_applies_in_place(site, era, client_era, mode):
    site.add("a", {"sessions": mode}, era=era)
    client = await site.start().connect(client_era, "a")
    session = await session_of(client)
    for key, value in IN_PLACE.items():
        await change(site, **{key: value})
        assert await session_of(client) == session, key
    assert (await site.reload())["changed"] == []
    assert await state_losses(site.daemon) == {}


@pytest.mark.parametrize(
    "keys",
    [
        {"env": {"NEW": "1"}},
        {"cwd": "/"},
        {"era": "legacy"},
        {"revision": "2025-06-18"},
        {"sessions": "sticky"},
        {"interactive": False},
        {"isolate_callers": False},
        {"roots": "client"},
    ],
    ids=lambda keys: next(iter(keys)),
)
async def test_a_change_to_how_it_is_reached_or_shared_replaces_it(site, keys):
    puppet = site.add("a")
    client = site.start().client("a")
    await client.call()
    await change(site, **keys)
    assert await session_of(client) == str(puppet.pids[1])
    await eventually(lambda: not alive(puppet.pids[0]))


async def test_the_order_of_a_tables_keys_is_no_change(site):
    site.add("a", {"env": {"A": "1", "B": "2"}})
    client = site.start().client("a")
    session = await session_of(client)
    site.config["servers"]["a"]["env"] = {"B": "2", "A": "1"}
    await site.reload()
    assert await session_of(client) == session


async def test_a_handle_lasts_even_when_its_argument_is_renamed_and_listeners_hear_of_that(site, era):
    puppet = site.add("a", {"sessions": "handles"}, era=era)
    client = site.start().client("a")
    handle = (await client.call(name="open_session")).result["structuredContent"]["session"]
    async with client.listen(toolsListChanged=True) as hears:
        await hears()
        await change(site, idle_timeout=1800, handle_names={"argument": "tab"})
        assert (await hears())["method"] == "notifications/tools/list_changed"
    used = await client.send("tools/call", {"name": "run", "arguments": {"tab": handle}})
    assert used.report["session"] == str(puppet.pids[0])
    assert "30 minutes" in (await client.send("tools/list")).text


async def test_new_timeouts_apply_to_an_open_session(site, era, client_era):
    puppet = site.add("a", era=era)
    client = await site.start().connect(client_era, "a")
    await client.call()
    await change(site, call_timeout=5)
    assert (await client.call(["sleep", 6])).why == ("timeout", "unknown")
    await advance(30)
    assert alive(puppet.pids[0])
    await change(site, idle_timeout=20)
    await eventually(lambda: not alive(puppet.pids[0]))


async def test_new_list_settings_apply_to_an_open_session(site):
    puppet = site.add("a", tools=[TOOL])
    client = site.start().client("a")
    call = {"name": "run", "arguments": {"region": "eu"}}
    assert (await client.send("tools/list")).result["ttlMs"] == 30_000
    assert (await client.send("tools/call", call)).report
    await change(site, list_ttl=5, header_params=IN_PLACE["header_params"])
    assert (await client.send("tools/call", call)).status == 400  # for want of the header
    listed = await client.send("tools/list")
    assert (listed.result["ttlMs"], "x-mcp-header" in listed.text) == (5000, True)
    assert len(puppet.pids) == 1


@pytest.mark.parametrize(("mode", "key"), [("pooled", "max_sessions"), ("single", "max_concurrent_calls")])
async def test_a_higher_limit_lets_a_waiting_call_in(site, mode, key):
    puppet = site.add("a", {"sessions": mode, key: 1})
    site.start()
    async with background(site.client("a", capabilities={}).call(["gate", "never"])):
        await puppet.reached("never")
        async with background(site.client("a").call()) as replies:
            await site.until("a", queued=1)
            await change(site, **{key: 2})
            assert (await eventually(lambda: replies))[0].report


@pytest.mark.parametrize("where", [{}, {"over": "http"}, {"over": "http", "sse": True}], ids=str)
async def test_a_new_size_limit_applies_to_an_open_session(site, where):
    puppet = site.add("a", {"max_message_bytes": 10_000}, **where)
    client = site.start().client("a")
    for limit in 100_000, 10_000:
        await client.call()
        await change(site, max_message_bytes=limit)
        reply = await client.call(["big", 50_000, False])
        assert reply.result if limit > 50_000 else reply.why == ("too_large", "unknown")
    assert len(puppet.received("initialize")) == 1


async def test_a_rollouts_open_rounds_and_both_its_sides_last_through_it(site):
    current, upcoming = site.add("a", era="modern"), site.puppet(era="modern")
    site.config["servers"]["a"]["next"] = upcoming.table | {"callers": ["bob"]}
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    clients = {site.client("a", "ada"): current, site.client("a", "bob"): upcoming}
    rounds = {client: await client.call(elicit()) for client in clients}
    await change(site, call_timeout=60)
    for client, puppet in clients.items():
        assert (await client.answer(rounds[client], accept())).report["session"] == str(puppet.pids[0])
        assert await session_of(client) == str(*puppet.pids)


async def test_a_round_of_a_rollout_outlasts_a_restart_with_another_timeout(site, tmp_path):
    site.add("a", era="modern", over="http")
    site.config["servers"]["a"]["next"] = site.puppet(era="modern", over="http").table
    asked = await site.start(state_dir=str(tmp_path / "state")).client("a").call(elicit())
    await site.daemon.stop()
    site.config["servers"]["a"]["call_timeout"] = 60
    assert (await site.start().client("a").answer(asked, accept())).report["answers"] == [accept()]
