"""The life cycle that upstream sessions of both eras share.

Theory of operation
-------------------

An upstream session is an open connection to a server. The handshake makes one, fully built, of one of three
kinds: `SharedSession` or `DedicatedSession` for a legacy server, and `ModernSession` for a modern one. A
modern server has no sessions, so the last is only a process or a URL that is known to answer.

A session starts OPEN, and its pool places calls on it, each under a lease. It leaves the pool for good when
it leaves that state. It is RETIRING if its calls may still finish, and closes after the last. It is LOST if
the server has forgotten it: requests that are already on their way get a moment to be refused, because a
refused request is safe to send again. It is CLOSED as soon as its connection is, whatever the cause.

The bridge cannot see a server's state, so it takes a session to *hold state* once a call has done work on
it. If such a session leaves OPEN and its client did not ask for that, `report_loss` logs and counts it.

One task, in `run_deadlines`, applies every deadline. All else is done at once, by whoever causes it.
"""

import itertools
import secrets
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Mapping
from enum import Enum, auto
from typing import Protocol

import trio
from msgspec import Struct, structs

from bridge.core import limits
from bridge.core.concurrency import Wakeup
from bridge.core.errors import BridgeError
from bridge.core.interface import (
    Call,
    Client,
    ClientSessionPeer,
    HeldState,
    Loss,
    Origin,
    Outcome,
    SessionInfo,
    Sink,
)
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.jsonrpc import Notification, Reply, Request
from bridge.protocol.notifications import LIST_CHANGES, TOOLS_CHANGED, Filter
from bridge.protocol.raw_json import Fields, fields
from bridge.upstream.connection import Connection, PendingRequest
from bridge.upstream.context import UpstreamContext
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.lease import Lease, LeaseTable
from bridge.upstream.subscriptions import Subscriber, Subscriptions
from bridge.upstream.tool_catalog import ToolCatalog
from bridge.upstream.users import Users

# Seconds for which a cancelled call may keep a lease that makes other calls wait.
_CANCEL_GRACE = 2
STATEFUL_CANCEL_GRACE = 10
# Seconds for which one that gets no reply counts against `max_concurrent_calls`. Many servers never reply.
CANCELLED_CALL_COUNTS_FOR = 10
# Further seconds while the server's output is unread. A wait for memory is reported only after a while.
_UNREAD_GRACE = 1
_LOST_GRACE = 2  # seconds for the requests on a lost session to be refused


class SessionState(Enum):
    """Where an upstream session is in its life."""

    OPEN = auto()
    RETIRING = auto()
    LOST = auto()
    CLOSED = auto()


# The state that each event leads to. An event that a state does not list changes nothing.
_TRANSITIONS: dict[SessionState, dict[str, SessionState]] = {
    SessionState.OPEN: {
        "retire": SessionState.RETIRING,
        "lose": SessionState.LOST,
        "close": SessionState.CLOSED,
    },
    SessionState.RETIRING: {"lose": SessionState.LOST, "close": SessionState.CLOSED},
    SessionState.LOST: {"close": SessionState.CLOSED},
    SessionState.CLOSED: {},
}


class Observer(Protocol):
    """What an upstream session tells its pool."""

    def on_free(self, session: "UpstreamSession") -> None:
        """A session may now take a call that it could not before."""

    def on_retired(self, session: "UpstreamSession") -> None:
        """A session takes no more calls."""

    def on_change(self, change: Notification) -> None:
        """The server has announced a change, which the subscribers of all the pool's sessions should hear."""

    def on_page(self, session: "UpstreamSession", page: Reply) -> None:
        """A session has given a page of a list, whose cursor only it may understand."""


class Opened(Struct, frozen=True):
    """What a handshake has established. Every kind of upstream session is built from this."""

    context: UpstreamContext
    key: PoolKey
    connection: Connection
    description: ServerDescription
    observer: Observer
    nursery: trio.Nursery  # for tasks that end with the session
    is_borrowed: bool = False  # there was no handshake: the description is from another session's


class CacheTerms(Struct, frozen=True):
    """How the list cache may keep one page."""

    ttl: float
    public: bool = False  # all callers may share the page
    keep_order: bool = False  # its entries are to stay in the order of earlier listings
    void: trio.Event | None = None  # set once the bridge could miss a change to the list


class UpstreamSession(ABC):
    """An open connection to a server, and the leases on it. Each subclass runs calls in its own way."""

    client_session: ClientSessionPeer | None = None  # the legacy client that has it to itself

    def __init__(self, opened: Opened, subscriptions: Subscriptions) -> None:
        self.state = SessionState.OPEN
        self.key = opened.key
        self.nonce = secrets.token_bytes(4)
        self.connection = opened.connection
        self.description = opened.description
        self.subscriptions = subscriptions
        self.catalog = ToolCatalog(opened.connection, opened.context, opened.description.era)
        self.leases = LeaseTable(passes_tokens=bool(opened.key.client_session))
        self.users = Users()
        self.opened_at = self.last_used = trio.current_time()
        self.kept_until = 0.0  # it stays open until then, however idle it is
        self.has_served = False
        self.last_worked: float | None = None  # when a call that does work last began or ended here
        self._context = opened.context
        self._settings = opened.context.settings
        self._observer = opened.observer
        self._held = HeldState()
        self._lost_at = 0.0
        self._closing_for: Loss | None = "crash"  # unless it is `close` that ends the connection
        self._review = Wakeup()
        self.connection.handler = self

    # What each kind does in its own way

    @abstractmethod
    async def run(self, lease: Lease, call: Call) -> Outcome:
        """Run a call whose lease is on this session."""

    @abstractmethod
    def on_message(self, message: Request | Notification, via_request: int | None) -> None:
        """Take what the server sends unasked. `via_request` is the request on whose stream it came."""

    @abstractmethod
    def tell(self, client: Client, notification: Notification) -> None:
        """Send a client's notification."""

    @abstractmethod
    def cache_terms(self, page: Reply) -> CacheTerms:
        """How a page of a list that has just come from this session may be cached."""

    async def prepare_to_cache(self) -> None:  # noqa: B027 (optional)
        """Get ready to hear of changes to a list that is about to be fetched."""

    def keep_alive(self) -> None:
        """A client whose state this session holds has pinged."""
        self.last_used = trio.current_time()

    def abandon(self, origin: Origin) -> None:  # noqa: B027 (optional)
        """No retry will come for an `input_required` result that this session gave."""

    def from_cache(self, page: Reply, seconds_left: float) -> Reply:
        """A cached page, as it should be served now."""
        return page

    def subscriber_for(self, wanted: Filter, sink: Sink) -> Subscriber:
        return Subscriber(wanted.supported_by(self.description), sink)

    def _cancel_wait(self, lease: Lease) -> float:
        """For how long a cancelled call may go without a reply, before `_on_cancel_overdue`."""
        return self._settings.call_timeout

    def _on_cancel_overdue(self, lease: Lease) -> None:
        self._forget(lease)

    def _on_free(self) -> None:
        """A call has stopped running here, so that another may be able to."""
        self._observer.on_free(self)

    def _on_left_pool(self, loss: Loss | None) -> None:
        """The session has just left the state OPEN. `loss` is None if its client asked for that."""
        if loss:
            self.report_loss(loss)

    def _close_questions(self, owner: Lease | None = None) -> None:  # noqa: B027 (optional)
        """Answer the server's open questions: those of one call that has ended, or else all."""

    # What the pool asks

    @property
    def is_open(self) -> bool:
        return self.state is SessionState.OPEN

    @property
    def info(self) -> SessionInfo:
        return SessionInfo(self.key.caller, self.client_session)

    @property
    def available(self) -> bool:
        """Whether a call that may ask can be placed here."""
        return self.is_open

    @property
    def stalled(self) -> bool:
        """Whether a parked or cancelled call occupies the session, so that it will not be free soon."""
        return False

    @property
    def has_room(self) -> bool:
        """Whether `max_concurrent_calls` lets another call that does work be placed here."""
        if (most := self._settings.max_concurrent_calls) is None:
            return True
        cutoff = trio.current_time() - CANCELLED_CALL_COUNTS_FOR
        newest = itertools.islice(reversed(self.leases.cancelled.values()), most)
        cancelled = sum(lease.since > cutoff for lease in newest)
        return self.leases.working + cancelled < most

    @property
    def may_misdescribe(self) -> bool:
        """Whether the description is another caller's, whom the server may have offered something else."""
        return False

    @property
    def holds_state(self) -> bool:
        """Whether the server may have state here that a client would miss."""
        return (
            self.last_worked is not None and self.connection.transport.has_session and not self.key.for_copies
        )

    @property
    def parked_since(self) -> float | None:
        """Since when a call has waited for its client's answer, or None if none does."""
        return self.leases.parked_since

    @property
    def silent_for(self) -> float:
        """For how many seconds the server has replied to nothing, while the bridge was not holding it up."""
        return self.connection.reading_time - self.connection.replied_at

    @property
    def _awaited_until(self) -> float:
        """Until when a client is expected back, so that the session must stay open however idle it is."""
        return self.kept_until

    # The life cycle

    def _advance(self, event: str, loss: Loss | None) -> bool:
        """Apply an event. Returns whether the state has changed."""
        was_open = self.is_open
        if (state := _TRANSITIONS[self.state].get(event)) is None:
            return False
        self.state = state
        if was_open:
            self._observer.on_retired(self)
            self.subscriptions.close()
            self._on_left_pool(loss)
        self.review()
        return True

    def report_loss(self, loss: Loss) -> None:
        """Log and count that the state which this session holds, if any, is out of its clients' reach."""
        if not self.holds_state:
            return
        settings, log = self._settings, self._context.log
        self._context.failure_counts[loss] += 1
        self._held.loss = loss
        # Sessions that clients share under `pooled` come and go all the time.
        relied_on = self.client_session or settings.sessions != "pooled" or self.parked_since is not None
        (log.warning if relied_on and loss not in ("idle", "stopped") else log.info)(
            "a session's state was lost", cause=loss, caller=self.key.caller.name or None
        )
        self.last_worked = None

    def retire(self, loss: Loss = "retired") -> None:
        """Take no new call, and close when those that are running have ended."""
        self._advance("retire", loss)

    def close(self, why: str, loss: Loss | None = None) -> None:
        """Close now. The calls that are running fail with `why`. Give `loss` unless the client asked."""
        self._close_questions()
        self._closing_for = loss
        self.connection.close(self._settings.error("interrupted", why, may_have_run=True))

    def discard(self) -> None:
        """Retire a session on which no call has left any state, so that its clients need not be told."""
        self.last_worked = None
        self.description = structs.replace(self.description, stateful=False)
        self.retire()

    def keep_for(self, seconds: float | None) -> None:
        """Stay open for the sake of a task that no call is waiting on."""
        self.kept_until = max(self.kept_until, trio.current_time() + (seconds or 0))

    def on_settings_changed(self, tools_differ: bool) -> None:
        """A reload has changed the settings in place. If `tools_differ`, that changes the list of tools."""
        self.description = self._context.with_settings(self.description)
        self.review()
        if tools_differ:
            self.catalog.invalidate()
            self.subscriptions.publish(Notification(TOOLS_CHANGED))

    def announce_new_lists(self) -> None:
        """Tell a client that has this session to itself that the next may have other lists.

        Subscribers to a shared session are told when they subscribe again.
        """
        if self.client_session and not self.client_session.ended:
            for method, capability in LIST_CHANGES.items():
                if self.description.offers(capability, "listChanged"):
                    self.client_session.notify(Notification(method))

    def review(self) -> None:
        """Wake `run_deadlines`, because a deadline may have changed."""
        self._review.wake()

    async def run_deadlines(self) -> None:
        """Apply the deadlines until the session has closed."""
        while self.state is not SessionState.CLOSED:
            with trio.move_on_at(self._apply_deadlines()):
                if self.connection.closed is None:
                    await self._review.wait()

    def _apply_deadlines(self) -> float:
        """Do what is due, and return when to look again."""
        now = trio.current_time()
        if self.leases.live or self.subscriptions.in_use:
            self.last_used = now
        idle_at = max(self.last_used + self._settings.idle_timeout, self._awaited_until)
        deadlines = [idle_at]
        for lease in list(self.leases.cancelled.values()):
            if now < (due := lease.since + self._cancel_wait(lease)):
                deadlines.append(due)
            elif now < due + _UNREAD_GRACE and self.connection.transport.has_unread():
                deadlines.append(now + _UNREAD_GRACE / 20)
            else:
                self._on_cancel_overdue(lease)
        if self.state is SessionState.LOST:
            deadlines.append(self._lost_at + _LOST_GRACE)
            if now >= deadlines[-1]:
                self.close("The server lost the session.")
        if now >= idle_at or not (self.is_open or self.leases.live):
            self.close("The session was closed.", "idle")
        return min(deadlines)

    @property
    def _cancel_grace(self) -> float:
        return STATEFUL_CANCEL_GRACE if self._settings.keeps_state else _CANCEL_GRACE

    # Calls

    def send(
        self, lease: Lease, method: str, params: Fields, headers: Mapping[str, str] = {}
    ) -> PendingRequest:
        self.leases.note_sent(lease, pending := self.connection.start(method, params, headers))
        lease.requests += 1
        lease.sent_at = lease.sent_at or trio.current_time()
        if lease.does_work:
            self.last_worked = lease.sent_at
        return pending

    def _state_used_by(self, lease: Lease) -> HeldState | None:
        return self._held if lease.does_work else None

    async def reply_to(self, pending: PendingRequest) -> Reply:
        reply = await pending.reply()
        self.has_served = True
        return reply

    def request(
        self, lease: Lease, method: str, params: Fields, headers: Mapping[str, str] = {}
    ) -> Awaitable[Reply]:
        return self.reply_to(self.send(lease, method, params, headers))

    def unsubscribe(self, subscriber: Subscriber) -> None:
        self.subscriptions.remove(subscriber)
        self.last_used = trio.current_time()

    def note_page(self, page: Reply) -> None:
        if self.is_open:
            self._observer.on_page(self, page)

    def release(self, lease: Lease) -> None:
        """The call has ended. If the server may still be working on it, cancel it there."""
        self.last_used = trio.current_time()
        pending = lease.pending
        if pending and lease.does_work:
            self.last_worked = self.last_used
        if pending and not self.connection.closed and (lease.running or pending.was_lost):
            self._cancel(lease, pending)
        else:
            self.leases.end(lease)
        self._close_questions(lease)  # after the cancel, so that the tool does not go on with this answer
        if not self.is_open:
            self.review()
        self._on_free()

    def _cancel(self, lease: Lease, pending: PendingRequest) -> None:
        if lease.does_work and not self.connection.transport.cancels_by_closing:
            self.leases.cancel(lease, pending.id)  # a server may go on after a cancel, and ask later
            self.review()
        else:
            self.leases.end(lease)
        if lease.task_id is None:
            self.connection.cancel(pending)
        else:
            self._cancel_task(lease.task_id)
        if pending.id not in self.leases.cancelled:
            self.connection.forget(pending)
        elif len(self.leases.cancelled) > limits.CANCELLED_LEASES:
            # The oldest lease is dropped, though its call may yet ask. The second oldest stands in for it:
            # its reply is ignored, so it remains a possible owner until its deadline.
            oldest, second = itertools.islice(self.leases.cancelled.values(), 2)
            if second.client != oldest.client:
                second.client = None
            self._forget(oldest)
            assert second.pending
            self.connection.forget(second.pending)

    def _cancel_task(self, task_id: str) -> None:
        if not self.connection.closed:
            self.connection.start("tasks/cancel", fields(taskId=task_id))

    def _forget(self, lease: Lease) -> None:
        """Stop counting a cancelled call as running."""
        assert lease.pending
        self.connection.forget(lease.pending)
        self.leases.end(lease)
        self._on_free()

    # What the connection reports

    def on_settled(self, pending: PendingRequest) -> None:
        self.leases.note_settled(pending)
        if lease := self.leases.cancelled.get(pending.id):
            if lease.running and lease.task_id is not None:
                self._cancel_task(lease.task_id)  # the server made a task of the call after all
            elif not pending.was_lost:
                self._forget(lease)

    def on_held_back(self, seconds: float, via_request: int | None) -> None:
        # The wait is the bridge's doing, so it is no timeout. A parked call's clock stands still anyway.
        if via_request is None:
            for each in itertools.chain(self.leases.active, self.leases.cancelled.values()):
                each.discount(seconds)
        elif lease := self.leases.by_request(via_request):
            lease.discount(seconds)

    def on_expired(self) -> None:
        if self._advance("lose", "forgotten"):
            self._lost_at = trio.current_time()
            self._context.log.info("the server lost a session")
            self._context.failure_counts["restart"] += 1

    def on_closed(self, cause: BridgeError) -> None:
        self._advance("close", self._closing_for)
        if cause.reason == "server_exited":
            self._context.failure_counts["restart"] += 1
            stderr = self.connection.transport.stderr_tail()
            self._context.log.warning("the server exited", why=str(cause), stderr=stderr)
