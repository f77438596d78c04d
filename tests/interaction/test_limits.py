"""The bounds on what the bridge holds for a client or a server, and on how long it waits for one."""

import json
from contextlib import AsyncExitStack

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import elicit
from tests.support.waiting import background, eventually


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
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    large = {"name": "run", "arguments": {"text": "x" * 30_000_000}}
    replies = [await site.client("a", "ada").send("tools/call", large) for _ in range(5)]
    assert all(reply.questions for reply in replies[:4])
    assert replies[4].why[0] == "busy"
    assert (await site.client("a", "bob").send("tools/call", large)).questions


async def test_a_result_is_passed_on_or_refused_at_every_depth_and_never_emptied(rig):
    it = rig(over="http", json=True)
    for depth in range(900, 1010):
        line = '{"jsonrpc":"2.0","id":$ID,"result":{"deep":%s}}' % ("[" * depth + "]" * depth)
        async with it.client.open(it.client.call_request(["raw", line], ["hang"])) as response:
            text = (await response.aread()).decode()
        assert "[" * depth in text or "bad_response" in text


async def test_a_legacy_clients_large_calls_count_even_after_it_disconnects(rig):
    it = rig("--max-message-bytes", 1_000_000, on={"tools/call": [["gate", "end"]]})
    client, large = await it.legacy_client(), {"name": "run", "arguments": {"text": "x" * 900_000}}
    for number in range(4):
        async with background(client.send("tools/call", large)):
            await it.reached("end", number + 1)
    assert (await client.send("tools/call", large)).why == ("busy", "not_run")
    assert (await client.send("prompts/get", {"name": "small"})).report
    it.open("end")
    await eventually(lambda: sum(each["outcome"] == "ok" for each in it.daemon.events("call")) >= 5)
    assert (await client.send("tools/call", large)).report


async def test_the_responses_that_wait_on_one_legacy_stream_are_bounded(rig):
    client = await LegacyClient(rig().daemon.url, revision="2025-03-26").initialize()
    batch = [client.call_request(["big", 24_000_000, False]) for _ in range(4)]
    replies = (await client.post({}, {"accept": "application/json"}, json.dumps(batch))).body
    assert [reply.get("error", {}).get("data", {}).get("reason") for reply in replies] == [None] * 3 + [
        "busy"
    ]
