"""Past a limit, the refusal is quick and clear, and small calls still get through."""

import json
import resource
from contextlib import aclosing, asynccontextmanager
from urllib.parse import urlsplit

import pytest
import trio

from bridge.http.connection import STALL_TIMEOUT
from tests.support.clients.legacy import LegacyClient
from tests.support.observe import memory_in_use
from tests.support.site import bearer
from tests.support.waiting import background, eventually, gather

MEMORY_CAP, BOUND = 250 * 2**20, 128 * 2**20


def cap(site, kind, most):
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    resource.prlimit(site.daemon.process.pid, kind, (most, most))


def cap_memory(site, most=MEMORY_CAP):
    cap(site, resource.RLIMIT_DATA, most)


async def waiting_for_room(site, use, count):
    return (await site.metrics())[f'memory_waiting{{use="{use}"}}'] >= count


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


async def test_under_a_memory_cap_many_large_requests_wait_and_all_run(site):
    puppet = site.add("a", {"interactive": False, "queue_timeout": 120}, on={"tools/call": [["gate", "end"]]})
    client = site.start(max_memory_bytes=BOUND).client("a")
    await client.send("tools/list")
    cap_memory(site)
    request = client.request("tools/call", {"name": "run", "arguments": {"text": "x" * 10_000_000}})
    body, replies = json.dumps(request).encode(), []

    async def upload():
        replies.append(await client.post(request, content=body))

    async with trio.open_nursery() as nursery:
        for _ in range(24):
            nursery.start_soon(upload)
        await puppet.reached("end")
        await eventually(lambda: waiting_for_room(site, "requests", 20))
        assert (await client.send("prompts/get", {"name": "small"})).report
        puppet.open("end")
    assert sum(reply.status == 200 for reply in replies) == puppet.runs == 24


def add_server_of_large_results(site, size):
    result = json.dumps({"jsonrpc": "2.0", "id": "$ID", "result": {"content": "x" * size}})
    script = [["raw", result.replace('"$ID"', "$ID")], ["hang"]]
    site.add("a", {"interactive": False}, over="http", json=True, on={"tools/call": script})


async def size_of_result(client):
    async with client.open(client.call_request()) as response:
        size = 0
        async for chunk in response.aiter_raw():
            size += len(chunk)
        return size


async def test_under_a_memory_cap_many_large_results_all_arrive_and_their_memory_is_freed(site, client_era):
    add_server_of_large_results(site, 10_000_000)
    client = await site.start(max_memory_bytes=BOUND).connect(client_era, "a")
    await client.send("tools/list")
    cap_memory(site)
    assert min(await gather(*(size_of_result(client) for _ in range(24)))) > 10_000_000


async def test_large_calls_in_turn_leave_nothing_behind_in_their_sessions(site, client_era):
    site.add("a", on={"tools/call": [["big", 10_000_000, False]]})
    site.start(auth={"tokens": {name: name for name in "abcdefghijkl"}})
    cap_memory(site, 160 * 2**20)
    for name in "abcdefghijkl":
        client = await site.connect(client_era, "a", name)
        reply = await client.send("tools/call", {"name": "run", "arguments": {"text": "x" * 10_000_000}})
        assert len(reply.result["content"][0]["text"]) == 5_000_000


@pytest.mark.first
async def test_a_client_that_has_stopped_reading_makes_way_and_a_slow_one_does_not(site):
    async def read_slowly():
        async with client.open(client.call_request()) as response:
            size = 0
            async for chunk in response.aiter_raw():
                size += len(chunk)
                if not site.daemon.events("a response was cut short"):
                    await trio.sleep(0.05)
            sizes.append(size)

    add_server_of_large_results(site, 30_000_000)
    client, sizes = site.start(max_memory_bytes=256 * 2**20).client("a"), []
    async with trio.open_nursery() as nursery, client.open(client.call_request()):
        nursery.start_soon(read_slowly)

        async def both_are_being_sent():
            return (await memory_in_use(site.daemon)).get("responses", 0) > 60_000_000

        await eventually(both_are_being_sent)
        sizes.append(await size_of_result(client))
    assert len(sizes) == 2 and min(sizes) > 30_000_000
    assert len(site.daemon.events("dropped a client that had stopped reading")) == 1
    assert len(site.daemon.events("a response was cut short")) == 1


async def test_under_a_memory_cap_malformed_bodies_of_tiny_parts_are_refused(site):
    site.add("a")
    client = site.start().client("a")
    cap_memory(site, 400 * 2**20)
    for body, code in [
        (b"[" + b"0," * 15_000_000 + b"0]", -32600),
        (b'{"jsonrpc":"2.0","id":1,"method":"x","params":[' + b"[]," * 10_000_000 + b"0]}", -32602),
        (b'{"jsonrpc":"2.0","id":[' + b"[]," * 10_000_000 + b"0]}", -32600),
        (b'{"a":"\\ud800' + b"\\\\" * 15_000_000, -32700),
    ]:
        assert (await client.post({"method": "x"}, content=body)).error["code"] == code
    assert (await client.call()).report


async def test_one_batch_to_a_url_cannot_use_up_the_descriptors(site):
    puppet = site.add("a", over="http", era="modern")
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    cap(site, resource.RLIMIT_NOFILE, 200)
    bob = site.client("a", "bob")
    ada = await LegacyClient(bob.url, revision="2025-03-26", headers=bearer("ada")).initialize()
    batch = json.dumps([ada.call_request(["gate", "end"]) for _ in range(256)])
    async with background(ada.post({}, {"accept": "application/json"}, batch)) as done:
        await puppet.reached("end", 20)
        assert (await bob.call()).report
        puppet.open("end")
        replies = (await eventually(lambda: done))[0].body
    refused = [reply["error"]["data"] for reply in replies if "error" in reply]
    assert {(each["reason"], each["outcome"]) for each in refused} == {("busy", "not_run")}
    assert puppet.runs == 257 - len(refused)


@asynccontextmanager
async def way_in(site, kind):
    """Yields the path and the headers with which a client of this kind sends a call."""
    client = await site.connect("legacy" if kind == "legacy" else "modern", "a")
    if kind != "sse":
        yield urlsplit(client.url).path, client.headers(client.call_request())
        return
    async with LegacyClient(f"{site.root}/servers/a/sse").open({}, content=b"", method="GET") as response:
        async with aclosing(response.aiter_lines()) as lines:
            while not (line := await anext(lines)).startswith("data: "):
                pass
            yield line.removeprefix("data: "), {"content-type": "application/json"}


@pytest.mark.parametrize("kind", ["modern", "legacy", "sse"])
async def test_an_upload_takes_room_as_it_arrives_and_gives_it_back_at_a_disconnect(site, kind):
    site.add("a")
    site.start()
    async with way_in(site, kind) as (path, headers):
        head = "".join(f"{k}: {v}\r\n" for k, v in (headers | {"content-length": 30_000_000}).items())
        async with await trio.open_tcp_stream("127.0.0.1", urlsplit(site.root).port) as stream:
            await stream.send_all(f"POST {path} HTTP/1.1\r\nhost: localhost\r\n{head}\r\n".encode())
            await stream.send_all(b" " * 1_000_000)
            await eventually(lambda: holds(site, {"requests": 1_000_000}))
        await eventually(lambda: holds(site, {}))


async def holds(site, expected):
    return await memory_in_use(site.daemon) == expected


@pytest.mark.first
async def test_the_time_for_which_an_upload_is_held_back_is_not_held_against_its_client(site):
    puppet = site.add("a", {"interactive": False, "queue_timeout": 120}, on={"tools/call": [["gate", "end"]]})
    client = site.start(max_memory_bytes=4_000_000).client("a")
    large = {"name": "run", "arguments": {"text": "x" * 2_000_000}}
    async with background(gather(*(client.send("tools/call", large) for _ in range(2)))) as done:
        await eventually(lambda: waiting_for_room(site, "requests", 1))
        await trio.sleep(STALL_TIMEOUT + 2)
        puppet.open("end")
        assert all(reply.report for reply in (await eventually(lambda: done))[0])
