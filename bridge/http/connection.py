"""One client's HTTP/1.1 connection.

Hypercorn speaks the protocol, with one shortcut. A plain request (see `plain_request`) goes straight to the
application, and a small response to it straight to the socket. If such an exchange turns out to need more,
such as a stream, hypercorn is given the request's bytes after all, and carries on from there.

This file replaces hypercorn's own connection handling, which under Trio:

- lets an error on one connection end the process, and has no back-pressure on HTTP/2;
- shields writes, so a client that stops reading holds up shutdown;
- deadlocks when a request is answered without its body being read;
- keeps a closed connection's descriptor until the keep-alive timeout;
- misses a disconnect once any byte follows a request.

An application is cancelled when its client goes away, so it need not watch `receive()`.
"""

import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol, cast
from urllib.parse import unquote

import h11
import structlog
import trio
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData
from hypercorn.utils import parse_socket_addr

from bridge.core import net
from bridge.core.concurrency import CoarseTimers, Wakeup, log_exceptions
from bridge.core.memory import Memory
from bridge.http.exchange import WHOLE_RESPONSE, App, Scope, raw_refusal
from bridge.http.header_lines import header_lines
from bridge.http.hypercorn_protocol import HypercornProtocol, http_date
from bridge.http.plain_request import plain_request_in

IDLE_TIMEOUT = 75  # seconds for a request's headers to arrive; above the 60 of most load balancers
STALL_TIMEOUT = 30  # seconds for any progress in a body, in either direction
_STALL_WHEN_SHORT = 10  # the same for a large response, while other messages wait for its memory
LINGER = 2  # seconds of discarding input before closing, or the reset would destroy our response
_SLOWEST_BODY = 8192  # bytes a second; a body that falls `STALL_TIMEOUT` behind this rate is refused
REUSE_WITHIN = 0.2  # a client that sends its next request this soon never finds its connection closing
CHUNK = 2**16
_TLS_RECORD = 2**14
_MAX_UNREAD = 4  # chunks of a body that may be read ahead of the application
_BODY_WAIT = 0.005  # seconds for a plain request's body, which some clients write apart from the head
_PLAIN_SCOPE = {
    "type": "http",
    "asgi": {"spec_version": "2.1", "version": "3.0"},
    "http_version": "1.1",
    "method": "POST",
    "root_path": "",
    "extensions": {},
}
BROKEN = (trio.BrokenResourceError, trio.ClosedResourceError, ssl.SSLError, OSError)


class ConnectionOwner(Protocol):
    """What a connection needs of the acceptor that made it."""

    timers: CoarseTimers
    closing: bool
    memory: Memory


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

    protocol: HypercornProtocol
    _scope: dict[str, Any]  # the part of ASGI's scope that all plain requests have in common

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
        self._plain: tuple[_Request, bytes] | None = None  # an unanswered request that hypercorn has not seen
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
        self.protocol = HypercornProtocol(self, tls, remote, local, self._on_event)
        self._scope = _PLAIN_SCOPE | {"scheme": "https" if tls else "http", "client": remote, "server": local}
        self.acceptor.timers.set(self._time_out, IDLE_TIMEOUT)
        self.protocol.can_read = cast(Any, _Pause(self))
        with self._reading:
            while True:
                data = await self.read()
                is_new_request = not self._requests and self.protocol.is_between_requests
                if is_new_request and not (data := await self._take_plain(data)):
                    continue
                await self.involve_hypercorn()
                await self.protocol.feed(data)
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

    async def _take_plain(self, data: bytes) -> bytes:
        """Queue the request that `data` begins, if it is plain. Otherwise return all that has been read."""
        if (head := plain_request_in(data)) is None:
            return data
        if len(data) < head.size:
            self._active_at = trio.current_time()
            with trio.move_on_after(_BODY_WAIT):
                while len(data) < head.size:
                    data += await self.read()
            if len(data) != head.size:
                return data
        path, _, query = head.target.partition(b"?")
        own = {
            "path": unquote(path.decode()),
            "raw_path": path,
            "query_string": query,
            "headers": head.headers,
        }
        request = self._queue(self._scope | own)
        request.events.append({"type": "http.request", "body": data[head.head_size :]})
        self._plain = request, data
        self.acceptor.timers.clear(self._time_out)
        return b""

    async def respond_directly(self, request: "_Request", event: dict[str, Any]) -> bool:
        """Write a whole response to a plain request. Returns False if hypercorn must do it."""
        if self._plain is None or self.acceptor.closing:
            return False
        if (headers := header_lines(event["headers"])) is None:
            return False
        self._plain, request.is_answered, date = None, True, http_date(int(time.time()))
        self._output += (
            b"HTTP/1.1 %d \r\n%sdate: %s\r\n\r\n" % (event["status"], headers, date),
            event["body"],
        )
        await self.flush()
        return True

    async def involve_hypercorn(self) -> None:
        """Have hypercorn read the plain request that is being served, if any. This never waits."""
        if self._plain:
            await self.protocol.feed(self._plain[1])  # which calls `spawn_app`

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
        if self._plain:
            request, self._plain = self._plain[0], None
            request.send_to_protocol = send
            return request.put_unless_body
        (request := self._queue(scope)).send_to_protocol = send
        self._body_due = trio.current_time() + STALL_TIMEOUT
        return request.put

    def _queue(self, scope: Scope) -> "_Request":
        self._waiting.append(request := _Request(self, scope))
        self._requests += 1
        self._arrived.wake()
        return request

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
            if not request.is_answered:
                await self.involve_hypercorn()
                await request.send_to_protocol(None)
        finally:
            self._requests -= 1
            self._active_at = trio.current_time()


class _Request:
    """The ASGI channels of one request."""

    send_to_protocol: Callable[[Any], Awaitable[None]]  # once hypercorn has seen the request

    def __init__(self, connection: HttpConnection, scope: Scope) -> None:
        self.scope = scope
        self.events: list[dict[str, Any]] = []  # for the application
        self.is_answered = False  # without hypercorn
        self._connection = connection
        self._arrived, self._taken = Wakeup(), Wakeup()

    async def put(self, event: dict[str, Any]) -> None:
        self.events.append(event)
        self._arrived.wake()
        while len(self.events) > _MAX_UNREAD and event.get("more_body"):
            await self._connection.wait_for_application(self._taken)

    async def put_unless_body(self, event: dict[str, Any]) -> None:
        """For a plain request, whose body the application has had already."""
        if event["type"] != "http.request":
            await self.put(event)

    async def receive(self) -> dict[str, Any]:
        while not self.events:
            await self._arrived.wait()
        self._taken.wake()
        return self.events.pop(0)

    async def send(self, event: dict[str, Any]) -> None:
        is_whole = event["type"] == WHOLE_RESPONSE
        if is_whole and await self._connection.respond_directly(self, event):
            return
        await self._connection.involve_hypercorn()
        if is_whole:
            await self.send_to_protocol(event | {"type": "http.response.start"})
            await self.send_to_protocol(event | {"type": "http.response.body"})
        else:
            await self.send_to_protocol(event)
            if event.get("more_body"):
                await self._connection.flush()
