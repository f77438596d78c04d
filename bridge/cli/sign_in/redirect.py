"""The loopback listener to which the browser comes back after a sign-in (RFC 8252, 7.3)."""

import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import parse_qs, urlsplit

import h11
import trio

from bridge.oauth.errors import OAuthError

Answer = Callable[[str], Awaitable[str]]  # takes a response's query, and gives the page for the user

_REQUEST_TIMEOUT = 30  # seconds. Browsers open connections that they never use
_HEAD_BYTES = 2**18  # a browser sends every cookie that any program on this machine has set
_HEADERS = [
    ("content-type", "text/plain; charset=utf-8"),
    ("x-content-type-options", "nosniff"),
    ("cache-control", "no-store"),
    ("referrer-policy", "no-referrer"),
    ("connection", "close"),
]


def is_response(query: str) -> bool:
    return bool(parse_qs(query).keys() & {"code", "error", "state"})


class RedirectListener:
    """Listens at `uri`: the one given, or else one on a free port."""

    def __init__(self, uri: str | None = None) -> None:
        parts = urlsplit(uri or "http://127.0.0.1:0/callback")
        host, family = ("::1", socket.AF_INET6) if parts.hostname == "::1" else ("127.0.0.1", socket.AF_INET)
        try:
            self._socket = socket.create_server((host, parts.port or 0), family=family)
        except OSError as cause:
            raise OAuthError(
                f"Cannot listen at {parts.geturl()} for the browser: {cause.strerror}."
            ) from None
        self.uri = uri or f"http://{host}:{self._socket.getsockname()[1]}{parts.path}"
        self._path = (parts.path or "/").encode()

    def close(self) -> None:
        self._socket.close()

    async def serve(self, answer: Answer) -> None:
        async def handle(stream: trio.SocketStream) -> None:
            with suppress(h11.ProtocolError, trio.BrokenResourceError, trio.TooSlowError):
                await self._handle(stream, answer)

        await trio.serve_listeners(
            handle, [trio.SocketListener(trio.socket.from_stdlib_socket(self._socket))]
        )

    async def _handle(self, stream: trio.SocketStream, answer: Answer) -> None:
        connection = h11.Connection(h11.SERVER, max_incomplete_event_size=_HEAD_BYTES)
        with trio.fail_after(_REQUEST_TIMEOUT):
            while (request := connection.next_event()) is h11.NEED_DATA:
                connection.receive_data(await stream.receive_some())
        if not isinstance(request, h11.Request):
            return
        path, _, query = request.target.partition(b"?")
        status, page = 404, "This address only takes the end of a sign-in."
        if (request.method, path) == (b"GET", self._path) and is_response(query.decode()):
            status, page = 200, await answer(query.decode())
        body = f"{page}\n".encode(errors="replace")
        head = h11.Response(status_code=status, headers=[*_HEADERS, ("content-length", str(len(body)))])
        with trio.move_on_after(1, shield=True):  # the sign-in is over, and its user should hear how
            await stream.send_all(connection.send(head) + connection.send(h11.Data(data=body)))
