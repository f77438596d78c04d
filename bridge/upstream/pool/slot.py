"""The places within `max_sessions`, and which one is taken back when they are all in use."""

from collections import Counter
from collections.abc import Collection

import trio

from bridge.core.interface import SessionInfo
from bridge.core.settings import ServerSettings
from bridge.upstream.connection import Connection
from bridge.upstream.context import UpstreamContext
from bridge.upstream.opening.handshake import Handshake
from bridge.upstream.pool.lease import Purpose
from bridge.upstream.pool.queue import Pool
from bridge.upstream.session import SessionState, UpstreamSession
from bridge.upstream.users import DESERTED_AFTER, is_absent

# In seconds
_RECLAIM_PARKED_AFTER = 60.0
_IN_USE_FOR = 300.0  # after its last call, a connected client keeps its session even under `pooled`

_Rank = tuple[bool, int, bool, float]  # the lowest is reclaimed first


class Slot:
    """One upstream session, from before its handshake until its transport has ended.

    For that long it takes a place within `max_sessions`, unless it is with a modern URL.
    """

    def __init__(self, pool: Pool, handshake: Handshake) -> None:
        self.pool = pool  # first the pool that wanted the session, and then the pool that it joined
        self.handshake = handshake
        self.session: UpstreamSession | None = None  # once the handshake has succeeded
        self.is_outdated = False  # its caller's credentials have changed since it began to start
        self.is_restarted = False  # the operator has restarted its server since then
        self.began = trio.current_time()
        self.ended = trio.Event()

    @property
    def is_closed(self) -> bool:
        return self.session is not None and self.session.state is SessionState.CLOSED

    @property
    def is_ending(self) -> bool:
        """Whether it will run no more calls, and only its transport is left to end."""
        if self.session is None:
            return self.handshake.is_aborted
        return self.is_closed or not (self.session.is_open or self.session.leases.live)

    @property
    def connection(self) -> Connection | None:
        return self.handshake.connection

    @property
    def info(self) -> SessionInfo:
        if self.session:
            return self.session.info
        return SessionInfo(self.pool.key.caller, self.handshake.client_session, starting_since=self.began)

    def retire(self) -> None:
        if self.session:
            self.session.retire("reload")

    def close(self, why: str) -> None:
        if self.session:
            self.session.close(why, "stopped")
        else:
            self.handshake.abort(why)


def reclaim(slots: Collection[Slot], needy: Pool, context: UpstreamContext) -> bool:
    """Close a session to make room for the calls that wait in `needy`. False if none can be spared."""
    if victim := _session_of_copies(slots, needy):
        victim.close("The session was needed.")
    elif not needy.key.for_copies and (victim := _session_to_reclaim(slots, needy, context.settings)):
        context.log.info("reclaimed a session at max_sessions", parked=victim.parked_since is not None)
        victim.close("The call waited over a minute for an answer, and its session was needed.", "reclaimed")
    return victim is not None


def _session_of_copies(slots: Collection[Slot], needy: Pool) -> UpstreamSession | None:
    """A mirror's session gives way to a real call at any time, and to other copies when it is idle."""
    sessions = [slot.session for slot in slots if slot.session and not slot.is_closed]
    spare = [
        each for each in sessions if each.key.for_copies and not (needy.key.for_copies and each.leases.live)
    ]
    return min(spare, key=lambda each: (bool(each.leases.live), each.last_used), default=None)


def _session_to_reclaim(
    slots: Collection[Slot], needy: Pool, settings: ServerSettings
) -> UpstreamSession | None:
    """Choose an idle session to close, or else one whose call has long been parked.

    One whose state a client may miss comes last. Otherwise the caller with the most sessions loses one first.
    """
    counts, now = Counter(slot.pool.key.caller for slot in slots), trio.current_time()
    only_subscribers = all(waiter.lease.purpose is Purpose.SUBSCRIBE for waiter in needy.waiting)
    idle: list[tuple[_Rank, UpstreamSession]] = []
    parked: list[tuple[_Rank, UpstreamSession]] = []
    for session in [slot.session for slot in slots if slot.session and not slot.is_closed]:
        if only_subscribers and session.is_open and session.subscriptions.in_use:
            continue  # or subscribers would take each other's sessions for ever
        if _is_protected(session, settings, now):
            continue
        if len(session.leases.waiting) > 1:
            continue  # many calls would fail for the sake of one
        share, since = counts[session.key.caller], session.parked_since
        missed = session.holds_state and not _is_deserted(session, now)
        if since is None:
            if session.is_open and not session.leases.live:
                idle.append(((missed, -share, session.subscriptions.in_use, session.last_used), session))
        elif share >= counts[needy.key.caller] and since < now - _RECLAIM_PARKED_AFTER:
            is_running = any(lease.does_work for lease in session.leases.active)
            if not is_running:
                parked.append(((missed, -share, False, since), session))
    return min(idle or parked, key=lambda candidate: candidate[0])[1] if idle or parked else None


def _is_deserted(session: UpstreamSession, now: float) -> bool:
    """Whether the legacy clients whose state a session holds seem to have gone."""
    if session.client_session:
        return is_absent(session.client_session)
    return session.last_used <= now - DESERTED_AFTER and session.users.have_gone


def _is_protected(session: UpstreamSession, settings: ServerSettings, now: float) -> bool:
    """Whether a session must be kept for its state, though a newcomer then waits."""
    if session.key.handle or session.kept_until > now:
        return True
    if _is_deserted(session, now):
        return False
    if session.client_session and settings.keeps_state:
        return True
    if not session.holds_state or session.last_worked is None:
        return False
    if settings.sessions in ("sticky", "single"):
        return True
    is_attended = session.client_session is not None or session.subscriptions.in_use
    return is_attended and session.last_worked > now - _IN_USE_FOR
