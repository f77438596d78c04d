"""The two ways in which a group reaches a member: by its middleware, and by its modern front."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import Raw

from bridge.core.concurrency import log_exceptions
from bridge.core.interface import Call, Caller, CallPeer, Client, Origin, Outcome, Sink
from bridge.front.modern.listen import ACKNOWLEDGED
from bridge.front.modern.outbox import Stream
from bridge.front.modern.response import ModernResponse
from bridge.protocol import jsonrpc, tasks, to_legacy
from bridge.protocol.capabilities import ServerDescription, from_discover
from bridge.protocol.headers import Headers
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply, Request
from bridge.protocol.notifications import Filter
from bridge.protocol.questions import is_input_required
from bridge.protocol.raw_json import Fields, as_object, fields, member, raw, read, size_of, with_meta, without
from bridge.protocol.revisions import (
    ABANDONED,
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    CLIENT_REVISION,
    LOG_LEVEL,
    NEWEST_MODERN,
    PROTOCOL_VERSION,
)
from bridge.routing.server import Server

# Is told what a member has agreed to send, or None if it cannot say yet.
Acknowledge = Callable[[Filter | None], None]
ServeModern = Callable[[Request, Caller, Headers | None, Stream], Awaitable[ModernResponse]]


class Way(ABC):
    """A way to reach a member. Failures are raised as `ProtocolError`, or are in the outcome."""

    @abstractmethod
    async def describe(self, client: Client) -> ServerDescription: ...

    @abstractmethod
    async def call(self, call: Call, peer: CallPeer) -> Outcome: ...

    @abstractmethod
    async def follow(self, client: Client, wanted: Filter, sink: Sink, acknowledge: Acknowledge) -> None:
        """Send the member's changes to `sink`, until no more can come this way."""


class ByMiddleware(Way):
    """Does for a legacy client what the member's own front would."""

    def __init__(self, server: Server) -> None:
        self._server = server

    async def describe(self, client: Client) -> ServerDescription:
        fronts = self._server.fronts
        fronts.admit()
        with fronts.work:
            return await fronts.upstream.describe(client)

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        fronts = self._server.fronts
        if not call.resumes:
            fronts.admit()
        if size_of(call.params) > fronts.settings.max_message_bytes:
            raise fronts.settings.request_too_large()
        with fronts.work:
            return await fronts.upstream.call(call, peer)

    async def follow(self, client: Client, wanted: Filter, sink: Sink, acknowledge: Acknowledge) -> None:
        async with self._server.fronts.upstream.listen(client, wanted, sink) as subscription:
            acknowledge(subscription.honoured)
            await self._server.interrupted.wait()


class ByFront(Way):
    """Makes each call a modern request, and so sees the member as a modern server."""

    def __init__(self, server: Server, serve: ServeModern) -> None:
        self._server = server
        self._serve = serve
        self._as_modern = from_discover(NEWEST_MODERN, {}, server.name)
        self._parked: dict[Origin, Callable[[], None]] = {}  # how to give up each round that is with a client

    async def describe(self, client: Client) -> ServerDescription:
        reply = _unless_failed(await self._send(Call(client, "server/discover", {}), lambda _: None))
        return from_discover(NEWEST_MODERN, reply.body, self._server.name)

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        if call.takes_task and call.client.era == "legacy" and not call.resumes:
            peer.show_task(tasks.TaskState())  # it must get a task, though the call is sent as a plain one
        reply = await self._send(call, peer.notify)
        if call.origin:
            self._parked.pop(call.origin, None)
        if call.client.era == "modern" or not self._is_parked(reply):
            return Outcome(reply, self._as_modern)
        origin = Origin(session=secrets.token_bytes(8))
        self._parked[origin] = partial(self.give_up, _request_for(call), call.client.caller, reply)
        return Outcome(reply, self._as_modern, origin=origin, takes_refusals=True)

    def _is_parked(self, reply: Reply) -> bool:
        """Whether a reply has the questions of a call that goes on running meanwhile."""
        token = read(reply.body, "requestState", str) if is_input_required(reply) else None
        state = self._server.modern.states.open(token) if token else None
        return state is not None and state.era == "legacy"

    def abandon(self, origin: Origin) -> None:
        if give_up := self._parked.pop(origin, None):
            give_up()

    def give_up(self, request: Request, caller: Caller, reply: Reply) -> None:
        """Cancel the call, if `reply` has parked one, so that it holds its upstream session no longer."""

        async def send() -> None:
            params = without(request.params, "inputResponses") | {"requestState": reply.body["requestState"]}
            retry = with_meta(params, member(params, "_meta") | fields(**{ABANDONED: True}))
            with log_exceptions("giving up a call"):
                await self._serve(Request(0, request.method, retry), caller, None, _Decoding(lambda _: None))

        if self._is_parked(reply):
            self._server.fronts.nursery.start_soon(send)

    async def follow(self, client: Client, wanted: Filter, sink: Sink, acknowledge: Acknowledge) -> None:
        await self._listen(client, raw(wanted), sink, acknowledge)

    async def follow_tasks(self, client: Client, ids: list[str], sink: Sink) -> None:
        await self._listen(client, raw({"taskIds": ids}), sink, lambda _: None)

    async def _listen(self, client: Client, wanted: Raw, sink: Sink, acknowledge: Acknowledge) -> None:
        def take(notification: Notification) -> None:
            if notification.method == ACKNOWLEDGED:
                acknowledge(read(notification.params, "notifications", Filter))
            else:
                sink(to_legacy.untagged(notification))

        _unless_failed(
            await self._send(Call(client, "subscriptions/listen", {"notifications": wanted}), take)
        )

    async def _send(self, call: Call, sink: Sink) -> Reply:
        return (await self._serve(_request_for(call), call.client.caller, None, _Decoding(sink))).reply


def _request_for(call: Call) -> Request:
    params = without(call.params, "task") if call.client.era == "legacy" else call.params
    return Request(0, call.method, with_meta(params | call.retry, _envelope_of(call)))


def _envelope_of(call: Call) -> Fields:
    """The `_meta` of a modern request that stands for a call of either era."""
    client = call.client
    revision, capabilities = client.revision, client.capabilities
    meta = dict(call.meta)
    if client.relayed:
        meta[CLIENT_REVISION] = raw(client.relayed.name)
    if client.era == "legacy":
        meta[CLIENT_REVISION], revision = raw(revision.name), NEWEST_MODERN
        capabilities = raw(tasks.with_extension(as_object(capabilities) or {}, False))
    meta |= fields(**{PROTOCOL_VERSION: revision.name, CLIENT_CAPABILITIES: capabilities})
    optional = {CLIENT_INFO: client.info, LOG_LEVEL: call.log_level, "progressToken": call.progress_token}
    return meta | {key: raw(value) for key, value in optional.items() if value is not None}


class MemberError(ProtocolError):
    """The error with which a member has answered."""

    def __init__(self, reply: Reply) -> None:
        super().__init__(reply.code or jsonrpc.INTERNAL_ERROR, read(reply.body, "message", str) or "")
        self.reply = reply


def _unless_failed(reply: Reply) -> Reply:
    if reply.failed:
        raise MemberError(reply)
    return reply


class _Decoding(Stream):
    """Turns what a front writes ahead of its response back into notifications."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    async def write(self, lines: list[bytes]) -> None:
        for line in lines:
            for message in jsonrpc.from_server(line):
                if isinstance(message, Notification):
                    self._sink(message)
