"""Two small things that trio leaves to its users."""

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


@contextmanager
def contained(what: str) -> Iterator[None]:
    """Log a bug instead of letting it climb the nurseries and end every other call."""
    try:
        yield
    except Exception:
        structlog.get_logger().exception("internal error", during=what)
