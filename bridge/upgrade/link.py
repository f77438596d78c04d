"""Connections between a predecessor and the main process.

A link is a pair of Unix sockets. To connect, either process makes another pair, and sends one half of that
through the link. So a link has no address that a child process could reach, leaves no file behind, and can be
handed to a successor like a listener. When it closes, the process at its other end has gone.
"""

import array
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from enum import Enum

import trio

from bridge.core.concurrency import log_exceptions

Handler = Callable[[trio.SocketStream], Awaitable[None]]
_CONNECT_TIMEOUT = 5  # seconds; a link fills up if the other process has stopped running


class Topic(Enum):
    """What a connection is for. The value is the byte that goes with it."""

    HTTP = b"h"  # forwarded requests, in either direction
    UPDATE = b"u"  # to the main process: one update. To a predecessor: it closes once an update has been sent
    COMMAND = b"c"  # as on the control socket. A predecessor takes only its part of a tap or a restart
    SESSIONS = b"s"  # to a predecessor: a server's name, and in reply a `SessionList`


def stream_of(sock: socket.socket) -> trio.SocketStream:
    return trio.SocketStream(trio.socket.from_stdlib_socket(sock))


class ProcessLink:
    """One process's end of a link."""

    def __init__(self, sock: socket.socket) -> None:
        self._socket = trio.socket.from_stdlib_socket(sock)
        self._sending = trio.Lock()

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    async def connect(self, topic: Topic) -> trio.SocketStream:
        """Raises `OSError` if the other process has gone, or takes no connections."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [theirs.fileno()]).tobytes()
            try:
                with trio.fail_after(_CONNECT_TIMEOUT):
                    async with self._sending:
                        await self._socket.sendmsg([topic.value], [rights])
            except (trio.ClosedResourceError, trio.TooSlowError):
                raise BrokenPipeError from None
            return stream_of(socket.socket(fileno=ours.detach()))

    async def serve(self, handlers: Mapping[Topic, Handler], nursery: trio.Nursery) -> None:
        """Handle each connection in `nursery`, and return when the other process has gone."""
        by_byte = {topic.value: handler for topic, handler in handlers.items()}
        with suppress(ConnectionError):
            while True:
                byte, rights, _, _ = await self._socket.recvmsg(1, socket.CMSG_SPACE(4))
                if not byte:
                    return
                for descriptor in array.array("i", b"".join(data for _, _, data in rights)):
                    (sock := socket.socket(fileno=descriptor)).set_inheritable(False)
                    nursery.start_soon(_handle, by_byte.get(byte), stream_of(sock))


async def _handle(handler: Handler | None, stream: trio.SocketStream) -> None:
    with stream.socket, log_exceptions("a connection on a link"):
        if handler:  # a later release may know more topics
            await handler(stream)
