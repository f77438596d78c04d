"""One server's HTTP endpoint, for clients of both eras.

Each request is classified once: its kind, which gives its era, and the replica that owns its state. The
daemon, the fleet and the fronts all act on that one `ClassifiedRequest`.
"""

from enum import Enum, auto

from msgspec import Struct

from bridge.core.errors import reason_in
from bridge.core.interface import Caller
from bridge.front.client_tap import ClientTap
from bridge.front.context import Affinity, FrontContext
from bridge.front.legacy import sse
from bridge.front.legacy.session_ids import SessionId
from bridge.front.legacy.streamable_http import SESSION_HEADER, StreamableHttp, resumes_request, starts_calls
from bridge.front.modern.handler import ModernFront
from bridge.front.modern.response import ModernResponse
from bridge.http.exchange import Exchange, HttpError
from bridge.protocol import jsonrpc
from bridge.protocol.envelope import is_modern
from bridge.protocol.headers import Headers
from bridge.protocol.jsonrpc import Body, Message, Notification, ProtocolError, Request, Response
from bridge.protocol.raw_json import read
from bridge.protocol.revisions import LEGACY, LEGACY_TASK_REQUESTS, MODERN

# Statuses that the specification ties to an error code, whoever sends the error.
_STATUSES = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    jsonrpc.HEADER_MISMATCH: 400,
    jsonrpc.MISSING_CAPABILITY: 400,
    jsonrpc.UNSUPPORTED_VERSION: 400,
}


def _status(response: ModernResponse) -> int:
    """The HTTP status that goes with a modern response."""
    code = response.reply.code
    if code is None:
        return 200
    if response.refused and reason_in(response.reply) == "draining":
        return 503  # so that a load balancer may try another replica
    return _STATUSES.get(code, 400 if response.refused and code != jsonrpc.INTERNAL_ERROR else 200)


class RequestKind(Enum):
    """What an HTTP request is for."""

    # From a modern client
    CALL = auto()
    LISTEN = auto()
    NOTIFICATION = auto()
    # From a legacy client, over Streamable HTTP
    INITIALIZE = auto()
    SESSION_POST = auto()
    SESSION_GET = auto()
    SESSION_RESUME = auto()  # a GET for the rest of one request's stream
    SESSION_DELETE = auto()
    # From a legacy client, over HTTP+SSE
    SSE_GET = auto()
    SSE_POST = auto()


_MODERN = (RequestKind.CALL, RequestKind.LISTEN, RequestKind.NOTIFICATION)
_ENDLESS = (RequestKind.LISTEN, RequestKind.SESSION_GET, RequestKind.SSE_GET)


class ClassifiedRequest(Struct, frozen=True):
    """An HTTP request that has been read and understood."""

    kind: RequestKind
    exchange: Exchange
    caller: Caller
    affinity: Affinity = Affinity()
    body: Body | None = None  # None unless it is a POST
    messages: list[Message] = []  # the JSON-RPC messages in the body
    refusals: list[Response] = []  # for the members of a batch that are not messages
    session: SessionId | None = None  # the claims of a legacy client's `Mcp-Session-Id`

    @property
    def requests(self) -> list[Request]:
        """The JSON-RPC requests that its response must answer."""
        return [message for message in self.messages if isinstance(message, Request)]

    @property
    def is_modern(self) -> bool:
        return self.kind in _MODERN

    @property
    def is_endless(self) -> bool:
        """Whether its response is a stream with no end of its own."""
        return self.kind in _ENDLESS


def _is_legacy(headers: Headers, body: Body) -> bool:
    """A request's era is decided by its envelope, never by its method."""
    version = headers.get(b"mcp-protocol-version", b"").decode("latin-1")
    if version in MODERN or (isinstance(body, Request | Notification) and is_modern(body)):
        return False
    return version in LEGACY or SESSION_HEADER in headers


class Endpoint:
    """Classifies each HTTP request to one server, and hands it to the front for its era."""

    def __init__(
        self, context: FrontContext, modern: ModernFront, legacy: StreamableHttp, legacy_sse: sse.SseEndpoint
    ) -> None:
        self._context = context
        self._modern = modern
        self._legacy = legacy
        self._sse = legacy_sse
        self.in_flight: dict[Exchange, ClassifiedRequest] = {}  # the requests that are being served here
        self.tap = ClientTap(context, legacy_sse, self._body_and_session)

    def _body_and_session(self, exchange: Exchange) -> tuple[Body | None, SessionId | None]:
        request = self.in_flight.get(exchange)
        return (request.body, request.session) if request else (None, None)

    async def classify(self, exchange: Exchange, caller: Caller) -> ClassifiedRequest:
        """Read a request. Raises `HttpError` for one that no replica would serve.

        Whether or not it does, call `exchange.release` when the request has ended.
        """
        exchange.account = self._context.account(caller)
        if exchange.path.endswith(("/sse", "/sse/")):
            return await self._classify_sse(exchange, caller)
        if exchange.method in ("GET", "DELETE") and SESSION_HEADER in exchange.headers:
            return self._classify_in_session(exchange, caller, None)
        if exchange.method != "POST":
            # Not 400, at which some clients reconnect for ever.
            raise HttpError(405, "Without a session, this endpoint takes only POST.", [(b"allow", b"POST")])
        if not exchange.accepts_json and not exchange.accepts_stream:
            raise HttpError(406, "Accept must allow application/json or text/event-stream.")
        is_stateless = SESSION_HEADER not in exchange.headers
        body, affinity = await exchange.read_message(self._context.settings, is_stateless), Affinity()
        if isinstance(body, Request) and body.method == "initialize" and not is_modern(body):
            kind = RequestKind.INITIALIZE
        elif _is_legacy(exchange.headers, body):
            return self._classify_in_session(exchange, caller, body)
        elif isinstance(body, Request):
            kind = RequestKind.LISTEN if body.method == "subscriptions/listen" else RequestKind.CALL
            affinity = self._modern.affinity(body, caller)
        elif isinstance(body, Notification):
            kind = RequestKind.NOTIFICATION
        else:
            raise HttpError(400, "Without a session, the body must be one JSON-RPC request or notification.")
        return ClassifiedRequest(kind, exchange, caller, affinity, body, [body])

    async def _classify_sse(self, exchange: Exchange, caller: Caller) -> ClassifiedRequest:
        if exchange.method == "GET":
            return ClassifiedRequest(RequestKind.SSE_GET, exchange, caller)
        if exchange.method != "POST" or (id := sse.session_id(exchange)) is None:
            # A client that tries Streamable HTTP first takes this as its sign to fall back.
            raise HttpError(405, "This is the HTTP+SSE endpoint. Open it with GET.", [(b"allow", b"GET")])
        affinity = Affinity(self._context.owner_of(id), only_there=True, follows_up=True)
        if affinity.owner in (None, self._context.node):
            # This raises 404 for a client session that is gone, before its body is read.
            self._sse.channel_of(exchange, caller)
        # Its `messages` are left out, since their responses go on the GET's stream.
        body = await exchange.read_message(self._context.settings)
        return ClassifiedRequest(RequestKind.SSE_POST, exchange, caller, affinity, body)

    def _classify_in_session(
        self, exchange: Exchange, caller: Caller, body: Body | None
    ) -> ClassifiedRequest:
        """Classify a Streamable HTTP request that belongs to a client session."""
        session = self._legacy.session_of(exchange, caller)
        messages: list[Message] = []
        refusals: list[Response] = []
        if body is not None:
            kind = RequestKind.SESSION_POST
            try:
                messages, refusals = jsonrpc.unbatch(body, LEGACY[session.initialize_params.revision])
            except ProtocolError as cause:
                self._legacy.require_live(session, caller)  # 404 comes first: it says to initialize again
                raise HttpError(400, cause) from None
        elif exchange.method == "DELETE":
            kind = RequestKind.SESSION_DELETE
        else:
            kind = RequestKind.SESSION_RESUME if resumes_request(exchange) else RequestKind.SESSION_GET
        owner = None
        if isinstance(body, Response):
            owner = self._context.owner_of(body.id)
        elif isinstance(body, Request) and body.method in LEGACY_TASK_REQUESTS:
            task = self._context.tasks.open(caller, read(body.params, "taskId", str) or "")
            owner = task.node if task else None
        elif self._legacy.is_running_here(exchange, session, body):
            owner = self._context.node
        affinity = Affinity(owner, True, follows_up=kind not in _ENDLESS and not starts_calls(messages))
        return ClassifiedRequest(kind, exchange, caller, affinity, body, messages, refusals, session)

    async def serve(self, request: ClassifiedRequest) -> None:
        """Serve a request in this process. Raises `HttpError`."""
        exchange, caller, body, session = request.exchange, request.caller, request.body, request.session
        self.in_flight[exchange] = request
        try:
            self.tap.watch(exchange)
            match request.kind:
                case RequestKind.CALL | RequestKind.LISTEN if isinstance(body, Request):
                    if request.is_endless and not exchange.accepts_stream:
                        text = "subscriptions/listen needs Accept: text/event-stream."
                        raise HttpError(406, ProtocolError(jsonrpc.INVALID_REQUEST, text, id=body.id))
                    response = await self._modern.serve(body, caller, exchange.clients_headers, exchange)
                    sending = exchange.respond(_status(response), Response(body.id, response.reply))
                    del response  # only the encoded copy is held while the client reads
                    await sending
                case RequestKind.NOTIFICATION if isinstance(body, Notification):
                    try:
                        await self._modern.accept(body, caller)
                    except ProtocolError as cause:
                        raise HttpError(503, cause) from None
                    await exchange.finish(202)
                case RequestKind.INITIALIZE if isinstance(body, Request):
                    await self._legacy.initialize(exchange, body, caller)
                case RequestKind.SESSION_POST if session and body is not None:
                    await self._legacy.post(
                        exchange, session, caller, body, request.messages, request.refusals
                    )
                case RequestKind.SESSION_GET | RequestKind.SESSION_RESUME if session:
                    await self._legacy.get(exchange, session, caller)
                case RequestKind.SESSION_DELETE if session:
                    await self._legacy.delete(exchange, session, caller)
                case RequestKind.SSE_GET:
                    await self._sse.stream(exchange, caller)
                case RequestKind.SSE_POST if body is not None:
                    await self._sse.post(exchange, caller, body)
                case _:
                    raise AssertionError(f"{request.kind} lacks what `classify` gives it")
        finally:
            del self.in_flight[exchange]
