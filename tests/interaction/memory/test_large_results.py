"""Results under the memory bound: the bridge stops reading, and nothing is lost.

Here one holder's share is three results of a megabyte.
"""

import json
from contextlib import AsyncExitStack

import pytest
import trio

from tests.support.clients import tasks
from tests.support.clients.modern import accept, elicit
from tests.support.observe import memory_in_use
from tests.support.waiting import advance, background, eventually, gather, settle

MB = 1_000_000
BOUND = 16 * MB
BIG = ["big", MB, False]
TOKENS = {"tokens": {"ada": "ada", "bob": "bob"}}
WAYS = {
    "a command": {},
    "a modern command": {"era": "modern"},
    "JSON": {"over": "http", "json": True},
    "events": {"over": "http"},
    "a modern URL": {"over": "http", "era": "modern"},
    "HTTP+SSE": {"over": "http", "sse": True},
}
EVERY_WAY = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def is_whole(text):
    return text.count("é") == MB // 2


async def read_slowly(client, request, seconds=1):
    async with client.open(request) as response:
        await trio.sleep(seconds)
        return (await response.aread()).decode()


async def leave_unread(stack, client, count):
    return [await stack.enter_async_context(client.open(client.call_request(BIG))) for _ in range(count)]


@EVERY_WAY
async def test_many_results_at_once_all_arrive_whole_within_the_bound(site, way, client_era):
    puppet = site.add("a", {"interactive": False, "call_timeout": 2}, **way)
    client, most = await site.start(max_memory_bytes=BOUND).connect(client_era, "a"), 0
    async with background(
        gather(*(read_slowly(client, client.call_request(BIG)) for _ in range(12)))
    ) as done:
        while not done:
            most = max(most, sum((await memory_in_use(site.daemon)).values()))
            await advance(0.5)
    assert all(map(is_whole, done[0]))  # though the last waited for longer than call_timeout
    assert 3 * MB <= most < 4.5 * MB
    assert puppet.runs == 12
    assert await memory_in_use(site.daemon) == {}


async def test_a_caller_that_does_not_read_holds_up_only_its_own_large_results(site, client_era, over):
    site.add("a", {"interactive": False}, over=over)
    site.start(max_memory_bytes=BOUND, auth=TOKENS)
    ada, bob = [await site.connect(client_era, "a", name) for name in ("ada", "bob")]
    async with background(ada.call(["gate", "late"], BIG)) as late, AsyncExitStack() as stack:
        await site.puppets[0].reached("late")
        unread = await leave_unread(stack, ada, 3)
        site.puppets[0].open("late")
        await advance(5)
        assert not late
        assert (await ada.call()).why == ("busy", "not_run")
        assert is_whole((await bob.call(BIG)).text)
        assert is_whole((await unread[0].aread()).decode())
        assert is_whole((await eventually(lambda: late))[0].text)


async def test_a_caller_that_does_not_read_cannot_stop_a_session_that_callers_share(site):
    site.add("a", {"interactive": False, "sessions": "single"})
    site.start(max_memory_bytes=BOUND, auth=TOKENS)
    async with AsyncExitStack() as stack:
        await leave_unread(stack, ada := site.client("a", "ada"), 3)
        assert (await ada.call(BIG)).why == ("busy", "not_run")
        assert is_whole((await site.client("a", "bob").call(BIG)).text)


async def test_anonymous_callers_of_one_server_hold_up_no_other_server(site):
    site.add("a", {"interactive": False}, over="http")
    site.add("b")
    site.start(max_memory_bytes=BOUND)
    async with AsyncExitStack() as stack:
        await leave_unread(stack, client := site.client("a"), 3)
        async with background(client.call(BIG)) as waiting:
            await advance(5)
            assert (await site.metrics())['memory_waiting{use="responses"}'] == 1
            assert (await client.call()).report
            assert is_whole((await site.client("b").call(BIG)).text)
            assert not waiting
    await settle()
    assert await memory_in_use(site.daemon) == {}


async def test_a_client_that_leaves_in_mid_response_is_logged(rig, client_era):
    client = await (it := rig()).connect(client_era)
    async with client.open(client.call_request(BIG)):
        pass
    assert is_whole((await client.call(BIG)).text)
    [event] = it.daemon.events("a response was cut short")
    assert event["server"] == "default"
    assert 0 < event["unsent"] <= event["bytes"]


async def test_the_result_of_a_process_that_exits_while_it_is_held_back_is_not_lost(site):
    puppet = site.add("a", {"interactive": False})
    client = site.start(max_memory_bytes=BOUND).client("a")
    line = json.dumps({"jsonrpc": "2.0", "id": "$ID", "result": {"content": [], "x": "x" * 140_000}})
    last_words = client.call(["gate", "go"], ["raw", line.replace('"$ID"', "$ID")], ["exit"])
    async with background(last_words) as replies, AsyncExitStack() as stack:
        await puppet.reached("go")
        await leave_unread(stack, client, 3)
        puppet.open("go")
        assert len((await eventually(lambda: replies))[0].result["x"]) == 140_000


def add_server_that_stalls(site):
    async def half_a_response(request):
        if "stall" not in request.body:
            await serve(request)
            return
        request.begin(200, {"content-type": "application/json"})
        request.write('{"result":"' + "x" * 900_000)
        await request.disconnected()

    puppet = site.add("a", {"interactive": False}, over="http")
    serve, puppet.http.serve = puppet.http.serve, half_a_response


async def test_a_server_that_stops_in_mid_message_holds_up_no_other_result(site):
    add_server_that_stalls(site)
    client = site.start(max_memory_bytes=BOUND).client("a")
    async with background(gather(client.call(["stall"]), client.call(["stall"]))):
        await advance(1)
        assert all(is_whole(reply.text) for reply in await gather(*(client.call(BIG) for _ in range(6))))
    await advance(601)  # a cancelled call's response is read until call_timeout
    assert await memory_in_use(site.daemon) == {}


@pytest.mark.parametrize("callers,bound", [("abab", BOUND), ("abcdefghij", 2 * BOUND)])
async def test_a_server_that_stalls_for_many_callers_holds_up_no_other_server(site, callers, bound):
    add_server_that_stalls(site)
    site.add("b")
    site.start(max_memory_bytes=bound, auth={"tokens": {name: name for name in [*callers, "z"]}})
    async with AsyncExitStack() as stack:
        for name in callers * 3:
            await stack.enter_async_context(background(site.client("a", name).call(["stall"])))
            await advance(0.1)
        assert (await site.metrics())['memory_waiting{use="responses"}']
        assert is_whole((await site.client("b", "z").call(BIG)).text)


async def test_results_of_a_shared_session_that_one_caller_leaves_unread_hold_up_no_other_server(site):
    puppet = site.add("a", {"interactive": False, "sessions": "single"})
    site.add("b")
    ada = site.start(max_memory_bytes=BOUND, auth=TOKENS).client("a", "ada")
    reads = (read_slowly(ada, ada.call_request(["gate", "go"], BIG), 8) for _ in range(12))
    async with background(gather(*reads)) as texts:
        await puppet.reached("go", 12)
        puppet.open("go")
        await advance(1)
        began = trio.current_time()
        assert is_whole((await site.client("b", "bob").call(BIG)).text)
        assert trio.current_time() - began < 1
        await advance(60)
    assert all(map(is_whole, texts[0]))


async def test_a_result_that_waits_behind_unread_notifications_counts(rig):
    it = rig("--max-memory-bytes", BOUND)
    note = ["notify", "notifications/vendor", {"text": "x" * 300_000}]
    async with it.client.open(it.client.call_request(note, ["sleep", 1], BIG)) as response:
        await advance(2)
        assert (await memory_in_use(it.daemon))["responses"] > 1.3 * MB
        assert is_whole((await response.aread()).decode())


async def test_many_repeats_of_one_large_result_take_turns(rig):
    it = rig("--max-memory-bytes", BOUND, "--interactive", "true")
    retry = (await it.answer(await it.call(elicit(), BIG), accept())).request
    async with background(gather(*(read_slowly(it.client, retry) for _ in range(12)))) as done:
        await advance(0.5)
        assert (await memory_in_use(it.daemon))["responses"] < 4.5 * MB
        assert all(map(is_whole, (await eventually(lambda: done))[0]))
    assert it.runs == 1


async def test_results_that_nobody_has_collected_outlast_the_copies_of_those_that_were(rig):
    async def finished_task():
        task = await tasks.start(client, BIG, name="run", task={"ttl": 600_000})
        return {"taskId": (await tasks.until(client, task, status="completed"))["taskId"]}

    client = await rig("--max-memory-bytes", BOUND, **tasks.offering("modern")).legacy_client()
    waiting, collected = [await finished_task() for _ in range(8)], []
    for _ in range(8):
        collected.append(await finished_task())
        assert is_whole((await client.send("tasks/result", collected[-1])).text)
    assert (await client.send("tasks/result", collected[0])).why[0] == "expired"
    assert is_whole((await client.send("tasks/result", collected[-1])).text)
    for task in waiting:
        assert is_whole((await client.send("tasks/result", task)).text)


async def test_large_questions_count_as_parked_and_past_the_share_are_refused(rig, client_era):
    scripts = {"tools/call": [elicit("x" * 550_000)]}
    it = rig("--max-memory-bytes", 8 * MB, "--interactive", "true", over="http", on=scripts)
    client = await it.connect(client_era)
    async with client.asked_call() as first, client.asked_call() as second:
        [refusal] = (await client.call()).report["answers"]
        assert refusal["message"] == "Too many large questions are waiting for answers."
        for call in first, second:
            assert (await call.answer(accept())).report["answers"] == [accept()]
    await settle()
    assert await memory_in_use(it.daemon) == {}
