"""Serves a modern client's requests. Each stands alone, whatever transport brought it."""

import functools

from msgspec import Raw, structs

from bridge.core.concurrency import log_exceptions
from bridge.core.interface import Call, Caller, Client, Outcome
from bridge.front.context import Affinity, FrontContext
from bridge.front.modern.handles import Handles, Plan
from bridge.front.modern.listen import ListenStreams, WatchTasks
from bridge.front.modern.outbox import Outbox, Stream
from bridge.front.modern.parked_call import ParkedCall
from bridge.front.modern.parking import Parking
from bridge.front.modern.request_state import RequestState, RequestStateSealer
from bridge.front.modern.response import ModernResponse
from bridge.front.modern.task_methods import ModernTaskMethods
from bridge.protocol import jsonrpc, to_modern
from bridge.protocol.capabilities import Profile, profile_of
from bridge.protocol.envelope import Envelope, open_envelope, revision_of
from bridge.protocol.headers import Headers
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply, Request
from bridge.protocol.questions import is_input_required
from bridge.protocol.raw_json import NULL, as_object, fields, member, read, with_meta, without
from bridge.protocol.revisions import (
    ABANDONED,
    ASKING,
    CLIENT_CAPABILITIES,
    CLIENT_REVISION,
    LEGACY,
    MODERN_TASK_REQUESTS,
    REQUEST_META,
    SESSION_NOTIFICATIONS,
    Revision,
)
from bridge.protocol.tasks import is_task

_CACHED_PROFILE_BYTES = 2048
RETRY_KEYS = ("inputResponses", "requestState")


class ModernFront:
    """Validates each modern request, and either starts a call for it or resumes a parked one."""

    def __init__(self, context: FrontContext, watch_tasks: WatchTasks | None = None) -> None:
        """`watch_tasks` is for a front whose tasks are kept elsewhere than in its own store."""
        self._context = context
        self._upstream = context.upstream
        self.states = RequestStateSealer(context)
        self.parking = Parking(context, self.states)
        self._tasks = ModernTaskMethods(context)
        self.handles = Handles(context)
        self._listen_streams = ListenStreams(context, watch_tasks or self._tasks.watch)
        self._cached_profile = functools.lru_cache(maxsize=256)(_profile)
        self._server_info: Raw | None = None  # the latest, for results that no server has a part in

    def end_streams(self) -> None:
        self._listen_streams.stop()

    def affinity(self, request: Request, caller: Caller) -> Affinity:
        """Find the replica that a request's task id, `requestState` or handle names."""
        method, params = request.method, request.params
        listens = method == "subscriptions/listen"
        ids = read(member(params, "notifications"), "taskIds", list[str]) if listens else None
        task_id = read(params, "taskId", str) if method in MODERN_TASK_REQUESTS else ids and ids[0]
        token = read(params, "requestState", str) if method in ASKING else None
        issuer, only_there, follows_up = None, False, False
        if task_id and (task := self._context.tasks.open(caller, task_id)):
            issuer, only_there, follows_up = task.node, task.inner is None or bool(task.handle), not listens
        elif token and (state := self.states.open(token)):
            issuer, only_there, follows_up = state.node, state.era == "legacy", True
        if method == "tools/call" and (holder := self.handles.owner(params, caller)):
            issuer, only_there = holder, True
        # A modern server's own state is good anywhere, except that a child process may keep it to itself.
        return Affinity(
            issuer if only_there or self._context.settings.has_command else None, only_there, follows_up
        )

    async def serve(
        self, request: Request, caller: Caller, headers: Headers | None, stream: Stream
    ) -> ModernResponse:
        """Answer one request. Cancel this when its client goes away."""
        outbox = Outbox(stream, self._context.timers, self._context.account(caller))
        try:
            return await self._serve(request, caller, headers, outbox)
        except ProtocolError as cause:
            return ModernResponse.refusal(cause)
        finally:
            outbox.close()

    async def accept(self, notification: Notification, caller: Caller) -> None:
        """Pass a client's notification upstream, unless it has meaning only within a session."""
        if notification.method not in SESSION_NOTIFICATIONS:
            meta = member(notification.params, "_meta")
            capabilities = meta.get(CLIENT_CAPABILITIES, Raw(b"{}"))
            client = self._client(caller, revision_of(notification), capabilities)
            params = with_meta(notification.params, without(meta, *REQUEST_META))
            await self._upstream.tell(client, Notification(notification.method, params))

    def _client(
        self, caller: Caller, revision: Revision, capabilities: Raw, info: Raw | None = None
    ) -> Client:
        small = len(capabilities) <= _CACHED_PROFILE_BYTES
        profile = (self._cached_profile if small else _profile)(bytes(capabilities))
        # An upstream session may remember the client. Without copies, that would keep the whole request.
        return Client(caller, profile, revision, capabilities.copy(), info and info.copy())

    async def _serve(
        self, request: Request, caller: Caller, headers: Headers | None, outbox: Outbox
    ) -> ModernResponse:
        envelope = open_envelope(request, headers)
        method = request.method
        client = self._client(caller, envelope.revision, envelope.capabilities, envelope.info)
        if CLIENT_REVISION in envelope.meta:
            client = structs.replace(
                client, relayed=LEGACY.get(read(envelope.meta, CLIENT_REVISION, str) or "")
            )
        if client.revision.lacks(method) or method.startswith("notifications/"):
            text = f"Method not found in revision {client.revision.name}."
            raise ProtocolError(jsonrpc.METHOD_NOT_FOUND, text)
        if method == "server/discover":
            self._context.admit()
            with self._context.work:
                server = await self._upstream.describe(client)
            self._server_info = server.info
            return ModernResponse(to_modern.discover(server, client.revision))
        if method == "subscriptions/listen":
            self._context.admit()
            closing = await self._listen_streams.serve(request, client, outbox)
            return ModernResponse(to_modern.with_server_info(closing, self._server_info))
        retry = {key: request.params[key] for key in RETRY_KEYS if method in ASKING and key in request.params}
        params = without(request.params, "_meta", *retry)
        state = retry.pop("requestState", NULL)
        call = Call(
            client, method, params, envelope.meta, envelope.progress_token, envelope.log_level, headers, retry
        )
        if method in MODERN_TASK_REQUESTS:
            return ModernResponse(await self._tasks.serve(call))
        if state != NULL:
            claims = self.states.verify(read(request.params, "requestState", str) or "", call)
            if claims.era == "legacy":
                return await self._resume(claims, call, outbox, envelope)
            inner = {} if claims.inner is None else fields(requestState=claims.inner)
            call = structs.replace(call, retry=retry | inner, resumes=True, origin=claims.origin)
        if isinstance(plan := self.handles.plan(call), Reply):
            return ModernResponse(to_modern.with_server_info(plan, self._server_info))
        if not call.resumes:
            self._context.admit()
        running = ParkedCall(call, self._context.settings, outbox.account, self.parking, self._server_info)
        self._context.nursery.start_soon(self._run, running, plan, name="a call")
        return await running.attend(outbox, envelope)

    async def _resume(
        self, state: RequestState, call: Call, outbox: Outbox, envelope: Envelope
    ) -> ModernResponse:
        """Give a retry's answers to the parked call that its `requestState` names."""
        if ABANDONED in call.meta:
            self.parking.abandon(state)
        answers = as_object(call.retry.get("inputResponses", b"{}"))
        if answers is None:
            text = "inputResponses must be an object."
            raise self._context.settings.error("invalid_answer", text, may_have_run=True)
        response = await self.parking.retry(state, answers, outbox, envelope)
        if lacking := response.needs - call.client.profile.abilities:
            raise to_modern.missing_capability(lacking)
        return response

    async def _run(self, running: ParkedCall, plan: Plan) -> None:
        """Run a call upstream, in a Trio task of its own so that it can outlive its request."""
        response, failure = None, self._context.settings.internal_error
        with self._context.work:
            with log_exceptions("a call"), running.scope:
                try:
                    response = self._translate(running.call, plan.call, await plan.run(plan.call, running))
                except ProtocolError as cause:
                    response = ModernResponse.refusal(cause)
            if response is not None or not running.scope.cancel_called:
                running.finish(response or ModernResponse.refusal(failure()))
            self.parking.leave(running)
            if running.task:
                await self._context.tasks.end(running.task, response.reply if response else failure().reply)

    def _translate(self, sent: Call, call: Call, outcome: Outcome | Reply) -> ModernResponse:
        """Make an outcome into the response for a modern client.

        `sent` is the call as the client sent it, and `call` is the call as it went upstream.
        """
        if isinstance(outcome, Reply):
            return ModernResponse(to_modern.with_server_info(outcome, self._server_info))
        reply, server, revision = outcome.reply, outcome.server, call.client.revision
        self._server_info = server.info
        if server.era == "modern" and call.method in ASKING and is_input_required(reply):
            state = self.states.wrap(sent, read(reply.body, "requestState", str), outcome.origin)
            return ModernResponse(Reply(reply.body | fields(requestState=state)))
        if server.era == "modern" and is_task(reply):
            return ModernResponse(self._tasks.wrap(call, outcome))
        translated = to_modern.reply(call.method, call.params, reply, server, revision, outcome.list_ttl)
        return ModernResponse(translated)


def _profile(capabilities: bytes) -> Profile:
    return profile_of(as_object(capabilities) or {})
