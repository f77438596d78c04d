"""The bounds on what the bridge holds for a client or a server, and on how long it waits for one."""

import json
from contextlib import AsyncExitStack

import pytest
import trio

from bridge.core import limits
from tests.support.clients import tasks
from tests.support.clients.modern import elicit
from tests.support.waiting import advance, background, eventually, settle

# The limit on nesting is the interpreter's: about 1,000 in Python 3.11, and the size of the stack from 3.14.
SHALLOW, TOO_DEEP = 500, 2_000_000
URIS = [f"file:///{number}" for number in range(5)]


async def test_streams_leave_room_for_calls_and_for_other_callers(site):
    site.add("a")
    site.start(max_connections=10, auth={"tokens": {name: name for name in ("ada", "bob", "cyd")}})
    listen = ("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    async with AsyncExitStack() as streams:
        for name, then in ("ada", "ada"), ("bob", "cyd"):
            for _ in range(4):
                assert await (await streams.enter_async_context(site.client("a", name).listen()))()
            assert (await site.client("a", then).send(*listen)).why == ("busy", "not_run")
        assert (await site.client("a", "cyd").call()).report


async def test_one_caller_cannot_fill_the_room_for_parked_calls(site):
    site.add("a", {"interactive": True}, on={"tools/call": [elicit()]})
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}}, max_memory_bytes=32_000_000)
    large = {"name": "run", "arguments": {"text": "x" * 1_000_000}}
    replies = [await site.client("a", "ada").send("tools/call", large) for _ in range(5)]
    assert all(reply.questions for reply in replies[:4])
    assert replies[4].why[0] == "busy"
    assert (await site.client("a", "bob").send("tools/call", large)).questions


def nested(depth):
    return "[" * depth + "]" * depth


async def test_a_request_that_is_nested_too_deeply_is_refused_as_that(rig, client_era):
    it = rig()
    client = await it.connect(client_era)
    request = client.request("vendor/echo", {"deep": "$DEEP"})

    async def send(depth):
        return await client.post(request, content=json.dumps(request).replace('"$DEEP"', nested(depth)))

    assert json.dumps((await send(SHALLOW)).result["echo"]["deep"]) == nested(SHALLOW)
    refused = await send(TOO_DEEP)
    assert (refused.status, refused.error["code"]) == (400, -32700)
    assert refused.error["message"] == "The JSON is nested too deeply."
    assert len(it.received("vendor/echo")) == 1


async def test_a_result_is_passed_on_or_refused_at_every_depth_and_never_emptied(rig):
    it = rig(over="http", json=True)

    async def is_passed_on(depth):
        line = '{"jsonrpc":"2.0","id":$ID,"result":{"deep":%s}}'.replace("%s", nested(depth))
        async with it.client.open(it.client.call_request(["raw", line], ["hang"])) as response:
            text = (await response.aread()).decode()
        assert (nested(depth) in text) != ("bad_response" in text), (depth, text[:300])
        return nested(depth) in text

    assert await is_passed_on(SHALLOW)
    assert not await is_passed_on(TOO_DEEP)
    # Around the limit, one step of the bridge may be able to read what the next cannot.
    passed, refused = SHALLOW, TOO_DEEP
    while refused - passed > 1:
        middle = (passed + refused) // 2
        passed, refused = (middle, refused) if await is_passed_on(middle) else (passed, middle)
    around = [await is_passed_on(depth) for depth in range(passed - 100, passed + 20)]
    assert around == [True] * 101 + [False] * 19


async def test_a_legacy_clients_large_calls_count_even_after_it_disconnects(rig):
    it = rig("--max-memory-bytes", 28_000_000, on={"tools/call": [["gate", "end"]]})
    client, large = await it.legacy_client(), {"name": "run", "arguments": {"text": "x" * 900_000}}
    for number in range(4):
        async with background(client.send("tools/call", large)):
            await it.reached("end", number + 1)
    assert (await client.send("tools/call", large)).why == ("busy", "not_run")
    assert (await client.send("prompts/get", {"name": "small"})).report
    it.open("end")
    await eventually(lambda: sum(each["outcome"] == "ok" for each in it.daemon.events("call")) >= 5)
    assert (await client.send("tools/call", large)).report


async def test_the_responses_that_wait_for_the_rest_of_their_batch_are_bounded(rig):
    client = await rig("--max-memory-bytes", 20_000_000).legacy_client(revision="2025-03-26")
    batch = [client.call_request(["big", 1_000_000, False]) for _ in range(5)]
    replies = (await client.post({}, {"accept": "application/json"}, json.dumps(batch))).body
    reasons = [reply.get("error", {}).get("data", {}).get("reason") for reply in replies]
    assert reasons == [None, None, None, "busy", None]  # the last has nothing to wait for
    streamed = await client.post({}, content=json.dumps(batch))
    assert all(len(str(reply["result"])) > 500_000 for reply in [*streamed.notes, streamed.body])


@pytest.mark.parametrize("ending", ["completed", "cancelled"])
async def test_a_modern_clients_tasks_count_against_the_room_for_parked_calls(rig, ending):
    async def start(gate):
        arguments = {"script": [["gate", gate]], "text": "x" * 300_000}
        return await client.send("tools/call", {"name": "job", "arguments": arguments})

    it = rig("--max-memory-bytes", 7_000_000, **tasks.offering("legacy"))
    client = await it.connect("modern", capabilities=tasks.WITH_TASKS)
    started = [(await start(gate)).result for gate in ("first", "never", "never")]
    assert [task["resultType"] for task in started] == ["task"] * 3
    assert (await start("never")).why == ("busy", "unknown")
    await eventually(lambda: len(it.received("tasks/cancel")) == 1)  # the server had already begun it

    if ending == "completed":
        it.open("first")
    else:
        await client.send("tasks/cancel", {"taskId": started[0]["taskId"]})
    await tasks.until(client, started[0], status=ending)
    await settle()
    assert (await start("never")).result["resultType"] == "task"
    assert (await start("never")).why == ("busy", "unknown")


async def test_subscribing_ends_at_the_first_request_that_the_server_ignores(rig):
    it = rig(on={"resources/subscribe": [["hang"]]})
    async with it.client.listen(toolsListChanged=True, resourceSubscriptions=URIS) as receive:
        granted = (await receive())["params"]["notifications"]
        assert granted["toolsListChanged"]
        assert not granted.get("resourceSubscriptions")
        await advance(60)
        assert len(it.received("resources/subscribe")) == 1


async def test_unsubscribing_ends_at_the_first_request_that_the_server_ignores(rig):
    it = rig(on={"resources/unsubscribe": [["hang"]]})
    async with it.client.listen(resourceSubscriptions=URIS) as receive:
        assert sorted((await receive())["params"]["notifications"]["resourceSubscriptions"]) == URIS
    await advance(60)
    assert len(it.received("resources/unsubscribe")) == 1


async def test_notifications_for_a_url_that_takes_none_are_dropped_past_a_bound_in_bytes(rig, monkeypatch):
    async def serve_late(request):
        await recovered.wait()
        await serve(request)

    monkeypatch.setattr(limits, "UNSENT_TO_SERVER_BYTES", 1_000_000)
    it = rig(over="http")
    client = await it.legacy_client()
    assert (await client.call()).report
    serve, recovered, it.http.serve = it.http.serve, trio.Event(), serve_late
    for _ in range(10):
        assert (await client.tell("notifications/vendor/note", text="x" * 300_000)).status == 202
        await settle()
    recovered.set()
    await advance(1)
    assert len(it.received("notifications/vendor/note")) == 4  # the fourth is the one that passes the bound
    await client.tell("notifications/vendor/note", text="x" * 300_000)
    await eventually(lambda: len(it.received("notifications/vendor/note")) == 5)
