"""Accepting connections, within the limit on how many there are, and closing them."""

import ssl
from collections.abc import Callable, Collection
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
        self._connections: dict[HttpConnection, Listener | None] = {}  # oldest first
        self._serving: dict[Listener, trio.CancelScope] = {}
        self._accepting: dict[Listener, trio.CancelScope] = {}
        self._paused: dict[Listener, trio.Event] = {}  # each event is set when the pause is over

    @property
    def quiet_for(self) -> float | None:
        """Seconds since any open connection was used; None if there is none."""
        return min((each.quiet_for for each in self._connections), default=None)

    async def serve(self, listener: Listener, app: App, tls: Tls) -> None:
        """Serve a listener's connections with `app`, until it is closed and they have ended."""

        async def handle(stream: trio.abc.Stream) -> None:
            if context := tls():
                stream = trio.SSLStream(stream, context, server_side=True, https_compatible=True)
            await self.serve_connection(stream, app, listener)

        async with trio.open_nursery() as handlers:
            with self._serving.setdefault(listener, trio.CancelScope()):
                while True:
                    while listener in self._paused:
                        await self._paused[listener].wait()
                    with trio.CancelScope() as self._accepting[listener]:
                        await trio.serve_listeners(handle, [listener.borrow()], handler_nursery=handlers)
            for stream in listener.close(takes_waiting=listener not in self._paused):
                handlers.start_soon(handle, stream)

    async def serve_connection(
        self, stream: trio.abc.Stream, app: App, listener: Listener | None = None
    ) -> None:
        if len(self._connections) >= self._max_connections() and not self._drop_an_idle_one():
            await self._refuse(stream)
            return
        self._connections[connection := HttpConnection(self, stream, app)] = listener
        try:
            await connection.run()
        finally:
            self._connections.pop(connection, None)

    def pause(self, listeners: Collection[Listener]) -> None:
        """Leave new connections in the sockets' queues, where another process may accept them."""
        for listener in listeners:
            self._paused.setdefault(listener, trio.Event())
            if accepting := self._accepting.get(listener):
                accepting.cancel()

    def resume(self) -> None:
        while self._paused:
            self._paused.popitem()[1].set()

    def close_listeners(self) -> None:
        """Close this process's copy of each socket. The connections go on."""
        for serving in self._serving.values():
            serving.cancel()

    def drop_unused(
        self, listeners: Collection[Listener] | None = None, even_if_recent: bool = False
    ) -> None:
        """Close the connections, of some listeners or all, that neither have a request nor expect one."""
        for connection, listener in self._connections.items():
            is_used = connection.has_request if even_if_recent else connection.in_use
            if not is_used and (listeners is None or listener in listeners):
                connection.drop()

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
                await stream.send_all(raw_refusal(503, "busy", text))
                while await stream.receive_some(CHUNK):
                    pass
        finally:
            self._refusing -= 1
            await trio.aclose_forcefully(stream)

    async def close(self) -> None:
        """Stop accepting, and wait until every request has had its response."""
        self.close_listeners()
        await trio.sleep(0.01)  # for a connection that was just accepted to get its task
        while any(connection.in_use for connection in self._connections):  # noqa: ASYNC110 (once, briefly)
            await trio.sleep(0.01)
