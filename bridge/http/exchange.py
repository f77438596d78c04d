"""One HTTP request and its response, over bare ASGI."""

import itertools
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import structlog
import trio

from bridge.core import limits
from bridge.core.errors import Reason
from bridge.core.memory import Account, Reservation
from bridge.core.settings import FrontSettings
from bridge.core.taps import Taps
from bridge.http.header_lines import Header
from bridge.http.request_body import BodyReader, NoRoom
from bridge.protocol import framing, jsonrpc
from bridge.protocol.jsonrpc import Body, HttpResponse, ProtocolError, Response

Scope = Mapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]

# An addition to ASGI: one event for both the start and the body, which a connection can write faster.
WHOLE_RESPONSE = "http.response.whole"

_SLICE = 2**18  # bytes of a large response that are copied and written at a time

MADE_UP = b"mcp-bridge-made-up-headers"
RETRY_SOON = (b"retry-after", b"1")
_JSON = (b"content-type", b"application/json")
_STREAM = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class HttpError(Exception):
    """Raised to refuse a request, with an HTTP status and a JSON-RPC error as the body."""

    def __init__(self, status: int, cause: ProtocolError | str, headers: Iterable[Header] = ()) -> None:
        super().__init__(str(cause))
        self.status = status
        self.cause = ProtocolError(jsonrpc.INVALID_REQUEST, cause) if isinstance(cause, str) else cause
        self.headers = list(headers)


def raw_refusal(status: int, reason: Reason, text: str) -> bytes:
    """A whole response as it goes on the wire, for a request that has not been read."""
    data = {"reason": reason, "outcome": "not_run"}
    body = jsonrpc.dump(Response(None, jsonrpc.error(jsonrpc.INTERNAL_ERROR, text, data)))
    headers = b"connection: close\r\ncontent-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    return b"HTTP/1.1 %d \r\n%s\r\n%s" % (status, headers, body)


def _accepts(accept: bytes, kind: bytes) -> bool:
    """Whether `accept` allows the media type `kind`. The most specific range decides (RFC 9110, 12.5.1)."""
    ranges = {}
    for item in accept.lower().replace(b" ", b"").replace(b"\t", b"").split(b","):
        name, *parameters = item.split(b";")
        ranges[name] = not any(p.startswith(b"q=0") and not p[3:].strip(b".0") for p in parameters)
    covering = (kind, kind.partition(b"/")[0] + b"/*", b"*/*")
    return next((ranges[name] for name in covering if name in ranges), False)


class Exchange:
    """Reads one request's headers and JSON-RPC body, and sends its response whole or as a stream."""

    # An endpoint sets these. While there are taps, `show` is given each message that is sent, and its status.
    taps = Taps()
    show: "Callable[[Exchange, bytes, int], None] | None" = None

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.public_path = ""  # what goes before `path` in a URL that the client is given
        self.query: bytes = scope["query_string"]
        self.peer: str | None = (scope["client"] or [None])[0]  # the client's address; None on a Unix socket
        self.extra_headers: list[Header] = []  # headers to add to the response
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        if len(self.headers) < len(scope["headers"]):
            # Repeats are joined, so that the bridge cannot act on one value while a proxy routed on another.
            self.headers = {}
            for name, value in scope["headers"]:
                self.headers[name] = self.headers[name] + b", " + value if name in self.headers else value
        self.streaming = False
        self.account: Account | None = None  # once its server and caller are known
        self._reader: BodyReader | None = None
        self.forwarded = False  # whether another replica sent it here
        self.from_successor = False  # whether the process that has taken this one's listeners did
        self.from_group = False  # whether a group made it, for a caller that the group had let in
        self.body = b""  # empty until it has been read
        self._receive = receive
        self._send = send
        accept = self.headers.get(b"accept") or b"*/*"
        usual = accept == b"application/json, text/event-stream"
        self.accepts_json = usual or _accepts(accept, b"application/json")
        self.accepts_stream = usual or _accepts(accept, b"text/event-stream")

    @property
    def clients_headers(self) -> dict[bytes, bytes] | None:
        """The headers, unless a group made them up for a client that had sent no `Mcp-Param-*` to check."""
        return None if self.from_group and MADE_UP in self.headers else self.headers

    async def read_message(self, settings: FrontSettings, is_modern: bool = False) -> Body:
        """Read the body. Its room in memory is held until `release`."""
        if self.headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
            raise HttpError(415, "Content-Type must be application/json.")
        assert self.account
        self._reader = reader = BodyReader(self.account)
        limit, body = settings.max_message_bytes, None
        try:
            if int(self.headers.get(b"content-length", 0)) <= limit:
                body = await reader.read(self._receive, limit, settings.queue_timeout, is_modern)
            if body is None:
                raise HttpError(413, settings.request_too_large())
            self.body = body
            message = jsonrpc.from_client(body)
            reader.settle(message, len(body))
        except NoRoom:
            raise HttpError(503, settings.too_many_large_requests(), [RETRY_SOON]) from None
        except ProtocolError as cause:
            raise HttpError(400, cause) from None
        return message

    @property
    def reservation(self) -> Reservation | None:
        """The room that the body takes."""
        return self._reader.reservation if self._reader else None

    def release(self) -> None:
        if self._reader:
            self._reader.reservation.release()

    async def write(self, lines: list[bytes]) -> None:
        """Send messages ahead of the response. A client that accepts no stream goes without."""
        if self.accepts_stream:
            await self.stream(
                *(part for line in lines for part in framing.event_parts(line))
                if lines
                else [framing.KEEP_ALIVE]
            )

    def respond(self, status: int, response: Response) -> Awaitable[None]:
        """Encode a response now, so that its caller need not hold it while the client reads."""
        if response.reply.challenge and not self.streaming:
            return self.relay(response.reply.challenge)
        if self.streaming or (status == 200 and not self.accepts_json):
            return self.respond_in_stream(response)
        return self.send_json(status, jsonrpc.dump(response))

    async def relay(self, response: HttpResponse) -> None:
        """Send a response that came from a server or from another replica, unchanged."""
        self.extra_headers += response.headers
        await self.finish(response.status, response.body)

    def respond_in_stream(self, response: Response) -> Awaitable[None]:
        return self.stream(*framing.event_parts(jsonrpc.dump(response)), more=False)

    async def refuse(self, error: HttpError) -> None:
        self.extra_headers += error.headers
        await self.respond(error.status, Response(error.cause.id, error.cause.reply))

    async def send_json(self, status: int, body: bytes) -> None:
        self.extra_headers.append(_JSON)
        await self.finish(status, body)

    async def finish(self, status: int, body: bytes = b"") -> None:
        if self.taps and self.show and body:
            self.show(self, body, status)
        length = [] if status == 204 else [(b"content-length", b"%d" % len(body))]
        headers = self.extra_headers + length
        if len(body) <= limits.SMALL_MESSAGE_BYTES:
            await self._send({"type": WHOLE_RESPONSE, "status": status, "headers": headers, "body": body})
        else:
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
            await self._send_body([body], more=False)

    async def stream(self, *parts: bytes, more: bool = True) -> None:
        """Send bytes of a `text/event-stream` response, after its headers if these are the first."""
        if self.taps and self.show:
            for before, part in itertools.pairwise(parts):
                if before.endswith(b"data: "):  # as `framing.event_parts` has it
                    self.show(self, part, 200)
        if not self.streaming:
            self.streaming = True
            headers = _STREAM + self.extra_headers
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send_body(parts, more)

    async def _send_body(self, parts: Sequence[bytes], more: bool) -> None:
        size = unsent = sum(map(len, parts))
        if size <= limits.SMALL_MESSAGE_BYTES or self.account is None:
            await self._send({"type": "http.response.body", "body": b"".join(parts), "more_body": more})
            return
        try:
            with self.account.response().set(size):
                for piece in _slices(parts):
                    await trio.lowlevel.checkpoint()  # or a fast client would get it all in one turn
                    is_last = len(piece) == unsent
                    await self._send(
                        {"type": "http.response.body", "body": piece, "more_body": more or not is_last}
                    )
                    unsent -= len(piece)
        except BaseException:
            whose = {"server": self.account.server, "caller": self.account.caller.name or None}
            structlog.get_logger().warning("a response was cut short", **whose, bytes=size, unsent=unsent)
            raise


def _slices(parts: Sequence[bytes]) -> Iterator[bytes]:
    """The bytes of `parts` in pieces of about `_SLICE`, with no copy of the whole."""
    gathered = bytearray()
    for part in parts:
        for start in range(0, len(part), _SLICE):
            gathered += memoryview(part)[start : start + _SLICE]
            if len(gathered) >= _SLICE:
                yield bytes(gathered)
                gathered.clear()
    if gathered:
        yield bytes(gathered)
