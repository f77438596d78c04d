"""The Streamable HTTP transport of the modern era."""

from collections.abc import Mapping
from functools import partial

from bridge.protocol.envelope import own_meta, revision_of
from bridge.protocol.era_detection import refuses_modern_request
from bridge.protocol.framing import EventReader
from bridge.protocol.headers import routing_headers
from bridge.protocol.jsonrpc import Message, Notification, Request
from bridge.protocol.raw_json import fields
from bridge.upstream.transports.base import FROM_GATEWAY
from bridge.upstream.transports.http_base import HttpTransport
from bridge.upstream.transports.http_client import is_event_stream


class ModernHttpTransport(HttpTransport):
    """Sends each request as a POST that stands alone."""

    name = "http"
    carries_headers = True
    cancels_by_closing = True

    _is_opening = True  # the handshake is still sending `server/discover`, and judges a refusal itself

    async def _exchange(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        revision = revision_of(request)
        self._is_opening &= request.method == "server/discover"
        async with self._client.post(request, {**routing_headers(request, revision), **headers}) as response:
            self._is_opening &= not response.is_success
            if is_event_stream(response):
                await self._read_stream(response, EventReader(self._settings.max_message_bytes), id)
                raise self._ended_early()
            body = await self._client.read_body(response, self._held_back(id))
        if response.status_code in FROM_GATEWAY:
            self._client.cookies.clear()  # or a balancer would go on choosing a backend that has gone
        may_be_refusal = not self._is_opening and response.request.method == "POST"  # not a GET after a 303
        if may_be_refusal and await self._is_refused(request, response.status_code, body):
            if self._settings.finds_era:
                raise self._lose_session(response.status_code)
            raise self._client.refusal(response, body)
        self._take_body(request, id, response, body)

    async def _is_refused(self, request: Request, status: int, body: bytes) -> bool:
        """Whether a request did not run because the server no longer speaks its revision."""
        revision = revision_of(request)
        if not refuses_modern_request(revision.name, status, body):
            return False
        check = Request("check", "server/discover", fields(_meta=own_meta(revision)))
        refuses = partial(refuses_modern_request, revision.name)
        return await self._confirm(
            request, body, refuses, partial(self._client.check, check, routing_headers(check, revision))
        )

    async def _post_one_way(self, message: Message) -> None:
        # Closing a request's stream is what cancels it, and no server expects a response.
        if isinstance(message, Notification) and message.method != "notifications/cancelled":
            async with self._client.post(message, routing_headers(message, revision_of(message))) as response:
                await self._client.skip_body(response)
