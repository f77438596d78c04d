"""One pool: the upstream sessions of one `PoolKey`, and the calls that wait for them."""

import trio

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import Wakeup
from bridge.core.errors import BridgeError
from bridge.core.interface import STATE_LOST, Call
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.raw_json import read
from bridge.protocol.revisions import LISTS, Era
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
        self.era: Era | None = None  # set if the call wants a session of this era, whatever its client's is
        self.pool: Pool | None = None
        self.askable = False
        self.candidate: Candidate | None = None
        self.cursor = read(call.params, "cursor", str) if call.method in LISTS else None
        self.since = trio.current_time()
        self.outcome: UpstreamSession | BridgeError | None = None
        self.decided = Wakeup()


def _least_hindered(sessions: list[UpstreamSession]) -> UpstreamSession | None:
    # A server that serves one request at a time would keep a list waiting behind its question.
    if len(sessions) > 1:
        return min(sessions, key=lambda session: session.stalled)
    return sessions[0] if sessions else None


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

    @property
    def is_in_use(self) -> bool:
        return bool(self.waiting or self.sessions or self.starting)

    def join(self, waiter: Waiter) -> None:
        """Place a call at once, or queue it."""
        interactive = self._context.interactive
        waiter.pool = self
        waiter.askable = self._askable and waiter.lease.may_ask
        waiter.candidate = Candidate(waiter.call) if waiter.askable and not interactive else None
        would_jump_queue = self.waiting and self._takes_turns(waiter)
        if would_jump_queue or not self._place(waiter):
            self.waiting[waiter] = None
            if len(self.waiting) > limits.QUEUED_CALLS:
                text = "Too many calls wait for a session."
                self.fail([waiter], self._context.settings.error("busy", text, may_have_run=False))

    def _takes_turns(self, waiter: Waiter) -> bool:
        """Whether a call may be placed only after those that came before it."""
        if waiter.askable and self._context.interactive:
            return True
        return waiter.lease.does_work and self._context.settings.max_concurrent_calls is not None

    def _free_session(self) -> UpstreamSession | None:
        """The oldest session that can take any call."""
        return next((session for session in self.sessions if session.available and session.has_room), None)

    @property
    def is_at_call_limit(self) -> bool:
        """Whether it is `max_concurrent_calls` that keeps calls off every session."""
        return bool(self.sessions) and not any(session.has_room for session in self.sessions)

    def _place(self, waiter: Waiter) -> bool:
        if waiter.askable:
            session = self._free_session()
            if session and waiter.candidate and not self._context.interactive:
                if self._trials.must_wait(waiter.candidate):
                    return False
                self._trials.admit(waiter.candidate, waiter.lease)
        elif self._takes_turns(waiter):
            session = _least_hindered([session for session in self.sessions if session.has_room])
        else:
            session = self._maker_of(waiter.cursor) or _least_hindered(self.sessions)
        if session is None:
            return False
        session.leases.add(waiter.lease)
        session.users.note(waiter.call.client, waiter.lease.does_work)
        waiter.outcome = session
        waiter.decided.wake()
        return True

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
        if self._free_session():
            self._restart_waits()  # they wait for a trial, which has deadlines of its own
            return 0
        # A client session has one upstream session, and a caller one process of a modern server.
        if self._context.settings.sessions != "pooled" or self.key.client_session or self.key.modern:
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
            elif self._takes_turns(waiter):
                break
        for waiter in placed:
            del self.waiting[waiter]

    def on_retired(self, session: UpstreamSession) -> None:
        self.sessions.remove(session)
        for cursor in [cursor for cursor, maker in self._cursors.items() if maker is session]:
            del self._cursors[cursor]
        if session.client_session and session.description.stateful:
            # The next session would not have the state that these calls were meant for.
            cause = self._context.settings.error("expired", STATE_LOST, may_have_run=False)
            self.fail(list(self.waiting), cause)

    def on_change(self, change: Notification) -> None:
        for session in self.sessions:
            session.subscriptions.publish(change)
