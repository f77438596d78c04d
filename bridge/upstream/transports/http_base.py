"""What the three HTTP transports share: every message is a POST of its own."""

import math
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Self

import httpx2
import structlog
import trio

from bridge.core import limits
from bridge.core.concurrency import Wakeup
from bridge.core.errors import BridgeError
from bridge.core.interface import Caller
from bridge.core.limits import OverBudget
from bridge.core.proxies import proxy_mistake
from bridge.core.settings import ServerSettings
from bridge.protocol import jsonrpc
from bridge.protocol.era_detection import is_same_refusal, may_be_outcome
from bridge.protocol.framing import EDGE, Event, EventReader
from bridge.protocol.jsonrpc import Message, Reply, Request, Response
from bridge.protocol.raw_json import size_of
from bridge.upstream.transports.base import (
    FROM_GATEWAY,
    Receiver,
    Rejected,
    SessionGone,
    Transport,
    TransportContext,
    has_room,
)
from bridge.upstream.transports.http_client import CHECK_TIMEOUT, HttpClient, OnWaited
from bridge.upstream.transports.http_refusal import (
    ABOUT_CREDENTIALS,
    challenge_of,
    quotable,
    retry_after,
)

_ONE_WAY_TIMEOUT = 30
# Seconds for a call's result after its answer seemed to fail. Some servers take an answer and yet refuse it.
_RESULT_WAIT = 2
# One-way messages are notifications and answers, which get no reply.
_ONE_WAY_AT_ONCE = 64
_OVERHEAD = 16 * 2**10  # bytes that a waiting one is charged on top of its own size
_OPENINGS = ("initialize", "server/discover")

Refuses = Callable[[int, bytes], bool]  # whether a status and a body show that a request did not run
Check = Callable[[], Awaitable[tuple[int, bytes]]]  # makes a request, and gives its status and body
Refused = tuple[httpx2.Response, bytes]  # a response that is not a success, and its body


class _WatchedStream(httpx2.AsyncByteStream):
    """Takes the place of an event stream's body, to tell whether its reader has passed on all that came."""

    def __init__(self, response: httpx2.Response, reader: EventReader) -> None:
        assert isinstance(response.stream, httpx2.AsyncByteStream)
        self._body, response.stream = response.stream, self
        self._is_compressed = response.headers.get("content-encoding", "identity") != "identity"
        self._reader = reader
        self._is_midway = False  # in a chunk, or in a line

    @property
    def has_unread(self) -> bool:
        return self._is_midway or self._reader.held > 0

    def __aiter__(self) -> Self:
        self._chunks, self._ends_line = aiter(self._body), True
        return self

    async def __anext__(self) -> bytes:
        self._is_midway = not self._ends_line
        chunk = await anext(self._chunks)
        self._is_midway, self._ends_line = True, self._is_compressed or chunk.endswith((b"\n", b"\r"))
        return chunk

    async def aclose(self) -> None:
        await self._body.aclose()


class HttpTransport(Transport):
    """Runs each request in a task of its own, and queues the messages that get no reply."""

    _receiver: Receiver
    _nursery: trio.Nursery

    def __init__(self, context: TransportContext, caller: Caller) -> None:
        super().__init__(context, caller)
        self._client = context.shared(HttpClient).for_session(self._account)
        self._descriptors = context.descriptors
        self._one_way_room = self._account.request()
        self._is_shared = not self._settings.isolates(caller.name)
        self._requests: dict[int, trio.CancelScope] = {}
        self._call_ids = range(0)  # of all the requests since the handshake
        self._one_way_bytes = 0
        self._one_way_turns = trio.Semaphore(_ONE_WAY_AT_ONCE)
        self._delivered = Wakeup()
        self._expired = False
        self._standing: _WatchedStream | None = None  # the stream whose messages name no request

    @classmethod
    def why_unusable(cls, settings: ServerSettings) -> str | None:
        return proxy_mistake(settings.url or "", (settings.oauth and settings.oauth.token_url) or "")

    @classmethod
    async def is_reachable(cls, context: TransportContext) -> bool:
        return await context.shared(HttpClient).is_listening()

    @abstractmethod
    async def _exchange(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        """Send a request, and follow it for as long as this transport must. Raises `BridgeError`."""

    @abstractmethod
    async def _post_one_way(self, message: Message) -> Refused | None:
        """Send a notification or an answer, and return the response if it is a refusal."""

    async def _connect(self) -> None:
        pass

    async def _disconnect(self) -> None:
        pass

    async def run(self, receiver: Receiver, *, task_status: trio.TaskStatus[None]) -> None:
        self._receiver = receiver
        failure = None
        async with trio.open_nursery() as outer:
            self._nursery = await outer.start(self._hold_exchanges)
            try:
                await self._connect()
                task_status.started()
                await trio.sleep_forever()
            except BridgeError as cause:
                failure = cause
            finally:
                with trio.move_on_after(1, shield=True):
                    while self._one_way_bytes:
                        await self._delivered.wait()
                with trio.move_on_after(1, shield=True):
                    await self._disconnect()
                self._nursery.cancel_scope.cancel()
        if failure:
            raise failure

    async def _hold_exchanges(self, task_status: trio.TaskStatus[trio.Nursery]) -> None:
        async with trio.open_nursery() as nursery:
            task_status.started(nursery)
            nursery.cancel_scope.shield = True  # last answers and cancels go out before the end
            await trio.sleep_forever()

    def send(self, message: Message, about: int | None, headers: Mapping[str, str]) -> None:
        if isinstance(message, Request) and about is not None:
            self._start(message, about, headers)
        elif has_room(message, self._one_way_bytes, limits.UNSENT_TO_SERVER_BYTES, self._account.memory):
            content = message.reply.body if isinstance(message, Response) else message.params
            self._one_way_bytes += (weight := _OVERHEAD + size_of(content))
            self._one_way_room.set(self._one_way_bytes)
            self._nursery.start_soon(self._deliver, message, about, weight)
        elif about is not None:
            text = "The server takes no answers."
            self._receiver.fail(about, self._settings.error("busy", text, may_have_run=True))

    def _start(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        if request.method not in _OPENINGS:
            self._call_ids = range(self._call_ids.start or id, id + 1)
            self._client.cookies.keeps_new = not self._is_shared
        try:
            self._take_descriptor()
        except BridgeError as cause:
            self._receiver.fail(id, cause)
        else:
            self._requests[id] = scope = trio.CancelScope()
            self._nursery.start_soon(self._request, request, id, headers, scope)

    def _take_descriptor(self) -> None:
        """Count a connection that may stay open for long. Raises `BridgeError` at the limit."""
        try:
            self._descriptors.take(self._settings.name, self.caller)
        except OverBudget:
            text = "Too many requests to servers are running for the bridge's descriptor limit."
            raise self._settings.error("busy", text, may_have_run=False) from None

    def _give_back_descriptor(self) -> None:
        self._descriptors.give_back(self._settings.name, self.caller)

    @asynccontextmanager
    async def _standing_stream(self, headers: dict[str, str]) -> AsyncIterator[httpx2.Response]:
        """A GET that stays open for as long as the session does."""
        self._take_descriptor()
        try:
            async with self._client.exchange("GET", headers) as response:
                yield response
        finally:
            self._give_back_descriptor()

    def _held_back(self, id: int | None) -> OnWaited:
        return lambda seconds: self._receiver.held_back(seconds, id)

    async def begin(self, revision: str, initialized: Message) -> None:
        """Some servers refuse every notification and work all the same, as the Python client lets them.

        Others take no call until they have had this one, so a refusal that may pass fails the start.
        """
        refused = await self._post_one_way(initialized)
        if refused and refused[0].status_code in (401, 429, *FROM_GATEWAY):
            raise self._client.refusal(*refused)

    def abandon(self, id: int) -> None:
        if scope := self._requests.get(id):
            scope.cancel()

    async def _request(
        self, request: Request, id: int, headers: Mapping[str, str], scope: trio.CancelScope
    ) -> None:
        with scope:
            try:
                await self._exchange(request, id, headers)
            except BridgeError as cause:
                self._receiver.fail(id, cause)
            finally:
                self._give_back_descriptor()
        del self._requests[id]

    async def _deliver(self, message: Message, about: int | None, weight: int) -> None:
        text = "The server did not take the client's answer."
        cause = self._settings.error("timeout", text, may_have_run=True)
        try:
            with trio.move_on_after(_ONE_WAY_TIMEOUT):
                async with self._one_way_turns:
                    if refused := await self._post_one_way(message):
                        raise self._client.refusal(*refused)
                return
        except BridgeError as failure:
            cause = failure.as_maybe_run()
        finally:
            self._one_way_bytes -= weight
            self._one_way_room.set(self._one_way_bytes)
            self._delivered.wake()
        if about is not None:
            await trio.sleep(_RESULT_WAIT)
            self._receiver.fail(about, cause)

    async def _read_stream(self, response: httpx2.Response, reader: EventReader, id: int | None) -> None:
        is_opening = id is not None and not self._call_ids

        def take(event: Event) -> None:
            if event.name == b"message" and event.data:
                self._receiver.receive(event.data, id)
                if id is not None and self._receiver.awaits(id) and isinstance(event.data, bytes):
                    self._take_misnumbered_reply(event.data, id)
            elif event.name == b"endpoint" and is_opening:
                # Some HTTP+SSE servers open their stream for any method, and no reply would ever come on it.
                self._client.shared.takes_posts = False
                text = "The server speaks HTTP+SSE."
                raise Rejected(self._settings.name, "upstream_error", text, may_have_run=False)
            if id is not None and not self._receiver.awaits(id) and scope.deadline == math.inf:
                scope.relative_deadline = 1  # reading to the end lets the connection be used again

        if is_opening:
            self._client.shared.takes_posts = True
        with trio.CancelScope() as scope:
            await self._read_events(response, reader, take, id)

    async def _read_events(
        self, response: httpx2.Response, reader: EventReader, take: Callable[[Event], None], id: int | None
    ) -> None:
        if id is None:
            self._standing = _WatchedStream(response, reader)
        try:
            await self._client.read_events(response, reader, take, self._held_back(id))
        finally:
            if id is None:
                self._standing = None

    def has_unread(self) -> bool:
        return self._standing is not None and self._standing.has_unread

    def _take_misnumbered_reply(self, data: bytes, id: int) -> None:
        """As the Python client does, take a reply on a request's own stream whatever its id.

        The exception is an id that another call has had, since the reply may be for another caller.
        """
        match jsonrpc.from_server(data) if jsonrpc.begins_as_response(data[:EDGE]) else []:
            case [Response(id=other, reply=reply)]:
                if (jsonrpc.as_number(other) or 0) not in self._call_ids:
                    self._receiver.receive(jsonrpc.dump(Response(id, reply)), id)

    def _take_body(self, request: Request, id: int, response: httpx2.Response, body: bytes) -> None:
        """Settle a request whose response is not a stream."""
        if not self._call_ids and response.request.url == self._client.url and jsonrpc.from_server(body):
            self._client.shared.takes_posts = True
        if response.is_success:
            self._receiver.receive(body, id)
        else:
            self._log_refusal(response)
            if reply := _reply_in_refusal(request, response.status_code, body):
                self._receiver.receive(jsonrpc.dump(Response(id, reply)), id)
        if self._receiver.awaits(id):
            raise self._client.refusal(response, body)

    def _log_refusal(self, response: httpx2.Response) -> None:
        """Log a delay or a scope that the server asks for. Its body may quote arguments, and is left out."""
        scope = quotable(self._settings, response, challenge_of(response).get("scope", ""))
        wants = {"retry_after": retry_after(response), "scope": scope or None}
        if wants := {name: value for name, value in wants.items() if value is not None}:
            log = structlog.get_logger().bind(server=self._settings.name)
            log.warning("the server refused a request", status=response.status_code, **wants)

    async def _confirm(self, request: Request | None, body: bytes, refuses: Refuses, check: Check) -> bool:
        """Whether a response that looks like a refusal is one. In doubt, `check` must be refused alike.

        `check` makes a harmless request, which no tool can fail. It is always made if the response is not to
        a `request`: servers also give 404 for a notification or an event that they do not know.
        """
        if request and not may_be_outcome(body):
            return True
        with suppress(BridgeError), trio.move_on_after(CHECK_TIMEOUT):
            status, checked = await check()
            # The session may have ended between a tool's failure and the check.
            return refuses(status, checked) and (not request or is_same_refusal(request, body, checked))
        return False

    def _lose_session(self, status: int, like: BridgeError | None = None) -> SessionGone:
        self._expired = True
        self._receiver.expire()
        text = str(like) if like else "The server no longer knows the session."
        gone = SessionGone(self._settings.name, text, like)
        gone.http_status = status
        return gone

    def _ended_early(self) -> BridgeError:
        text = "The server's stream ended before the result."
        return self._settings.error("interrupted", text, may_have_run=True)


def _reply_in_refusal(request: Request, status: int, body: bytes) -> Reply | None:
    """The reply to `request` in a response whose status is not a success, if there is one."""
    for found in jsonrpc.from_server(body):
        if not isinstance(found, Response):
            continue
        if request.method in _OPENINGS and found.reply.failed:
            if status not in (*ABOUT_CREDENTIALS, 429, 503):  # the handshake may learn from it what to offer
                return found.reply
        elif status not in ABOUT_CREDENTIALS and found.id in (request.id, *([None] if status == 400 else [])):
            return found.reply
    return None
