"""What the three HTTP transports share: every message is a POST of its own."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress

import httpx2
import trio

from bridge.core import limits
from bridge.core.concurrency import Wakeup
from bridge.core.errors import BridgeError
from bridge.core.interface import Caller
from bridge.protocol import jsonrpc
from bridge.protocol.era_detection import may_be_outcome
from bridge.protocol.framing import Event, EventReader
from bridge.protocol.jsonrpc import Message, Request, Response
from bridge.protocol.raw_json import size_of
from bridge.upstream.transports.base import Receiver, SessionGone, Transport, TransportContext, has_room
from bridge.upstream.transports.http_client import HttpClient, is_event_stream

POST = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
_ONE_WAY_TIMEOUT = 30
_CHECK_TIMEOUT = 10
# One-way messages are notifications and answers, which get no reply.
_ONE_WAY_AT_ONCE = 64
_OVERHEAD = 16 * 2**10  # bytes that a waiting one is charged on top of its own size
_OPENINGS = ("initialize", "server/discover")

Refuses = Callable[[int, bytes], bool]  # whether a status and a body show that a request did not run


class HttpTransport(Transport):
    """Runs each request in a task of its own, and queues the messages that get no reply."""

    _receiver: Receiver
    _nursery: trio.Nursery

    def __init__(self, context: TransportContext, caller: Caller) -> None:
        super().__init__(context, caller)
        self._client = context.shared(HttpClient).for_caller(caller)
        self._requests: dict[int, trio.CancelScope] = {}
        self._one_way_bytes = 0
        self._one_way_turns = trio.Semaphore(_ONE_WAY_AT_ONCE)
        self._delivered = Wakeup()
        self._expired = False

    @classmethod
    async def is_reachable(cls, context: TransportContext) -> bool:
        return await context.shared(HttpClient).is_listening()

    @abstractmethod
    async def _exchange(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        """Send a request, and follow it for as long as this transport must. Raises `BridgeError`."""

    @abstractmethod
    async def _post_one_way(self, message: Message) -> None: ...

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
        elif has_room(message, self._one_way_bytes, limits.UNSENT_TO_SERVER_BYTES):
            content = message.reply.body if isinstance(message, Response) else message.params
            self._one_way_bytes += (weight := _OVERHEAD + size_of(content))
            self._nursery.start_soon(self._deliver, message, about, weight)
        elif about is not None:
            text = "The server takes no answers."
            self._receiver.fail(about, self._settings.error("busy", text, may_have_run=True))

    def _start(self, request: Request, id: int, headers: Mapping[str, str]) -> None:
        try:
            self._client.take_place(self._caller)
        except BridgeError as cause:
            self._receiver.fail(id, cause)
        else:
            self._requests[id] = scope = trio.CancelScope()
            self._nursery.start_soon(self._request, request, id, headers, scope)

    async def begin(self, revision: str, initialized: Message) -> None:
        await self._post_one_way(initialized)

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
                self._client.leave_place(self._caller)
        del self._requests[id]

    async def _deliver(self, message: Message, about: int | None, weight: int) -> None:
        text = "The server did not take the client's answer."
        cause = self._settings.error("timeout", text, may_have_run=True)
        try:
            with trio.move_on_after(_ONE_WAY_TIMEOUT):
                async with self._one_way_turns:
                    await self._post_one_way(message)
                return
        except BridgeError as failure:
            cause = failure.as_maybe_run()
        finally:
            self._one_way_bytes -= weight
            self._delivered.wake()
        if about is not None:
            self._receiver.fail(about, cause)

    async def _read_stream(self, response: httpx2.Response, reader: EventReader, id: int | None) -> None:
        def take(event: Event) -> None:
            if event.name == b"message" and event.data:
                self._receiver.receive(event.data, id)
            if id is not None and not self._receiver.awaits(id) and scope.deadline == math.inf:
                scope.relative_deadline = 1  # reading to the end lets the connection be used again

        with trio.CancelScope() as scope:
            await self._client.read_events(response, reader, take)

    def _take_body(self, request: Request, id: int, response: httpx2.Response, body: bytes) -> None:
        """Settle a request whose response is not a stream."""
        status = response.status_code
        # Trouble that says nothing of a server's era must not pass for its reply to an opening request.
        trouble = status in (401, 403) or (request.method in _OPENINGS and (status == 429 or status >= 500))
        if response.is_success or (not trouble and _is_reply_to(id, status, body)):
            self._receiver.receive(body, id)
        if self._receiver.awaits(id):
            raise self._client.refusal(response, body)

    async def _confirm(self, body: bytes, refuses: Refuses, check: Request, headers: dict[str, str]) -> bool:
        """Whether a response that looks like a refusal is one. In doubt, `check` must be refused too.

        `check` is a harmless request, which no tool can fail.
        """
        if not may_be_outcome(body):
            return True
        with suppress(BridgeError), trio.move_on_after(_CHECK_TIMEOUT):
            async with self._client.exchange("POST", POST | headers, jsonrpc.dump(check)) as response:
                if not is_event_stream(response):
                    return refuses(response.status_code, await self._client.read_body(response))
        return False

    def _lose_session(self) -> SessionGone:
        self._expired = True
        self._receiver.expire()
        return SessionGone(self._settings.name, "The server no longer knows the session.")

    def _ended_early(self) -> BridgeError:
        text = "The server's stream ended before the result."
        return self._settings.error("interrupted", text, may_have_run=True)


def _is_reply_to(id: int, status: int, body: bytes) -> bool:
    ids = (id, None) if status == 400 else (id,)
    return any(isinstance(found, Response) and found.id in ids for found in jsonrpc.from_server(body))
