"""The HTTP+SSE transport of 2024-11-05: one stream for all that the server sends, and a URL to post to."""

from collections.abc import Mapping

import httpx2
import trio

from bridge.core.errors import BridgeError
from bridge.protocol import jsonrpc
from bridge.protocol.era_detection import refuses_legacy_session
from bridge.protocol.framing import Event, EventReader
from bridge.protocol.jsonrpc import Message, Request
from bridge.upstream.transports.base import Rejected
from bridge.upstream.transports.http_base import POST, HttpTransport
from bridge.upstream.transports.http_client import is_event_stream, same_origin

_ENDPOINT_WAIT = 5  # when it is only a guess that the server speaks this transport


class SseTransport(HttpTransport):
    """Opens the stream, and posts to the endpoint that its first event names."""

    name = "sse"

    _endpoint: httpx2.URL | None = None
    _failure: BridgeError | None = None

    async def _connect(self) -> None:
        decided = trio.Event()
        self._nursery.start_soon(self._listen, decided)
        guess = self._settings.transport == "auto"
        with trio.move_on_after(_ENDPOINT_WAIT if guess else self._settings.start_timeout):
            await decided.wait()
        if self._endpoint is None:
            text = "The server's stream named no endpoint."
            raise self._failure or Rejected(self._settings.name, "start_failed", text, may_have_run=False)

    async def _listen(self, decided: trio.Event) -> None:
        def take(event: Event) -> None:
            if event.name == b"endpoint" and isinstance(event.data, bytes) and self._endpoint is None:
                self._endpoint = self._resolve(event.data.decode(errors="replace").strip())
                decided.set()
            elif event.name == b"message" and event.data:
                self._receiver.receive(event.data)

        try:
            async with self._client.exchange("GET", {"accept": "text/event-stream"}) as response:
                if not is_event_stream(response):
                    raise self._client.refusal(response)
                await self._client.read_events(response, EventReader(self._settings.max_message_bytes), take)
        except BridgeError as cause:
            self._failure = cause
        decided.set()
        text = "The server's stream ended."
        self._receiver.close(self._settings.error("interrupted", text, may_have_run=True))

    def _resolve(self, reference: str) -> httpx2.URL:
        endpoint = self._client.url.join(reference)
        if not same_origin(endpoint, self._client.url):
            text = f"The server wants messages sent to another origin, {self._client.shown(endpoint)}."
            raise self._settings.error("unreachable", text, may_have_run=False)
        return endpoint

    async def _exchange(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        await self._post_one_way(request)

    async def _post_one_way(self, message: Message) -> None:
        async with self._client.exchange("POST", POST, jsonrpc.dump(message), self._endpoint) as response:
            body = await self._client.read_body(response)
        if not response.is_success:
            lost = refuses_legacy_session(response.status_code, body, has_id=True)
            raise self._lose_session() if lost else self._client.refusal(response, body)
