"""The upstream for a legacy server: each call is placed on a session, and run there."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import Call, Client, Outcome, Peer, Sink
from bridge.protocol import jsonrpc, to_modern
from bridge.protocol.changes import Filter
from bridge.protocol.fields import Fields, canonical, fields, read, with_meta
from bridge.protocol.headers import check_params
from bridge.protocol.identity import Identity
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.profile import ROOTS, URL, Profile
from bridge.protocol.questions import LIST_ROOTS, Question
from bridge.protocol.revisions import ASKING, LISTS
from bridge.upstream import url_elicitation
from bridge.upstream.catalog import PLAIN
from bridge.upstream.context import ServerContext
from bridge.upstream.lease import Lease
from bridge.upstream.pool import Pool
from bridge.upstream.pools import Pools
from bridge.upstream.session import Session
from bridge.upstream.transport import SessionGone


class LegacyUpstream:
    def __init__(self, server: ServerContext) -> None:
        self._server = server
        self._settings = settings = server.settings
        self._pools = Pools(server)
        self._unreachable: BridgeError | None = None
        self._configured_roots = b""
        if isinstance(settings.roots, tuple):
            paths = [Path(root).absolute() for root in settings.roots]
            roots = [{"uri": path.as_uri(), "name": path.name or "/"} for path in paths]
            self._configured_roots = canonical({"roots": roots})

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        await self._pools.run(task_status)

    def stop(self, why: str) -> None:
        self._pools.stop(why)

    @property
    def trouble(self) -> BridgeError | None:
        """Why the server is down, if the latest attempt to use it showed that it is."""
        return self._pools.start_failure or self._unreachable

    def _profile(self, client: Client, upfront_roots: bytes = b"") -> Profile:
        """What a session for `client` is offered."""
        declared, relayed = client.profile, self._server.relayed
        single = self._settings.sessions == "single"
        abilities = relayed if single else declared.abilities & relayed
        if self._configured_roots or self._asks_upfront(client):
            abilities |= {ROOTS}
        return Profile(
            abilities, b"" if single else declared.extensions, self._configured_roots or upfront_roots
        )

    def _asks_upfront(self, client: Client) -> bool:
        return self._settings.roots == "upfront" and ROOTS in client.profile.abilities

    async def _any_session(self, client: Client) -> Session:
        call = Call(client, "", {})
        lease = Lease(call, None, self._settings.call_timeout)
        with self._pools.use(client.caller, self._profile(client)) as pool:
            session = await self._pools.place(pool, call, lease)
            session.release(lease)
            return session

    async def describe(self, client: Client) -> Identity:
        return (await self._any_session(client)).identity

    async def tell(self, client: Client, notification: Notification) -> None:
        (await self._any_session(client)).connection.send(notification)

    @asynccontextmanager
    async def listen(self, client: Client, wanted: Filter, sink: Sink) -> AsyncIterator[Filter]:
        with self._pools.use(client.caller, self._profile(client)) as pool:
            find = partial(self._any_session, client)
            async with pool.feed.listen(wanted, sink, find, self._pools.nursery) as honoured:
                yield honoured

    async def call(self, call: Call, peer: Peer) -> Outcome:
        roots = b""
        if call.method in ASKING and self._asks_upfront(call.client):
            answer = await peer.ask(Question(LIST_ROOTS))
            if answer.failed:
                raise self._settings.error("expired", "not_run", "The client did not give its roots.")
            roots = canonical({"roots": answer.body["roots"]})
        with self._pools.use(call.client.caller, self._profile(call.client, roots)) as pool:
            try:
                return await self._attempt(pool, call, peer)
            except SessionGone:
                return await self._attempt(pool, call, peer)

    async def _attempt(self, pool: Pool, call: Call, peer: Peer) -> Outcome:
        lease = Lease(call, peer, self._settings.call_timeout)
        session = await self._pools.place(pool, call, lease)
        try:
            with lease.start_clock():
                reply = await self._run(session, lease, call)
                self._unreachable = None
                if call.method in LISTS:
                    pool.note_page(session, reply)
                return Outcome(reply, session.identity)
            text = f"The server did not answer within call_timeout ({self._settings.call_timeout:g} s)."
            raise self._settings.error("timeout", "not_run" if lease.pending is None else "unknown", text)
        except BridgeError as cause:
            if cause.reason == "unreachable":
                self._unreachable = cause
            raise
        finally:
            session.release(lease)
            pool.on_free()

    async def _run(self, session: Session, lease: Lease, call: Call) -> Reply:
        traits = PLAIN
        if call.method == "tools/call" and session.identity.offers("tools"):
            traits = await session.catalog.traits(read(call.params, "name", str) or "")
            if call.headers is not None:
                check_params(call.headers, traits.mirrors, call.params)
        if call.log_level:
            await session.lower_log_level(call.log_level)
        meta = call.meta | fields(progressToken=lease.number) if call.wants_progress else call.meta
        params = with_meta(call.params, meta)
        if traits.needs_task and session.identity.offers("tasks"):
            send = partial(self._run_as_task, session, lease, params)
        else:
            send = partial(session.request, lease, call.method, params)
        await trio.lowlevel.checkpoint_if_cancelled()
        reply = await send()
        if reply.code == jsonrpc.URL_ELICITATION_REQUIRED and lease.may_ask and URL in self._server.relayed:
            if URL not in lease.abilities:
                raise to_modern.missing_capability([URL], reply)
            try:
                reply = await url_elicitation.resolve(session, lease, call.method, reply, send)
            except SessionGone as cause:
                # Only that session knew what the user did at the URL.
                raise cause.with_outcome("not_run") from None
        if lease.lacking and to_modern.is_failure(reply):
            raise to_modern.missing_capability(lease.lacking, reply)
        if call.method == "tools/list":
            session.catalog.learn(reply)
        return reply

    async def _run_as_task(self, session: Session, lease: Lease, params: Fields) -> Reply:
        """Call a tool that runs only as a task, for a client that just wants the result."""
        reply = await session.request(lease, "tools/call", params | fields(task={}))
        if lease.task_id is not None:
            try:
                reply = await session.request(lease, "tasks/result", fields(taskId=lease.task_id))
            except BridgeError as cause:
                raise cause.with_outcome("unknown") from None  # the task had started
        lease.creation = None
        return reply
