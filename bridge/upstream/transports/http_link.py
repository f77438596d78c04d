"""One connection to a server's URL, as an httpx2 transport. It connects again whenever it has to."""

import ssl
from collections.abc import Callable
from contextlib import suppress
from typing import Self

import httpx2
import trio

from bridge.core.proxies import Proxy
from bridge.http.client_connection import BadRequest, ClientConnection
from bridge.http.response_reader import BadResponse
from bridge.upstream.transports import tcp_keep_alive

# In seconds. There is no timeout for reading, since a stream may be silent for hours.
_CONNECT_TIMEOUT = 15.0
_REUSE_WITHIN = 4  # a POST on a connection that the server is just closing cannot be repeated. Most wait 5

Trust = Callable[[], ssl.SSLContext]  # gives the context for an https URL

_FAILURES = (BadResponse, trio.BrokenResourceError)


def new_link(tls: Trust, proxy: Proxy | None, socket: str | None) -> httpx2.AsyncBaseTransport:
    """`socket` is the path of a Unix socket, if the server is at one."""
    return _ProxyLink(tls(), proxy) if proxy else _DirectLink(tls, socket)


async def connect(url: httpx2.URL, socket: str | None) -> trio.SocketStream:
    if socket:
        return await trio.open_unix_socket(socket)
    return await trio.open_tcp_stream(
        url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)
    )


class _ProxyLink(httpx2.AsyncHTTPTransport):
    """Leaves it to httpx2 to get through an HTTP or SOCKS proxy."""

    def __init__(self, tls: ssl.SSLContext, proxy: Proxy) -> None:
        one = httpx2.Limits(max_connections=1, keepalive_expiry=_REUSE_WITHIN)
        super().__init__(verify=tls, limits=one, proxy=proxy.url)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        request.extensions = {"timeout": {"connect": _CONNECT_TIMEOUT}, "trace": tcp_keep_alive.on_trace}
        return await super().handle_async_request(request)


def _as_httpx(cause: Exception) -> httpx2.TransportError:
    return (httpx2.RemoteProtocolError if isinstance(cause, BadResponse) else httpx2.ReadError)(str(cause))


class _Body(httpx2.AsyncByteStream):
    """The body of a response on a `_DirectLink`."""

    def __init__(self, connection: ClientConnection) -> None:
        self._connection = connection

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> bytes:
        try:
            if piece := await self._connection.receive_piece():
                return piece
        except _FAILURES as cause:
            raise _as_httpx(cause) from None
        raise StopAsyncIteration

    async def aclose(self) -> None:
        if not self._connection.is_reusable:
            self._connection.close()  # which is how a modern server learns of a cancel


class _DirectLink(httpx2.AsyncBaseTransport):
    """Uses the bridge's own `ClientConnection`, and fails with the exceptions that httpx2 would raise."""

    def __init__(self, tls: Trust, socket: str | None) -> None:
        self._tls = tls
        self._socket = socket
        self._connection: ClientConnection | None = None
        self._url: httpx2.URL | None = None  # that the connection was made for

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        connection = self._reusable_for(request.url) or await self._connect(request.url)
        try:
            with suppress(trio.BrokenResourceError):  # a server may refuse a request without reading it all
                await _send(connection, request)
            while (head := await connection.receive_head()).status < 200:
                await trio.lowlevel.checkpoint()
        except BaseException as cause:
            await self.aclose()
            if isinstance(cause, BadRequest):
                raise httpx2.LocalProtocolError("A header has a character that is not allowed.") from None
            if isinstance(cause, _FAILURES):
                raise _as_httpx(cause) from None
            raise
        return httpx2.Response(head.status, headers=head.headers, stream=_Body(connection))

    def _reusable_for(self, url: httpx2.URL) -> ClientConnection | None:
        connection, earlier = self._connection, self._url
        if connection and earlier and connection.is_reusable and connection.is_fresh(_REUSE_WITHIN):
            is_same_origin = url is earlier or (url.scheme, url.netloc) == (earlier.scheme, earlier.netloc)
            return connection if is_same_origin else None
        return None

    async def _connect(self, url: httpx2.URL) -> ClientConnection:
        await self.aclose()
        try:
            tls = self._tls() if url.scheme == "https" else None
            if tls:
                tls.set_alpn_protocols(["http/1.1"])
            with trio.fail_after(_CONNECT_TIMEOUT):
                connection = ClientConnection(await connect(url, self._socket))
                if not self._socket:
                    tcp_keep_alive.turn_on(connection.socket)
                if tls:
                    await connection.start_tls(tls, url.raw_host.decode())
        except trio.TooSlowError:
            raise httpx2.ConnectTimeout("") from None
        except trio.BrokenResourceError as cause:  # in the TLS handshake
            raise httpx2.ConnectError(str(cause.__cause__ or cause)) from None
        except (OSError, UnicodeError) as cause:
            raise httpx2.ConnectError(str(cause)) from None
        self._connection, self._url = connection, url
        return connection

    async def aclose(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None


async def _send(connection: ClientConnection, request: httpx2.Request) -> None:
    """A function of its own, so that no variable keeps the body while the call runs."""
    assert isinstance(request.stream, httpx2.AsyncByteStream)
    pieces = aiter(request.stream)  # one piece, whose memory is counted until another is asked for
    await connection.send(request.method, request.url.raw_path, request.headers.raw, await anext(pieces, b""))
    await anext(pieces, None)
