"""The Streamable HTTP transport of the legacy era, for one upstream session."""

import re
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager, suppress

import httpx2
import structlog
import trio

from bridge.core.concurrency import Backoff
from bridge.core.errors import BridgeError
from bridge.core.interface import Caller
from bridge.protocol import jsonrpc
from bridge.protocol.era_detection import refuses_legacy_session
from bridge.protocol.framing import EventReader
from bridge.protocol.jsonrpc import Message, Request
from bridge.upstream.transports.base import TransportContext
from bridge.upstream.transports.http_base import POST, HttpTransport
from bridge.upstream.transports.http_client import is_event_stream

_DEFAULT_RETRY = 0.5
_MIN_RETRY = 0.05
_RESUME_FAILURES = 3
_HEADER_VALUE = re.compile(rb"[\x21-\x7e]([\x20-\x7e]*[\x21-\x7e])?")


class LegacyHttpTransport(HttpTransport):
    """Keeps the session id and a GET stream, and resumes the streams that break."""

    name = "http"

    def __init__(self, context: TransportContext, caller: Caller) -> None:
        super().__init__(context, caller)
        self._headers: dict[str, str] = {}

    async def _disconnect(self) -> None:
        if "mcp-session-id" in self._headers and not self._expired:
            with suppress(BridgeError):
                async with self._client.exchange("DELETE", self._headers) as response:
                    await self._client.read_body(response)

    async def begin(self, revision: str, initialized: Message) -> None:
        self._headers["mcp-protocol-version"] = revision
        # A server drops what it sends while no GET stream is open, and some ask at once. Others hold
        # back the headers until their first event, so the wait is short.
        opened, began = trio.Event(), trio.Event()
        self._nursery.start_soon(self._listen, opened, began)
        with trio.move_on_after(1):
            await opened.wait()
        await self._post_one_way(initialized)
        began.set()

    async def _post_one_way(self, message: Message) -> None:
        async with self._client.exchange("POST", POST | self._headers, jsonrpc.dump(message)) as response:
            if not is_event_stream(response):
                self._check_session(response, await self._client.read_body(response))
            if not response.is_success:
                raise self._client.refusal(response)

    # Requests

    async def _exchange(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        reader = EventReader(self._settings.max_message_bytes)
        try:
            await self._post(request, id, reader)
        except BridgeError:
            if not reader.last_id:
                raise
        await self._resume(id, reader)

    async def _post(self, request: Request, id: int, reader: EventReader) -> None:
        async with self._client.exchange("POST", POST | self._headers, jsonrpc.dump(request)) as response:
            if request.method == "initialize" and (session := response.headers.get("mcp-session-id")):
                if not _HEADER_VALUE.fullmatch(session.encode()):
                    text = "The session id is not ASCII."
                    raise self._settings.error("bad_response", text, may_have_run=False)
                self._headers["mcp-session-id"] = session
            if is_event_stream(response):
                await self._read_stream(response, reader, id)
                return
            body = await self._client.read_body(response)
        if self._refuses(response.status_code, body):
            check = Request(f"check-{id}", "ping")
            if await self._confirm(body, self._refuses, check, self._headers):
                raise self._lose_session()
        self._take_body(request, id, response, body)

    async def _resume(self, id: int, reader: EventReader) -> None:
        """Follow a request's stream across disconnections. The request itself is never sent again."""
        failures = 0
        while self._receiver.awaits(id):
            if not _HEADER_VALUE.fullmatch(reader.last_id) or failures == _RESUME_FAILURES or self._expired:
                raise self._ended_early()
            await trio.sleep(_retry_after(reader))
            reader = reader.resumed()
            failures += 1
            with suppress(BridgeError):
                async with self._get(reader) as response:
                    if is_event_stream(response):
                        failures = 0
                        await self._read_stream(response, reader, id)
                    else:
                        self._check_session(response, await self._client.read_body(response))

    # The GET stream

    def _get(self, reader: EventReader) -> AbstractAsyncContextManager[httpx2.Response]:
        headers = {"accept": "text/event-stream"} | self._headers
        if _HEADER_VALUE.fullmatch(reader.last_id):
            headers["last-event-id"] = reader.last_id.decode()
        return self._client.exchange("GET", headers)

    async def _listen(self, opened: trio.Event, began: trio.Event) -> None:
        reader = EventReader(self._settings.max_message_bytes)
        backoff = Backoff()
        has_worked = False
        while not self._expired:
            early, status = not began.is_set(), 0
            with suppress(BridgeError):
                async with self._get(reader) as response:
                    opened.set()
                    status = response.status_code
                    if is_event_stream(response):
                        has_worked = True
                        backoff.reset()
                        await self._read_stream(response, reader, None)
                    elif has_worked:
                        self._check_session(response, await self._client.read_body(response))
                        if status == 400:  # it may have forgotten the event that we named
                            reader = EventReader(self._settings.max_message_bytes)
            opened.set()
            if not has_worked and early and status != 405:
                await began.wait()  # some servers offer the stream only after `initialized`
                continue
            if not has_worked and 0 < status < 500 and status not in (409, 429):
                structlog.get_logger().debug("no GET stream", server=self._settings.name, status=status)
                return
            await trio.sleep(max(backoff.fail(), _retry_after(reader) if reader.retry else 0))
            reader = reader.resumed()

    def _check_session(self, response: httpx2.Response, body: bytes) -> None:
        if self._refuses(response.status_code, body):
            raise self._lose_session()

    def _refuses(self, status: int, body: bytes) -> bool:
        began, has_id = "mcp-protocol-version" in self._headers, "mcp-session-id" in self._headers
        return began and refuses_legacy_session(status, body, has_id)


def _retry_after(reader: EventReader) -> float:
    return _DEFAULT_RETRY if reader.retry is None else max(reader.retry, _MIN_RETRY)
