"""A server that has hung is replaced, and one that is only slow is not."""

from contextlib import AsyncExitStack

import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.observe import state_losses
from tests.support.puppet.sessions import Session
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, eventually, gather

DEADLOCK = ["go_deaf"]
TIMEOUT = {"call_timeout": 60}
PINGS = {"legacy": "ping", "modern": "server/discover"}
MB = 1_000_000


@pytest.fixture
def one_at_a_time(monkeypatch):
    """Make the puppet a server that takes no request, not even a ping, until it has replied to the last."""
    serve, locks = Session.serve, {}

    async def in_order(session, request):
        async with locks.setdefault(session, trio.StrictFIFOLock()):
            await serve(session, request)

    monkeypatch.setattr(Session, "serve", in_order)


def replacements(site):
    return site.daemon.events("replaced a session that had hung")


@pytest.mark.parametrize("mode", ["pooled", "sticky", "single"])
async def test_a_deadlocked_process_is_replaced_after_a_timeout_and_a_ping(site, era, client_era, mode):
    puppet = site.add("a", TIMEOUT | {"sessions": mode, "interactive": False}, era=era)
    client = await site.start().connect(client_era, "a")
    await client.call()
    assert (await client.call(DEADLOCK)).why == ("timeout", "unknown")
    await advance(4)
    assert alive(puppet.pids[0])
    await advance(2)
    await eventually(lambda: not alive(puppet.pids[0]))
    assert (await (await site.connect(client_era, "a")).call()).report["session"] == str(puppet.pids[-1])
    assert await state_losses(site.daemon) == {"hung": 1}
    metrics = await site.metrics()
    assert [metrics[f'{name}_total{{server="a"}}'] for name in ("hung_sessions", "restarts")] == [1, 1]


async def test_a_deadlocked_handle_is_closed_and_other_handles_go_on(site, era):
    puppet = site.add("a", TIMEOUT | {"sessions": "handles"}, era=era)
    client = site.start().client("a")

    def call(handle, *script):
        return client.send("tools/call", {"name": "run", "arguments": handle | {"script": script}})

    hung, other = [(await client.call(name="open_session")).result["structuredContent"] for _ in range(2)]
    pid = int((await call(hung)).report["session"])
    assert (await call(hung, DEADLOCK)).why == ("timeout", "unknown")
    assert (await call(hung)).result["isError"]
    await eventually(lambda: not alive(pid))
    assert (await call(other)).report
    assert puppet.runs == 3


async def test_a_call_that_comes_during_the_ping_runs_once_on_the_new_process_and_is_told(site, era):
    puppet = site.add("a", TIMEOUT | {"sessions": "single", "interactive": False}, era=era)
    client = site.start().client("a")
    await client.call()
    await client.call(DEADLOCK)
    reply = await client.call(name="next")
    assert (reply.report["session"], reply.result["_meta"]["mcp-bridge/stateLost"]) == (
        str(puppet.pids[1]),
        "hung",
    )
    assert [run["params"]["name"] for run in puppet.received("tools/call")].count("next") == 1


async def test_so_it_does_if_the_server_replied_to_something_just_after_the_fatal_call_began(site):
    puppet = site.add("a", TIMEOUT | {"sessions": "single", "interactive": False})
    client = site.start().client("a")
    await gather(client.call(["sleep", 1]), client.call(["sleep", 2], DEADLOCK))
    assert (await client.call()).report["session"] == str(puppet.pids[1])


async def test_a_legacy_clients_call_does_not_go_on_without_its_sticky_state(site):
    puppet = site.add("a", TIMEOUT | {"sessions": "sticky"})
    client = await site.start().legacy_client("a")
    await client.call(DEADLOCK)
    assert (await client.call()).why[1] == "not_run"
    assert (await client.call()).status == 404
    assert puppet.runs == 1


async def test_calls_that_wait_for_their_turn_on_a_deadlocked_process_are_answered(site):
    puppet = site.add("a", TIMEOUT | {"sessions": "single", "lease": "turn"})
    client = site.start().client("a")
    asked = await client.call(elicit())
    await client.call(DEADLOCK)
    await advance(6)
    assert (await client.answer(asked, accept())).why == ("interrupted", "unknown")
    assert (await client.call()).report["session"] == str(puppet.pids[1])


async def test_a_process_that_answers_its_ping_is_kept(site, era, client_era):
    puppet = site.add("a", TIMEOUT | {"sessions": "single"}, era=era)
    client = await site.start().connect(client_era, "a")
    await client.call()
    before = len(puppet.received(PINGS[era]))
    assert (await client.call(["hang"])).why == ("timeout", "unknown")
    await advance(100)
    assert len(puppet.received(PINGS[era])) == before + 1
    assert (await client.call()).report["session"] == str(*puppet.pids)


async def test_an_error_is_an_answer_to_the_ping_too(site):
    refusal = ["finish", {"error": {"code": -32601, "message": "Method not found"}}]
    puppet = site.add("a", TIMEOUT | {"sessions": "single"}, on={"ping": [refusal]})
    client = site.start().client("a")
    await client.call(["hang"])
    await advance(100)
    assert (await client.call()).report["session"] == str(*puppet.pids)


async def test_a_slow_synchronous_tool_is_not_killed_though_health_is_asked(site, era, client_era):
    puppet = site.add("a", TIMEOUT | {"sessions": "single"}, era=era)
    client = await site.start().connect(client_era, "a")
    async with background(client.call(["block", 58])) as replies:
        for _ in range(6):
            await advance(10)
            assert (await site.get("/servers/a/healthz")).json() == {"status": "ok"}
    assert replies[0].report["session"] == str(*puppet.pids)


async def test_nor_is_it_killed_for_an_earlier_call_that_was_cancelled_late(site, era):
    puppet = site.add("a", TIMEOUT | {"sessions": "single", "interactive": False}, era=era)
    client = site.start().client("a")
    async with background(client.call(["hang"])):
        await advance(55)
    assert (await client.call(["block", 58])).report["session"] == str(*puppet.pids)


async def test_a_deadlock_is_found_though_every_client_gives_up_before_call_timeout(site, era):
    puppet = site.add("a", TIMEOUT | {"sessions": "single", "interactive": False}, era=era)
    client = site.start().client("a")
    for script in [DEADLOCK], [], []:
        async with background(client.call(*script)):
            await advance(20)
    await advance(25)
    assert alive(puppet.pids[0])
    await advance(10)
    assert (await client.call()).report["session"] == str(puppet.pids[1])


@pytest.mark.usefixtures("one_at_a_time")
@pytest.mark.parametrize("seconds", [3, 8])
async def test_a_server_that_is_working_through_calls_which_timed_out_is_kept(site, era, seconds):
    puppet = site.add("a", {"call_timeout": 10, "sessions": "single", "interactive": False}, era=era)
    client = site.start().client("a")
    await gather(*(client.call(["sleep", seconds], ["mark", "done"]) for _ in range(8)))
    await advance(100)
    assert (replacements(site), len(puppet.marks("done"))) == ([], 8)


@pytest.mark.usefixtures("one_at_a_time")
async def test_it_is_replaced_once_its_replies_stop(site):
    site.add("a", {"call_timeout": 10, "sessions": "single", "interactive": False})
    client = site.start().client("a")
    async with background(gather(*(client.call(["sleep", 4]) for _ in range(5)))):
        await advance(1)
        await client.call(["gate", "never"])
    await advance(23)
    assert replacements(site) == []
    await advance(2)
    assert len(replacements(site)) == 1


@pytest.mark.usefixtures("one_at_a_time")
async def test_a_server_that_waits_for_an_answer_is_kept_though_a_list_times_out(site, client_era):
    site.add("a", {"call_timeout": 30, "interactive": True})
    client = await site.start().connect(client_era, "a")
    async with client.asked_call(elicit(), ["sleep", 20]) as asked:
        for _ in range(2):
            async with background(client.send("resources/list")) as listed:
                await advance(62)
            assert listed[0].why == ("timeout", "unknown")
        assert (await asked.answer(accept())).report["answers"] == [accept()]
    assert replacements(site) == []


@pytest.mark.parametrize("is_answered", [True, False])
async def test_a_process_that_deadlocks_with_a_form_open_is_replaced_once_that_is_over(site, is_answered):
    keys = {"answer_timeout": 200, "interactive": True, "sessions": "single"}
    puppet = site.add("a", TIMEOUT | keys, on={"resources/list": [DEADLOCK]})
    client = site.start().client("a")
    asked = await client.call(elicit())
    assert (await client.send("resources/list")).why == ("timeout", "unknown")
    await advance(135)
    assert alive(puppet.pids[0])
    async with background(client.answer(asked, accept()) if is_answered else trio.sleep(0)):
        await advance(75)
    assert not alive(puppet.pids[0])


async def test_time_in_which_the_bridge_does_not_read_is_not_held_against_the_server(site):
    puppet = site.add("a", {"call_timeout": 10, "interactive": False})
    client = site.start(max_memory_bytes=16 * MB).client("a")
    big = ["big", MB, False]
    async with AsyncExitStack() as stack:
        unread = [await stack.enter_async_context(client.open(client.call_request(big))) for _ in range(3)]
        # It ends just after its timeout, and the reply to the ping is behind a result that finds no room.
        assert (await client.call(["block", 11], big)).why == ("timeout", "unknown")
        await advance(20)
        assert (await site.metrics())['memory_waiting{use="responses"}'] == 1
        for response in unread:
            await response.aread()
    assert (await client.call()).report["session"] == str(*puppet.pids)
    assert replacements(site) == []


@pytest.mark.parametrize("sse", [False, True])
async def test_a_hung_session_at_a_url_is_replaced(site, sse):
    site.add("a", TIMEOUT | {"sessions": "single", "interactive": False}, over="http", sse=sse)
    client = site.start().client("a")
    first = (await client.call()).report["session"]
    assert (await client.call(DEADLOCK)).why == ("timeout", "unknown")
    assert (await client.call()).report["session"] != first
    assert len(replacements(site)) == 1


async def test_calls_to_a_modern_url_outlast_an_unanswered_ping(site):
    """They share nothing, and may be with another backend than the one that hangs."""
    puppet = site.add("a", TIMEOUT, over="http", era="modern", on={})
    client = site.start().client("a")
    await client.call()
    puppet.options["on"]["server/discover"] = [["hang"]]
    async with background(client.call(["hang"])):
        await advance(50)
        assert (await client.call(["sleep", 30])).report
    assert len(replacements(site)) == 1
