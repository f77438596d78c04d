"""The HTTP+SSE transport of 2024-11-05: one stream for all that the server sends, and a URL to post to."""

from collections.abc import Mapping
from functools import partial

import httpx2
import trio

from bridge.core.errors import BridgeError
from bridge.protocol.era_detection import refuses_legacy_session
from bridge.protocol.framing import Event, EventReader
from bridge.protocol.jsonrpc import Message, Request
from bridge.upstream.transports.base import Rejected
from bridge.upstream.transports.http_base import HttpTransport, Refused
from bridge.upstream.transports.http_client import STREAM, is_event_stream
from bridge.upstream.transports.http_redirects import resolved, stays_in_origin
from bridge.upstream.transports.http_refusal import shown
from bridge.upstream.transports.http_session_check import ping

_ENDPOINT_WAIT = 5  # seconds, at a URL that seems to speak Streamable HTTP, whose stream names no endpoint


class SseTransport(HttpTransport):
    """Opens the stream, and posts to the endpoint that its first event names."""

    name = "sse"

    _endpoint: httpx2.URL | None = None
    _failure: BridgeError | None = None
    _revision: str | None = None

    async def _connect(self) -> None:
        decided = trio.Event()
        self._nursery.start_soon(self._listen, decided)
        wait = self._settings.start_timeout
        if self._settings.transport == "auto":  # leave time for the other dialects
            wait = _ENDPOINT_WAIT if self._client.shared.takes_posts else wait / 2
        with trio.move_on_after(wait):
            await decided.wait()
        if self._endpoint is None:
            text = "The server's stream named no endpoint."
            raise self._failure or Rejected(self._settings.name, "start_failed", text, may_have_run=False)

    async def begin(self, revision: str, initialized: Message) -> None:
        self._revision = revision
        await super().begin(revision, initialized)

    async def _listen(self, decided: trio.Event) -> None:
        def take(event: Event) -> None:
            if event.name == b"endpoint" and isinstance(event.data, bytes):
                self._endpoint = self._resolve(event.data.decode(errors="replace").strip(), response.url)
                decided.set()
            elif event.name == b"message" and event.data:
                self._receiver.receive(event.data)

        try:
            async with self._standing_stream(STREAM) as response:
                if not is_event_stream(response):
                    body = b"" if response.is_success else await self._client.read_body(response)
                    self._log_refusal(response)
                    raise self._client.refusal(response, body)
                reader = EventReader(self._settings.max_message_bytes)
                await self._read_events(response, reader, take, None)
        except BridgeError as cause:
            self._failure = cause
        decided.set()
        text = "The server's stream ended."
        self._receiver.close(self._settings.error("interrupted", text, may_have_run=True))

    def _resolve(self, reference: str, stream: httpx2.URL) -> httpx2.URL:
        """As in the official clients, a reference is relative to the URL before any redirect."""
        base = self._client.configured_url.copy_with(scheme=stream.scheme)
        if (endpoint := resolved(base, reference)) is None:
            text = "The endpoint that the server's stream names is not a URL."
            raise self._settings.error("bad_response", text, may_have_run=False)
        if not stays_in_origin(base, endpoint):
            text = f"The server wants messages sent to another origin, {shown(self._settings, endpoint)}."
            raise self._settings.error("unreachable", text, may_have_run=False)
        return endpoint

    async def _exchange(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        if refused := await self._post_one_way(request):
            self._take_body(request, id, *refused)

    async def _post_one_way(self, message: Message) -> Refused | None:
        headers = {"mcp-protocol-version": self._revision} if self._revision else {}
        async with self._client.post(message, headers, self._endpoint) as response:
            if response.is_success:
                await self._client.skip_body(response)
                return None
            body = await self._client.read_body(response)
        refuses = partial(refuses_legacy_session, has_id=True)
        if self._revision and refuses(response.status_code, body):
            check = partial(ping, self._client, headers, self._endpoint)
            if await self._confirm(message if isinstance(message, Request) else None, body, refuses, check):
                raise self._lose_session(response.status_code)
        return response, body
