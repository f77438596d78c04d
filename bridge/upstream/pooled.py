"""The upstream of one server of either era. It places each call on an upstream session, and runs it there."""

import math
from collections.abc import AsyncIterator, Awaitable, Collection
from contextlib import asynccontextmanager
from functools import partial
from typing import Protocol

import trio
from msgspec import structs

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import SingleFlight
from bridge.core.errors import BridgeError
from bridge.core.interface import (
    SILENT,
    Call,
    Caller,
    CallPeer,
    Client,
    Origin,
    Outcome,
    SessionFilter,
    Sink,
    Stats,
    Subscription,
    Upstream,
)
from bridge.protocol import jsonrpc
from bridge.protocol.capabilities import ServerDescription, from_discover
from bridge.protocol.headers import is_sendable
from bridge.protocol.jsonrpc import Notification
from bridge.protocol.notifications import Filter
from bridge.protocol.questions import LIST_ROOTS, Question
from bridge.protocol.raw_json import canonical
from bridge.protocol.revisions import ASKING, LISTS, SESSION_NOTIFICATIONS, Era
from bridge.protocol.to_modern import is_failure
from bridge.upstream.checks import ServerChecks
from bridge.upstream.context import UpstreamContext
from bridge.upstream.era_recovery import EraRecovery
from bridge.upstream.healing import Healer
from bridge.upstream.list_cache import ListCache
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.lease import Lease, Purpose
from bridge.upstream.pool.slot import Slot
from bridge.upstream.pool.supervisor import PoolSupervisor
from bridge.upstream.session import UpstreamSession
from bridge.upstream.subscriptions import Subscriber
from bridge.upstream.transports.base import SessionGone

# In seconds
_CLOSING_WAIT = 2
_RESTART_GRACE = 5  # for the calls in flight to finish
LONGEST_RESTART = 15  # the grace, and then as long as any transport takes to end

_RESTARTED = "The operator restarted the server."
_Kind = tuple[Caller, str, int]


class HealthObserver(Protocol):
    """Is told whatever calls show of their server's health."""

    def on_reply(self, client: Client, does_work: bool) -> None:
        """The server has replied to a call, with a result or an error."""

    def on_failure(self, client: Client, does_work: bool, cause: BridgeError) -> None:
        """A call that was placed on an upstream session has had no reply."""

    def on_no_session(self) -> None:
        """A call may have failed for want of an upstream session."""


class PooledUpstream(Upstream):
    """The innermost upstream: it leases an upstream session for each call, and runs the call there."""

    observer: HealthObserver  # its owner sets this before it runs
    _healer: Healer

    def __init__(self, context: UpstreamContext) -> None:
        self._context = context
        self._settings = context.settings
        self._offers = context.offers
        self._pools = PoolSupervisor(context)
        self._choice = self._pools.choice
        self._recovery = EraRecovery(context, self._choice, self._session_in)
        self._lists = ListCache(context, self._choice)
        self.checks = ServerChecks(context, self._pools)
        # What a legacy server told earlier clients, so that `initialize` alone starts no process.
        self._descriptions: BoundedDict[_Kind, ServerDescription] = BoundedDict(limits.KNOWN_DESCRIPTIONS)
        self._describing: SingleFlight[ServerDescription] = SingleFlight()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve until `stop` is called, and return when every session and connection has closed."""
        async with trio.open_nursery() as nursery:
            self._healer = Healer(self._context, nursery)
            await self._pools.run(task_status)
            nursery.cancel_scope.cancel()
        await self.checks.give_way()
        await self._context.connector.aclose()

    def stop(self, why: str) -> None:
        self._pools.stop(why)

    @property
    def stopping(self) -> bool:
        return self._pools.stopped is not None

    @property
    def sessions(self) -> list[UpstreamSession]:
        """The upstream sessions that have opened, and have not closed."""
        return [slot.session for slot in self._pools.slots if slot.session]

    @property
    def slots(self) -> list[Slot]:
        """The upstream sessions from when they begin to start until their transports have ended."""
        return self._pools.all_slots

    def stats(self) -> Stats:
        return Stats([slot.info for slot in self._pools.slots], self._pools.queued)

    def close_sessions(self, chosen: SessionFilter, interrupt: str | None = None) -> None:
        for slot in [slot for slot in self._pools.slots if chosen(slot.info)]:
            if interrupt:
                slot.close(interrupt)
            else:
                slot.retire()

    async def restart(self) -> tuple[int, int]:
        """Replace every upstream session. Return how many have ended, and how many calls were interrupted."""
        count, open_ones = len(self._pools.slots), [each for each in self.sessions if each.is_open]
        old = self._pools.restart(_RESTARTED)
        self._lists.drop()
        self._descriptions.clear()
        self._context.sessionless_server = None
        for session in open_ones:
            session.announce_new_lists()
        with trio.move_on_after(_RESTART_GRACE):
            await self.checks.abandon()
            for slot in old:
                await slot.ended.wait()
        busy = [slot.session for slot in old if slot.session and not slot.is_closed]
        interrupted = sum(len(session.leases.live) for session in busy if not session.key.for_copies)
        for session in busy:
            session.close(_RESTARTED, "restarted")
        with trio.move_on_after(LONGEST_RESTART - _RESTART_GRACE):
            for slot in old:
                await slot.ended.wait()
        return count, interrupted

    def drop_lists(self) -> None:
        self._lists.drop()

    def forget_credentials(self, callers: Collection[str]) -> None:
        """These callers have other credentials now, so give up what the old ones opened or learned."""
        self._pools.forget_credentials(callers)
        for kind in [kind for kind in self._descriptions if kind[0].name in callers]:
            del self._descriptions[kind]

    async def close_outdated(self) -> None:
        """Wait a moment for the idle ones of those sessions to end."""
        with trio.move_on_after(_CLOSING_WAIT):
            while self._pools.is_closing_outdated:  # noqa: ASYNC110 (rare)
                await trio.sleep(0.02)

    @property
    def stderr_tail(self) -> str:
        """The end of the server's stderr at its latest failure to start. It must not reach a client."""
        return self._pools.stderr_tail

    @property
    def start_failure(self) -> BridgeError | None:
        """Why the latest upstream session could not be opened, unless an open one has replied since."""
        return self.checks.start_failure

    async def describe(self, client: Client, peer: CallPeer = SILENT) -> ServerDescription:
        # With `forward_auth`, only the server knows whether a token is still good.
        if not self._offers.has_own_session(client) or self._settings.forward_auth:
            return await self._describe(client)
        known = self._descriptions.get(_kind_of(client)) if self._choice.is_dedicated(client) else None
        return known or await self._describing.share(_kind_of(client), partial(self._describe, client))

    async def _describe(self, client: Client) -> ServerDescription:
        outcome = await self._call(Call(client, "server/discover", {}), None)
        if outcome.reply.body and not outcome.reply.failed:
            return self._context.with_settings(
                from_discover(outcome.server.revision, outcome.reply.body, self._settings.name)
            )
        return outcome.server

    async def tell(self, client: Client, notification: Notification) -> None:
        if self._offers.has_own_session(client):
            for session in self._pools.open_sessions(self._offers.legacy_key(client)):
                session.tell(client, notification)
        is_general = notification.method not in SESSION_NOTIFICATIONS and is_sendable(notification.method)
        if is_general and not self._choice.is_dedicated(client):
            (await self._any_session(client)).tell(client, notification)

    @asynccontextmanager
    async def listen(self, client: Client, wanted: Filter, sink: Sink) -> AsyncIterator[Subscription]:
        """Subscribe on one upstream session, for as long as that lasts."""
        if self._choice.is_dedicated(client) and not wanted.resource_subscriptions:
            # The client gets all that its own upstream session sends, so none need be kept open for this.
            yield Subscription(wanted, ended=self._context.eras.changed)
            return
        try:
            session, subscriber = await self._subscribe(client, wanted, sink)
        except SessionGone:
            session, subscriber = await self._subscribe(client, wanted, sink)
        try:
            yield Subscription(subscriber.wanted, session.description, subscriber.cut_off)
        finally:
            session.unsubscribe(subscriber)

    async def _subscribe(
        self, client: Client, wanted: Filter, sink: Sink
    ) -> tuple[UpstreamSession, Subscriber]:
        session = await self._any_session(client, Purpose.SUBSCRIBE)
        if session.may_misdescribe:
            await self._describe(client)
            session = await self._any_session(client, Purpose.SUBSCRIBE)
        subscriber = session.subscriber_for(wanted, sink)
        try:
            await session.subscriptions.add(subscriber)
        except BaseException:
            session.unsubscribe(subscriber)
            raise
        return session, subscriber

    def abandon(self, origin: Origin) -> None:
        for slot in self._pools.slots:
            if slot.session and slot.session.nonce == origin.session:
                slot.session.abandon(origin)

    def keep_alive(self, client: Client) -> None:
        key = self._offers.legacy_key(client)
        for session in self._pools.open_sessions(key) + self._pools.open_sessions(key.in_era("modern")):
            session.keep_alive()

    def forget(self, client: Client) -> None:
        if self._offers.has_own_session(client):
            for session in self._pools.open_sessions(self._offers.legacy_key(client)):
                session.close("The client ended its session.")

    def call(self, call: Call, peer: CallPeer) -> Awaitable[Outcome]:
        if self._lists.applies(call):
            return self._lists.serve(call, partial(self._call, call, peer))
        # A handle's session was given its roots when it opened.
        if self._offers.asks_upfront(call.client) and not call.client.handle:
            return self._call_with_roots(call, peer)
        return self._call(call, peer)

    async def _call_with_roots(self, call: Call, peer: CallPeer) -> Outcome:
        return await self._call(call, peer, await self._upfront_roots(call, peer))

    async def open_handle(self, call: Call, peer: CallPeer) -> Outcome:
        roots = await self._upfront_roots(call, peer)
        async with self._lease(call, None, roots, Purpose.OPEN_HANDLE) as (session, _):
            return Outcome(jsonrpc.result(), session.description)

    async def close_handle(self, call: Call, peer: CallPeer) -> Outcome:
        async with self._lease(call, None, b"", Purpose.OTHER) as (session, _):
            session.close("The session's handle was closed.")
            return Outcome(jsonrpc.result(), session.description)

    async def _upfront_roots(self, call: Call, peer: CallPeer) -> bytes:
        """Under `roots = "upfront"`, ask a modern client for its roots before a legacy server can."""
        client = call.client
        if call.method not in ASKING or client.era == "legacy" or not self._offers.asks_upfront(client):
            return b""
        if not self._context.eras.has_opened and self._choice.home_of(client) == "modern":  # only a guess
            await self._any_session(structs.replace(client, handle=b""))
        if call.resumes or (self._context.eras.needed_by(call) or self._choice.home_of(client)) == "modern":
            return b""
        answer = await peer.ask(Question(LIST_ROOTS))
        if answer.failed:
            raise self._settings.error("expired", "The client did not give its roots.", may_have_run=False)
        return canonical({"roots": answer.body["roots"]})

    async def _call(self, call: Call, peer: CallPeer | None, roots: bytes = b"") -> Outcome:
        await self.checks.give_way()
        try:
            return await self._place_and_run(call, peer, roots)
        except BridgeError:
            self.observer.on_no_session()
            raise

    async def _place_and_run(self, call: Call, peer: CallPeer | None, roots: bytes) -> Outcome:
        """Run a call. It is sent again only if the server has refused it before running it."""
        first_refusal, changed_era, recovery = math.inf, False, self._recovery
        while True:
            key = self._key(call.client, roots, Purpose.CALL)
            async with self._pools.lease(key, call, peer, Purpose.CALL) as (session, lease):
                try:
                    await self._healer.hold_back(session)
                    if session.may_misdescribe:
                        await self._describe_for_translation(call)
                    if peer:
                        peer.before_sending()
                    outcome = await self._attempt(session, lease, call)
                    if changed_era or not await recovery.is_refusal(session, lease, call, outcome.reply):
                        break
                except SessionGone as gone:
                    if call.client.client_session and call.client.client_session.ended:
                        raise
                    # A restart loses every session at once, so only a newer session's refusal fails the call.
                    if session.opened_at < first_refusal:
                        first_refusal = min(first_refusal, trio.current_time())
                        session.retire()
                        continue
                    may_change = session.key.modern and gone.http_status and not changed_era
                    if not (may_change and await recovery.refuses_all(session, lease, call, gone.reply)):
                        self.observer.on_failure(call.client, lease.does_work, gone)
                        raise
                changed_era = True
                recovery.give_up_era(session)
                self._pools.leave_refused_era()
        await recovery.learn(key, call, outcome)
        return outcome

    async def _describe_for_translation(self, call: Call) -> None:
        """A legacy client's call is translated by what the server offers, so have the caller's own offer."""
        if call.client.era == "legacy" and call.method != "server/discover":
            try:
                await self._describe(call.client)
            except BridgeError as cause:
                raise cause.as_not_run() if cause.may_have_run else cause from None

    async def _session_in(self, key: PoolKey, call: Call, era: Era) -> UpstreamSession:
        nothing = Call(call.client, "", {})
        async with self._pools.lease(key, nothing, None, Purpose.OTHER, era) as (session, _):
            return session

    async def _any_session(self, client: Client, purpose: Purpose = Purpose.OTHER) -> UpstreamSession:
        async with self._lease(Call(client, "", {}), None, b"", purpose) as (session, _):
            return session

    @asynccontextmanager
    async def _lease(
        self, call: Call, peer: CallPeer | None, roots: bytes, purpose: Purpose
    ) -> AsyncIterator[tuple[UpstreamSession, Lease]]:
        await self.checks.give_way()
        try:
            async with self._pools.lease(self._key(call.client, roots, purpose), call, peer, purpose) as held:
                yield held
        except BridgeError:
            self.observer.on_no_session()
            raise

    def _key(self, client: Client, roots: bytes, purpose: Purpose) -> PoolKey:
        if not client.handle:
            return self._offers.legacy_key(client, roots)
        if purpose is Purpose.OPEN_HANDLE:
            return structs.replace(self._offers.legacy_key(client, roots), handle=client.handle)
        if client.handle not in self._pools.handles:
            raise self._settings.no_such_handle()
        return self._pools.handles[client.handle]

    async def _attempt(self, session: UpstreamSession, lease: Lease, call: Call) -> Outcome:
        if session.client_session and session.is_open and not session.has_served:
            self._descriptions[_kind_of(call.client)] = session.description
        outcome = None
        try:
            with lease.start_clock():
                if self._lists.applies(call):
                    outcome = await self._lists.fill(session, lease, call)
                else:
                    outcome = await session.run(lease, call)
                if lease.pending:
                    self._healer.note_reply(session)
                    self.checks.note_reply(session)
                    self.observer.on_reply(call.client, lease.does_work)
                if call.method in LISTS:
                    session.note_page(outcome.reply)
                return outcome
        except BridgeError as cause:
            # If a session is closed or lost, or refuses a call itself, that says nothing of the server.
            has_broken = lease.pending and not (session.connection.closed or isinstance(cause, SessionGone))
            if has_broken and cause.reason == "interrupted":
                cause.broke_off = True
            if has_broken or not (cause.reason == "interrupted" or isinstance(cause, SessionGone)):
                self.observer.on_failure(call.client, lease.does_work, cause)
            raise
        except trio.Cancelled:
            if lease.running:
                self._healer.note_cancel(session)
            raise
        finally:
            if lease.does_work and lease.pending and not (outcome and self._recovery.sign_in(call, outcome)):
                self._choice.note_use(session, call, worked=bool(outcome and not is_failure(outcome.reply)))
        text = f"The server did not answer within call_timeout ({self._settings.call_timeout:g} s)."
        timeout = self._settings.error("timeout", text, may_have_run=lease.pending is not None)
        self._healer.note_timeout(session)
        self.observer.on_failure(call.client, lease.does_work, timeout)
        raise timeout


def _kind_of(client: Client) -> _Kind:
    """The traits of a client that may change the way a server describes itself."""
    return client.caller, client.revision.name, hash(client.profile)
