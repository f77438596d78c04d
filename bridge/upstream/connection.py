"""Requests and their replies over one transport."""

import itertools
from collections.abc import Callable, Mapping
from typing import Protocol

import structlog
import trio

from bridge.core.errors import NOT_LET_IN, BridgeError
from bridge.core.settings import ServerSettings
from bridge.core.taps import Taps, Wire
from bridge.protocol import jsonrpc
from bridge.protocol.framing import EDGE, Oversized
from bridge.protocol.jsonrpc import Id, Message, Notification, Reply, Request, Response
from bridge.protocol.raw_json import Fields, fields
from bridge.upstream.transports.base import SessionGone, Transport

_NUMBERS = itertools.count(1)


class PendingRequest:
    """A request that has been sent to a server. It is settled when it gets a reply, or fails."""

    def __init__(self, id: int) -> None:
        self.id = id
        self.settled = trio.Event()
        self.outcome: Reply | BridgeError | None = None
        self.answered = False  # the server replied, even if that could not be read

    @property
    def was_lost(self) -> bool:
        """Whether the request failed in transit, so that the server may still be working on it."""
        return isinstance(self.outcome, BridgeError) and self.outcome.may_have_run and not self.answered

    async def reply(self) -> Reply:
        await self.settled.wait()
        if isinstance(self.outcome, BridgeError):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome


class Handler(Protocol):
    """Takes what a connection receives unasked: first the handshake, and then the upstream session."""

    def on_message(self, message: Request | Notification, via_request: int | None) -> None: ...

    def on_settled(self, pending: PendingRequest) -> None: ...

    def on_held_back(self, seconds: float, via_request: int | None) -> None: ...

    def on_expired(self) -> None: ...

    def on_closed(self, cause: BridgeError) -> None: ...


class Connection:
    """Numbers the requests to a server, and matches its replies to them."""

    handler: Handler  # its owner sets this before the transport runs

    def __init__(self, settings: ServerSettings, transport: Transport, taps: Taps, side: Callable[[], str]):
        self.number = next(_NUMBERS)  # by which `tap` and `status` name its session
        self.transport = transport
        self.closed: BridgeError | None = None
        self.takes_stray_errors: int | None = None  # the request that gets any error with a wrong id
        self.unread_for = 0.0  # seconds in all in which the bridge, not the server, held up every reply
        self.received = 0  # lines or events, whether or not they could be read
        self.replied_at = self.reading_time  # of the latest reply, even to a request that was given up
        self._settings = settings
        self._taps = taps
        self._side = side
        self._ids = itertools.count(1)
        self._pending: dict[int, PendingRequest] = {}

    @property
    def reading_time(self) -> float:
        """A clock that stands still while the bridge is not reading what the server sends."""
        return trio.current_time() - self.unread_for

    @property
    def _wire(self) -> Wire:
        name, caller, pid = self._settings.name, self.transport.caller.name[:128], self.transport.pid
        return Wire("server", name, caller, side=self._side(), pid=pid, session=str(self.number))

    def _show_received(self, data: bytes | Oversized) -> None:
        if isinstance(data, Oversized):
            self._taps.show(self._wire, False, data.head, self._settings.max_message_bytes + 1)
        elif data:
            self._taps.show(self._wire, False, data)

    def send(self, message: Message, about: int | None = None, headers: Mapping[str, str] = {}) -> None:
        if self.closed is None:
            if self._taps:
                self._taps.show_sent(self._wire, message)
            self.transport.send(message, about, headers)

    async def begin(self, revision: str, initialized: Notification) -> None:
        if self._taps:
            self._taps.show_sent(self._wire, initialized)
        await self.transport.begin(revision, initialized)

    def respond(self, id: Id, reply: Reply, about: int | None = None) -> None:
        self.send(Response(id, reply), about)

    def refuse(self, request: Request) -> None:
        """Answer a server's request that no client is to see. Only `ping` succeeds."""
        unknown = jsonrpc.method_not_found().reply
        self.respond(request.id, jsonrpc.result() if request.method == "ping" else unknown)

    def start(self, method: str, params: Fields, headers: Mapping[str, str] = {}) -> PendingRequest:
        if self.closed is not None:
            raise SessionGone(self._settings.name, str(self.closed))
        pending = PendingRequest(next(self._ids))
        self._pending[pending.id] = pending
        self.send(Request(pending.id, method, params), pending.id, headers)
        return pending

    async def request(self, method: str, params: Fields) -> Reply:
        """Make a request for the bridge itself. If this is cancelled, the reply is just dropped."""
        pending = self.start(method, params)
        try:
            return await pending.reply()
        finally:
            self.forget(pending)

    async def try_request(self, method: str, params: Fields) -> Reply | None:
        """Make a request that a call can do without, and return None if it fails.

        It still raises if the session has gone, or the server is unreachable or refuses the credentials.
        """
        try:
            reply = await self.request(method, params)
        except BridgeError as cause:
            if isinstance(cause, SessionGone) or cause.reason in NOT_LET_IN:
                raise
            return None
        return None if reply.failed else reply

    def cancel(self, pending: PendingRequest) -> None:
        self.send(Notification("notifications/cancelled", fields(requestId=pending.id)))

    def forget(self, pending: PendingRequest) -> None:
        if self._pending.pop(pending.id, None):
            self.transport.abandon(pending.id)

    def _settle(self, id: Id | None, outcome: Reply | BridgeError, answered: bool = False) -> None:
        if pending := self._pending.pop(jsonrpc.as_number(id) or 0, None):
            pending.outcome, pending.answered = outcome, answered
            pending.settled.set()
            self.handler.on_settled(pending)

    # What the transport reports, as to a `Receiver`

    def receive(self, data: bytes | Oversized, via_request: int | None = None) -> bool:
        self.received += 1
        if self._taps:
            self._show_received(data)
        if isinstance(data, Oversized):
            return self._fail_unreadable(data, via_request, self._settings.too_large())
        messages = jsonrpc.from_server(data)
        for message in messages:
            if isinstance(message, Response):
                self.replied_at = self.reading_time
                stray = message.id is None or (
                    message.reply.failed and (jsonrpc.as_number(message.id) or 0) < 1
                )
                self._settle(via_request or self.takes_stray_errors if stray else message.id, message.reply)
            elif self.closed is None:
                self.handler.on_message(message, via_request)
        if messages:
            return True
        ends = Oversized(data[:EDGE], data[-EDGE:])
        kind, id = jsonrpc.identify(ends.head, ends.tail) or (None, None)
        if kind == "response" and jsonrpc.as_number(id) in self._pending:
            why = self._settings.redact(jsonrpc.fault_in(data))
            structlog.get_logger().warning("could not read a reply", server=self._settings.name, why=why)
        cause = self._settings.error("bad_response", "The server sent invalid JSON-RPC.", may_have_run=True)
        return self._fail_unreadable(ends, None, cause)

    def _fail_unreadable(self, ends: Oversized, via_request: int | None, cause: BridgeError) -> bool:
        """Fail whichever side waits on a message that cannot be read."""
        match jsonrpc.identify(ends.head, ends.tail):
            case ("response", id):
                self.replied_at = self.reading_time
                self._settle(id, cause, answered=True)
            case ("request", id):
                self.respond(id, cause.reply)
            case _ if via_request is not None:
                self._settle(via_request, cause)
            case _:
                return False
        return True

    def awaits(self, id: int) -> bool:
        return id in self._pending

    def held_back(self, seconds: float, via_request: int | None) -> None:
        if via_request is None:
            self.unread_for += seconds
        self.handler.on_held_back(seconds, via_request)

    def fail(self, id: int, cause: BridgeError) -> None:
        # A transport reports "too_large" only for a whole response, so the server did answer.
        self._settle(id, cause, answered=cause.reason == "too_large")

    def expire(self) -> None:
        self.handler.on_expired()

    def close(self, cause: BridgeError) -> None:
        if self.closed is None:
            self.closed = cause
            self.handler.on_closed(cause)
            for id in list(self._pending):
                self._settle(id, cause)
