"""The modern front: each request stands alone, whatever transport brought it."""

import functools

import trio

from bridge.core.interface import Call, Client, Upstream
from bridge.core.settings import ServerSettings
from bridge.core.tasks import contained
from bridge.core.tokens import Sealer
from bridge.front.listen import Listeners
from bridge.front.outbox import Outbox, Stream
from bridge.front.parked_call import ParkedCall
from bridge.front.parking import Parking
from bridge.front.request_state import RequestStates
from bridge.front.responses import Final
from bridge.protocol import jsonrpc, to_modern
from bridge.protocol.envelope import Envelope, open_envelope
from bridge.protocol.fields import NULL, as_object, member, read, with_meta, without
from bridge.protocol.headers import Headers
from bridge.protocol.jsonrpc import Notification, ProtocolError, Request
from bridge.protocol.profile import Profile, profile_of
from bridge.protocol.revisions import (
    ASKING,
    CLIENT_CAPABILITIES,
    REMOVED,
    REQUEST_META,
    SESSION_NOTIFICATIONS,
)

_CACHED_PROFILE_BYTES = 2048


class ModernFront:
    _nursery: trio.Nursery

    def __init__(self, settings: ServerSettings, upstream: Upstream, sealer: Sealer) -> None:
        self._settings = settings
        self._upstream = upstream
        self._states = RequestStates(settings, sealer)
        self._parking = Parking(settings, self._states)
        self._listeners = Listeners(settings, upstream)
        self._cached_profile = functools.lru_cache(maxsize=256)(_profile)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Own the calls, which outlive their requests when they are parked."""
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            await self._parking.sweep()

    def stop(self) -> None:
        self._listeners.stop()

    async def serve(self, request: Request, caller: str, headers: Headers | None, stream: Stream) -> Final:
        """Answer one request. Cancel this when its client goes away."""
        try:
            return await self._serve(request, caller, headers, Outbox(stream))
        except ProtocolError as cause:
            return Final.refusal(cause)

    async def accept(self, notification: Notification, caller: str) -> None:
        if notification.method not in SESSION_NOTIFICATIONS:
            meta = member(notification.params, "_meta")
            client = self._client(caller, bytes(meta.get(CLIENT_CAPABILITIES, b"{}")))
            params = with_meta(notification.params, without(meta, *REQUEST_META))
            await self._upstream.tell(client, Notification(notification.method, params))

    def _client(self, caller: str, capabilities: bytes) -> Client:
        small = len(capabilities) <= _CACHED_PROFILE_BYTES
        return Client(caller, self._cached_profile(capabilities) if small else _profile(capabilities))

    async def _serve(self, request: Request, caller: str, headers: Headers | None, outbox: Outbox) -> Final:
        envelope = open_envelope(request, headers)
        method = request.method
        client = self._client(caller, bytes(envelope.capabilities))
        # A legacy server's tasks belong to its session, which many clients share.
        if method in REMOVED or method.startswith(("tasks/", "notifications/")):
            raise ProtocolError(jsonrpc.METHOD_NOT_FOUND, "Method not found in revision 2026-07-28.")
        if method == "server/discover":
            return Final(to_modern.discover(await self._upstream.describe(client), self._settings.list_ttl))
        if method == "subscriptions/listen":
            return Final(await self._listeners.serve(request, client, outbox))
        own = ("_meta", "inputResponses", "requestState", "task") if method in ASKING else ("_meta",)
        call = Call(
            client,
            method,
            without(request.params, *own),
            envelope.meta,
            envelope.progress_token is not None,
            envelope.log_level,
            headers,
        )
        if method in ASKING and request.params.get("requestState", NULL) != NULL:
            return await self._retry(request, call, outbox, envelope)
        running = ParkedCall(call, self._settings, self._parking)
        self._nursery.start_soon(self._run, running)
        return await running.attend(outbox, envelope)

    async def _retry(self, request: Request, call: Call, outbox: Outbox, envelope: Envelope) -> Final:
        state = self._states.verify(read(request.params, "requestState", str) or "", call)
        answers = as_object(request.params.get("inputResponses", b"{}"))
        if answers is None:
            raise self._settings.error("invalid_answer", "unknown", "inputResponses must be an object.")
        final = await self._parking.retry(state, answers, outbox, envelope)
        if lacking := final.needs - call.client.profile.abilities:
            raise to_modern.missing_capability(lacking)
        return final

    async def _run(self, running: ParkedCall) -> None:
        call, final = running.call, None
        with contained("a call"), running.scope:
            try:
                outcome = await self._upstream.call(call, running)
                ttl = self._settings.list_ttl
                final = Final(to_modern.reply(call.method, call.params, outcome.reply, outcome.server, ttl))
            except ProtocolError as cause:
                final = Final.refusal(cause)
        if final is None and not running.scope.cancel_called:
            final = Final.refusal(
                self._settings.error("internal", "unknown", "The bridge failed. See its log.")
            )
        if final is not None:
            running.finish(final)
        self._parking.leave(running)


def _profile(capabilities: bytes) -> Profile:
    return profile_of(as_object(capabilities) or {})
