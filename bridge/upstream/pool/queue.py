"""One pool: the upstream sessions of one `PoolKey`, and the calls that wait for them."""

import trio

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import Wakeup
from bridge.core.errors import BridgeError
from bridge.core.interface import Call
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.raw_json import read
from bridge.protocol.revisions import LISTS
from bridge.upstream.context import UpstreamContext
from bridge.upstream.pool.interactivity import Candidate, Trials
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import UpstreamSession

_GROW_AFTER = 0.075  # seconds; a burst of quick calls is over before this, and starts nothing


class Waiter:
    """A call that needs an upstream session. `decided` wakes it when it has one, or has failed."""

    def __init__(self, legacy_key: PoolKey, call: Call, lease: Lease) -> None:
        self.legacy_key = legacy_key
        self.call = call
        self.lease = lease
        self.pool: Pool | None = None
        self.askable = False
        self.candidate: Candidate | None = None
        self.cursor = read(call.params, "cursor", str) if call.method in LISTS else None
        self.since = trio.current_time()
        self.outcome: UpstreamSession | BridgeError | None = None
        self.decided = Wakeup()


class Pool:
    """Places calls on the upstream sessions of one key, and queues those that must wait.

    It starts no session itself: the supervisor asks it how many more it wants.
    """

    def __init__(self, context: UpstreamContext, key: PoolKey) -> None:
        self.key = key
        self.sessions: list[UpstreamSession] = []  # open ones, oldest first
        self.starting = 0
        self.waiting: dict[Waiter, None] = {}  # oldest first
        self._context = context
        self._askable = context.offers.can_ask(key)
        self._trials = Trials()
        self._cursors: BoundedDict[int, UpstreamSession] = BoundedDict(limits.KNOWN_CURSORS)

    def join(self, waiter: Waiter) -> None:
        """Place a call at once, or queue it."""
        interactive = self._context.interactive
        waiter.pool = self
        waiter.askable = self._askable and waiter.lease.may_ask
        waiter.candidate = Candidate(waiter.call) if waiter.askable and not interactive else None
        would_jump_queue = waiter.askable and interactive and self.waiting
        if would_jump_queue or not self._place(waiter):
            self.waiting[waiter] = None
            if len(self.waiting) > limits.QUEUED_CALLS:
                text = "Too many calls wait for a session."
                self.fail([waiter], self._context.settings.error("busy", text, may_have_run=False))

    def _place(self, waiter: Waiter) -> bool:
        if waiter.askable:
            session = next((session for session in self.sessions if session.available), None)
            if session and waiter.candidate and not self._context.interactive:
                if self._trials.must_wait(waiter.candidate):
                    return False
                self._trials.admit(waiter.candidate, waiter.lease)
        else:
            session = self._maker_of(waiter.cursor) or self._least_hindered()
        if session is None:
            return False
        session.leases.add(waiter.lease)
        waiter.outcome = session
        waiter.decided.wake()
        return True

    def _least_hindered(self) -> UpstreamSession | None:
        # A server that serves one request at a time would keep a list waiting behind its question.
        if len(self.sessions) > 1:
            return min(self.sessions, key=lambda session: session.stalled)
        return self.sessions[0] if self.sessions else None

    def _maker_of(self, cursor: str | None) -> UpstreamSession | None:
        return None if cursor is None else self._cursors.get(hash(cursor))

    def on_page(self, session: UpstreamSession, page: Reply) -> None:
        if (cursor := read(page.body, "nextCursor", str)) is not None:
            self._cursors[hash(cursor)] = session

    def add(self, session: UpstreamSession) -> None:
        self.sessions.append(session)
        self._restart_waits()
        for waiter in [waiter for waiter in self.waiting if self._place(waiter)]:
            del self.waiting[waiter]

    def fail(self, waiters: list[Waiter], cause: BridgeError) -> None:
        for waiter in waiters:
            del self.waiting[waiter]
            waiter.outcome = cause.as_not_run()
            waiter.decided.wake()

    def _restart_waits(self) -> None:
        now = trio.current_time()
        for waiter in self.waiting:
            waiter.since = now

    def sessions_wanted(self) -> int:
        """How many more sessions the waiting calls should have, besides those that are starting."""
        if not self.waiting:
            return 0
        if not self.sessions:
            return 1 - self.starting
        if any(session.available for session in self.sessions):
            self._restart_waits()  # they wait for a trial, which has deadlines of its own
            return 0
        if self._context.settings.sessions != "pooled" or not self._askable:
            return 0
        if all(session.stalled for session in self.sessions):
            calls = len(self.waiting)
        else:
            cutoff = trio.current_time() - _GROW_AFTER
            calls = sum(waiter.since <= cutoff for waiter in self.waiting)
        # At most doubling, since the calls that wait may all be quick ones.
        return min(calls, len(self.sessions)) - self.starting

    # What its sessions report

    def on_free(self) -> None:
        placed = []
        for waiter in self.waiting:
            if self._place(waiter):
                placed.append(waiter)
            elif self._context.interactive:
                break
        for waiter in placed:
            del self.waiting[waiter]

    def on_retired(self, session: UpstreamSession) -> None:
        self.sessions.remove(session)
        for cursor in [cursor for cursor, maker in self._cursors.items() if maker is session]:
            del self._cursors[cursor]

    def on_change(self, change: Notification) -> None:
        for session in self.sessions:
            session.subscriptions.publish(change)
