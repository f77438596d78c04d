"""One pool: the upstream sessions of one `PoolKey`, and the calls that wait for them."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator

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
        self.since = trio.current_time()  # `queue_timeout` counts from then
        self.has_awaited_start = False  # the time of one start does not count, but that of another does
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
        self.waiting: OrderedDict[Waiter, None] = OrderedDict()  # oldest first
        self._context = context
        # Each parked call may stall a session, so those are kept out of the way of other calls.
        self._prompt: list[UpstreamSession] = []  # oldest first; some may have stalled since the last look
        self._stalled: set[UpstreamSession] = set()
        self._ages: dict[UpstreamSession, int] = {}
        self._numbers = itertools.count()
        self._was_interactive = context.interactive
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
        would_jump_queue = self.waiting and self._keeps_order(waiter)
        if would_jump_queue or not self._place(waiter):
            self.waiting[waiter] = None
            if len(self.waiting) > limits.QUEUED_CALLS:
                text = "Too many calls wait for a session."
                self.fail([waiter], self._context.settings.error("busy", text, may_have_run=False))

    def _keeps_order(self, waiter: Waiter) -> bool:
        """Whether a call may be placed only after those that came before it."""
        if waiter.askable and self._context.interactive:
            return True
        return waiter.lease.does_work and self._context.settings.max_concurrent_calls is not None

    def _unstalled(self) -> Iterator[UpstreamSession]:
        """The sessions that no parked or cancelled call occupies, oldest first."""
        index = 0
        while index < len(self._prompt):
            if (session := self._prompt[index]).stalled:
                self._stalled.add(self._prompt.pop(index))
            else:
                yield session
                index += 1

    def _least_hindered(self, needs_room: bool) -> UpstreamSession | None:
        # A server that serves one request at a time would keep a list waiting behind its question.
        sessions = itertools.chain(self._unstalled(), self.sessions)
        return next((session for session in sessions if not needs_room or session.has_room), None)

    def _free_session(self) -> UpstreamSession | None:
        """The oldest session that can take any call."""
        return next((each for each in self._unstalled() if each.available and each.has_room), None)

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
        elif self._keeps_order(waiter):
            session = self._least_hindered(needs_room=True)
        else:
            session = self._maker_of(waiter.cursor) or self._least_hindered(needs_room=False)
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
        if not self.sessions:
            self._excuse_start()
        self.sessions.append(session)
        self._prompt.append(session)
        self._ages[session] = next(self._numbers)
        for waiter in [waiter for waiter in self.waiting if self._place(waiter)]:
            del self.waiting[waiter]

    def fail(self, waiters: list[Waiter], cause: BridgeError) -> None:
        for waiter in waiters:
            del self.waiting[waiter]
            waiter.outcome = cause.as_not_run()
            waiter.decided.wake()

    def _excuse_start(self) -> None:
        """The calls have waited for a start, which `start_timeout` bounds. Their wait for a lease begins."""
        now = trio.current_time()
        for waiter in self.waiting:
            if not waiter.has_awaited_start:
                waiter.since, waiter.has_awaited_start = now, True

    def overdue(self, cutoff: float) -> list[Waiter]:
        """The calls that have waited since `cutoff`, and for which no session is starting."""
        late = list(itertools.takewhile(lambda waiter: waiter.since <= cutoff, self.waiting))
        if self.starting and not self.sessions:
            return [waiter for waiter in late[self.starting :] if waiter.has_awaited_start]
        return late[self.starting :]

    def review_if_interactive(self) -> None:
        """The deadlines of cancelled calls come closer when the server turns out to be interactive."""
        if self._context.interactive and not self._was_interactive:
            self._was_interactive = True
            for session in self.sessions:
                session.review()

    def restart_waits(self) -> None:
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
            self.restart_waits()  # they wait for a trial, which has deadlines of its own
            return 0
        # A client session has one upstream session, and a caller one process of a modern server.
        if self._context.settings.sessions != "pooled" or self.key.client_session or self.key.modern:
            return 0
        if next(self._unstalled(), None) is None:
            calls = len(self.waiting)
        else:
            cutoff = trio.current_time() - _GROW_AFTER
            oldest = itertools.islice(self.waiting, len(self.sessions))
            calls = sum(waiter.since <= cutoff for waiter in oldest)
        # At most doubling, since the calls that wait may all be quick ones.
        return min(calls, len(self.sessions)) - self.starting

    def place_waiting(self) -> None:
        placed = []
        for waiter in self.waiting:
            if self._place(waiter):
                placed.append(waiter)
            elif self._keeps_order(waiter):
                break
        for waiter in placed:
            del self.waiting[waiter]

    # What its sessions report

    def on_free(self, session: UpstreamSession) -> None:
        self._trials.conclude_answered()
        if session in self._stalled:
            self._stalled.remove(session)
            bisect.insort(self._prompt, session, key=self._ages.__getitem__)
        self.place_waiting()

    def on_retired(self, session: UpstreamSession) -> None:
        self.sessions.remove(session)
        (self._stalled if session in self._stalled else self._prompt).remove(session)
        del self._ages[session]
        for cursor in [cursor for cursor, maker in self._cursors.items() if maker is session]:
            del self._cursors[cursor]
        if session.client_session and session.description.stateful:
            # The next session would not have the state that these calls were meant for.
            cause = self._context.settings.error("expired", STATE_LOST, may_have_run=False)
            self.fail(list(self.waiting), cause)

    def on_change(self, change: Notification) -> None:
        for session in self.sessions:
            session.subscriptions.publish(change)
