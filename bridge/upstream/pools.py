"""All the pools of one server: starting sessions, within `max_sessions` and with back-off."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import ANONYMOUS, Call
from bridge.core.tasks import Bell, contained
from bridge.protocol.profile import Profile
from bridge.upstream.backoff import Backoff
from bridge.upstream.context import ServerContext
from bridge.upstream.lease import Lease
from bridge.upstream.pool import Pool
from bridge.upstream.session import Session

_TICK = 0.025  # how often waiting calls are looked at; a freed session is handed on without waiting for it
_MAX_STARTING = 8
_WAIT_OUT_BACKOFF = 2.0  # a call waits this long for the next attempt, and fails at once if it is later
_RECLAIM_PARKED_AFTER = 60.0


class Pools:
    nursery: trio.Nursery

    def __init__(self, server: ServerContext) -> None:
        self.start_failure: BridgeError | None = None  # of the latest start
        self._server = server
        self._settings = server.settings
        self._limit = 1 if server.settings.sessions == "single" else server.settings.max_sessions
        self._pools: dict[tuple[str, Profile], Pool] = {}
        self._sessions: dict[Session, Pool] = {}  # from the start until nothing is left of it
        self._unproven: set[Session] = set()  # starting, or failed to and not yet reaped
        self._has_started = False
        self._backoff = Backoff()
        self._queues: dict[Pool, None] = {}
        self._queued = Bell()
        self._stopped: BridgeError | None = None

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return after `stop`, when every session is gone."""
        async with trio.open_nursery() as self.nursery:
            task_status.started()
            while self._stopped is None:
                await self._queued.wait()
                while self._queues:
                    await trio.sleep(_TICK)
                    with contained("tending the pools"):
                        # The pool with the fewest sessions has first call on any room.
                        for pool in sorted(self._queues, key=lambda pool: len(pool.sessions)):
                            self._tend(pool)

    def stop(self, why: str) -> None:
        self._stopped = self._settings.error("interrupted", "not_run", why)
        for pool in self._pools.values():
            pool.fail(list(pool.waiting), self._stopped)
            pool.feed.stop()
        for session in list(self._sessions):
            session.close(why)
        self._queued.ring()

    @contextmanager
    def use(self, caller: str, profile: Profile) -> Iterator[Pool]:
        if self._settings.sessions == "single" or not self._settings.isolate_callers:
            caller = ANONYMOUS
        pool = self._pools.get((caller, profile))
        if pool is None:
            pool = self._pools[caller, profile] = Pool(self._server, caller, profile)
        pool.users += 1
        try:
            yield pool
        finally:
            pool.users -= 1
            self._drop_if_unused(pool)

    def _drop_if_unused(self, pool: Pool) -> None:
        key = (pool.caller, pool.profile)
        if not (pool.users or pool.sessions or pool.starting) and self._pools.get(key) is pool:
            del self._pools[key]

    async def place(self, pool: Pool, call: Call, lease: Lease) -> Session:
        """Wait until `lease` is on a session. The caller must release it."""
        if self._stopped:
            raise self._stopped.with_outcome("not_run")
        waiter = pool.join(call, lease)
        if waiter.outcome is None:
            if pool not in self._queues:
                self._queues[pool] = None
                self._queued.ring()
                self._tend(pool)
            try:
                await waiter.decided.wait()
            except BaseException:
                pool.waiting.pop(waiter, None)
                if isinstance(waiter.outcome, Session):
                    waiter.outcome.release(lease)
                    pool.on_free()
                raise
        if isinstance(waiter.outcome, BridgeError):
            raise waiter.outcome
        assert waiter.outcome
        return waiter.outcome

    def _tend(self, pool: Pool) -> None:
        pool.on_free()
        if not pool.waiting:
            del self._queues[pool]
            return
        for session in pool.sessions:
            if session.leases.cancelled:
                session.review()  # their deadlines come closer when the server turns out to be interactive
        wanted = pool.sessions_wanted()
        if self._backoff.remaining:
            if self.start_failure and self._backoff.remaining > _WAIT_OUT_BACKOFF:
                self._give_up(pool, self.start_failure)
        elif wanted > 0:
            self._grow(pool, wanted)
        if not pool.starting and (pool.sessions or not self._unproven):
            self._time_out(pool)

    def _grow(self, pool: Pool, wanted: int) -> None:
        at_once = _MAX_STARTING if self._has_started and not self.start_failure else 1
        while wanted and len(self._unproven) < at_once and len(self._sessions) < self._limit:
            session = Session(self._server, pool.profile, pool)
            self._sessions[session] = pool
            self._unproven.add(session)
            pool.starting += 1
            self.nursery.start_soon(self._run_session, pool, session)
            wanted -= 1
        if len(self._sessions) >= self._limit and self._settings.sessions == "pooled":
            leaving = sum(session.state == "closed" for session in self._sessions)
            if wanted > leaving:
                self._reclaim(pool)

    def _reclaim(self, needy: Pool) -> None:
        held = Counter(pool.caller for pool in self._sessions.values())
        cutoff = trio.current_time() - _RECLAIM_PARKED_AFTER
        idle, parked = [], []
        for session, pool in self._sessions.items():
            if session.state == "open" and not session.leases.live:
                idle.append(((-held[pool.caller], session.has_listeners, session.last_used), session))
            elif session.state != "closed" and held[pool.caller] >= held[needy.caller]:
                since = session.parked_at
                if since is not None and since < cutoff:
                    parked.append(((-held[pool.caller], False, since), session))
        if idle or parked:
            _, victim = min(idle or parked, key=lambda candidate: candidate[0])
            self._server.log.info("reclaimed a session at max_sessions", parked=not idle)
            victim.close("The call waited over a minute for an answer, and its session was needed.")

    def _time_out(self, pool: Pool) -> None:
        cutoff = trio.current_time() - self._settings.queue_timeout
        if late := [waiter for waiter in pool.waiting if waiter.since <= cutoff]:
            text = f"No session became free within queue_timeout ({self._settings.queue_timeout:g} s)."
            pool.fail(late, self._settings.error("busy", "not_run", text))

    def _give_up(self, pool: Pool, cause: BridgeError) -> None:
        if not pool.sessions and not pool.starting:
            pool.fail(list(pool.waiting), cause)

    async def _run_session(self, pool: Pool, session: Session) -> None:
        with contained("a session"):
            async with trio.open_nursery() as nursery:
                try:
                    if await self._open(pool, session, nursery):
                        await session.keep()
                        self._note_end(session)
                finally:
                    session.close("The session was closed.")
                    nursery.cancel_scope.cancel()
        del self._sessions[session]
        self._unproven.discard(session)
        self._drop_if_unused(pool)

    async def _open(self, pool: Pool, session: Session, nursery: trio.Nursery) -> bool:
        failure = None
        try:
            await session.open(nursery)
        except BridgeError as cause:
            failure = cause
        finally:
            pool.starting -= 1
        if failure is None:
            self._unproven.remove(session)
            self._has_started, self.start_failure = True, None
            pool.add(session)
            self._server.log.info(
                "session opened", revision=session.identity.revision, sessions=len(self._sessions)
            )
        elif not self._stopped:
            reason = failure.reason if failure.reason in ("unreachable", "upstream_auth") else "start_failed"
            self.start_failure = self._settings.error(reason, "not_run", str(failure))
            self._server.log.error(
                "the server failed to start",
                why=str(failure),
                stderr=session.connection.transport.last_words(),
                next_attempt_after=self._backoff.fail(),
            )
            # Pools that queued behind this start would each wait out a start of their own.
            for queued in self._queues:
                self._give_up(queued, self.start_failure)
        return failure is None

    def _note_end(self, session: Session) -> None:
        cause = session.connection.closed
        if session.has_served:
            self._backoff.reset()
        elif cause and cause.reason == "server_exited":
            self._backoff.fail()
