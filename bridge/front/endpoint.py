"""One server's MCP endpoint: Streamable HTTP. The HTTP server cancels a request whose client has gone."""

from bridge.core.settings import ServerSettings
from bridge.front.exchange import Exchange, HttpError
from bridge.front.modern import ModernFront
from bridge.front.responses import Final
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Notification, ProtocolError, Request, Response

# Statuses that the specification ties to an error code, whoever sends the error.
_STATUSES = {
    jsonrpc.METHOD_NOT_FOUND: 404,
    jsonrpc.HEADER_MISMATCH: 400,
    jsonrpc.MISSING_CAPABILITY: 400,
    jsonrpc.UNSUPPORTED_VERSION: 400,
}


def _status(final: Final) -> int:
    code = final.reply.code
    if code is None:
        return 200
    return _STATUSES.get(code, 400 if final.refused and code != jsonrpc.INTERNAL_ERROR else 200)


class Endpoint:
    def __init__(self, settings: ServerSettings, modern: ModernFront) -> None:
        self._settings = settings
        self._modern = modern

    async def serve(self, exchange: Exchange, caller: str) -> None:
        """Raises `HttpError` for a request that is refused before it is understood."""
        if exchange.method != "POST":
            raise HttpError(405, "This endpoint takes only POST.", [(b"allow", b"POST")])
        try:
            message = jsonrpc.from_client(await self._body(exchange))
        except ProtocolError as cause:
            raise HttpError(400, cause) from None
        if isinstance(message, Request):
            if message.method == "subscriptions/listen" and not exchange.accepts_stream:
                text = "subscriptions/listen needs Accept: text/event-stream."
                raise HttpError(406, ProtocolError(jsonrpc.INVALID_REQUEST, text, id=message.id))
            final = await self._modern.serve(message, caller, exchange.headers, exchange)
            await exchange.respond(_status(final), Response(message.id, final.reply))
        elif isinstance(message, Notification):
            try:
                await self._modern.accept(message, caller)
            except ProtocolError as cause:
                raise HttpError(503, cause) from None
            await exchange.finish(202)
        else:
            raise HttpError(400, "The body must be one JSON-RPC request or notification.")

    async def _body(self, exchange: Exchange) -> bytes:
        if (
            exchange.headers.get(b"content-type", b"").partition(b";")[0].strip().lower()
            != b"application/json"
        ):
            raise HttpError(415, "Content-Type must be application/json.")
        if not exchange.accepts_json and not exchange.accepts_stream:
            raise HttpError(406, "Accept must allow application/json or text/event-stream.")
        limit = self._settings.max_message_bytes
        body = await exchange.read_body(limit)
        if body is None:
            text = f"The request is over max_message_bytes ({limit})."
            raise HttpError(413, self._settings.error("too_large", "not_run", text))
        return body
