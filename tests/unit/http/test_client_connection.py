"""The bridge's own client connection, on a pair of sockets."""

import ssl
from contextlib import asynccontextmanager

import pytest
import trio
import trio.testing
import trustme

from bridge.http.client_connection import ClientConnection

HOST = [(b"host", b"mcp.example")]
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"


@asynccontextmanager
async def connected(tls_name=None):
    """A connection, and the server's end of it. With `tls_name`, the client asks for that host over TLS."""
    ours, theirs = trio.socket.socketpair()
    with ours, theirs:
        connection, server = ClientConnection(trio.SocketStream(ours)), trio.SocketStream(theirs)
        if tls_name:
            authority = trustme.CA()
            serving, trusting = (
                ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
            )
            authority.issue_cert("mcp.example").configure_cert(serving)
            authority.configure_trust(trusting)
            server = trio.SSLStream(server, serving, server_side=True, https_compatible=True)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(server.do_handshake)
                await connection.start_tls(trusting, tls_name)
        yield connection, server


async def read_response(connection):
    status, body = (await connection.receive_head()).status, b""
    while piece := await connection.receive_piece():
        body += piece
    return status, body


async def test_a_host_with_a_last_dot_matches_its_certificate():
    async with connected("mcp.example.") as (connection, server):
        await connection.send("GET", b"/", HOST, b"")
        await server.send_all(OK)
        assert await read_response(connection) == (200, b"hi")


@pytest.mark.parametrize(("value", "is_reusable"), [(b"keep-alive", True), (b"Close", False)])
async def test_a_request_that_says_close_is_the_last_though_its_response_does_not_say_so(value, is_reusable):
    async with connected() as (connection, server):
        await connection.send("GET", b"/", [*HOST, (b"connection", value)], b"")
        await server.send_all(OK)
        assert await read_response(connection) == (200, b"hi")
        assert connection.is_reusable == is_reusable


@pytest.mark.parametrize("tls_name", [None, "mcp.example"])
@pytest.mark.parametrize("stray", [b"", OK])
async def test_a_connection_is_not_used_again_once_more_than_its_response_has_arrived(tls_name, stray):
    async with connected(tls_name) as (connection, server):
        await connection.send("GET", b"/", HOST, b"")
        await server.send_all(OK)
        await server.send_all(stray)  # under TLS, in a record of its own
        assert await read_response(connection) == (200, b"hi")
        assert (connection.is_reusable and connection.is_fresh(60)) == (not stray)


async def test_a_large_request_gives_other_tasks_a_turn_however_fast_it_is_read(monkeypatch):
    monkeypatch.setattr("bridge.core.net.write_at_once", lambda *_: None)
    async with connected() as (connection, _):
        with trio.testing.assert_checkpoints():
            await connection.send("POST", b"/", HOST, bytes(10**6))


async def test_a_connection_is_not_used_again_if_its_response_came_before_the_body_was_sent():
    async with connected() as (connection, server):
        await connection.send("POST", b"/", HOST, b"{}", holds_body=True)
        await server.send_all(OK)
        assert await read_response(connection) == (200, b"hi")
        assert not connection.is_reusable
