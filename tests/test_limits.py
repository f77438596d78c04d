"""Past a limit, the refusal is quick and clear, and small calls still get through."""

import json
import resource
from contextlib import AsyncExitStack
from urllib.parse import urlsplit

import pytest
import trio

from tests.support.client import elicit
from tests.support.rig import background, eventually, gather

MEMORY_CAP = 900 * 2**20


def cap_memory(site):
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    resource.prlimit(site.daemon.process.pid, resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))


async def test_past_max_connections_an_idle_one_makes_room_and_otherwise_the_answer_is_503(site):
    puppet = site.add("a", {"interactive": False})
    client = site.start(max_connections=3).client("a")
    async with await trio.open_tcp_stream("127.0.0.1", urlsplit(site.root).port) as idle:
        await trio.sleep(1.1)
        async with background(gather(*(client.call(["gate", "end"]) for _ in range(3)))) as running:
            await puppet.reached("end", 3)
            assert await idle.receive_some() == b""
            refused = await client.call()
            assert (refused.status, refused.why) == (503, ("busy", "not_run"))
            assert "max_connections" in refused.error["message"]
            puppet.open("end")
            assert all(reply.report for reply in (await eventually(lambda: running))[0])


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


async def test_under_a_memory_cap_many_large_requests_are_refused_and_none_ends_the_bridge(site):
    puppet = site.add("a", {"interactive": False}, on={"tools/call": [["gate", "end"]]})
    client = site.start().client("a")
    await client.send("tools/list")
    cap_memory(site)
    request = client.request("tools/call", {"name": "run", "arguments": {"text": "x" * 30_000_000}})
    body, replies = json.dumps(request).encode(), []

    async def upload():
        replies.append(await client.post(request, content=body))

    async with trio.open_nursery() as nursery:
        for number in range(24):
            nursery.start_soon(upload)
            await eventually(lambda number=number: len(replies) + len(puppet.marks("at end")) > number)
        assert {(reply.status, reply.why) for reply in replies} == {(503, ("busy", "not_run"))}
        assert (await client.send("prompts/get", {"name": "small"})).report
        puppet.open("end")
    assert sum(reply.status == 200 for reply in replies) == puppet.runs == 4


async def test_under_a_memory_cap_clients_that_do_not_read_large_results_are_dropped(site):
    result = json.dumps({"jsonrpc": "2.0", "id": "$ID", "result": {"content": "x" * 30_000_000}})
    site.add(
        "a", over="http", json=True, on={"tools/call": [["raw", result.replace('"$ID"', "$ID")], ["hang"]]}
    )
    client = site.start().client("a")
    await client.send("tools/list")
    cap_memory(site)
    async with AsyncExitStack() as unread:
        for _ in range(32):
            last = await unread.enter_async_context(client.open(client.call_request()))
            assert last.status_code == 200
        assert len(await last.aread()) > 30_000_000


async def test_one_caller_cannot_fill_the_room_for_parked_calls(site):
    site.add("a", {"interactive": True}, on={"tools/call": [elicit()]})
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    large = {"name": "run", "arguments": {"text": "x" * 30_000_000}}
    replies = [await site.client("a", "ada").send("tools/call", large) for _ in range(5)]
    assert all(reply.questions for reply in replies[:4])
    assert replies[4].why[0] == "busy"
    assert (await site.client("a", "bob").send("tools/call", large)).questions
