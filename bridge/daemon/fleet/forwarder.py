"""Passing one request to another replica, and its response back as it comes."""

import ssl
from contextlib import closing, suppress
from functools import partial
from urllib.parse import quote

import h11
import trio

from bridge.core import limits
from bridge.core.flights import Flights
from bridge.daemon.fleet import hop
from bridge.daemon.fleet.link import FAILURES, Link
from bridge.front.exchange import Exchange
from bridge.front.legacy_http import SESSION_HEADER
from bridge.protocol.jsonrpc import HttpResponse

_SHUNNED_FOR = 5  # seconds, after a replica has kept a connection waiting
_STRANGER_SHUNNED_FOR = 60  # after something else has answered at a replica's address
_SILENCE = 5  # seconds, after which a replica is asked whether it is alive, and then for it to say so
_OWN_HEADERS = (b"connection", b"content-length", b"transfer-encoding", b"date", b"expect", b"upgrade", b"te")


class Unreached(Exception):
    """The request was not sent, or the replica is stopping and did not run it."""


class Broken(Exception):
    """The request was sent, and its response was cut short."""


class Forwarder:
    def __init__(self, ca_file: str | None) -> None:
        self._tls = ssl.create_default_context(cafile=ca_file)
        self._idle: list[tuple[str, Link]] = []  # oldest first
        self._shunned: dict[str, float] = {}
        self._alive: dict[str, float] = {}  # until when that is taken for granted
        self._probes: Flights[bool] = Flights()

    async def forward(self, exchange: Exchange, address: str, voucher: bytes) -> None:
        """Cancelling this closes the connection, which is how the owner learns that the client has gone."""
        if trio.current_time() < self._shunned.get(address, 0):
            raise Unreached
        link = self._reuse(address) or await self._connect(address)
        target = quote(exchange.path).encode() + (b"?" + exchange.query if exchange.query else b"")
        headers = {b"host": b"replica"} | exchange.headers | {hop.HEADER: voucher}
        try:
            await link.send(
                exchange.method,
                target,
                (h for h in headers.items() if h[0] not in _OWN_HEADERS),
                exchange.body,
            )
            await self._relay(exchange, link, address)
        except FAILURES:
            raise Broken from None
        finally:
            if link.rest():
                self._idle.append((address, link))
            else:
                link.close()
            if len(self._idle) > limits.IDLE_REPLICA_CONNECTIONS:
                self._idle.pop(0)[1].close()

    def _reuse(self, address: str) -> Link | None:
        for index in reversed(range(len(self._idle))):
            if self._idle[index][0] == address:
                if (link := self._idle.pop(index)[1]).is_fresh:
                    return link
                link.close()
        return None

    async def _connect(self, address: str) -> Link:
        self._shunned = {each: until for each, until in self._shunned.items() if trio.current_time() < until}
        try:
            return await Link.open(address, self._tls)
        except FAILURES as cause:
            if isinstance(cause, trio.TooSlowError):
                self._shunned[address] = trio.current_time() + _SHUNNED_FOR
            raise Unreached from None

    async def _receive(self, link: Link, address: str) -> h11.Event:
        """A call may be silent for any time, as long as its replica is not."""
        while True:
            with suppress(trio.TooSlowError):
                return await link.receive(_SILENCE)
            self._alive = {each: until for each, until in self._alive.items() if trio.current_time() < until}
            if address in self._alive:
                continue
            if not await self._probes.share(address, partial(self._is_alive, address)):
                self._shunned[address] = trio.current_time() + _SILENCE + _SHUNNED_FOR
                raise Broken

    async def _is_alive(self, address: str) -> bool:
        with suppress(*FAILURES), closing(await Link.open(address, self._tls)) as link:
            await link.send("GET", b"/healthz", [(b"host", b"replica")], b"")
            await link.receive(_SILENCE)
            self._alive[address] = trio.current_time() + _SILENCE
            return True
        return False

    async def _relay(self, exchange: Exchange, link: Link, address: str) -> None:
        if not isinstance(response := await self._receive(link, address), h11.Response):
            raise Broken
        headers = {name: value for name, value in response.headers if name not in _OWN_HEADERS}
        if headers.pop(hop.HEADER, None) is None:
            self._shunned[address] = trio.current_time() + _STRANGER_SHUNNED_FOR
            raise Unreached
        streaming, pending = headers.get(b"content-type") == b"text/event-stream", bytearray()
        if streaming and SESSION_HEADER in headers:
            exchange.extra_headers.append((SESSION_HEADER, headers[SESSION_HEADER]))
        while isinstance(event := await self._receive(link, address), h11.Data):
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
