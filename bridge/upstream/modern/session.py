"""The upstream session with a modern server."""

import itertools
import math
from contextlib import suppress

import trio
from msgspec import structs

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.errors import BridgeError
from bridge.core.interface import Call, Client, Loss, Origin, Outcome
from bridge.protocol import jsonrpc
from bridge.protocol.capabilities import from_discover
from bridge.protocol.envelope import own_meta
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply, Request
from bridge.protocol.notifications import TOOLS_CHANGED, Filter
from bridge.protocol.questions import is_input_required
from bridge.protocol.raw_json import fields, member, read, value_of, with_meta
from bridge.protocol.revisions import SESSION_REQUESTS
from bridge.upstream.connection import PendingRequest
from bridge.upstream.modern.call import ModernCall, request_meta
from bridge.upstream.multiplexer import Multiplexer
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import (
    CANCELLED_CALL_COUNTS_FOR,
    CacheTerms,
    Opened,
    SessionState,
    UpstreamSession,
)
from bridge.upstream.subscriptions import ModernSubscriptions, Subscriber
from bridge.upstream.transports.base import SessionGone

# Seconds for the server to agree to announce changes to its lists. Without that, its `ttlMs` alone decides.
_SUBSCRIBE_WAIT = 1
_follow_up_ids = itertools.count(1)


class ModernSession(UpstreamSession):
    """An upstream session with a modern server: a process or URL whose requests each stand alone."""

    subscriptions: ModernSubscriptions

    def __init__(self, opened: Opened) -> None:
        meta = own_meta(opened.description.revision)
        super().__init__(
            opened, ModernSubscriptions(opened.context.settings, opened.connection, opened.nursery, meta)
        )
        self._multiplexer = Multiplexer(opened, self.leases)
        self._opened = opened
        self._list_subscriber: Subscriber | None = None  # hears of changes, for the list cache
        self._lists_cacheable = True  # until the server's `ttlMs` shows otherwise
        self._lists_fresh_until = 0.0
        # When each round that awaits its retry began, by follow-up id, oldest first. Only this process may be
        # able to read the round's `requestState`: the Python SDK makes its key at start-up.
        self._rounds: BoundedDict[int, float] = BoundedDict(limits.FOLLOW_UPS)

    async def run(self, lease: Lease, call: Call) -> Outcome:
        if call.method.startswith("tasks/"):
            if call.client.era == "legacy":
                return self._multiplexer.no_such_task(call)
            self._check_process(call)
        if call.method in SESSION_REQUESTS:
            return self._multiplexer.acknowledge(call)
        if self._opened.is_borrowed and call.method == "server/discover":
            outcome = await self._first_discover(lease, call)
        else:
            outcome = await ModernCall(self._context, self, lease, call).run()
        origin = Origin(session=self.nonce, follow_up_id=next(_follow_up_ids))
        if call.resumes and call.origin:
            self.abandon(call.origin)
        if self.connection.transport.runs_server and is_input_required(outcome.reply):
            self._rounds[origin.follow_up_id] = trio.current_time()
        return structs.replace(outcome, origin=origin, state=self._state_used_by(lease))

    async def _first_discover(self, lease: Lease, call: Call) -> Outcome:
        """Replace a borrowed description with the caller's own. A refusal is for a handshake to judge."""
        try:
            outcome = await ModernCall(self._context, self, lease, call).run()
        except BridgeError as cause:
            if cause.is_about_caller or not cause.http_status:
                raise
            raise SessionGone(self._settings.name, str(cause), cause) from None
        if outcome.reply.failed:
            raise SessionGone(self._settings.name, "The server refused server/discover.")
        own = from_discover(self.description.revision, outcome.reply.body, self._settings.name)
        self.description = self._context.with_settings(own)
        self._opened = structs.replace(self._opened, description=self.description, is_borrowed=False)
        self._multiplexer = Multiplexer(self._opened, self.leases)
        return structs.replace(outcome, server=self.description)

    @property
    def may_misdescribe(self) -> bool:
        return self._opened.is_borrowed and self._settings.forward_auth

    def _on_left_pool(self, loss: Loss | None) -> None:
        if self.state is not SessionState.CLOSED:
            self._context.sessionless_server = None  # the server may have changed, so the next session asks
        self._drop_list_subscriber()
        super()._on_left_pool(loss)

    def abandon(self, origin: Origin) -> None:
        if origin.session == self.nonce and self._rounds.pop(origin.follow_up_id, None) is not None:
            self.review()

    @property
    def holds_state(self) -> bool:
        return super().holds_state and self.connection.transport.runs_server

    @property
    def parked_since(self) -> float | None:
        """The newest round decides, since a client that never retries says nothing of that."""
        newest = next(reversed(self._rounds.values()), None)
        if newest is not None and trio.current_time() < newest + self._settings.answer_timeout:
            return newest
        return super().parked_since

    @property
    def _awaited_until(self) -> float:
        newest = next(reversed(self._rounds.values()), -math.inf)
        return max(super()._awaited_until, newest + self._settings.answer_timeout)

    def _check_process(self, call: Call) -> None:
        """Refuse a task's request if its process has been replaced.

        Where callers share a process, a new one may give an old task's id to another caller's task.
        """
        settings = self._settings
        shared = not settings.isolates(call.client.caller.name)
        replaced = call.origin is not None and call.origin.session != self.nonce
        if shared and replaced and self.connection.transport.runs_server:
            text = "The process that ran this task has ended. It was not run again."
            raise settings.error("interrupted", text, may_have_run=True).with_code(jsonrpc.INVALID_PARAMS)

    def tell(self, client: Client, notification: Notification) -> None:
        meta = member(notification.params, "_meta") | request_meta(self._context, self.description, client)
        self.connection.send(Notification(notification.method, with_meta(notification.params, meta)))

    def _cancel_wait(self, lease: Lease) -> float:
        return CANCELLED_CALL_COUNTS_FOR if self._settings.max_concurrent_calls else self._cancel_grace

    # What the connection reports

    def on_message(self, message: Request | Notification, via_request: int | None) -> None:
        if isinstance(message, Request):
            self.connection.refuse(message)  # a modern server asks in its results
        elif message.method == "notifications/cancelled":
            if jsonrpc.is_id(id := value_of(message.params.get("requestId"))):
                self.subscriptions.on_ended(id)
        elif message.method == "notifications/subscriptions/acknowledged":
            self.subscriptions.on_acknowledged(message, via_request)
        else:
            if message.method == TOOLS_CHANGED:
                self.catalog.invalidate()
            self._multiplexer.route(message, via_request)

    def on_settled(self, pending: PendingRequest) -> None:
        self.subscriptions.on_ended(pending.id)
        super().on_settled(pending)

    def on_expired(self) -> None:
        self.retire()  # its requests stand alone, so those that are running go on

    # For the list cache

    async def prepare_to_cache(self) -> None:
        """Subscribe to list changes, which a modern server announces only to a subscriber."""
        wanted = Filter(True, True, True).supported_by(self.description)
        subscribed = self._list_subscriber and not self._list_subscriber.cut_off.is_set()
        if subscribed or not self._lists_cacheable or wanted == Filter():
            return
        self._drop_list_subscriber()
        if not self.is_open or self._context.list_watchers >= self._settings.max_sessions:
            return  # each stream to a URL takes a descriptor, and a change that any hears of counts for all
        self._context.list_watchers += 1
        self._list_subscriber = subscriber = Subscriber(wanted, lambda _: None, passive=True)
        try:
            with suppress(ProtocolError), trio.move_on_after(_SUBSCRIBE_WAIT):
                await self.subscriptions.add(subscriber)
        finally:
            if not subscriber.joined and self._list_subscriber is subscriber:
                self._drop_list_subscriber()

    def cache_terms(self, page: Reply) -> CacheTerms:
        ttl, now = (read(page.body, "ttlMs", float) or 0) / 1000, trio.current_time()
        self._lists_fresh_until = max(self._lists_fresh_until, now + ttl)
        self._lists_cacheable = now < self._lists_fresh_until
        if not self._lists_cacheable:
            self._drop_list_subscriber()
        public = read(page.body, "cacheScope", str) == "public"
        void = self._list_subscriber.cut_off if self._list_subscriber else None
        return CacheTerms(ttl, public, void=void)

    def from_cache(self, page: Reply, seconds_left: float) -> Reply:
        return Reply(page.body | fields(ttlMs=int(seconds_left * 1000)))

    def _drop_list_subscriber(self) -> None:
        if self._list_subscriber:
            self._list_subscriber.cut_off.set()
            self.subscriptions.remove(self._list_subscriber)
            self._list_subscriber = None
            self._context.list_watchers -= 1
