"""The Streamable HTTP transport of the legacy era, for one session."""

import math
import re
from contextlib import AbstractAsyncContextManager, suppress

import httpx2
import structlog
import trio

from bridge.core.errors import BridgeError
from bridge.core.settings import ServerSettings
from bridge.core.tasks import Bell
from bridge.protocol import jsonrpc
from bridge.protocol.framing import Event, EventReader
from bridge.protocol.jsonrpc import Message, Request, Response
from bridge.upstream.backoff import Backoff
from bridge.upstream.http_client import HttpClient, is_event_stream
from bridge.upstream.transport import Receiver, SessionGone

_POST = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_DEFAULT_RETRY = 0.5
_MIN_RETRY = 0.05
_RESUME_FAILURES = 3
_ONE_WAY_TIMEOUT = 30
_MAX_ONE_WAY = 256
_HEADER_VALUE = re.compile(rb"[\x21-\x7e]([\x20-\x7e]*[\x21-\x7e])?")
# Narrow on purpose: a match sends the call again, so a tool's own trouble with a "session" must not match.
_LOST_SESSION = re.compile(
    rb"(no valid|no|invalid|unknown|missing|expired)( or \w+)? (mcp.)?session"
    rb"|session( ?.?id)? (\S+ )?(not found|is invalid|(has |is )?expired|has been terminated)"
    rb"|server not initialized",
    re.IGNORECASE,
)
_TRANSPORT_CODES = (-32000, -32001, jsonrpc.INVALID_REQUEST)


class StreamableTransport:
    _receiver: Receiver
    _nursery: trio.Nursery

    def __init__(self, settings: ServerSettings, client: HttpClient) -> None:
        self._settings = settings
        self._client = client
        self._headers: dict[str, str] = {}
        self._requests: dict[int, trio.CancelScope] = {}
        self._one_way = 0  # notifications and answers on their way
        self._delivered = Bell()
        self._expired = False

    async def run(self, receiver: Receiver, *, task_status: trio.TaskStatus[None]) -> None:
        self._receiver = receiver
        async with trio.open_nursery() as outer:
            self._nursery = await outer.start(self._hold_exchanges)
            try:
                task_status.started()
                await trio.sleep_forever()
            finally:
                with trio.move_on_after(2, shield=True):
                    await self._end_session()
                self._nursery.cancel_scope.cancel()

    async def _hold_exchanges(self, task_status: trio.TaskStatus[trio.Nursery]) -> None:
        async with trio.open_nursery() as nursery:
            nursery.cancel_scope.shield = True  # last answers and cancels go out before the DELETE
            task_status.started(nursery)
            await trio.sleep_forever()

    async def _end_session(self) -> None:
        with trio.move_on_after(1):
            while self._one_way:
                await self._delivered.wait()
        if "mcp-session-id" in self._headers and not self._expired:
            with suppress(BridgeError):
                async with self._client.exchange("DELETE", self._headers) as response:
                    await self._client.read_body(response)

    def send(self, message: Message, about: int | None = None) -> None:
        if isinstance(message, Request) and about is not None:
            self._requests[about] = scope = trio.CancelScope()
            self._nursery.start_soon(self._request, message, about, scope)
        elif self._one_way < _MAX_ONE_WAY:
            self._one_way += 1
            self._nursery.start_soon(self._deliver, message, about)
        elif about is not None:
            self._receiver.fail(
                about, self._settings.error("busy", "unknown", "The server takes no answers.")
            )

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

    def abandon(self, id: int) -> None:
        if scope := self._requests.get(id):
            scope.cancel()

    def last_words(self) -> str:
        return ""

    # One-way messages

    async def _deliver(self, message: Message, about: int | None) -> None:
        cause = self._settings.error("timeout", "unknown", "The server did not take the client's answer.")
        try:
            with trio.move_on_after(_ONE_WAY_TIMEOUT):
                await self._post_one_way(message)
                return
        except BridgeError as failure:
            cause = failure.with_outcome("unknown")
        finally:
            self._one_way -= 1
            self._delivered.ring()
        if about is not None:
            self._receiver.fail(about, cause)

    async def _post_one_way(self, message: Message) -> None:
        async with self._client.exchange("POST", _POST | self._headers, jsonrpc.dump(message)) as response:
            if not is_event_stream(response):
                self._check_session(response, await self._client.read_body(response))
            if not response.is_success:
                raise self._client.refusal(response)

    # Requests

    async def _request(self, request: Request, id: int, scope: trio.CancelScope) -> None:
        with scope:
            reader = EventReader(self._settings.max_message_bytes)
            try:
                try:
                    await self._post(request, id, reader)
                except BridgeError:
                    if not reader.last_id:
                        raise
                await self._resume(id, reader)
            except BridgeError as cause:
                self._receiver.fail(id, cause)
        del self._requests[id]

    async def _post(self, request: Request, id: int, reader: EventReader) -> None:
        async with self._client.exchange("POST", _POST | self._headers, jsonrpc.dump(request)) as response:
            if request.method == "initialize" and (session := response.headers.get("mcp-session-id")):
                if not _HEADER_VALUE.fullmatch(session.encode()):
                    raise self._settings.error("bad_response", "not_run", "The session id is not ASCII.")
                self._headers["mcp-session-id"] = session
            if is_event_stream(response):
                await self._read_stream(response, reader, id)
                return
            body = await self._client.read_body(response)
        self._check_session(response, body)
        if response.status_code not in (401, 403) and (response.is_success or _is_reply_to(id, body)):
            self._receiver.receive(body, id)
        self._receiver.fail(id, self._client.refusal(response))

    async def _resume(self, id: int, reader: EventReader) -> None:
        """Follow a request's stream across disconnections. The request itself is never sent again."""
        failures = 0
        while self._receiver.awaits(id):
            if not _HEADER_VALUE.fullmatch(reader.last_id) or failures == _RESUME_FAILURES or self._expired:
                text = "The server's stream ended before the result."
                raise self._settings.error("interrupted", "unknown", text)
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

    async def _read_stream(self, response: httpx2.Response, reader: EventReader, id: int | None) -> None:
        def take(event: Event) -> None:
            if event.name == b"message" and event.data:
                self._receiver.receive(event.data, id)
            if id is not None and not self._receiver.awaits(id) and scope.deadline == math.inf:
                scope.relative_deadline = 1  # reading to the end lets the connection be used again

        with trio.CancelScope() as scope:
            await self._client.read_events(response, reader, take)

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
        if "mcp-session-id" in self._headers and _says_session_is_lost(response.status_code, body):
            self._expired = True
            self._receiver.expire()
            raise SessionGone(self._settings.name, "The server no longer knows the session.")


def _retry_after(reader: EventReader) -> float:
    return _DEFAULT_RETRY if reader.retry is None else max(reader.retry, _MIN_RETRY)


def _is_reply_to(id: int, body: bytes) -> bool:
    return any(isinstance(found, Response) and found.id == id for found in jsonrpc.from_server(body))


def _says_session_is_lost(status: int, body: bytes) -> bool:
    if status not in (200, 400, 404) or (status != 404 and not _LOST_SESSION.search(body[:1024])):
        return False
    match jsonrpc.from_server(body):
        case [Response(id=int(), reply=reply)]:  # the request was read, so this may be its real outcome
            return status != 200 and reply.code in _TRANSPORT_CODES
        case [Response(id=None, reply=reply)]:
            return reply.failed
    return status != 200
