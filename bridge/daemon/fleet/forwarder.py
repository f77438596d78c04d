"""Passing one request to another replica, and its response back as it comes."""

import ssl
from contextlib import aclosing
from urllib.parse import quote

import httpx2
import trio

from bridge.core.web import trusting
from bridge.daemon.fleet import hop
from bridge.daemon.httpd import REUSE_WITHIN
from bridge.front.exchange import Exchange
from bridge.protocol.jsonrpc import HttpResponse

_MAX_IDLE = 64
_MAX_ADDRESSES = 256
_SHUNNED_FOR = 5  # seconds, after a replica has kept a connection waiting
# A replica that stops never closes a connection this young, so no request is lost on one.
_LIMITS = httpx2.Limits(max_connections=1, keepalive_expiry=REUSE_WITHIN)
# A replica writes at least every 15 s, unless its client takes no stream.
_TIMEOUTS = {"connect": 1.0, "write": 30.0}
_STREAM_TIMEOUTS = _TIMEOUTS | {"read": 45.0}
_OWN_HEADERS = (b"connection", b"content-length", b"transfer-encoding", b"date", b"expect", b"upgrade", b"te")


class Unreached(Exception):
    """The request was not sent, or the replica is stopping and did not run it."""


class Broken(Exception):
    """The request was sent, and its response was cut short."""


class Forwarder:
    def __init__(self, ca_file: str | None) -> None:
        self._tls = trusting(ca_file)
        self._idle: dict[str, list[httpx2.AsyncHTTPTransport]] = {}
        self._shunned: dict[str, float] = {}

    async def forward(self, exchange: Exchange, address: str, voucher: bytes) -> None:
        """Cancelling this closes the connection, which is how the owner learns that the client has gone."""
        if trio.current_time() < self._shunned.get(address, 0):
            raise Unreached
        socket = address.removeprefix("unix:") if address.startswith("unix:") else None
        idle = self._idle.get(address, [])
        link = idle.pop() if idle else httpx2.AsyncHTTPTransport(verify=self._tls, limits=_LIMITS, uds=socket)
        try:
            url = ("http://localhost" if socket else address) + quote(exchange.path)
            await self._relay(exchange, link, httpx2.URL(url, query=exchange.query or None), voucher)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as cause:
            if isinstance(cause, httpx2.ConnectTimeout):
                self._shunned[address] = trio.current_time() + _SHUNNED_FOR
            raise Unreached from None
        except (httpx2.RequestError, ssl.SSLError):
            raise Broken from None
        finally:
            await self._put_back(address, link)

    async def _relay(
        self, exchange: Exchange, link: httpx2.AsyncHTTPTransport, url: httpx2.URL, voucher: bytes
    ) -> None:
        headers = [pair for pair in exchange.headers.items() if pair[0] not in _OWN_HEADERS]
        request = httpx2.Request(
            exchange.method,
            url,
            headers=[*headers, (hop.HEADER, voucher)],
            content=exchange.body,
            extensions={"timeout": _STREAM_TIMEOUTS if exchange.accepts_stream else _TIMEOUTS},
        )
        response = await link.handle_async_request(request)
        try:
            if response.headers.get("content-type") == "text/event-stream":
                await _relay_stream(exchange, response)
                return
            body = await response.aread()
        finally:
            with trio.move_on_after(1, shield=True):
                await response.aclose()
        if response.status_code == 503 and b'"reason":"draining"' in body:
            raise Unreached
        passed = tuple(
            (name, value) for name, value in response.headers.raw if name.lower() not in _OWN_HEADERS
        )
        await exchange.relay(HttpResponse(response.status_code, passed, body))

    async def _put_back(self, address: str, link: httpx2.AsyncHTTPTransport) -> None:
        idle = self._idle[address] = self._idle.pop(address, [])
        idle.append(link)
        spare = [idle.pop(0)] if len(idle) > _MAX_IDLE else []
        if len(self._idle) > _MAX_ADDRESSES:
            self._shunned.pop(oldest := next(iter(self._idle)), None)
            spare += self._idle.pop(oldest)
        for each in spare:
            with trio.move_on_after(1, shield=True):
                await each.aclose()


async def _relay_stream(exchange: Exchange, response: httpx2.Response) -> None:
    """Only whole events are passed on, so that an error can follow if the stream breaks."""
    if session := response.headers.get("mcp-session-id"):
        exchange.extra_headers.append((b"mcp-session-id", session.encode()))
    pending = bytearray()
    async with aclosing(response.aiter_raw()) as chunks:
        async for chunk in chunks:
            searched = max(len(pending) - 1, 0)
            pending += chunk
            if (end := pending.rfind(b"\n\n", searched)) >= 0:
                events = bytes(pending[: end + 2])
                del pending[: end + 2]
                await exchange.stream(events)
    await exchange.stream(b"", more=False)
