"""A replica's right to hold something for the whole fleet."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import trio

from bridge.core.interface import Caller, SessionInfo
from bridge.core.settings import ServerSettings
from bridge.routing.server import Server
from bridge.upstream.pool.key import PoolKey


class DirectoryError(Exception):
    pass


class Lock:
    def __init__(self, linger: float, has_state: Callable[[], bool], give_up: Callable[[], None]) -> None:
        self.used_at = self.valid_until = 0.0
        self._linger = linger
        self._has_state = has_state
        self._give_up = give_up
        self._users: dict[trio.CancelScope, bool] = {}

    @contextmanager
    def use(self, endless: bool) -> Iterator[trio.CancelScope]:
        """Around a request. One that is `endless` is cancelled if the claim is lost."""
        with trio.CancelScope() as scope:
            self._users[scope] = endless
            try:
                yield scope
            finally:
                del self._users[scope]

    def is_needed(self, now: float) -> bool:
        if self._users:
            self.used_at = now
        return now < self.used_at + self._linger or self._has_state()

    def lose(self) -> None:
        self._give_up()
        for scope, endless in self._users.items():
            if endless:
                scope.cancel()


_LINGER = 10  # seconds for which a claim is kept with no session under it


def _key(server: str, caller: Caller | None) -> str:
    return f"{server}:{'single' if caller is None else hashlib.sha256(caller.name.encode()).hexdigest()[:32]}"


def lock_for(server: Server, caller: Caller | None) -> tuple[str, Lock]:
    """To a caller's `sticky` sessions or, with none, to the `single` one."""

    upstream = server.fronts.upstream

    def is_covered(session: SessionInfo) -> bool:
        return caller is None or (session.caller == caller and not session.client_session)

    def has_state() -> bool:
        return any(map(is_covered, upstream.stats().sessions))

    give_up = partial(upstream.close_sessions, is_covered, "Another replica has taken over the session.")
    return _key(server.name, caller), Lock(_LINGER, has_state, give_up)


def may_open(holds: Callable[[str], bool], settings: ServerSettings, pool: PoolKey) -> bool:
    """Requests come with a claim. This stops whatever else would open a session: a listener, a probe."""
    if settings.sessions not in ("sticky", "single") or pool.client_session:
        return True
    return any(holds(_key(settings.name, caller)) for caller in (None, pool.caller))
