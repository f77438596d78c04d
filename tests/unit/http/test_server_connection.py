"""A client's connection with a stand-in for the application, on a pair of sockets."""

from contextlib import asynccontextmanager

import trio
import trio.testing

from bridge.core.memory import Memory
from bridge.http.acceptor import Acceptor
from bridge.http.connection import IDLE_TIMEOUT
from bridge.http.exchange import WHOLE_RESPONSE
from tests.support.waiting import advance

POST = b"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n%s"


@asynccontextmanager
async def connected(app):
    acceptor, (ours, theirs) = Acceptor(lambda: 1, Memory()), trio.socket.socketpair()
    async with trio.SocketStream(ours) as client, trio.open_nursery() as nursery:
        nursery.start_soon(acceptor.timers.run)
        nursery.start_soon(acceptor.serve_connection, trio.SocketStream(theirs), app)
        yield client
        nursery.cancel_scope.cancel()


async def echo(scope, receive, send, headers=()):
    body = (await receive())["body"]
    headers = [*headers, (b"content-length", b"%d" % len(body))]
    await send({"type": WHOLE_RESPONSE, "status": 200, "headers": headers, "body": body})


async def exchange(client, data):
    await client.send_all(data)
    await trio.testing.wait_all_tasks_blocked()
    return await client.receive_some()


async def test_a_call_may_outlast_the_idle_timeout_and_an_idle_connection_may_not(autojump_clock):
    async def slowly(*channels):
        await trio.sleep(2 * IDLE_TIMEOUT)
        await echo(*channels)

    async with connected(slowly) as client:
        await client.send_all(POST % b"hi")
        await advance(2 * IDLE_TIMEOUT)
        assert (await client.receive_some()).endswith(b"\r\n\r\nhi")
        await advance(IDLE_TIMEOUT)
        assert await client.receive_some() == b""


async def test_a_request_that_comes_with_the_end_of_the_last_one_is_no_part_of_its_body():
    async with connected(echo) as client:
        await client.send_all(POST % b"")
        await trio.testing.wait_all_tasks_blocked()
        responses = (await exchange(client, b"1!" + POST % b"2!")).split(b"HTTP/1.1 200")
    assert [each.partition(b"\r\n\r\n")[2] for each in responses] == [b"", b"1!", b"2!"]


async def test_a_body_is_given_once_though_its_response_turns_out_to_be_a_stream():
    events = []

    async def streams(scope, receive, send):
        events.append(await receive())
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"done"})
        events.append(await receive())

    async with connected(streams) as client:
        assert b"done" in await exchange(client, POST % b"hi")
    assert [event["type"] for event in events] == ["http.request", "http.disconnect"]


async def test_a_request_that_the_application_fails_on_is_answered():
    async def fails(*_):
        raise RuntimeError

    async with connected(fails) as client:
        assert (await exchange(client, POST % b"hi")).startswith(b"HTTP/1.1 500")


async def test_a_header_with_a_line_break_is_never_written():
    async with connected(lambda *channels: echo(*channels, [(b"a", b"1\r\nadded: 2")])) as client:
        assert b"added" not in await exchange(client, POST % b"hi")
