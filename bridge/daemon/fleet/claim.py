"""A replica's right to hold something for the whole fleet."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio


class DirectoryError(Exception):
    pass


class Claim:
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
