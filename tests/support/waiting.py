"""Waiting for something to happen, on the real clock or the mock one."""

import inspect
from contextlib import asynccontextmanager, contextmanager

import trio
import trio.testing

_TIME_LIMIT = trio.lowlevel.RunVar("the cancel scope around the test")


@contextmanager
def time_limit(seconds):
    """Fail a test that takes longer than this, not counting what it lets pass with `advance`."""
    with trio.fail_after(seconds) as scope:
        _TIME_LIMIT.set(scope)
        yield


async def eventually(condition):
    """Wait until `condition()` is truthy, and return it. The condition may be an async function."""
    with trio.fail_after(30):
        if _is_mocked():
            await settle()
        while True:
            if inspect.isawaitable(value := condition()):
                value = await value
            if value:
                return value
            await trio.sleep(0.02)


async def settle():
    """On the mock clock, let all happen that can happen without time passing."""
    assert _is_mocked(), "other processes never settle: wait for a state instead"
    await trio.testing.wait_all_tasks_blocked()


async def advance(seconds, *, at_once=False):
    """Move the mock clock on, for a test of a timeout. Each timer on the way fires at its own time.

    With `at_once`, the clock leaps and overdue timers fire together, which is quicker for hours or days.
    """
    await settle()
    _TIME_LIMIT.get().deadline += seconds
    if at_once:
        trio.lowlevel.current_clock().jump(seconds)
    await trio.sleep(0 if at_once else seconds)
    await settle()


def _is_mocked():
    return isinstance(trio.lowlevel.current_clock(), trio.testing.MockClock)


async def gather(*calls):
    """Await coroutines side by side."""
    results = [None] * len(calls)

    async def run(index, call):
        results[index] = await call

    async with trio.open_nursery() as nursery:
        for index, call in enumerate(calls):
            nursery.start_soon(run, index, call)
    return results


@asynccontextmanager
async def background(call):
    """Run a coroutine, and cancel it on the way out. Yields a list that gets its result."""
    results = []

    async def run():
        results.append(await call)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(run)
        yield results
        nursery.cancel_scope.cancel()
