"""One server's MCP endpoint: Streamable HTTP, for clients of both eras."""

from msgspec import Raw

from bridge.core.interface import Caller
from bridge.front.context import FrontContext
from bridge.front.legacy.streamable_http import SESSION_HEADER, StreamableHttp
from bridge.front.modern.handler import ModernFront
from bridge.front.modern.response import ModernResponse
from bridge.front.whereabouts import Affinity
from bridge.http.exchange import Exchange, HttpError
from bridge.protocol import jsonrpc
from bridge.protocol.envelope import is_modern
from bridge.protocol.headers import Headers
from bridge.protocol.jsonrpc import Message, Notification, ProtocolError, Request, Response
from bridge.protocol.raw_json import member, raw
from bridge.protocol.revisions import LEGACY, MODERN

# Statuses that the specification ties to an error code, whoever sends the error.
_STATUSES = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    jsonrpc.HEADER_MISMATCH: 400,
    jsonrpc.MISSING_CAPABILITY: 400,
    jsonrpc.UNSUPPORTED_VERSION: 400,
}
_DRAINING = raw("draining")


def _status(response: ModernResponse) -> int:
    code = response.reply.code
    if code is None:
        return 200
    if response.refused and member(response.reply.body, "data").get("reason") == _DRAINING:
        return 503  # so that a load balancer may try another replica
    return _STATUSES.get(code, 400 if response.refused and code != jsonrpc.INTERNAL_ERROR else 200)


def _is_opening(request: Request) -> bool:
    return request.method == "initialize" and not is_modern(request)


def _is_legacy(headers: Headers, body: Message | list[Raw]) -> bool:
    """A request's era is decided by its envelope, never by its method."""
    version = headers.get(b"mcp-protocol-version", b"").decode("latin-1")
    if version in MODERN:
        return False
    if isinstance(body, Request | Notification) and is_modern(body):
        return False
    return version in LEGACY or SESSION_HEADER in headers


class Endpoint:
    def __init__(self, context: FrontContext, modern: ModernFront, legacy: StreamableHttp) -> None:
        self._context = context
        self._modern = modern
        self._legacy = legacy

    async def affinity(self, exchange: Exchange, caller: Caller) -> Affinity:
        if exchange.method != "POST":
            if SESSION_HEADER in exchange.headers:
                return self._legacy.affinity(exchange, None, caller)
            return Affinity(self._context.node, only_there=True)
        body = await exchange.read_message(self._context.settings)
        if isinstance(body, Request) and _is_opening(body):
            return Affinity(requests=[body])
        if _is_legacy(exchange.headers, body):
            return self._legacy.affinity(exchange, body, caller)
        return self._modern.affinity(body, caller) if isinstance(body, Request) else Affinity()

    async def serve(self, exchange: Exchange, caller: Caller) -> None:
        """Raises `HttpError` for a request that is refused before it is understood."""
        if exchange.method == "POST":
            await self._post(exchange, caller)
        elif exchange.method == "GET" and SESSION_HEADER in exchange.headers:
            await self._legacy.get(exchange, caller)
        elif exchange.method == "DELETE" and SESSION_HEADER in exchange.headers:
            await self._legacy.delete(exchange, caller)
        else:
            # Not 400, at which some clients reconnect for ever.
            raise HttpError(405, "Without a session, this endpoint takes only POST.", [(b"allow", b"POST")])

    async def _post(self, exchange: Exchange, caller: Caller) -> None:
        if not exchange.accepts_json and not exchange.accepts_stream:
            raise HttpError(406, "Accept must allow application/json or text/event-stream.")
        body = await exchange.read_message(self._context.settings)
        if isinstance(body, Request) and _is_opening(body):
            await self._legacy.initialize(exchange, body, caller)
        elif _is_legacy(exchange.headers, body):
            await self._legacy.post(exchange, body, caller)
        elif isinstance(body, Request):
            if body.method == "subscriptions/listen" and not exchange.accepts_stream:
                text = "subscriptions/listen needs Accept: text/event-stream."
                raise HttpError(406, ProtocolError(jsonrpc.INVALID_REQUEST, text, id=body.id))
            response = await self._modern.serve(body, caller, exchange.headers, exchange)
            await exchange.respond(_status(response), Response(body.id, response.reply))
        elif isinstance(body, Notification):
            try:
                await self._modern.accept(body, caller)
            except ProtocolError as cause:
                raise HttpError(503, cause) from None
            await exchange.finish(202)
        else:
            raise HttpError(400, "Without a session, the body must be one JSON-RPC request or notification.")
