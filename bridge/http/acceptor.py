"""Accepting connections, within the limit on how many there are, and closing them."""

import ssl
from collections.abc import Callable
from contextlib import suppress

import trio

from bridge.core import limits
from bridge.core.concurrency import CoarseTimers
from bridge.core.memory import Memory
from bridge.http.connection import BROKEN, CHUNK, LINGER, HttpConnection
from bridge.http.exchange import App, raw_refusal
from bridge.http.listeners import Listener

Tls = Callable[[], ssl.SSLContext | None]  # asked for each connection, since a reload may change it


class Acceptor:
    """Accepts and tracks the connections of every listener, so that their limit is shared."""

    def __init__(self, max_connections: Callable[[], int], memory: Memory) -> None:
        self.memory = memory
        self._max_connections = max_connections
        self._refusing = 0
        self.timers = CoarseTimers()  # the daemon runs these
        self.closing = False  # once set, each response is the last on its connection
        self._connections: dict[HttpConnection, None] = {}  # oldest first
        self._accepting: list[trio.CancelScope] = []

    async def serve(self, listener: Listener, app: App, tls: Tls) -> None:
        """Serve a listener's connections with `app`, until `close` is called and they have ended."""

        async def handle(stream: trio.abc.Stream) -> None:
            if context := tls():
                stream = trio.SSLStream(stream, context, server_side=True, https_compatible=True)
            if len(self._connections) >= self._max_connections() and not self._drop_an_idle_one():
                await self._refuse(stream)
                return
            self._connections[connection := HttpConnection(self, stream, app)] = None
            try:
                await connection.run()
            finally:
                self._connections.pop(connection, None)

        async with trio.open_nursery() as handlers:
            with trio.CancelScope() as accepting:
                self._accepting.append(accepting)
                await trio.serve_listeners(handle, [listener.borrow()], handler_nursery=handlers)
            for stream in listener.close():
                handlers.start_soon(handle, stream)

    def _drop_an_idle_one(self) -> bool:
        if idle := next((each for each in self._connections if each.is_idle), None):
            del self._connections[idle]
            idle.drop()
        return idle is not None

    async def _refuse(self, stream: trio.abc.Stream) -> None:
        """Answer 503 to a connection that is over the limit, and close it."""
        text = f"{len(self._connections)} connections are in use, the most that max_connections allows."
        self._refusing += 1
        seconds = LINGER if self._refusing < limits.REFUSING_CONNECTIONS else 0
        try:
            with suppress(*BROKEN), trio.move_on_after(seconds):
                await stream.send_all(raw_refusal(503, text))
                while await stream.receive_some(CHUNK):
                    pass
        finally:
            self._refusing -= 1
            await trio.aclose_forcefully(stream)

    async def close(self) -> None:
        """Stop accepting, and wait until every request has had its response."""
        for accepting in self._accepting:
            accepting.cancel()
        await trio.sleep(0.01)  # for a connection that was just accepted to get its task
        while any(connection.in_use for connection in self._connections):  # noqa: ASYNC110 (once, briefly)
            await trio.sleep(0.01)
