"""Small things that Trio leaves to its users, or offers only at a cost that every call would pay."""

from collections.abc import Callable
from types import TracebackType

import structlog
import trio
from trio.lowlevel import Abort, Task


class Bell:
    """An event that can be rung again, for one task: `wait` returns if it has rung since the last `wait`."""

    __slots__ = ("_rung", "_waiter")

    def __init__(self) -> None:
        self._rung = False
        self._waiter: Task | None = None

    def ring(self) -> None:
        self._rung = True
        if waiter := self._waiter:
            self._waiter = None
            trio.lowlevel.reschedule(waiter)

    async def wait(self) -> None:
        if self._rung:
            await trio.lowlevel.checkpoint()
        else:
            assert self._waiter is None
            self._waiter = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        self._rung = False

    def _abort(self, _: object) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED


class Tally:
    """Counts those who are inside `with`."""

    def __init__(self) -> None:
        self.count = 0
        self._emptied = trio.lowlevel.ParkingLot()

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1
        if not self.count and self._emptied:
            self._emptied.unpark_all()

    async def emptied(self) -> None:
        while self.count:
            await self._emptied.park()


class Alarms:
    """Deadlines that may be up to a second late. Setting one costs a tenth of a cancel scope."""

    def __init__(self) -> None:
        self._due: dict[Callable[[], None], float] = {}
        self._first = Bell()

    def set(self, action: Callable[[], None], seconds: float) -> None:
        if not self._due:
            self._first.ring()
        self._due[action] = trio.current_time() + seconds

    def clear(self, action: Callable[[], None]) -> None:
        self._due.pop(action, None)

    async def run(self) -> None:
        while True:
            if not self._due:
                await self._first.wait()
            await trio.sleep(1)
            now = trio.current_time()
            for action in [action for action, when in self._due.items() if when <= now]:
                self.clear(action)
                action()


class contained:
    """Log a bug instead of letting it climb the nurseries and end every other call."""

    __slots__ = ("_what",)

    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, cause: BaseException | None, __: TracebackType | None) -> bool:
        if isinstance(cause, Exception):
            structlog.get_logger().exception("internal error", during=self._what)
            return True
        return False
