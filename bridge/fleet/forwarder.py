"""Passing one request to another replica, and its response back as it comes."""

import ssl
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from urllib.parse import quote, urlsplit

import h11
import trio

from bridge.core import limits
from bridge.core.concurrency import SingleFlight
from bridge.fleet import forwarded_header
from bridge.front.legacy.streamable_http import SESSION_HEADER
from bridge.http.connection import REUSE_WITHIN
from bridge.http.exchange import Exchange
from bridge.protocol.jsonrpc import HttpResponse

FAILURES = (OSError, trio.BrokenResourceError, trio.TooSlowError, h11.ProtocolError)
_CONNECT_TIMEOUT = 1
_WRITE_TIMEOUT = 30
_AVOID_FOR = 5  # seconds for which a replica is not tried, after a connection to it timed out
_AVOID_NON_REPLICA_FOR = 60  # likewise, after something that is no bridge answered at its address
_SILENCE = 5  # seconds of silence before a replica is probed, and then for it to answer the probe
_OWN_HEADERS = (b"connection", b"content-length", b"transfer-encoding", b"date", b"expect", b"upgrade", b"te")


class ReplicaConnection:
    """An HTTP/1.1 client connection to another replica, which can be used again."""

    def __init__(self, plain: trio.SocketStream, stream: trio.abc.Stream) -> None:
        self._socket = plain.socket
        self._stream = stream
        self._parser = h11.Connection(h11.CLIENT)
        self._idle_since = 0.0

    @classmethod
    async def open(cls, address: str, tls: ssl.SSLContext) -> "ReplicaConnection":
        url = urlsplit(address)
        with trio.fail_after(_CONNECT_TIMEOUT):
            if url.scheme == "unix":
                plain = await trio.open_unix_socket(address.removeprefix("unix:"))
            else:
                port = url.port or (443 if url.scheme == "https" else 80)
                plain = await trio.open_tcp_stream(url.hostname or "", port)
            if url.scheme != "https":
                return cls(plain, plain)
            secure = trio.SSLStream(plain, tls, server_hostname=url.hostname, https_compatible=True)
            try:
                await secure.do_handshake()
            except BaseException:
                plain.socket.close()
                raise
            return cls(plain, secure)

    async def send(
        self, method: str, target: bytes, headers: Iterable[tuple[bytes, bytes]], body: bytes
    ) -> None:
        length = (b"content-length", b"%d" % len(body))
        request = h11.Request(method=method, target=target, headers=[*headers, length])
        events = request, h11.Data(body), h11.EndOfMessage()
        with trio.fail_after(_WRITE_TIMEOUT):
            await self._stream.send_all(b"".join(self._parser.send(event) or b"" for event in events))

    async def receive(self, seconds: float) -> h11.Event:
        while isinstance(event := self._parser.next_event(), type):
            with trio.fail_after(seconds):
                self._parser.receive_data(bytes(await self._stream.receive_some()))
        return event

    def make_idle(self) -> bool:
        """Get ready for another request, and return whether the connection can take one."""
        if self._parser.our_state is not h11.DONE or self._parser.their_state is not h11.DONE:
            return False
        self._parser.start_next_cycle()
        self._idle_since = trio.current_time()
        return True

    @property
    def is_fresh(self) -> bool:
        """Whether it is safe to reuse. A stopping replica never closes a connection used so recently."""
        return trio.current_time() < self._idle_since + REUSE_WITHIN and not self._socket.is_readable()

    def close(self) -> None:
        self._socket.close()


class Unreached(Exception):
    """The request was not sent, or the replica is stopping and did not run it."""


class Broken(Exception):
    """The request was sent, and its response was cut short."""


class Forwarder:
    """Forwards requests over reused connections, and for a while avoids a replica that has failed."""

    def __init__(self, ca_file: str | None) -> None:
        self._tls = ssl.create_default_context(cafile=ca_file)
        self._idle: list[tuple[str, ReplicaConnection]] = []  # oldest first
        self._avoided: dict[str, float] = {}
        self._alive: dict[str, float] = {}  # until when each replica is taken to be alive
        self._probes: SingleFlight[bool] = SingleFlight()

    async def forward(self, exchange: Exchange, address: str, hop_header: bytes) -> None:
        """Send a request to a replica, and relay its response. Raises `Unreached` or `Broken`.

        Cancelling this closes the connection, which is how the owner learns that the client has gone.
        """
        if trio.current_time() < self._avoided.get(address, 0):
            raise Unreached
        connection = self._reuse(address) or await self._connect(address)
        target = quote(exchange.path).encode() + (b"?" + exchange.query if exchange.query else b"")
        headers = {b"host": b"replica"} | exchange.headers | {forwarded_header.HEADER: hop_header}
        passed_on = [(name, value) for name, value in headers.items() if name not in _OWN_HEADERS]
        try:
            await connection.send(exchange.method, target, passed_on, exchange.body)
            await self._relay(exchange, connection, address)
        except FAILURES:
            raise Broken from None
        finally:
            if connection.make_idle():
                self._idle.append((address, connection))
            else:
                connection.close()
            if len(self._idle) > limits.IDLE_REPLICA_CONNECTIONS:
                self._idle.pop(0)[1].close()

    def _reuse(self, address: str) -> ReplicaConnection | None:
        for index in reversed(range(len(self._idle))):
            if self._idle[index][0] == address:
                if (connection := self._idle.pop(index)[1]).is_fresh:
                    return connection
                connection.close()
        return None

    async def _connect(self, address: str) -> ReplicaConnection:
        self._avoided = {each: until for each, until in self._avoided.items() if trio.current_time() < until}
        try:
            return await ReplicaConnection.open(address, self._tls)
        except FAILURES as cause:
            if isinstance(cause, trio.TooSlowError):
                self._avoided[address] = trio.current_time() + _AVOID_FOR
            raise Unreached from None

    async def _receive(self, connection: ReplicaConnection, address: str) -> h11.Event:
        """Wait for the response's next event, for as long as the replica answers probes."""
        while True:
            with suppress(trio.TooSlowError):
                return await connection.receive(_SILENCE)
            self._alive = {each: until for each, until in self._alive.items() if trio.current_time() < until}
            if address in self._alive:
                continue
            if not await self._probes.share(address, partial(self._is_alive, address)):
                self._avoided[address] = trio.current_time() + _SILENCE + _AVOID_FOR
                raise Broken

    async def _is_alive(self, address: str) -> bool:
        with suppress(*FAILURES), closing(await ReplicaConnection.open(address, self._tls)) as connection:
            await connection.send("GET", b"/healthz", [(b"host", b"replica")], b"")
            await connection.receive(_SILENCE)
            self._alive[address] = trio.current_time() + _SILENCE
            return True
        return False

    async def _relay(self, exchange: Exchange, connection: ReplicaConnection, address: str) -> None:
        if not isinstance(response := await self._receive(connection, address), h11.Response):
            raise Broken
        headers = {name: value for name, value in response.headers if name not in _OWN_HEADERS}
        if headers.pop(forwarded_header.HEADER, None) is None:
            self._avoided[address] = trio.current_time() + _AVOID_NON_REPLICA_FOR
            raise Unreached
        streaming, pending = headers.get(b"content-type") == b"text/event-stream", bytearray()
        if streaming and SESSION_HEADER in headers:
            exchange.extra_headers.append((SESSION_HEADER, headers[SESSION_HEADER]))
        while isinstance(event := await self._receive(connection, address), h11.Data):
            searched = max(len(pending) - 1, 0)
            pending += event.data
            # Only whole events are passed on, so that an error can follow if the stream breaks.
            if streaming and (end := pending.rfind(b"\n\n", searched)) >= 0:
                events = bytes(pending[: end + 2])
                del pending[: end + 2]
                await exchange.stream(events)
        if streaming:
            await exchange.stream(b"", more=False)
        elif response.status_code == 503 and b'"reason":"draining"' in pending:
            raise Unreached
        else:
            await exchange.relay(HttpResponse(response.status_code, tuple(headers.items()), bytes(pending)))
