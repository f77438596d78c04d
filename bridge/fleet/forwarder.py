"""Passing one request to another replica, and reading its response."""

import ssl
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from functools import partial
from typing import TypeVar
from urllib.parse import quote, urlsplit

import trio

from bridge.core import limits
from bridge.core.concurrency import SingleFlight
from bridge.core.errors import reason_in
from bridge.fleet import forwarded_header
from bridge.fleet.relay import Read, Relay
from bridge.http.client_connection import BadRequest, ClientConnection
from bridge.http.connection import REUSE_WITHIN
from bridge.http.header_lines import Header
from bridge.http.response_reader import BadResponse, ResponseHead
from bridge.protocol.jsonrpc import HttpResponse, Reply
from bridge.protocol.raw_json import as_object, member

T = TypeVar("T")

FAILURES = (OSError, trio.BrokenResourceError, trio.TooSlowError, BadRequest, BadResponse)
_CONNECT_TIMEOUT = 1
_WRITE_TIMEOUT = 30
_AVOID_FOR = 5  # seconds for which a replica is not tried, after a connection to it timed out
_AVOID_NON_REPLICA_FOR = 60  # likewise, after something that is no bridge answered at its address
_SILENCE = 5  # seconds of silence before a replica is probed, and then for it to answer the probe
_CONTINUE_WAIT = 1  # seconds for a new connection to be admitted, before the body is sent regardless
_RECONNECT_AFTER = 0.05
# Seconds for which a replica that closes every connection unanswered is taken to be full. After that it is
# taken to be gone, since a port forwarder does the same for a replica that has died.
_FULL_FOR = 15
_CLOSED = (trio.BrokenResourceError, BadResponse)
_OWN_HEADERS = (b"connection", b"content-length", b"transfer-encoding", b"date", b"expect", b"upgrade", b"te")


async def open_replica(address: str, tls: ssl.SSLContext) -> ClientConnection:
    url = urlsplit(address)
    with trio.fail_after(_CONNECT_TIMEOUT):
        if url.scheme == "unix":
            return ClientConnection(await trio.open_unix_socket(address.removeprefix("unix:")))
        port = url.port or (443 if url.scheme == "https" else 80)
        connection = ClientConnection(await trio.open_tcp_stream(url.hostname or "", port))
        try:
            if url.scheme == "https":
                await connection.start_tls(tls, url.hostname)
        except trio.BrokenResourceError as cause:
            if isinstance(cause.__cause__, ssl.SSLEOFError | ssl.SSLSyscallError | ConnectionError):
                raise _TurnedAway from None
            raise
        return connection


async def _send_once_admitted(
    connection: ClientConnection, method: str, target: bytes, headers: list[Header], body: bytes
) -> ResponseHead | None:
    """Send the first request of a connection, and return the response if that comes before the body.

    A full replica may close a connection without a word, just as one does that dies while it runs a
    call. With the body held back until `100 Continue` (RFC 9110, 10.1.1), the two can be told apart.
    """
    try:
        await connection.send(method, target, [*headers, (b"expect", b"100-continue")], body, holds_body=True)
        with trio.move_on_after(_CONTINUE_WAIT):
            if (head := await connection.receive_head()).status >= 200:
                return head
    except _CLOSED:
        raise (Unreached if connection.was_answered else _TurnedAway) from None
    await connection.send_body(body)
    return None


class Unreached(Exception):
    """The request was not sent, or the replica is stopping and did not run it."""


class Declined(Unreached):
    """The replica has answered that it will not run the request."""


class AtCapacity(Exception):
    """The replica is at `max_connections`, and did not run the request."""


class _TurnedAway(Exception):
    """A new connection was closed without a word, before it had carried a call."""


class Broken(Exception):
    """The request was sent, and its response was cut short."""


class Forwarder:
    """Forwards requests over reused connections, and for a while avoids a replica that has failed."""

    def __init__(self, connect: Callable[[str], Awaitable[ClientConnection]]) -> None:
        """`connect` opens a connection to an address."""
        self._open = connect
        self._idle: list[tuple[str, ClientConnection]] = []  # oldest first
        self._avoided: dict[str, float] = {}
        self._alive: dict[str, float] = {}  # until when each replica is taken to be alive
        self._turned_away: dict[str, float] = {}  # since when each has closed every connection unanswered
        self._probes: SingleFlight[bool] = SingleFlight()

    async def forward(self, relay: Relay, address: str, hop: dict[bytes, bytes]) -> None:
        """Relay a request, with the headers in `hop` added, and then its response.

        Raises `Unreached`, `AtCapacity` or `Broken`. Cancelling this closes the connection, which is how the
        owner learns that the client has gone.
        """
        if trio.current_time() < self._avoided.get(address, 0):
            raise Unreached
        for is_last in False, True:  # a replica that has just died refuses the second connection
            with suppress(_TurnedAway):
                return await self._forward_once(relay, address, hop)
            await trio.sleep(0 if is_last else _RECONNECT_AFTER)
        since = self._turned_away.setdefault(address, trio.current_time())
        raise AtCapacity if trio.current_time() < since + _FULL_FOR else Unreached

    async def _forward_once(self, relay: Relay, address: str, hop: dict[bytes, bytes]) -> None:
        exchange = relay.exchange
        connection = self._reuse(address) or await self._connect(address)
        target = quote(exchange.path).encode() + (b"?" + exchange.query if exchange.query else b"")
        headers = {b"host": b"replica"} | exchange.headers | hop
        passed_on = [(name, value) for name, value in headers.items() if name not in _OWN_HEADERS]
        passed_on.append((b"content-length", b"%d" % len(exchange.body)))
        try:
            head, request = None, (exchange.method, target, passed_on, exchange.body)
            if exchange.body and not connection.was_answered:
                head = await _send_once_admitted(connection, *request)
            else:
                await connection.send(*request)
            while head is None or head.status < 200:
                head = await self._while_alive(address, connection.receive_head)
            await self._relay(relay, head, connection, address)
        except FAILURES as cause:
            if isinstance(cause, _CLOSED) and not (exchange.body or connection.was_answered):
                raise _TurnedAway from None  # a GET or a DELETE, which may be repeated
            raise Broken from None
        finally:
            if connection.was_answered:
                self._turned_away.pop(address, None)
            if connection.is_reusable:
                self._idle.append((address, connection))
            else:
                connection.close()
            if len(self._idle) > limits.IDLE_REPLICA_CONNECTIONS:
                self._idle.pop(0)[1].close()

    def close_idle(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    def _reuse(self, address: str) -> ClientConnection | None:
        for index in reversed(range(len(self._idle))):
            if self._idle[index][0] == address:
                # A replica that is stopping never closes a connection that was used so recently.
                if (connection := self._idle.pop(index)[1]).is_fresh(REUSE_WITHIN):
                    return connection
                connection.close()
        return None

    async def _connect(self, address: str) -> ClientConnection:
        self._avoided = {each: until for each, until in self._avoided.items() if trio.current_time() < until}
        try:
            connection = await self._open(address)
        except FAILURES as cause:
            if isinstance(cause, trio.TooSlowError):
                self._avoided[address] = trio.current_time() + _AVOID_FOR
            self._turned_away.pop(address, None)
            raise Unreached from None
        connection.write_timeout = _WRITE_TIMEOUT
        return connection

    async def _while_alive(self, address: str, receive: Callable[[], Awaitable[T]]) -> T:
        """Wait for the next part of a response, for as long as the replica answers probes."""
        while True:
            with trio.move_on_after(_SILENCE):
                return await receive()
            self._alive = {each: until for each, until in self._alive.items() if trio.current_time() < until}
            if address in self._alive:
                continue
            if not await self._probes.share(address, partial(self._is_alive, address)):
                self._avoided[address] = trio.current_time() + _SILENCE + _AVOID_FOR
                raise Broken

    async def _is_alive(self, address: str) -> bool:
        try:
            with closing(await self._open(address)) as connection, suppress(*_CLOSED):
                await connection.send("GET", b"/healthz", [(b"host", b"replica")], b"")
                with trio.fail_after(_SILENCE):
                    await connection.receive_head()
        except _TurnedAway:
            pass  # to close a connection is a sign of life too, and all that a full replica may give
        except FAILURES:
            return False
        self._alive[address] = trio.current_time() + _SILENCE
        return True

    async def _relay(
        self, relay: Relay, response: ResponseHead, connection: ClientConnection, address: str
    ) -> None:
        headers = {name: value for name, value in response.headers if name not in _OWN_HEADERS}
        read_body = partial(self._while_alive, address, connection.receive_piece)
        if headers.pop(forwarded_header.HEADER, None) is None:
            # A bridge refuses a connection without reading its request, and so without this header.
            with suppress(*FAILURES, Broken), trio.move_on_after(_SILENCE):
                if response.status == 503 and _reason_in(await _start_of(read_body)) == "busy":
                    raise AtCapacity
            self._avoided[address] = trio.current_time() + _AVOID_NON_REPLICA_FOR
            raise Unreached
        if headers.get(b"content-type") == b"text/event-stream":
            return await relay.pass_events(headers, read_body)
        body = await _start_of(read_body)
        if response.status == 503 and _reason_in(body) == "draining":
            raise Declined
        start = HttpResponse(response.status, tuple(headers.items()), body)
        if len(body) <= limits.SMALL_MESSAGE_BYTES:
            return await relay.exchange.relay(start)
        return await relay.pass_body(start, dict(response.headers).get(b"content-length"), read_body)


async def _start_of(read_body: Read) -> bytes:
    """All of a small body, or else a little more than a small body may hold."""
    body = b""
    while len(body) <= limits.SMALL_MESSAGE_BYTES and (piece := await read_body()):
        body += piece
    return body


def _reason_in(body: bytes) -> str | None:
    return reason_in(Reply(member(as_object(body) or {}, "error"), failed=True))
