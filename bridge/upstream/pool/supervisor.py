"""All the pools of one generation: starting upstream sessions, within `max_sessions` and with back-off."""

import itertools
from collections import OrderedDict
from collections.abc import Collection
from contextlib import AbstractAsyncContextManager

import trio

from bridge.core import limits
from bridge.core.concurrency import Wakeup, log_exceptions
from bridge.core.errors import BridgeError
from bridge.core.interface import Call, Caller, CallPeer, Client
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.raw_json import as_object, read
from bridge.protocol.revisions import Era
from bridge.upstream.context import UpstreamContext
from bridge.upstream.opening.handshake import Handshake
from bridge.upstream.pool.crashes import Crashes
from bridge.upstream.pool.era_choice import EraChoice
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.lease import Lease, Purpose
from bridge.upstream.pool.queue import Pool, Waiter
from bridge.upstream.pool.sessionless import Sessionless
from bridge.upstream.pool.slot import Slot, reclaim
from bridge.upstream.pool.start_failures import Holder, StartFailures
from bridge.upstream.session import UpstreamSession
from bridge.upstream.transports.base import InitializeRefused

_TICK = 0.025  # how often waiting calls are looked at; a freed session is handed on without waiting for it
_WAIT_OUT_BACKOFF = 2.0  # a call waits this long for the next attempt, and fails at once if it is later


def _identity(client: Client) -> tuple[Caller, str | None]:
    """What shows that requests of two eras come from one program."""
    return client.caller, read(as_object(client.info) or {}, "name", str)


class _Leasing:
    """The `async with` block of one lease. It is a class because an async generator is slower."""

    def __init__(self, waiter: Waiter, sessionless: Sessionless) -> None:
        self._waiter = waiter
        self._sessionless = sessionless

    async def __aenter__(self) -> tuple[UpstreamSession, Lease]:
        waiter = self._waiter
        try:
            if waiter.outcome is None:
                await waiter.decided.wait()
            if isinstance(waiter.outcome, BridgeError):
                raise waiter.outcome
        except BaseException:
            await self.__aexit__()
            raise
        assert waiter.outcome
        return waiter.outcome, waiter.lease

    async def __aexit__(self, *_: object) -> None:
        waiter = self._waiter
        if waiter.outcome and not isinstance(waiter.outcome, BridgeError):
            waiter.outcome.release(waiter.lease)
            self._sessionless.note_use(waiter.outcome)
        elif waiter.pool:
            waiter.pool.waiting.pop(waiter, None)


class PoolSupervisor:
    """Gives each call a lease, and starts, reclaims and backs off from upstream sessions to do so."""

    _nursery: trio.Nursery

    def __init__(self, context: UpstreamContext) -> None:
        self.failures = StartFailures(context.settings)
        self.stderr_tail = ""  # of the server that last failed to start
        self._context = context
        self._settings = context.settings
        self._pools: dict[PoolKey, Pool] = {}
        self._in_era: dict[Era, dict[Pool, None]] = {"legacy": {}, "modern": {}}
        self.choice = EraChoice(context, self._pools)
        self._slots: dict[Slot, None] = {}  # oldest first
        self._places: dict[Slot, None] = {}  # those that count against `max_sessions`
        self._sessionless = Sessionless(context)
        self._unproven: set[Slot] = set()  # those that are starting, or have failed and not yet ended
        self._restarted: set[Slot] = set()  # the processes from before a restart
        self.handles: dict[bytes, PoolKey] = {}  # the key of each open handle's session
        self._crashes = Crashes()
        self._none_to_spare = False  # `reclaim` has just found nothing, even for a caller with no session
        self._queues: dict[Pool, None] = {}  # the pools in which calls wait
        self._queued = Wakeup()
        self.stopped: BridgeError | None = None

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Tend the pools until `stop` is called, and return when every session is gone."""
        async with trio.open_nursery() as self._nursery:
            task_status.started()
            while self.stopped is None:
                await self._queued.wait()
                while self._queues:
                    await trio.sleep(_TICK)
                    with log_exceptions("tending the pools"):
                        self._tend_all()

    def stop(self, why: str) -> None:
        self.stopped = self._settings.error("interrupted", why, may_have_run=False)
        for pool in self._pools.values():
            pool.fail(list(pool.waiting), self.stopped)
        for slot in list(self._slots):
            slot.close(why)
        self._queued.wake()

    def restart(self, why: str) -> list[Slot]:
        """Retire every session and abandon every start, and return their slots. Queued calls stay queued."""
        self.failures.forget_all()
        self._crashes = Crashes()
        for slot in self._slots:
            slot.is_restarted = True
            if slot.session:
                slot.session.retire("restarted")
            else:
                slot.close(why)
        for pool in self._queues:
            pool.restart_waits()
        if self._context.connector.runs_server:
            self._restarted.update(self._slots)
        return list(self._slots)

    def forget_credentials(self, callers: Collection[str]) -> None:
        """Retire these callers' sessions, and let their next calls start others at once."""
        self.failures.forget(callers)
        for slot in self.slots:
            if slot.pool.key.caller.name in callers:
                slot.is_outdated = True
                slot.retire()

    @property
    def is_closing_outdated(self) -> bool:
        """Whether a session that `forget_credentials` has retired, and that is idle, has yet to end."""
        return any(slot.is_outdated and slot.session and not slot.session.leases.live for slot in self._slots)

    def _keyed_as(self, pool: Pool) -> Holder:
        return self._settings.key_holder(pool.key.caller.name)

    @property
    def _limit(self) -> int:
        return 1 if self._settings.sessions == "single" else self._settings.max_sessions

    @property
    def slots(self) -> list[Slot]:
        """The slots whose upstream session is starting, or has not closed."""
        return [slot for slot in self._slots if not slot.is_closed]

    @property
    def all_slots(self) -> list[Slot]:
        """Those too whose transport has yet to end."""
        return list(self._slots)

    @property
    def queued(self) -> int:
        return sum(len(pool.waiting) for pool in self._queues)

    def open_sessions(self, key: PoolKey) -> list[UpstreamSession]:
        return list(self._pools[key].sessions) if key in self._pools else []

    def _has_session_in(self, era: Era) -> bool:
        return any(pool.sessions for pool in self._in_era[era])

    def _pool(self, key: PoolKey) -> Pool:
        if key not in self._pools:
            self._pools[key] = pool = Pool(self._context, key)
            self._in_era[key.era][pool] = None
        return self._pools[key]

    def _drop_if_unused(self, pool: Pool) -> None:
        if not pool.is_in_use and self._pools.get(pool.key) is pool:
            del self._pools[pool.key], self._in_era[pool.key.era][pool]

    def lease(
        self, legacy_key: PoolKey, call: Call, peer: CallPeer | None, purpose: Purpose, era: Era | None = None
    ) -> AbstractAsyncContextManager[tuple[UpstreamSession, Lease]]:
        """Wait for an upstream session, and hold a lease on it while inside. Raises `BridgeError`.

        With `era`, the session is of that era unless the server proves not to speak it.
        On the way out, a request that is still unanswered is cancelled at the server.
        """
        if self.stopped:
            raise self.stopped.as_not_run()
        waiter = Waiter(legacy_key, call, Lease(call, peer, self._settings.call_timeout, purpose))
        waiter.era = era
        self._enqueue(waiter)
        return _Leasing(waiter, self._sessionless)

    def _enqueue(self, waiter: Waiter) -> None:
        key = waiter.legacy_key
        if key.handle in self.handles:
            pool = self._pool(self.handles[key.handle])
        else:
            pool = self._pool(key.in_era(waiter.era or self.choice.for_call(key, waiter.call)))
        pool.join(waiter)
        if pool.waiting and pool not in self._queues:
            self._queues[pool] = None
            self._queued.wake()
            self._none_to_spare = False
            self._tend(pool)

    def _tend_all(self) -> None:
        self._none_to_spare = False
        # The pool with the fewest sessions has first call on any room, and a mirror's copies come last.
        for pool in sorted(self._queues, key=lambda pool: (pool.key.for_copies, len(pool.sessions))):
            self._tend(pool)

    def _tend(self, pool: Pool) -> None:
        """Do what a pool's waiting calls need: place them, start sessions for them, or fail them."""
        pool.place_waiting()
        if pool.key.handle and not pool.sessions:  # a new session would not have the handle's state
            stranded = [waiter for waiter in pool.waiting if waiter.lease.purpose is not Purpose.OPEN_HANDLE]
            pool.fail(stranded, self._settings.no_such_handle())
        if not pool.waiting:
            del self._queues[pool]
            self._drop_if_unused(pool)
            return
        if self._unproven and not pool.sessions:
            self._take_over_start(pool)
        pool.review_if_interactive()
        wanted = pool.sessions_wanted()
        failure, backoff = self.failures.latest(self._keyed_as(pool))
        if wanted > 0 and any(slot.is_ending for slot in self._restarted):
            pool.restart_waits()  # a process that is being stopped may still have a lock or a port
        elif backoff.remaining:
            if failure and backoff.remaining > _WAIT_OUT_BACKOFF:
                self._give_up(pool, failure)
        elif wanted > 0 and not self._may_open(pool):
            text = "This replica does not hold the session's lock."
            self._give_up(pool, self._settings.error("directory", text, may_have_run=False))
        elif wanted > 0:
            self._grow(pool, wanted)
        self._time_out(pool)

    def _may_open(self, pool: Pool) -> bool:
        """A group must learn a server's era before it can tell whether its legacy client needs a lock."""
        if self._context.may_open(pool.key):
            return True
        return any(
            each.call.method == "server/discover"
            and (session := each.call.client.client_session)
            and session.group
            and self._context.may_open(each.legacy_key)
            for each in pool.waiting
        )

    def _take_over_start(self, pool: Pool) -> None:
        """Give a legacy client the process that is starting for its own abandoned modern request.

        A client that gives up on `server/discover` and sends `initialize` would else wait for two starts.
        """
        first = next(iter(pool.waiting))
        key, client = first.legacy_key, first.call.client
        if not (key.client_session and self._context.connector.runs_server):
            return
        for slot in self._unproven:
            start, waiting = slot.handshake, slot.pool.waiting
            is_for_modern_client = not (start.key.client_session or start.key.handle)
            if start.is_aborted or not is_for_modern_client or _identity(start.client) != _identity(client):
                continue
            if (slot.pool is not pool and pool.starting) or any(
                each.legacy_key == start.key for each in waiting
            ):
                continue
            if start.hand_to(key, client):
                slot.pool.starting -= 1
                left, slot.pool = slot.pool, pool
                pool.starting += 1
                self._drop_if_unused(left)
            elif not waiting:
                start.abort("Nobody waits for this start any more.")
            return

    @property
    def _is_untried(self) -> bool:
        """Whether the server has yet to show that it starts. Until then, one start is made at a time."""
        return not self._context.eras.has_opened or self.failures.of_server is not None

    def _grow(self, pool: Pool, wanted: int) -> None:
        if (first := self._crashes.next_to_start_for(pool)) is None or not self._has_room(pool):
            return
        if not self._is_untried and (borrowed := self._sessionless.borrow(pool.key, first.lease.purpose)):
            self._start(pool, first, borrowed)
            return
        while wanted and self._may_start(pool) and not self._is_full(pool) and self._has_room(pool):
            self._start(pool, first)
            wanted -= 1
        if wanted and self._is_full(pool) and self._has_room(pool) and not self._none_to_spare:
            self._make_room(pool, wanted)

    def _may_start(self, pool: Pool) -> bool:
        """A start under other credentials tells nothing of this one, and so is not waited for."""
        if len(self._unproven) >= limits.STARTING_SESSIONS:
            return False
        holder = self._keyed_as(pool)
        is_untried = self._is_untried or self.failures.latest(holder)[0] is not None
        return not (is_untried and any(self._keyed_as(slot.pool) == holder for slot in self._unproven))

    def _start(self, pool: Pool, waiter: Waiter, borrowed: ServerDescription | None = None) -> None:
        handshake = Handshake(self._context, waiter.legacy_key, waiter.call.client, pool.key.era, borrowed)
        self._slots[slot := Slot(pool, handshake)] = None
        if not self._sessionless.needs_no_place(pool.key):
            self._places[slot] = None
        if borrowed is None:
            self._unproven.add(slot)
        pool.starting += 1
        self._nursery.start_soon(self._run_slot, slot, waiter.lease.client)

    def _make_room(self, pool: Pool, wanted: int) -> None:
        if wanted > sum(slot.is_closed for slot in self._places) and reclaim(
            self._places, pool, self._context
        ):
            return
        # No other pool has a better claim than this, so those that follow in this tick need not look.
        is_newcomer = not pool.key.for_copies and all(
            slot.pool.key.caller != pool.key.caller for slot in self._places
        )
        self._none_to_spare = is_newcomer and next(iter(pool.waiting)).lease.purpose is not Purpose.SUBSCRIBE

    def _is_full(self, pool: Pool) -> bool:
        if self._context.settings.sessions == "single" and not self._context.connector.runs_server:
            # A modern URL keeps no session, so it may be used beside the one legacy session.
            return any(slot.pool.key.modern == pool.key.modern or not slot.session for slot in self._places)
        return len(self._places) >= self._limit and not self._sessionless.needs_no_place(pool.key)

    def _has_room(self, pool: Pool) -> bool:
        """Whether a pool may grow. Handles must leave one slot for the session that lists come from."""
        if not pool.key.handle:
            return True
        return sum(bool(slot.pool.key.handle) for slot in self._places) < max(self._limit - 1, 1)

    @property
    def _next_in_line(self) -> list[Pool]:
        """The pools that have a place to come, and wait only to see whether the server starts at all."""
        if not (self._is_untried and self._unproven):
            return []
        return [pool for pool in itertools.islice(self._queues, self._limit) if not pool.sessions]

    def _time_out(self, pool: Pool) -> None:
        late = pool.overdue(trio.current_time() - self._settings.queue_timeout)
        if late and pool not in self._next_in_line:
            bound = f"queue_timeout ({self._settings.queue_timeout:g} s)"
            text = f"No session became free within {bound}."
            if pool.is_at_call_limit:
                most = self._settings.max_concurrent_calls
                text = f"The server was at max_concurrent_calls ({most}) for all of {bound}."
            pool.fail(late, self._settings.error("busy", text, may_have_run=False))

    def _give_up(self, pool: Pool, cause: BridgeError) -> None:
        if not pool.sessions and not pool.starting:
            pool.fail(list(pool.waiting), cause)

    async def _run_slot(self, slot: Slot, client: int | None) -> None:
        pool = slot.pool
        with log_exceptions("an upstream session"):
            async with trio.open_nursery() as nursery:
                try:
                    if session := await self._open(slot, nursery):
                        if pool.key.handle and not session.leases.live:
                            session.retire()  # the only call that could use it has gone
                        await session.run_deadlines()
                        self._crashes.note_end(session, client)
                finally:
                    slot.close("The session was closed.")
                    nursery.cancel_scope.cancel()
        del self._slots[slot]
        self._places.pop(slot, None)
        self._restarted.discard(slot)
        slot.ended.set()
        if slot.session:
            self.handles.pop(pool.key.handle, None)
            self._sessionless.remove(slot.session)
        self._unproven.discard(slot)
        self._drop_if_unused(slot.pool)
        self._drop_if_unused(pool)

    async def _open(self, slot: Slot, nursery: trio.Nursery) -> UpstreamSession | None:
        failure: BridgeError | None = None
        is_first = self._is_untried
        try:
            session = await slot.handshake.run(nursery, self._pool, self._has_session_in)
        except BridgeError as cause:
            failure = cause
        except Exception:
            self._context.log.exception("internal error", during="a start")
            failure = self._settings.internal_error()
        finally:
            slot.pool.starting -= 1
        if failure:
            self._note_failure(slot, failure)
            return None
        if is_first:
            for pool in itertools.islice(self._queues, self._limit):
                if not pool.sessions:
                    pool.restart_waits()  # they have waited for this start, and not for a place
        self._admit(slot, session)
        return session

    def _note_failure(self, slot: Slot, failure: BridgeError) -> None:
        if slot.is_restarted or (slot.handshake.is_aborted and not slot.pool.waiting):
            return
        for_one_client = self._context.eras.has_opened or slot.handshake.client_session
        if failure.is_about_caller or (isinstance(failure, InitializeRefused) and for_one_client):
            # One client's token or `initialize` says nothing of the server, and must hold back no other.
            slot.pool.fail(list(slot.pool.waiting), failure)
        elif not self.stopped:
            self._context.failure_counts["start_failure"] += 1
            self.stderr_tail = slot.handshake.stderr_tail()
            failure, pause = self.failures.note_failure(holder := self._keyed_as(slot.pool), failure)
            self._context.log.error(
                "the server failed to start",
                why=str(failure),
                stderr=self.stderr_tail,
                next_attempt_after=pause,
                **({"caller": holder} if holder else {}),
            )
            # Pools that queued behind this start would each wait out a start of their own.
            for queued in self._queues:
                if self.failures.latest(self._keyed_as(queued))[0] is failure:
                    self._give_up(queued, failure)

    def _admit(self, slot: Slot, session: UpstreamSession) -> None:
        """Put a new session in its pool, which is not the one that wanted it if the era was misjudged."""
        is_borrowed = slot.handshake.borrowed is not None
        if not is_borrowed:
            self._unproven.remove(slot)
            self.failures.note_success(self._keyed_as(slot.pool))
        if self._sessionless.covers(session.key):
            self._places.pop(slot, None)
            self._sessionless.add(session, is_borrowed)
        else:
            self._places[slot] = None
        wanting, slot.session, slot.pool = slot.pool, session, self._pool(session.key)
        if session.key.handle:
            self.handles[session.key.handle] = session.key
        is_spare = slot.pool is not wanting and bool(slot.pool.sessions)
        slot.pool.add(session)
        if slot.pool is not wanting:
            if slot.handshake.key.client_session:
                self.choice.set_home(slot.handshake.key, session.key.era)
            wanting.restart_waits()
            self._requeue(wanting)
        self.leave_refused_era()
        if slot.is_outdated or (is_spare and not session.leases.live):
            session.retire()
        if not is_borrowed:
            revision = session.description.revision.name
            self._context.log.info("session opened", revision=revision, sessions=len(self._slots))

    def leave_refused_era(self) -> None:
        """Retire the sessions of an era that the server refuses, and move the calls that wait there."""
        refused = [pools for era, pools in self._in_era.items() if not self._context.eras.is_possible(era)]
        for pool in list(itertools.chain(*refused)):
            for outdated in list(pool.sessions):
                outdated.retire()
            self._requeue(pool)

    def _requeue(self, pool: Pool) -> None:
        waiting, pool.waiting = pool.waiting, OrderedDict()
        for waiter in waiting:
            waiter.era, waiter.has_awaited_start = None, False
            self._enqueue(waiter)
        self._drop_if_unused(pool)
