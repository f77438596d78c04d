"""Concurrency helpers that Trio lacks, or offers only at a cost that every call would pay."""

import time
from collections.abc import Awaitable, Callable, Hashable
from types import TracebackType
from typing import Generic, TypeVar

import structlog
import trio
from trio.lowlevel import Abort, Task

from bridge.protocol.jsonrpc import ProtocolError

T = TypeVar("T")

_FIRST_PAUSE = 0.25  # seconds
_LONGEST_PAUSE = 15.0


class Wakeup:
    """A reusable event for one waiting task: `wait` returns once `wake` has been called since it last did."""

    __slots__ = ("_waiter", "_woken")

    def __init__(self) -> None:
        self._woken = False
        self._waiter: Task | None = None

    def wake(self) -> None:
        self._woken = True
        if waiter := self._waiter:
            self._waiter = None
            trio.lowlevel.reschedule(waiter)

    async def wait(self) -> None:
        if self._woken:
            await trio.lowlevel.checkpoint()
        else:
            assert self._waiter is None
            self._waiter = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        self._woken = False

    def _abort(self, _: object) -> Abort:
        self._waiter = None
        return Abort.SUCCEEDED


class WaitGroup:
    """Counts the tasks that are inside its `with` block, so that another can wait until all have left."""

    def __init__(self) -> None:
        self.count = 0
        self._emptied = trio.lowlevel.ParkingLot()

    def __enter__(self) -> None:
        self.count += 1

    def __exit__(self, *_: object) -> None:
        self.count -= 1
        if not self.count and self._emptied:
            self._emptied.unpark_all()

    async def wait(self) -> None:
        while self.count:
            await self._emptied.park()


class TimedWaitGroup(WaitGroup):
    """A wait group that knows when its tasks entered, by `time.monotonic`. Its blocks may not be nested."""

    def __init__(self) -> None:
        super().__init__()
        self._entered: dict[Task, float] = {}  # oldest first

    def __enter__(self) -> None:
        self.count += 1
        self._entered[trio.lowlevel.current_task()] = time.monotonic()

    def __exit__(self, *_: object) -> None:
        del self._entered[trio.lowlevel.current_task()]
        super().__exit__()

    @property
    def oldest(self) -> float | None:
        return next(iter(self._entered.values()), None)

    @property
    def newest(self) -> float | None:
        return next(reversed(self._entered.values()), None)


class CoarseTimers:
    """Runs actions at deadlines, up to a second late. Setting one costs a tenth of a cancel scope."""

    def __init__(self) -> None:
        self._due: dict[Callable[[], None], float] = {}
        self._first = Wakeup()

    def set(self, action: Callable[[], None], seconds: float) -> None:
        if not self._due:
            self._first.wake()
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


class log_exceptions:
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


class _Attempt(Generic[T]):
    """One run of the work that `SingleFlight` shares."""

    def __init__(self) -> None:
        self.done = trio.Event()
        self.outcome: T | ProtocolError | None = None


class SingleFlight(Generic[T]):
    """Runs work once for all the tasks that ask for the same key at the same time."""

    def __init__(self) -> None:
        self._in_flight: dict[Hashable, _Attempt[T]] = {}

    async def share(self, key: Hashable, work: Callable[[], Awaitable[T]]) -> T:
        """Run `work`, or wait for the task that is running it.

        If that task is cancelled, another takes over.
        """
        while attempt := self._in_flight.get(key):
            await attempt.done.wait()
            if isinstance(attempt.outcome, ProtocolError):
                raise attempt.outcome.with_traceback(None)
            if attempt.outcome is not None:
                return attempt.outcome
        attempt = self._in_flight[key] = _Attempt()
        try:
            attempt.outcome = value = await work()
            return value
        except ProtocolError as cause:
            attempt.outcome = cause
            raise
        finally:
            del self._in_flight[key]
            attempt.done.set()


class Backoff:
    """The pause before the next attempt, which doubles with each failure up to a limit."""

    def __init__(self, first: float = _FIRST_PAUSE, longest: float = _LONGEST_PAUSE) -> None:
        self._pause = self._first = first
        self._longest = longest
        self._until = 0.0

    def fail(self) -> float:
        """Note a failure, and return the pause that it starts."""
        pause, self._pause = self._pause, min(self._pause * 2, self._longest)
        self._until = trio.current_time() + pause
        return pause

    def reset(self) -> None:
        self._pause = self._first

    @property
    def remaining(self) -> float:
        return max(0.0, self._until - trio.current_time())
