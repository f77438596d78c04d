"""HTTP/1.1 on hypercorn. This is the only file that touches hypercorn's internals.

It replaces the stock connection handling, which under Trio:

- lets an error on one connection end the process, and has no back-pressure on HTTP/2;
- shields writes, so a client that stops reading holds up shutdown;
- deadlocks when a request is answered without its body being read;
- keeps a closed connection's descriptor until the keep-alive timeout;
- misses a disconnect once any byte follows a request.

An application is cancelled when its client goes away, so it need not watch `receive()`.
"""

import functools
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import formatdate
from typing import Any, cast

import h11
import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol import events as stream_events
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.utils import parse_socket_addr

from bridge.core import descriptors
from bridge.core.tasks import Alarms, Bell, contained
from bridge.daemon.listeners import Listener
from bridge.front.exchange import Receive, Scope, Send

App = Callable[[Scope, Receive, Send], Awaitable[None]]
Tls = Callable[[], ssl.SSLContext | None]  # asked for each connection, since a reload may change it

IDLE_TIMEOUT = 75  # for a request's headers to arrive; above the 60 s of most load balancers
STALL_TIMEOUT = 30  # for any progress in a body, either way
_LINGER = 2  # seconds of discarding input before closing, or the reset would destroy our response
REUSE_WITHIN = 0.2  # a client that sends its next request this soon never finds its connection closing
_CHUNK = 2**16
_MAX_UNREAD = 4  # chunks of a body, ahead of the application
_BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, ssl.SSLError, OSError)


class _Config(Config):
    include_server_header = False
    keep_alive_max_requests = 2**62
    h11_max_incomplete_size = _CHUNK
    errorlog = None

    def response_headers(self, protocol: str) -> list[tuple[bytes, bytes]]:
        return _date_header(int(time.time()))


@functools.lru_cache(maxsize=1)
def _date_header(second: int) -> list[tuple[bytes, bytes]]:
    return [(b"date", formatdate(second, usegmt=True).encode())]


class _Protocol(H11Protocol):
    connection: h11.Connection
    task_group: Any  # the `_Connection`

    async def _check_protocol(self, event: h11.Request) -> None:
        """Never upgrade: an offer of h2c is served as HTTP/1.1."""

    async def _create_stream(self, request: h11.Request) -> None:
        """Nor to WebSocket."""
        shared = self.app, self.config, self.context, self.task_group, self.ssl, self.client, self.server
        self.stream = HTTPStream(*shared, self.stream_send, 1)
        # As `list(request.headers)`, which takes ten times as long.
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        version, method = request.http_version.decode(), request.method.decode().upper()
        await self.stream.handle(
            stream_events.Request(1, headers, version, method, request.target, self.connection_state)
        )

    async def stream_send(self, event: stream_events.Event) -> None:
        if type(event) is stream_events.Response and (
            self.connection.their_state is h11.SEND_BODY or self.task_group.server.closing
        ):
            event.headers.append((b"connection", b"close"))
        await super().stream_send(event)

    async def _maybe_recycle(self) -> None:
        await self.task_group.flush()  # first, so that pipelined requests feel back-pressure
        await super()._maybe_recycle()
        self.skip_blank_lines()

    def skip_blank_lines(self) -> None:
        """Some clients send a CRLF after a body, which h11 would refuse (RFC 9112, 2.2)."""
        if self.connection.their_state is h11.IDLE and self.connection.trailing_data[0][:1] in (b"\r", b"\n"):
            rest = self.connection.trailing_data[0].lstrip(b"\r\n")
            self.connection = h11.Connection(h11.SERVER, max_incomplete_event_size=_CHUNK)
            if rest:
                self.connection.receive_data(rest)


class _Pause:
    """What the protocol waits on when bytes follow a request. It goes on watching for a disconnect."""

    def __init__(self, connection: "_Connection") -> None:
        self._connection = connection
        self._scope: trio.CancelScope | None = None

    async def clear(self) -> None:
        self._scope = trio.CancelScope()

    async def set(self) -> None:
        if self._scope:
            self._scope.cancel()

    async def wait(self) -> None:
        self._connection.update_deadline()
        assert self._scope
        with self._scope:
            while True:
                data = await self._connection.read()
                parser = self._connection.protocol.connection
                if len(parser.trailing_data[0]) > 16 * _CHUNK:
                    raise trio.BrokenResourceError
                parser.receive_data(data)


class _Connection:
    protocol: _Protocol

    def __init__(self, server: "HttpServer", stream: trio.abc.Stream, app: App) -> None:
        self.server = server
        self._app = app
        self._stream = stream
        self._socket = stream.socket if isinstance(stream, trio.SocketStream) else None  # unless it has TLS
        self._life = trio.CancelScope()
        self._end = self._life.cancel
        self._reading = trio.CancelScope()
        self._output: list[bytes] = []  # so that headers and body go out in one write
        self._writing = trio.StrictFIFOLock()
        self._writers = 0
        self._waiting: deque[_Request] = deque()
        self._arrived = Bell()
        self._requests = 0
        self._active_at = trio.current_time()

    @property
    def in_use(self) -> bool:
        """Whether a request is being served, or may well be on its way."""
        return bool(self._requests) or trio.current_time() < self._active_at + REUSE_WITHIN * 2

    async def run(self) -> None:
        try:
            with contained("an HTTP connection"), self._life:
                self.server.alarms.set(self._end, IDLE_TIMEOUT)
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._handle_requests)
                    with suppress(*_BROKEN):
                        await self._converse()
                    self._life.cancel()
        finally:
            self.server.alarms.clear(self._end)
            await trio.aclose_forcefully(self._stream)

    async def _converse(self) -> None:
        tls = isinstance(self._stream, trio.SSLStream)
        sock = cast(Any, self._stream).transport_stream.socket if tls else cast(Any, self._stream).socket
        client, server = (
            parse_socket_addr(sock.family, at) for at in (sock.getpeername(), sock.getsockname())
        )
        untyped: Any = self  # it stands in for hypercorn's application wrapper and task group
        shared = self.server
        self.protocol = _Protocol(
            untyped,
            shared.config,
            shared.context,
            untyped,
            cast(Any, {}),
            tls,
            client,
            server,
            self._on_event,
        )
        self.protocol.can_read = cast(Any, _Pause(self))
        with self._reading:
            while True:
                data = await self.read()
                parser = self.protocol.connection
                parser.receive_data(data)
                self.protocol.skip_blank_lines()
                await self.protocol._handle_events()
                if self._reading.cancel_called:
                    break  # before the flush, which would lose a last response to the cancellation
                await self.flush()
                self.update_deadline()
        self._life.relative_deadline = _LINGER
        await self.flush()
        if isinstance(self._stream, trio.SocketStream):
            await self._stream.send_eof()
        else:
            await self._stream.aclose()
        while True:
            await self.read()

    def update_deadline(self) -> None:
        if self._requests and self.protocol.connection.their_state is h11.SEND_BODY:
            self.server.alarms.set(self._end, STALL_TIMEOUT)
        elif self._requests:
            self.server.alarms.clear(self._end)

    async def read(self) -> bytes:
        data = await (
            descriptors.read(self._socket.fileno()) if self._socket else self._stream.receive_some(_CHUNK)
        )
        if not data:
            raise trio.BrokenResourceError
        return bytes(data)

    async def _on_event(self, event: Event) -> None:
        if isinstance(event, RawData):
            if event.data:
                self._output.append(event.data)
        elif isinstance(event, Closed):
            self._reading.cancel()

    async def flush(self) -> None:
        if not self._output:
            return
        whole, self._output = b"".join(self._output), []
        data = (
            descriptors.write_at_once(self._socket.fileno(), whole)
            if self._socket and not self._writers
            else memoryview(whole)
        )
        if data is None:
            return
        self._writers += 1
        try:
            async with self._writing:
                for start in range(0, len(data), 4 * _CHUNK):
                    with trio.fail_after(STALL_TIMEOUT):
                        await self._stream.send_all(data[start : start + 4 * _CHUNK])
        except (*_BROKEN, trio.TooSlowError):
            self._life.cancel()
            await trio.lowlevel.checkpoint()
        finally:
            self._writers -= 1

    async def spawn_app(
        self, app: object, config: Config, scope: Scope, send: Callable[[Any], Awaitable[None]]
    ) -> Callable[[dict[str, Any]], Awaitable[None]]:
        self._waiting.append(request := _Request(self, scope, send))
        self._requests += 1
        self._arrived.ring()
        return request.put

    async def _handle_requests(self) -> None:
        while True:
            await self._arrived.wait()
            while self._waiting:
                await self._handle(self._waiting.popleft())
            if not self._reading.cancel_called:
                self.server.alarms.set(self._end, IDLE_TIMEOUT)

    async def _handle(self, request: "_Request") -> None:
        try:
            with contained("an HTTP request"):
                await self._app(request.scope, request.receive, request.send)
            await request.send_to_protocol(None)
        finally:
            self._requests -= 1
            self._active_at = trio.current_time()


class _Request:
    """The ASGI channels of one request."""

    def __init__(self, connection: _Connection, scope: Scope, send: Callable[[Any], Awaitable[None]]) -> None:
        self.scope = scope
        self.send_to_protocol = send
        self._connection = connection
        self._events: deque[dict[str, Any]] = deque()
        self._arrived, self._taken = Bell(), Bell()

    async def put(self, event: dict[str, Any]) -> None:
        self._events.append(event)
        self._arrived.ring()
        while len(self._events) > _MAX_UNREAD and event.get("more_body"):
            await self._taken.wait()

    async def receive(self) -> dict[str, Any]:
        while not self._events:
            await self._arrived.wait()
        self._taken.ring()
        return self._events.popleft()

    async def send(self, event: dict[str, Any]) -> None:
        await self.send_to_protocol(event)
        if event.get("more_body"):
            await self._connection.flush()


class HttpServer:
    def __init__(self) -> None:
        self.config = _Config()
        self.context = WorkerContext(None)
        self.alarms = Alarms()  # its owner runs these
        self.closing = False  # each response is then the last on its connection
        self._connections: set[_Connection] = set()
        self._accepting: list[trio.CancelScope] = []

    async def serve(self, listener: Listener, app: App, tls: Tls) -> None:
        async def handle(stream: trio.abc.Stream) -> None:
            if context := tls():
                stream = trio.SSLStream(stream, context, server_side=True, https_compatible=True)
            self._connections.add(connection := _Connection(self, stream, app))
            try:
                await connection.run()
            finally:
                self._connections.remove(connection)

        async with trio.open_nursery() as handlers:
            with trio.CancelScope() as accepting:
                self._accepting.append(accepting)
                await trio.serve_listeners(handle, [listener.borrow()], handler_nursery=handlers)
            for stream in listener.close():
                handlers.start_soon(handle, stream)

    async def close(self) -> None:
        """Stop accepting, and wait until every request has had its response."""
        for accepting in self._accepting:
            accepting.cancel()
        await trio.sleep(0.01)  # for a connection that was just accepted to get its task
        while any(connection.in_use for connection in self._connections):  # noqa: ASYNC110 (once, briefly)
            await trio.sleep(0.01)
