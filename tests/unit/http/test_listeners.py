"""Closing a listening socket."""

import socket
import sys

import pytest
import trio

from bridge.http import listeners


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the filter")
async def test_a_client_that_comes_as_a_listener_closes_is_refused_and_never_reset(monkeypatch):
    """A load balancer sends a refused POST elsewhere, but not one whose connection was reset."""

    def accept_and_be_interrupted(sock, accept=listeners.accept_waiting):
        waiting = accept(sock)
        late.setblocking(False)
        late.connect_ex(address)
        return waiting

    monkeypatch.setattr(listeners, "accept_waiting", accept_and_be_interrupted)
    server = socket.create_server(("127.0.0.1", 0))
    with socket.create_connection(address := server.getsockname()) as early, socket.socket() as late:
        [accepted] = listeners.Listener(server, inherited=False).close()
        async with accepted:
            early.sendall(b"request")
            assert await accepted.receive_some() == b"request"
        await trio.lowlevel.wait_writable(late)
        with pytest.raises(ConnectionRefusedError):
            late.send(b"request")
