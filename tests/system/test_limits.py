"""Past a limit, the refusal is quick and clear, and small calls still get through."""

import json
import resource
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from urllib.parse import urlsplit

import pytest
import trio

from tests.support.clients.legacy import LegacyClient
from tests.support.site import bearer
from tests.support.waiting import background, eventually, gather

MEMORY_CAP = 900 * 2**20


def cap(site, kind, most):
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    resource.prlimit(site.daemon.process.pid, kind, (most, most))


def cap_memory(site, most=MEMORY_CAP):
    cap(site, resource.RLIMIT_DATA, most)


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
    size, statuses, gates = 1_000_000, [], map(str, range(2000))
    puppet = site.add("a", {"interactive": False, "max_message_bytes": size})
    client = site.start().client("a")

    async def upload_most(path, headers):
        head = "".join(f"{k}: {v}\r\n" for k, v in (headers | {"content-length": size}).items())
        async with await trio.open_tcp_stream("127.0.0.1", urlsplit(site.root).port) as stream:
            await stream.send_all(f"POST {path} HTTP/1.1\r\nhost: localhost\r\n{head}\r\n".encode())
            await stream.send_all(b" " * (size - 1))
            statuses.append((await stream.receive_some())[:12])

    async def four_of_the_largest_fit():
        async def call():
            replies.append(await client.post(request, content=json.dumps(request).ljust(size)))

        request, replies = client.call_request(["gate", gate := next(gates)]), []
        async with trio.open_nursery() as nursery:
            for _ in range(4):
                nursery.start_soon(call)
            await eventually(lambda: len(replies) + len(puppet.marks(f"at {gate}")) == 4)
            puppet.open(gate)
        return all("result" in reply.body for reply in replies)

    async with way_in(site, kind) as (path, headers):
        async with background(gather(*(upload_most(path, headers) for _ in range(5)))):
            assert (await eventually(lambda: statuses))[0] == b"HTTP/1.1 503"
        await eventually(four_of_the_largest_fit)
