"""The hop between replicas, when the owner is full or its response is large."""

import json
import math
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import httpx2
import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.waiting import eventually

MB = 1_000_000
JSON, EVENTS = "application/json", "text/event-stream"


class Wire:
    """What lies between the replica that forwards and the owner."""

    def __init__(self, port):
        self.turns_away = False  # it closes connections without a word, as a replica does that is overrun
        self.stalls_after = math.inf  # bytes of a connection's responses
        self._port, self._connections = port, []

    def cut(self):
        for scope in self._connections:
            scope.cancel()

    async def serve(self, client):
        async def copy(source, target, is_response):
            count = 0
            with suppress(trio.BrokenResourceError):
                async for data in source:
                    await target.send_all(data)
                    if is_response and (count := count + len(data)) > self.stalls_after:
                        await trio.sleep_forever()
            nursery.cancel_scope.cancel()

        if not self.turns_away:
            async with await trio.open_tcp_stream("127.0.0.1", self._port) as owner:
                async with trio.open_nursery() as nursery:
                    self._connections.append(nursery.cancel_scope)
                    nursery.start_soon(copy, client, owner, False)
                    nursery.start_soon(copy, owner, client, True)


def start_two(fleet, **keys):
    """Return a client of the owner, and one of the replica that forwards to it."""
    fleet.start_one(admin_listen="127.0.0.1:0", **keys)
    fleet.launch(1)
    return fleet.at(0).client("a"), fleet.at(1).client("a")


@asynccontextmanager
async def wired(fleet):
    """Yield the wire and the two clients. The owner advertises the wire's address as its own."""
    wire, [listener] = Wire(fleet.ports[0]), await trio.open_tcp_listeners(0, host="127.0.0.1")
    fleet.config["fleet"] = {"advertise": "http://127.0.0.1:${WIRE}"}
    fleet.start_one({"WIRE": str(listener.socket.getsockname()[1])}, admin_listen="127.0.0.1:0")
    fleet.launch(1, WIRE=str(fleet.ports[1]))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(trio.serve_listeners, wire.serve, [listener])
        yield wire, fleet.at(0).client("a"), fleet.at(1).client("a")
        nursery.cancel_scope.cancel()


def retry_of(client, asked):
    params = {
        "inputResponses": dict.fromkeys(asked.questions, accept()),
        "requestState": asked.result["requestState"],
    }
    return client.request("tools/call", asked.request["params"] | params)


async def test_a_replica_at_max_connections_is_busy_and_then_all_is_well(fleet):
    puppet = fleet.add("a")
    owner, other = start_two(fleet, max_connections=4)
    asked, legacy = await owner.call(elicit()), await fleet.at(0).legacy_client("a")
    fleet.send_to(1, legacy)

    async def take_connection():
        """Begin a request whose body never comes, and return its stream if that was admitted."""
        stream = await held.enter_async_context(await trio.open_tcp_stream("127.0.0.1", fleet.ports[0]))
        head = f"POST /mcp HTTP/1.1\r\nHost: localhost\r\nContent-Type: {JSON}\r\nContent-Length: 9\r\n"
        await stream.send_all(f"{head}Expect: 100-continue\r\n\r\n".encode())
        return (await stream.receive_some()).startswith(b"HTTP/1.1 100") and stream

    async with AsyncExitStack() as held:
        streams = [await eventually(take_connection) for _ in range(4)]
        for refused in await other.answer(asked, accept()), await legacy.call():
            assert (refused.status, refused.why) == (503, ("busy", "not_run"))
            assert (refused.body["id"], refused.headers["retry-after"]) == (refused.request["id"], "1")
        for stream in streams:
            await stream.send_eof()
            assert await stream.receive_some() == b""
    assert (await other.answer(asked, accept())).report["answers"] == [accept()]
    assert (await legacy.call()).report
    assert (puppet.runs, fleet.replicas[1].events("call")) == (2, [])
    assert (await fleet.at(1).metrics())['forwards_total{outcome="busy",server="a"}'] == 2


async def test_so_is_one_that_closes_connections_without_a_word(fleet):
    puppet = fleet.add("a")
    async with wired(fleet) as (wire, owner, other):
        asked = await owner.call(elicit())
        wire.turns_away = True
        assert (await other.answer(asked, accept())).why == ("busy", "not_run")
        wire.turns_away = False
        assert (await other.answer(asked, accept())).report["answers"] == [accept()]
    assert puppet.runs == 1


async def test_a_large_answer_and_a_large_result_cross_whole(fleet):
    fleet.add("a")
    owner, other = start_two(fleet)
    answer = accept("é" * 200_000)
    for kind in JSON, EVENTS, JSON:
        other.extra_headers["accept"] = kind
        done = await other.answer(await owner.call(elicit()), answer)
        assert done.headers["content-type"] == kind
        assert done.report["answers"] == [answer]


@pytest.mark.parametrize("kind", [JSON, EVENTS])
async def test_a_large_result_goes_on_as_it_comes_and_is_never_taken_for_whole_if_cut(fleet, kind):
    fleet.add("a")
    async with wired(fleet) as (wire, owner, other):
        asked = await owner.call(elicit(), ["big", 3 * MB, False])
        wire.stalls_after, received = 2 * MB, b""
        async with other.open(retry_of(other, asked), {"accept": kind}) as response:

            async def read_all():
                nonlocal received
                async for chunk in response.aiter_bytes():
                    if len(received := received + chunk) > MB:
                        wire.cut()

            if kind == JSON:
                with pytest.raises(httpx2.RemoteProtocolError):
                    await read_all()
            else:
                await read_all()
                cut, last, _ = received.split(b"\n\n")
                assert cut.endswith(b"\nevent: incomplete")
                error = json.loads(last.partition(b"data: ")[2])["error"]
                assert (error["data"]["reason"], error["data"]["outcome"]) == ("interrupted", "unknown")
    assert MB < len(received) < 3 * MB
