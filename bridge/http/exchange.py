"""One HTTP request and its response, over bare ASGI."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from bridge.core import limits
from bridge.core.limits import OverBudget, Reservation
from bridge.core.settings import FrontSettings
from bridge.protocol import framing, jsonrpc
from bridge.protocol.jsonrpc import Body, HttpResponse, ProtocolError, Response

Scope = Mapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[dict[str, Any]], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]
Header = tuple[bytes, bytes]

# An addition to ASGI: one event for both the start and the body, which a connection can write faster.
WHOLE_RESPONSE = "http.response.whole"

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


def raw_refusal(status: int, text: str) -> bytes:
    """A whole response as it goes on the wire, for a request that has not been read."""
    data = {"reason": "busy" if status == 503 else "timeout", "outcome": "not_run"}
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
        self.reservation: Reservation | None = None  # for its body, once its server and caller are known
        self.forwarded = False  # whether another replica sent it here
        self.body = b""  # empty until it has been read
        self._receive = receive
        self._send = send
        accept = self.headers.get(b"accept") or b"*/*"
        usual = accept == b"application/json, text/event-stream"
        self.accepts_json = usual or _accepts(accept, b"application/json")
        self.accepts_stream = usual or _accepts(accept, b"text/event-stream")

    async def read_message(self, settings: FrontSettings) -> Body:
        if self.headers.get(b"content-type", b"").partition(b";")[0].strip().lower() != b"application/json":
            raise HttpError(415, "Content-Type must be application/json.")
        try:
            if (body := await self._read_body(settings.max_message_bytes)) is None:
                raise HttpError(413, settings.request_too_large())
            self.body, message = body, jsonrpc.from_client(body)
            if self.reservation:  # it may only have begun like an answer
                self.reservation.grow_to(len(body), isinstance(message, Response))
        except OverBudget:
            raise HttpError(503, settings.too_many_large_requests(), [RETRY_SOON]) from None
        except ProtocolError as cause:
            raise HttpError(400, cause) from None
        return message

    async def _read_body(self, limit: int) -> bytes | None:
        """The body, or None if it is over `limit`."""
        if int(self.headers.get(b"content-length", 0)) > limit:
            return None
        pieces, head, size, more = [], b"", 0, True
        while more:
            event = await self._receive()
            pieces.append(piece := event.get("body", b""))
            head += piece[: framing.EDGE - len(head)]
            size += len(piece)
            more = event.get("more_body", False)
            if size > limit:
                return None
            # Room is reserved as the body arrives, so that a mere Content-Length holds nothing.
            if self.reservation and size > limits.SMALL_MESSAGE_BYTES:
                self.reservation.grow_to(size, jsonrpc.begins_as_response(head))
        return b"".join(pieces)

    async def write(self, lines: list[bytes]) -> None:
        """Send messages ahead of the response. A client that accepts no stream goes without."""
        if self.accepts_stream:
            await self.stream(b"".join(map(framing.event, lines)) or framing.KEEP_ALIVE)

    async def respond(self, status: int, response: Response) -> None:
        if response.reply.challenge and not self.streaming:
            await self.relay(response.reply.challenge)
        elif self.streaming or (status == 200 and not self.accepts_json):
            await self.respond_in_stream(response)
        else:
            await self.send_json(status, jsonrpc.dump(response))

    async def relay(self, response: HttpResponse) -> None:
        """Send a response that came from a server or from another replica, unchanged."""
        self.extra_headers += response.headers
        await self.finish(response.status, response.body)

    async def respond_in_stream(self, response: Response) -> None:
        await self.stream(framing.event(jsonrpc.dump(response)), more=False)

    async def refuse(self, error: HttpError) -> None:
        self.extra_headers += error.headers
        await self.respond(error.status, Response(error.cause.id, error.cause.reply))

    async def send_json(self, status: int, body: bytes) -> None:
        self.extra_headers.append(_JSON)
        await self.finish(status, body)

    async def finish(self, status: int, body: bytes = b"") -> None:
        length = [] if status == 204 else [(b"content-length", b"%d" % len(body))]
        headers = self.extra_headers + length
        await self._send({"type": WHOLE_RESPONSE, "status": status, "headers": headers, "body": body})

    async def stream(self, data: bytes, more: bool = True) -> None:
        """Send bytes of a `text/event-stream` response, after its headers if these are the first."""
        if not self.streaming:
            self.streaming = True
            headers = _STREAM + self.extra_headers
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": more})
