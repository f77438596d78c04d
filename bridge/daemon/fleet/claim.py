"""A replica's right to hold something for the whole fleet."""

from collections.abc import Callable

from bridge.core.tasks import Tally


class DirectoryError(Exception):
    pass


class Claim:
    def __init__(self, linger: float, has_state: Callable[[], bool], on_lost: Callable[[], None]) -> None:
        self.on_lost = on_lost
        self.users = Tally()
        self.used_at = self.valid_until = 0.0
        self._linger = linger
        self._has_state = has_state

    def is_needed(self, now: float) -> bool:
        if self.users.count:
            self.used_at = now
        return now < self.used_at + self._linger or self._has_state()
