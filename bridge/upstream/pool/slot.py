"""The places within `max_sessions`, and which one is taken back when they are all in use."""

from collections import Counter
from collections.abc import Collection

import trio

from bridge.core.interface import SessionInfo
from bridge.core.settings import ServerSettings
from bridge.upstream.context import UpstreamContext
from bridge.upstream.handshake import Handshake
from bridge.upstream.pool.lease import Purpose
from bridge.upstream.pool.queue import Pool
from bridge.upstream.session import SessionState, UpstreamSession

_RECLAIM_PARKED_AFTER = 60.0


class Slot:
    """One place within `max_sessions`. It is taken from before a handshake until its transport has ended."""

    def __init__(self, pool: Pool, handshake: Handshake) -> None:
        self.pool = pool  # first the pool that wanted the session, and then the pool that it joined
        self.handshake = handshake
        self.session: UpstreamSession | None = None  # once the handshake has succeeded

    @property
    def is_closed(self) -> bool:
        return self.session is not None and self.session.state is SessionState.CLOSED

    @property
    def info(self) -> SessionInfo:
        if self.session:
            return self.session.info
        return SessionInfo(self.pool.key.caller, self.handshake.client_session)

    def retire(self) -> None:
        if self.session:
            self.session.retire()

    def close(self, why: str) -> None:
        if self.session:
            self.session.close(why)
        else:
            self.handshake.abort(why)


def reclaim(slots: Collection[Slot], needy: Pool, context: UpstreamContext) -> None:
    """Close a session to make room for the calls that wait in `needy`, if any can be spared."""
    if context.settings.sessions not in ("pooled", "handles"):
        return
    if victim := _session_to_reclaim(slots, needy, context.settings):
        context.log.info("reclaimed a session at max_sessions", parked=bool(victim.leases.live))
        victim.close("The call waited over a minute for an answer, and its session was needed.")


def _session_to_reclaim(
    slots: Collection[Slot], needy: Pool, settings: ServerSettings
) -> UpstreamSession | None:
    """Choose an idle session to close, or else one whose call has long been parked.

    The caller with the most sessions loses one first.
    """
    counts, now = Counter(slot.pool.key.caller for slot in slots), trio.current_time()
    only_subscribers = all(waiter.lease.purpose is Purpose.SUBSCRIBE for waiter in needy.waiting)
    idle: list[tuple[tuple[int, bool, float], UpstreamSession]] = []
    parked: list[tuple[tuple[int, bool, float], UpstreamSession]] = []
    for session in [slot.session for slot in slots if slot.session and not slot.is_closed]:
        if only_subscribers and session.is_open and session.subscriptions.in_use:
            continue  # or subscribers would take each other's sessions for ever
        holds_state = settings.keeps_state and (session.key.handle or session.client_session)
        if holds_state or session.kept_until > now:
            continue
        share, since = counts[session.key.caller], session.leases.parked_since
        if session.is_open and not session.leases.live:
            idle.append(((-share, session.subscriptions.in_use, session.last_used), session))
        elif share >= counts[needy.key.caller] and since is not None and since < now - _RECLAIM_PARKED_AFTER:
            parked.append(((-share, False, since), session))
    return min(idle or parked, key=lambda candidate: candidate[0])[1] if idle or parked else None
