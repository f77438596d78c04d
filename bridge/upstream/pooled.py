"""The upstream of one server, of either era: each call is placed on a session, and run there."""

import math
from contextlib import AbstractAsyncContextManager
from functools import partial

import trio
from msgspec import structs

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import SingleFlight
from bridge.core.errors import BridgeError
from bridge.core.interface import (
    SILENT,
    Call,
    CallPeer,
    Client,
    Origin,
    Outcome,
    SessionFilter,
    Sink,
    Stats,
    Upstream,
)
from bridge.protocol import jsonrpc
from bridge.protocol.capabilities import ServerDescription, from_discover
from bridge.protocol.headers import is_sendable
from bridge.protocol.jsonrpc import Notification
from bridge.protocol.notifications import Filter
from bridge.protocol.questions import LIST_ROOTS, Question
from bridge.protocol.raw_json import canonical, fields, member, with_meta
from bridge.protocol.revisions import ASKING, LISTS, SESSION_NOTIFICATIONS, SESSION_REQUESTS
from bridge.protocol.tasks import runs_tasks
from bridge.upstream.context import UpstreamContext
from bridge.upstream.handshake import OWN_META
from bridge.upstream.legacy.session import run_on_own_session, run_on_shared_session
from bridge.upstream.list_cache import ListCache
from bridge.upstream.listening import Listening
from bridge.upstream.modern.call import ModernCall, request_meta
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.lease import Lease, Purpose
from bridge.upstream.pool.supervisor import PoolSupervisor
from bridge.upstream.session import UpstreamSession
from bridge.upstream.transports.base import SessionGone

_DESCRIBE = "server/discover"


class PooledUpstream(Upstream):
    def __init__(self, context: UpstreamContext) -> None:
        self._context = context
        self._settings = context.settings
        self._offers = context.offers
        self._pools = PoolSupervisor(context)
        self._lists = ListCache(context)
        self._unreachable: BridgeError | None = None
        # What a legacy server told earlier clients, so that `initialize` alone starts no process.
        self._descriptions: BoundedDict[object, ServerDescription] = BoundedDict(limits.KNOWN_DESCRIPTIONS)
        self._describing: SingleFlight[ServerDescription] = SingleFlight()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return after `stop`, when nothing is left of the server."""
        await self._pools.run(task_status)
        await self._context.connector.aclose()

    def stop(self, why: str) -> None:
        self._pools.stop(why)

    @property
    def stopping(self) -> bool:
        return self._pools.stopped is not None

    def stats(self) -> Stats:
        return Stats([session.info for session in self._pools.sessions], self._pools.queued)

    def close_sessions(self, chosen: SessionFilter, interrupt: str | None = None) -> None:
        for session in self._pools.sessions:
            if chosen(session.info):
                session.close(interrupt) if interrupt else session.retire()

    def drop_lists(self) -> None:
        self._lists.drop()

    @property
    def stderr_tail(self) -> str:
        """The end of what the server wrote before its latest failure to start. Never for a client."""
        return self._pools.stderr_tail

    @property
    def trouble(self) -> BridgeError | None:
        """Why the server is down, if the latest attempt to use it showed that it is."""
        return self._pools.start_failure or self._unreachable

    async def retry(self, client: Client) -> None:
        """Find out whether the trouble is over, without a call."""
        session = await self._any_session(client, Purpose.CHECK_HEALTH)
        try:
            if self._unreachable:
                method, params = (_DESCRIBE, fields(_meta=OWN_META)) if session.modern else ("ping", {})
                await session.connection.try_request(method, params)
                self._unreachable = None
        finally:
            if not session.has_served and not session.subscriptions.in_use:
                session.retire()  # it would take a place from a real caller

    async def describe(self, client: Client, peer: CallPeer = SILENT) -> ServerDescription:
        # With `forward_auth`, only the server knows whether a token is still good.
        if not self._offers.has_own_session(client) or self._settings.forward_auth:
            return await self._describe(client)
        known = None if self._context.modern else self._descriptions.get(_kind_of(client))
        return known or await self._describing.share(_kind_of(client), partial(self._describe, client))

    async def _describe(self, client: Client) -> ServerDescription:
        outcome = await self._call(Call(client, _DESCRIBE, {}), None)
        if outcome.reply.body and not outcome.reply.failed:
            return self._context.with_settings(from_discover(outcome.reply.body, self._settings.name))
        return outcome.server

    async def tell(self, client: Client, notification: Notification) -> None:
        if self._offers.has_own_session(client) and not self._context.modern:
            for session in self._pools.open_sessions(self._offers.legacy_key(client)):
                session.connection.send(notification)
        elif notification.method not in SESSION_NOTIFICATIONS and is_sendable(notification.method):
            session = await self._any_session(client)
            if session.modern:
                meta = member(notification.params, "_meta") | request_meta(self._context, client)
                notification = Notification(notification.method, with_meta(notification.params, meta))
            session.connection.send(notification)

    def listen(self, client: Client, wanted: Filter, sink: Sink) -> AbstractAsyncContextManager[Filter]:
        listening = Listening(
            self._context, partial(self._any_session, client, Purpose.SUBSCRIBE), client, sink
        )
        return listening.to(wanted, self._pools.helpers)

    def abandon(self, origin: Origin) -> None:
        """Nothing is held here between a modern server's rounds."""

    def forget(self, client: Client) -> None:
        if self._offers.has_own_session(client):
            for session in self._pools.open_sessions(self._offers.legacy_key(client)):
                session.close("The client ended its session.")

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        if self._lists.applies(call):
            return await self._lists.serve(call, partial(self._call, call, peer))
        roots = b"" if call.client.handle else await self._upfront_roots(call, peer)  # a handle has its own
        return await self._call(call, peer, roots)

    async def open_handle(self, call: Call, peer: CallPeer) -> Outcome:
        roots = await self._upfront_roots(call, peer)
        session, lease = await self._place(call, None, roots, Purpose.OPEN_HANDLE)
        session.release(lease)
        return Outcome(jsonrpc.result(), session.description)

    async def close_handle(self, call: Call, peer: CallPeer) -> Outcome:
        session, lease = await self._place(call, None, b"", Purpose.OTHER)
        session.close("The session's handle was closed.")
        session.release(lease)
        return Outcome(jsonrpc.result(), session.description)

    async def _upfront_roots(self, call: Call, peer: CallPeer) -> bytes:
        """Under `roots = "upfront"`, ask a modern client for its roots before a legacy server can."""
        client = call.client
        if call.method not in ASKING or client.client_session or not self._offers.asks_upfront(client):
            return b""
        if self._context.modern:
            await self._any_session(
                structs.replace(client, handle=b"")
            )  # until one opens, the era is a guess
        if self._context.modern or call.resumes:
            return b""
        answer = await peer.ask(Question(LIST_ROOTS))
        if answer.failed:
            raise self._settings.error("expired", "The client did not give its roots.", may_have_run=False)
        return canonical({"roots": answer.body["roots"]})

    async def _call(self, call: Call, peer: CallPeer | None, roots: bytes = b"") -> Outcome:
        first_refusal = math.inf
        while True:
            session, lease = await self._place(call, peer, roots, Purpose.CALL)
            try:
                return await self._attempt(session, lease, call)
            except SessionGone:
                # A restart loses every session at once, so only a newer one's refusal is final.
                client_session = call.client.client_session
                if session.opened_at >= first_refusal or (client_session and client_session.ended):
                    raise
                first_refusal = min(first_refusal, trio.current_time())
                session.retire()
            finally:
                session.release(lease)

    async def _any_session(self, client: Client, purpose: Purpose = Purpose.OTHER) -> UpstreamSession:
        session, lease = await self._place(Call(client, "", {}), None, b"", purpose)
        session.release(lease)
        return session

    def _key(self, client: Client, roots: bytes, purpose: Purpose) -> PoolKey:
        if not client.handle:
            return self._offers.legacy_key(client, roots)
        if purpose is Purpose.OPEN_HANDLE:
            return structs.replace(self._offers.legacy_key(client, roots), handle=client.handle)
        if client.handle not in self._pools.handles:
            raise self._settings.no_such_handle()
        return self._pools.handles[client.handle]

    async def _place(
        self, call: Call, peer: CallPeer | None, roots: bytes, purpose: Purpose
    ) -> tuple[UpstreamSession, Lease]:
        """The caller must release the lease."""
        lease = Lease(call, peer, self._settings.call_timeout, purpose)
        return await self._pools.place(self._key(call.client, roots, purpose), call, lease), lease

    async def _attempt(self, session: UpstreamSession, lease: Lease, call: Call) -> Outcome:
        try:
            with lease.start_clock():
                if self._lists.applies(call):
                    outcome = await self._lists.fill(session, call, partial(self._run, session, lease, call))
                else:
                    outcome = await self._run(session, lease, call)
                if lease.pending:
                    self._unreachable = None
                if call.method in LISTS:
                    session.note_page(outcome.reply)
                return outcome
        except BridgeError as cause:
            if cause.reason == "unreachable":
                self._unreachable = cause
            raise
        text = f"The server did not answer within call_timeout ({self._settings.call_timeout:g} s)."
        raise self._settings.error("timeout", text, may_have_run=lease.pending is not None)

    async def _run(self, session: UpstreamSession, lease: Lease, call: Call) -> Outcome:
        description = session.description
        if call.method.startswith("tasks/") and not (
            session.client_session or (session.modern and not call.client.client_session)
        ):
            return Outcome(self._no_such_task(call, description), description)
        if call.method in SESSION_REQUESTS and not session.client_session:
            # The front keeps this state, since the session is not the client's own.
            if not description.offers(*SESSION_REQUESTS[call.method]) and call.method != "logging/setLevel":
                raise jsonrpc.ProtocolError(jsonrpc.METHOD_NOT_FOUND, "Method not found")
            return Outcome(jsonrpc.result(), description)
        if session.modern:
            self._check_process(session, call)
            outcome = await ModernCall(self._context, session, lease, call).run()
            return structs.replace(outcome, origin=Origin(session=session.nonce))
        if call.resumes:
            text = "The server went back to the legacy era while the call waited for this answer."
            raise self._settings.error("interrupted", text, may_have_run=True)
        if session.client_session and not session.has_served:
            self._remember(call.client, description)
        if call.method == _DESCRIBE:
            return Outcome(jsonrpc.result(), description)
        await session.let_roots_settle()
        if session.client_session:
            return Outcome(await run_on_own_session(self._context, session, lease, call), description)
        return Outcome(await run_on_shared_session(self._context, session, lease, call), description)

    def _check_process(self, session: UpstreamSession, call: Call) -> None:
        """A new process may give a task's id to another caller's task."""
        settings = self._settings
        shared = session.connection.transport.runs_server and (
            settings.sessions == "single" or not settings.isolate_callers
        )
        if (
            shared
            and call.method.startswith("tasks/")
            and call.origin
            and call.origin.session != session.nonce
        ):
            text = "The process that ran this task has ended. It was not run again."
            raise self._settings.error("interrupted", text, may_have_run=True).with_code(
                jsonrpc.INVALID_PARAMS
            )

    def _no_such_task(self, call: Call, server: ServerDescription) -> jsonrpc.Reply:
        """The front has looked already. The server is not asked, since it would show other clients' tasks."""
        if not runs_tasks(server) and not call.resumes:
            raise jsonrpc.ProtocolError(jsonrpc.METHOD_NOT_FOUND, "Method not found")
        if call.method == "tasks/list" and "cursor" not in call.params:
            return jsonrpc.result(tasks=[])
        raise self._settings.error("invalid_state", "This caller has no such task.", may_have_run=True)

    def _remember(self, client: Client, description: ServerDescription) -> None:
        self._descriptions[_kind_of(client)] = description


def _kind_of(client: Client) -> object:
    """What may change the way a server describes itself."""
    return client.caller, client.revision, hash(client.profile)
