"""The Streamable HTTP transport of the legacy era, for one upstream session."""

import re
from collections.abc import Mapping
from contextlib import suppress

import httpx2
import structlog
import trio

from bridge.core.concurrency import Backoff
from bridge.core.errors import BridgeError
from bridge.core.interface import Caller
from bridge.oauth.challenge import lacks_scope
from bridge.protocol.era_detection import refuses_legacy_session
from bridge.protocol.framing import EventReader
from bridge.protocol.jsonrpc import Message, Request
from bridge.upstream.transports.base import TransportContext
from bridge.upstream.transports.http_base import HttpTransport, Refused
from bridge.upstream.transports.http_client import SESSION_ID, STREAM, is_event_stream
from bridge.upstream.transports.http_refusal import (
    ABOUT_CREDENTIALS,
    challenge_of,
    is_page,
    media_type,
    retry_after,
)
from bridge.upstream.transports.http_session_check import Loss, SessionCheck

_DEFAULT_RETRY = 0.5
_MIN_RETRY = 0.05
_MAX_ASKED_PAUSE = 300  # seconds of a `Retry-After` that the GET stream honours
_RESUME_FAILURES = 3
_STREAM_WAIT = 1  # seconds for the GET stream to open. Some servers hold back its headers until an event
_STRAY_RESULT_WAIT = 2  # seconds for a result to come on the GET stream after its own stream has ended
_HEADER_VALUE = re.compile(rb"[\x21-\x7e]([\x20-\x7e]*[\x21-\x7e])?")


class LegacyHttpTransport(HttpTransport):
    """Keeps the session id and a GET stream, and resumes the streams that break."""

    name = "http"

    _check: SessionCheck  # from `initialize` on

    def __init__(self, context: TransportContext, caller: Caller) -> None:
        super().__init__(context, caller)
        self._headers: dict[str, str] = {}
        self._has_served = False  # whether the server has taken a request other than `initialize`
        self._may_stream = False  # whether there is a GET stream, or may yet be one
        self._accepted: set[int] = set()  # requests that got 202, whose replies need that stream
        self._stream_tried = trio.Event()
        self._stream_is_open = False

    async def _disconnect(self) -> None:
        if not self._expired:
            await self._client.end_session(self._headers)

    async def begin(self, revision: str, initialized: Message) -> None:
        self._headers["mcp-protocol-version"] = revision
        self.is_stateless = SESSION_ID not in self._headers
        # A server drops what it sends while no GET stream is open, and some ask at once.
        began, self._may_stream = trio.Event(), True
        self._nursery.start_soon(self._listen, began)
        with trio.move_on_after(_STREAM_WAIT):
            await self._stream_tried.wait()
        await super().begin(revision, initialized)
        began.set()
        if self._stream_tried.is_set() and self._may_stream and not self._stream_is_open:
            self._stream_tried = trio.Event()
            with trio.move_on_after(_STREAM_WAIT):
                await self._stream_tried.wait()

    async def _post_one_way(self, message: Message) -> Refused | None:
        async with self._client.post(message, self._headers) as response:
            if response.is_success:
                self._take_session_id(response)
                await self._client.skip_body(response)
                return None
            body = await self._client.read_body(response)
        await self._check_session(response, body)
        return response, body

    def _take_session_id(self, response: httpx2.Response) -> None:
        """Keep the first id that the server gives. Some give none until after their reply to `initialize`."""
        if SESSION_ID not in self._headers and (session := response.headers.get(SESSION_ID)):
            if _HEADER_VALUE.fullmatch(session.encode()):
                self._headers[SESSION_ID] = session
                self.is_stateless = False
            elif not self._has_begun:
                raise self._settings.error("bad_response", "The session id is not ASCII.", may_have_run=False)

    @property
    def has_session(self) -> bool:
        return SESSION_ID in self._headers or not self._client.cookies.is_empty

    @property
    def _has_begun(self) -> bool:
        return "mcp-protocol-version" in self._headers

    # Requests

    async def _exchange(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        if request.method == "initialize":
            with trio.move_on_after(1):  # the handshake may try more than once
                await self._client.end_session(self._headers)
            self._headers.clear()
            self._check = SessionCheck(self._client, self._headers, request)
        reader = EventReader(self._settings.max_message_bytes)
        try:
            await self._post(request, id, reader)
        except BridgeError:
            if not reader.last_id:
                raise
        if id not in self._accepted:
            await self._resume(id, reader)

    async def _post(self, request: Request, id: int, reader: EventReader) -> None:
        with self._check.posting(id):
            async with self._client.post(request, self._headers) as response:
                if response.is_success:
                    self._take_session_id(response)
                    self._has_served = self._has_begun
                if is_event_stream(response):
                    await self._read_stream(response, reader, id)
                    body = None
                else:
                    body = await self._client.read_body(response, self._held_back(id))
        if response.status_code == 202 and self._may_stream and not is_page(body or b""):
            # Against the specification, some servers answer on the GET stream, and the official clients cope.
            self._receiver.receive(body or b"", id)
            self._accepted = set(filter(self._receiver.awaits, (*self._accepted, id)))
        elif body is None:
            if self._stream_is_open and not reader.last_id and self._receiver.awaits(id):
                await trio.sleep(_STRAY_RESULT_WAIT)
        elif response.request.method == "POST":
            await self._take_body_or_loss(request, id, response, body)
        else:  # the GET that follows a 303, which cannot be a refusal of the request
            self._take_body(request, id, response, body)

    async def _resume(self, id: int, reader: EventReader) -> None:
        """Follow a request's stream across disconnections. The request itself is never sent again."""
        failures = 0
        while self._receiver.awaits(id):
            if not _HEADER_VALUE.fullmatch(reader.last_id) or failures == _RESUME_FAILURES or self._expired:
                raise self._ended_early()
            await trio.sleep(
                _DEFAULT_RETRY * 2**failures if reader.retry is None else _reconnection_time(reader)
            )
            reader = reader.resumed()
            failures += 1
            with suppress(BridgeError):
                async with self._client.exchange("GET", self._get_headers(reader)) as response:
                    if _may_be_stream(response):
                        failures = 0 if is_event_stream(response) else failures
                        await self._read_stream(response, reader, id)
                    else:
                        await self._check_session(response, await self._client.read_body(response))

    # The GET stream

    def _get_headers(self, reader: EventReader) -> dict[str, str]:
        headers = STREAM | self._headers
        if _HEADER_VALUE.fullmatch(reader.last_id):
            headers["last-event-id"] = reader.last_id.decode()
        return headers

    async def _listen(self, began: trio.Event) -> None:
        await self._keep_stream_open(began)
        self._may_stream = False
        text = "The server answered HTTP 202, and has no stream on which to send the result."
        for id in self._accepted:
            self._receiver.fail(id, self._settings.error("bad_response", text, may_have_run=True))

    async def _keep_stream_open(self, began: trio.Event) -> None:
        """Return only if the server offers no stream, or has lost the session."""
        reader = EventReader(self._settings.max_message_bytes)
        backoff = Backoff()
        has_worked = False
        while not self._expired:
            early, status, asked_pause = not began.is_set(), 0, 0
            with suppress(BridgeError):
                async with self._standing_stream(self._get_headers(reader)) as response:
                    status, self._stream_is_open = response.status_code, _may_be_stream(response)
                    self._stream_tried.set()
                    asked_pause = min(retry_after(response) or 0, _MAX_ASKED_PAUSE)
                    if self._stream_is_open:
                        if is_event_stream(response):
                            has_worked = True
                            backoff.reset()
                        await self._read_stream(response, reader, None)
                    elif has_worked:
                        await self._check_session(response, await self._client.read_body(response))
                        if status in (400, 404, 410):  # it may have forgotten the event that we named
                            reader = EventReader(self._settings.max_message_bytes)
            self._stream_is_open = False
            if not status:
                self._stream_tried.set()
            if not has_worked and early and status != 405:
                await began.wait()  # some servers offer the stream only after `initialized`
                continue
            if not has_worked and (status == 501 or (0 < status < 500 and status not in (409, 429))):
                structlog.get_logger().debug("no GET stream", server=self._settings.name, status=status)
                return
            await trio.sleep(max(backoff.fail(), _reconnection_time(reader), asked_pause))
            reader = reader.resumed()

    # A lost session

    async def _take_body_or_loss(
        self, request: Request, id: int, response: httpx2.Response, body: bytes
    ) -> None:
        """Settle a request, and note a lost session. Raises `SessionGone` only if the request did not run."""
        loss = None
        if self._refuses(response.status_code, body):
            if await self._confirm(request, body, self._refuses, self._check.ping):
                raise self._lose_session(response.status_code)
        elif loss := await self._unusual_loss(response):
            # If a session that has served nothing is refused so, the credentials are the likelier cause.
            blames_credentials = response.status_code in ABOUT_CREDENTIALS and not self._has_served
            gone = self._lose_session(
                response.status_code, self._client.refusal(response, body) if blames_credentials else None
            )
            if loss.refused(request, body):
                raise gone
        try:
            self._take_body(request, id, response, body)
        except BridgeError as cause:
            raise (cause.as_maybe_run() if loss else cause) from None

    async def _check_session(self, response: httpx2.Response, body: bytes) -> None:
        """Raise if a refused GET or one-way message proves to be about the session."""
        status = response.status_code
        if status == 404 and SESSION_ID not in self._headers:
            return
        is_lost = self._refuses(status, body) and await self._confirm(
            None, body, self._refuses, self._check.ping
        )
        if is_lost or await self._unusual_loss(response):
            raise self._lose_session(
                response.status_code, self._client.refusal(response, body) if status == 401 else None
            )

    def _refuses(self, status: int, body: bytes) -> bool:
        return self._has_begun and refuses_legacy_session(status, body, SESSION_ID in self._headers)

    async def _unusual_loss(self, response: httpx2.Response) -> Loss | None:
        status = response.status_code
        if status < 400 or not (self.has_session and self._has_begun):
            return None
        says_why = "retry-after" in response.headers or lacks_scope(challenge_of(response))
        return None if says_why or status in (408, 413, 429) else await self._check.loss(status)


def _may_be_stream(response: httpx2.Response) -> bool:
    """Whether to read the response to a GET as events. The TypeScript client does, whatever its type."""
    untyped = response.status_code == 200 and media_type(response) in (
        "",
        "text/plain",
        "application/octet-stream",
    )
    return untyped or is_event_stream(response)


def _reconnection_time(reader: EventReader) -> float:
    return 0 if reader.retry is None else max(reader.retry, _MIN_RETRY)
