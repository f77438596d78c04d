"""Small things that trio leaves to its users."""

from collections.abc import Iterator
from contextlib import contextmanager

import structlog
import trio


class Bell:
    """An event that can be rung again: `wait` returns if it has rung since the last `wait`."""

    def __init__(self) -> None:
        self._rung = trio.Event()

    def ring(self) -> None:
        self._rung.set()

    async def wait(self) -> None:
        await self._rung.wait()
        self._rung = trio.Event()


class Tally:
    """Counts those who are inside `with`."""

    def __init__(self) -> None:
        self.count = 0
        self._emptied = trio.lowlevel.ParkingLot()

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1
        if self._emptied and not self.count:
            self._emptied.unpark_all()

    async def emptied(self) -> None:
        while self.count:
            await self._emptied.park()


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Log a bug instead of letting it climb the nurseries and end every other call."""
    try:
        yield
    except Exception:
        structlog.get_logger().exception("internal error", during=what)
