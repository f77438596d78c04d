"""A client whose calls go on after a loss of state is told so, once, with its next result."""

import pytest

from tests.support.clients.modern import META, accept, elicit
from tests.support.clients.sse import sse_client
from tests.support.waiting import advance


def notice(reply):
    return reply.result.get("_meta", {}).get("mcp-bridge/stateLost")


async def test_the_next_result_names_the_cause(rig, era, client_era):
    it = rig("--idle-timeout", 60, era=era)
    client = await it.connect(client_era)
    assert notice(await client.call()) is None
    await advance(80)
    assert notice(await client.send("tools/list")) is None
    assert notice(await (await it.connect(client_era, name="newcomer")).call()) is None
    told = await client.call(meta={META + "logLevel": "info"} if client_era == "modern" else None)
    assert (notice(told), told.report["session"]) == ("idle", str(it.pids[-1 if era == "modern" else 1]))
    assert [(note["params"]["level"], note["params"]["logger"]) for note in told.notes] == [
        ("warning", "mcp-bridge")
    ]
    assert notice(await client.call()) is None


async def test_each_client_of_a_shared_session_is_told_unless_an_error_told_it(rig, client_era):
    it = rig("--sessions", "single")
    clients = [await it.connect(client_era, name=name) for name in "abc"]
    for client in clients:
        await client.call()
    assert (await clients[0].call(["exit"])).why == ("server_exited", "unknown")
    assert [notice(await client.call()) for client in clients] == [None, "crash", "crash"]


async def test_a_client_on_a_channel_is_told_too(rig):
    it = rig(over="http")
    async with sse_client(it.daemon.url) as client:
        await client.call()
        it.http.forget()
        assert notice(await client.call()) == "forgotten"


async def test_the_notice_outlasts_a_reload_an_error_and_a_question(site, era, client_era):
    site.add("a", era=era)
    client = await site.start().connect(client_era, "a")
    await client.call()
    site.add("a", era=era)
    await site.reload()
    await advance(1)
    assert (await client.call(["finish", {"error": {"code": -1, "message": "No"}}])).error["code"] == -1
    assert notice(await client.converse(elicit(), answers=[accept()])) == "reload"


@pytest.mark.parametrize(
    "why", ["the server has no logging", "the level is higher", "a modern client did not ask"]
)
async def test_no_log_message_goes_where_none_may(rig, why):
    it = rig("--idle-timeout", 60, **({"capabilities": {"tools": {}}} if "server" in why else {}))
    client = await it.connect("modern" if "modern" in why else "legacy")
    await client.call()
    await advance(80)
    if "level" in why:
        await client.send("logging/setLevel", {"level": "error"})
    told = await client.call(["finish", {"result": {"content": [], "_meta": {"own": 1}}}])
    assert (notice(told), told.result["_meta"]["own"], told.notes) == ("idle", 1, [])
