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
import re
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from email.utils import formatdate
from typing import Any, Protocol, cast

import h11
import structlog
import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.protocol import events as stream_events
from hypercorn.protocol.h11 import H11Protocol
from hypercorn.protocol.http_stream import HTTPStream
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.utils import parse_socket_addr

from bridge.core import net
from bridge.core.concurrency import CoarseTimers, Wakeup, log_exceptions
from bridge.core.memory import Memory
from bridge.http.exchange import WHOLE_RESPONSE, App, Scope, raw_refusal

IDLE_TIMEOUT = 75  # seconds for a request's headers to arrive; above the 60 of most load balancers
STALL_TIMEOUT = 30  # seconds for any progress in a body, in either direction
_STALL_WHEN_SHORT = 10  # the same for a large response, while other messages wait for its memory
LINGER = 2  # seconds of discarding input before closing, or the reset would destroy our response
_SLOWEST_BODY = 8192  # bytes a second; a body that falls `STALL_TIMEOUT` behind this rate is refused
REUSE_WITHIN = 0.2  # a client that sends its next request this soon never finds its connection closing
CHUNK = 2**16
_TLS_RECORD = 2**14
_MAX_UNREAD = 4  # chunks of a body that may be read ahead of the application
_SAFE_HEADER = re.compile(rb"[\w-]+: [\x20-\x7e]*").fullmatch
_ABSOLUTE_FORM = re.compile(rb"https?://([^/?#]*)/?(.*)", re.IGNORECASE).fullmatch
BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, ssl.SSLError, OSError)


class ConnectionOwner(Protocol):
    """What a connection needs of the acceptor that made it."""

    timers: CoarseTimers
    closing: bool
    memory: Memory


class _Config(Config):
    """Hypercorn's settings, with no `Server` header, no error log and a cached `Date`."""

    include_server_header = False
    errorlog = None

    def response_headers(self, protocol: str) -> list[tuple[bytes, bytes]]:
        return _date_header(int(time.time()))


@functools.lru_cache(maxsize=1)
def _date_header(second: int) -> list[tuple[bytes, bytes]]:
    return [(b"date", formatdate(second, usegmt=True).encode())]


_CONFIG, _CONTEXT = _Config(), WorkerContext(None)


class _Parser(h11.Connection):
    """An h11 parser that ignores bytes after a connection's last request."""

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        """Pause instead of raising, since an error would take the place of the last response."""
        return h11.PAUSED if self.their_state is h11.MUST_CLOSE else super().next_event()


class _Protocol(H11Protocol):
    """Hypercorn's HTTP/1.1 protocol, without upgrades, and with a fast path for plain responses."""

    connection: h11.Connection
    task_group: Any  # the `HttpConnection`

    async def _check_protocol(self, event: h11.Request) -> None:
        """Never upgrade: an offer of h2c is served as HTTP/1.1."""

    async def _create_stream(self, request: h11.Request) -> None:
        """Treat every request as plain HTTP, even one that asks for a WebSocket."""
        shared = self.app, self.config, self.context, self.task_group, self.ssl, self.client, self.server
        self.stream = HTTPStream(*shared, self.stream_send, 1)
        # This equals `list(request.headers)`, which takes ten times as long.
        headers = [(name.lower(), value) for name, value in request.headers.raw_items()]
        version, method = request.http_version.decode(), request.method.decode().upper()
        target = request.target
        if absolute := _ABSOLUTE_FORM(target):  # its host takes the place of the header's (RFC 9112, 3.2.2)
            headers = [(b"host", absolute[1]), *(pair for pair in headers if pair[0] != b"host")]
            target = b"/" + absolute[2]
        await self.stream.handle(
            stream_events.Request(1, headers, version, method, target, self.connection_state)
        )

    async def stream_send(self, event: stream_events.Event) -> None:
        if type(event) is stream_events.Response and (
            self.connection.their_state is h11.SEND_BODY or self.task_group.acceptor.closing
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
            self.start_afresh()

    def start_afresh(self) -> None:
        rest = self.connection.trailing_data[0].lstrip(b"\r\n")
        self.connection = _Parser(h11.SERVER, max_incomplete_event_size=CHUNK)
        if rest:
            self.connection.receive_data(rest)

    async def respond_directly(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> bool:
        """Answer a POST on a connection that stays open, as nearly every call is, or else return False.

        Hypercorn would send four events through two state machines, which takes a sixth of a call's time.
        """
        stream, connection = self.stream, self.task_group
        if (
            not isinstance(stream, HTTPStream)
            or stream.scope["method"] != "POST"
            or self.connection.their_state is not h11.DONE
            or connection.acceptor.closing
            or not all(_SAFE_HEADER(name + b": " + value) for name, value in headers)
        ):
            return False
        lines = [b"%s: %s\r\n" % pair for pair in headers + _date_header(int(time.time()))]
        stream.closed = True
        await connection.write(b"HTTP/1.1 %d \r\n%s\r\n" % (status, b"".join(lines)), body)
        self.stream = None
        self.start_afresh()
        await self.can_read.set()
        return True


class _Pause:
    """What the protocol waits on when bytes follow a request. It goes on watching for a disconnect."""

    def __init__(self, connection: "HttpConnection") -> None:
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
                if len(parser.trailing_data[0]) > 16 * CHUNK:
                    raise trio.BrokenResourceError
                parser.receive_data(data)


class HttpConnection:
    """One client's connection. It reads in one task, and runs the application in another."""

    protocol: _Protocol

    def __init__(self, acceptor: ConnectionOwner, stream: trio.abc.Stream, app: App) -> None:
        self.acceptor = acceptor
        self._app = app
        self._stream = stream
        self._socket = stream.socket if isinstance(stream, trio.SocketStream) else None  # None under TLS
        self._life = trio.CancelScope()
        self._body_due = 0.0
        self._reading = trio.CancelScope()
        self._output: list[bytes] = []  # so that headers and body go out in one write
        self._writing = trio.StrictFIFOLock()
        self._writers = 0
        self._waiting: deque[_Request] = deque()
        self._arrived = Wakeup()
        self._requests = 0
        self._active_at = trio.current_time()

    @property
    def has_request(self) -> bool:
        return bool(self._requests)

    @property
    def quiet_for(self) -> float:
        return 0 if self._requests else trio.current_time() - self._active_at

    @property
    def in_use(self) -> bool:
        """Whether a request is being served, or may well be on its way."""
        return self.quiet_for < REUSE_WITHIN * 2

    @property
    def is_idle(self) -> bool:
        return self.quiet_for > 1

    def drop(self) -> None:
        self._life.cancel()

    def _time_out(self) -> None:
        """Drop a connection that has been idle, or too slow in sending a request."""
        parser = self.protocol.connection
        begun = parser.their_state is h11.SEND_BODY or parser.trailing_data[0]
        if self._socket and begun and parser.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            net.write_at_once(
                self._socket.fileno(), raw_refusal(408, "timeout", "The request came too slowly.")
            )
        self.drop()

    async def run(self) -> None:
        try:
            with log_exceptions("an HTTP connection"), self._life:
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(self._handle_requests)
                    with suppress(*BROKEN):
                        await self._read_requests()
                    self._life.cancel()
        finally:
            self.acceptor.timers.clear(self._time_out)
            await trio.aclose_forcefully(self._stream)

    async def _read_requests(self) -> None:
        tls = isinstance(self._stream, trio.SSLStream)
        sock = cast(Any, self._stream).transport_stream.socket if tls else cast(Any, self._stream).socket
        remote = parse_socket_addr(sock.family, sock.getpeername())
        local = parse_socket_addr(sock.family, sock.getsockname())
        this: Any = self  # it stands in for hypercorn's application wrapper and task group
        state: Any = {}
        self.protocol = _Protocol(this, _CONFIG, _CONTEXT, this, state, tls, remote, local, self._on_event)
        self.acceptor.timers.set(self._time_out, IDLE_TIMEOUT)
        self.protocol.start_afresh()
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
                self.update_deadline(len(data))
        self._life.relative_deadline = LINGER
        await self.flush()
        if isinstance(self._stream, trio.SocketStream):
            await self._stream.send_eof()
        else:
            await self._stream.aclose()
        while True:
            await self.read()

    def update_deadline(self, received: int = 0) -> None:
        """Time a request's body while it arrives. Once it is in, the request may take any time."""
        if self._requests and self.protocol.connection.their_state is h11.SEND_BODY:
            now = trio.current_time()
            self._body_due = min(self._body_due + received / _SLOWEST_BODY, now + STALL_TIMEOUT)
            self.acceptor.timers.set(self._time_out, self._body_due - now)
        elif self._requests:
            self.acceptor.timers.clear(self._time_out)

    async def read(self) -> bytes:
        data = await (net.read(self._socket.fileno()) if self._socket else self._stream.receive_some(CHUNK))
        if not data:
            raise trio.BrokenResourceError
        return bytes(data)

    async def _on_event(self, event: Event) -> None:
        if isinstance(event, RawData):
            if event.data:
                self._output.append(event.data)
        elif isinstance(event, Closed):
            self._reading.cancel()

    async def write(self, *pieces: bytes) -> None:
        self._output += pieces
        await self.flush()

    async def flush(self) -> None:
        if not self._output:
            return
        data, self._output = b"".join(self._output), []
        if self._socket is None or self._writers:
            rest = memoryview(data)
        elif not (rest := net.write_at_once(self._socket.fileno(), data) or memoryview(b"")):
            return
        self._writers += 1
        try:
            async with self._writing:
                await self._write_slowly(rest, is_large=len(data) > CHUNK)
        except BROKEN:
            self._life.cancel()
            await trio.lowlevel.checkpoint()
        finally:
            self._writers -= 1

    async def _write_slowly(self, data: memoryview, is_large: bool) -> None:
        """Write for as long as the client goes on reading, however slowly."""

        def drop_if_stalled() -> None:
            seconds = trio.current_time() - progress_at
            is_in_the_way = is_large and self.acceptor.memory.responses.waiting
            if seconds < (_STALL_WHEN_SHORT if is_in_the_way else STALL_TIMEOUT):
                self.acceptor.timers.set(drop_if_stalled, 0)
            else:
                structlog.get_logger().warning(
                    "dropped a client that had stopped reading", seconds=round(seconds)
                )
                self.drop()

        self.acceptor.timers.set(drop_if_stalled, _STALL_WHEN_SHORT)
        try:
            while data:
                progress_at = trio.current_time()
                if self._socket:
                    data = data[await self._socket.send(data) :]
                else:
                    await self._stream.send_all(data[:_TLS_RECORD])
                    data = data[_TLS_RECORD:]
        finally:
            self.acceptor.timers.clear(drop_if_stalled)

    async def wait_for_application(self, taken: Wakeup) -> None:
        """Stop reading a body until the application takes more. The client is not to blame for that time."""
        began = trio.current_time()
        self.acceptor.timers.clear(self._time_out)
        await taken.wait()
        self._body_due += trio.current_time() - began

    async def spawn_app(
        self, app: object, config: Config, scope: Scope, send: Callable[[Any], Awaitable[None]]
    ) -> Callable[[dict[str, Any]], Awaitable[None]]:
        """Queue a request for the application. Hypercorn calls this, as on its own task group."""
        self._waiting.append(request := _Request(self, scope, send))
        self._requests += 1
        self._body_due = trio.current_time() + STALL_TIMEOUT
        self._arrived.wake()
        return request.put

    async def _handle_requests(self) -> None:
        while True:
            await self._arrived.wait()
            while self._waiting:
                await self._handle(self._waiting.popleft())
            if not self._reading.cancel_called:
                self.acceptor.timers.set(self._time_out, IDLE_TIMEOUT)

    async def _handle(self, request: "_Request") -> None:
        try:
            with log_exceptions("an HTTP request"):
                await self._app(request.scope, request.receive, request.send)
            await request.send_to_protocol(None)
        finally:
            self._requests -= 1
            self._active_at = trio.current_time()


class _Request:
    """The ASGI channels of one request."""

    def __init__(
        self, connection: HttpConnection, scope: Scope, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        self.scope = scope
        self.send_to_protocol = send
        self._connection = connection
        self._events: deque[dict[str, Any]] = deque()
        self._arrived, self._taken = Wakeup(), Wakeup()

    async def put(self, event: dict[str, Any]) -> None:
        self._events.append(event)
        self._arrived.wake()
        while len(self._events) > _MAX_UNREAD and event.get("more_body"):
            await self._connection.wait_for_application(self._taken)

    async def receive(self) -> dict[str, Any]:
        while not self._events:
            await self._arrived.wait()
        self._taken.wake()
        return self._events.popleft()

    async def send(self, event: dict[str, Any]) -> None:
        if event["type"] != WHOLE_RESPONSE:
            await self.send_to_protocol(event)
            if event.get("more_body"):
                await self._connection.flush()
            return
        protocol = self._connection.protocol
        if not await protocol.respond_directly(event["status"], event["headers"], event["body"]):
            await self.send_to_protocol(event | {"type": "http.response.start"})
            await self.send_to_protocol(event | {"type": "http.response.body"})
