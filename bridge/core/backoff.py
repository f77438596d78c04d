"""Growing pauses between attempts."""

import trio

_FIRST = 0.25
_LONGEST = 15.0


class Backoff:
    def __init__(self) -> None:
        self._pause = _FIRST
        self._until = 0.0

    def fail(self) -> float:
        """Note a failure, and return the pause that it starts."""
        pause, self._pause = self._pause, min(self._pause * 2, _LONGEST)
        self._until = trio.current_time() + pause
        return pause

    def reset(self) -> None:
        self._pause = _FIRST

    @property
    def remaining(self) -> float:
        return max(0.0, self._until - trio.current_time())
