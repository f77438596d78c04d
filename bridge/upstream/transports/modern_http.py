"""The Streamable HTTP transport of the modern era."""

from collections.abc import Mapping

from bridge.protocol import jsonrpc
from bridge.protocol.envelope import OWN_META
from bridge.protocol.era_detection import refuses_modern_request
from bridge.protocol.framing import EventReader
from bridge.protocol.headers import routing_headers
from bridge.protocol.jsonrpc import Message, Notification, Request
from bridge.protocol.raw_json import fields
from bridge.upstream.transports.http_base import POST, HttpTransport
from bridge.upstream.transports.http_client import is_event_stream

_CHECK = Request("check", "server/discover", fields(_meta=OWN_META))


class ModernHttpTransport(HttpTransport):
    """Sends each request as a POST that stands alone."""

    name = "http"
    carries_headers = True
    cancels_by_closing = True

    async def _exchange(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        sent = {**POST, **routing_headers(request), **headers}
        async with self._client.exchange("POST", sent, jsonrpc.dump(request)) as response:
            if is_event_stream(response):
                await self._read_stream(response, EventReader(self._settings.max_message_bytes), id)
                raise self._ended_early()
            body = await self._client.read_body(response)
        # The first request is the probe, whose sender expects refusals.
        if (
            id > 1
            and refuses_modern_request(response.status_code, body)
            and await self._confirm(body, refuses_modern_request, _CHECK, routing_headers(_CHECK))
        ):
            if self._settings.era == "auto":
                raise self._lose_session()
            raise self._client.refusal(response)
        self._take_body(request, id, response, body)

    async def _post_one_way(self, message: Message) -> None:
        # Closing a request's stream is what cancels it, and no server expects a response.
        if isinstance(message, Notification) and message.method != "notifications/cancelled":
            sent = POST | routing_headers(message)
            async with self._client.exchange("POST", sent, jsonrpc.dump(message)) as response:
                await self._client.read_body(response)
