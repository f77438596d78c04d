"""Passing one request to another replica, and its response back as it comes."""

import math
import ssl
from urllib.parse import quote

import h11
import trio

from bridge.daemon.fleet import hop
from bridge.daemon.fleet.link import FAILURES, Link
from bridge.front.exchange import Exchange
from bridge.front.legacy_http import SESSION_HEADER
from bridge.protocol.jsonrpc import HttpResponse

_MAX_IDLE = 64
_SHUNNED_FOR = 5  # seconds, after a replica has kept a connection waiting
_SILENCE = 45  # a replica writes at least every 15 s, if its client takes a stream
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

    async def forward(self, exchange: Exchange, address: str, voucher: bytes) -> None:
        """Cancelling this closes the connection, which is how the owner learns that the client has gone."""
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
            await _relay(exchange, link)
        except FAILURES:
            raise Broken from None
        finally:
            if link.rest():
                self._idle.append((address, link))
            else:
                link.close()
            if len(self._idle) > _MAX_IDLE:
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
        if address in self._shunned:
            raise Unreached
        try:
            return await Link.open(address, self._tls)
        except FAILURES as cause:
            if isinstance(cause, trio.TooSlowError):
                self._shunned[address] = trio.current_time() + _SHUNNED_FOR
            raise Unreached from None


async def _relay(exchange: Exchange, link: Link) -> None:
    timeout = _SILENCE if exchange.accepts_stream else math.inf
    if not isinstance(response := await link.receive(timeout), h11.Response):
        raise Broken
    headers = {name: value for name, value in response.headers if name not in _OWN_HEADERS}
    streaming, pending = headers.get(b"content-type") == b"text/event-stream", bytearray()
    if streaming and SESSION_HEADER in headers:
        exchange.extra_headers.append((SESSION_HEADER, headers[SESSION_HEADER]))
    while isinstance(event := await link.receive(timeout), h11.Data):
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
