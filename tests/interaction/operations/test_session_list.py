"""What the admin listener says of one server's upstream sessions."""

from bridge.core import limits
from tests.support.clients.modern import elicit
from tests.support.groups import TOKENS
from tests.support.memory.control import restart
from tests.support.observe import fetch
from tests.support.waiting import advance, background, settle


async def listed(daemon, name="default"):
    return (await fetch(f"{daemon.admin}/sessions", params={"server": name})).json()


async def doing(daemon):
    [session] = (await listed(daemon))["sessions"]
    return [session["state"], *((call["state"], call["name"]) for call in session["calls"])]


async def test_a_session_is_followed_through_its_life(rig):
    it = rig("--era", "legacy", at_start=[["gate", "start"]], stubborn=True)
    async with background(it.call(["gate", "never"])):
        await it.reached("start")
        assert await doing(it.daemon) == ["starting"]
        it.open("start")
        await it.reached("never")
        assert await doing(it.daemon) == ["open", ("running", "run")]
    await settle()
    assert await doing(it.daemon) == ["open", ("cancelled", "run")]
    it.open("never")
    await settle()
    assert await doing(it.daemon) == ["open"]
    await it.call(elicit())
    assert await doing(it.daemon) == ["open", ("waiting", "run")]
    async with background(restart(it.daemon)):
        await advance(1)
        assert await doing(it.daemon) == ["retiring", ("waiting", "run")]
        await advance(5)
        assert await doing(it.daemon) == ["stopping"]


async def test_it_names_the_process_and_the_caller_but_no_argument_or_uri(site, era):
    puppet = site.add("a", era=era, on={"resources/read": [["gate", "never"]]})
    client = await site.start(auth=TOKENS).legacy_client("a", "alice-token")
    async with background(client.send("resources/read", {"uri": "file:///private", "name": "private"})):
        await puppet.reached("never")
        await advance(7)
        found = await listed(site.daemon, "a")
    [session] = found["sessions"]
    assert (session["pid"], session["caller"], session["era"]) == (puppet.pids[-1], "alice", era)
    assert (session["calls"][0]["method"], round(session["calls"][0]["seconds"])) == ("resources/read", 7)
    assert "private" not in str(found)


async def test_the_list_is_bounded_and_keeps_the_busy_sessions(rig, monkeypatch):
    monkeypatch.setattr(limits, "LISTED_SESSIONS", 2)
    it = rig()
    for _ in range(3):
        await (client := await it.legacy_client()).call()
    async with background(client.call(["gate", "never"])):
        await it.reached("never")
        found = await listed(it.daemon)
    assert (found["total"], [each["call_count"] for each in found["sessions"]]) == (3, [1, 0])
