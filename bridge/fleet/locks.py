"""Locks, each of which gives one replica the sole right to serve something for the whole fleet."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import trio

from bridge.core.interface import Caller, SessionInfo
from bridge.core.settings import ServerSettings
from bridge.routing.mount import Mount
from bridge.upstream.pool.key import PoolKey

_LINGER = 10  # seconds for which a lock is kept with no upstream session under it


class DirectoryError(Exception):
    """The directory gave no usable answer. The message says why, in words for a client."""


class Lock:
    """This replica's use of one lock: the requests under it, and what to do if it is lost."""

    def __init__(self, linger: float, has_state: Callable[[], bool], give_up: Callable[[], None]) -> None:
        """The lock is renewed for `linger` seconds after its last use, and while `has_state()` is true.

        `give_up` is called if another replica takes the lock over.
        """
        self.used_at = self.valid_until = 0.0
        self._linger = linger
        self._has_state = has_state
        self._give_up = give_up
        self._users: dict[trio.CancelScope, bool] = {}

    @contextmanager
    def use(self, endless: bool) -> Iterator[trio.CancelScope]:
        """Hold the lock around a request. An `endless` request is cancelled if the lock is lost."""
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


def lock_key(server: str, caller: str | None) -> str:
    return f"{server}:{'single' if caller is None else hashlib.sha256(caller.encode()).hexdigest()[:32]}"


def lock_for(server: Mount, caller: Caller | None) -> tuple[str, Lock]:
    """The key and lock for a caller's `sticky` upstream sessions, or with no caller the `single` one."""

    upstream = server.fronts.upstream

    def is_covered(session: SessionInfo) -> bool:
        return caller is None or (session.caller == caller and not session.client_session)

    def has_state() -> bool:
        return any(map(is_covered, upstream.stats().sessions))

    give_up = partial(upstream.close_sessions, is_covered, "Another replica has taken over the session.")
    return lock_key(server.name, caller.name if caller else None), Lock(_LINGER, has_state, give_up)


def may_open(holds: Callable[[str], bool], settings: ServerSettings, pool: PoolKey) -> bool:
    """Whether this replica holds the lock that an upstream session needs, if it needs one.

    A request takes its lock before it runs. This check stops whatever else would open an upstream session,
    such as a subscriber or a health check.
    """
    if settings.sessions not in ("sticky", "single") or pool.client_session:
        return True
    if pool.for_copies and settings.sessions == "sticky":  # such a session has no caller's state
        return True
    return any(holds(lock_key(settings.name, caller)) for caller in (None, pool.caller.name))
