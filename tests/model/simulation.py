"""Running a seed so that it always goes the same way, and takes no real time to wait."""

import random
import secrets
import time
import traceback
from contextlib import contextmanager
from unittest.mock import patch

import structlog
import trio
import trio.testing
from trio._core import _run as scheduler

from tests.model.history import History, Promise
from tests.model.world import World


def simulate(seed):
    history, clock = History(seed), trio.testing.MockClock(autojump_threshold=0)
    chance = random.Random(f"the bridge's {seed}")
    with (
        # Trio's hooks for Hypothesis: runnable tasks are sorted, then shuffled by this generator.
        patch.object(scheduler, "_ALLOW_DETERMINISTIC_SCHEDULING", True),
        patch.object(scheduler, "_r", random.Random(seed)),
        patch.object(time, "time", clock.current_time),
        # In a rollout, these two choose the side of an anonymous client.
        patch.object(random, "random", chance.random),
        patch.object(secrets, "token_bytes", chance.randbytes),
        _log_into(history),
    ):
        try:
            trio.run(World(history).run, clock=clock)
        except Exception as error:
            error.add_note(f"{history.report()}\nThe seed was {seed}.")
            raise
    return history


@contextmanager
def _log_into(history):
    """The bridge contains its own bugs and logs them, so the log is where they show."""

    def take(logger, level, entry):
        if entry.get("exc_info"):
            history.require(False, Promise.ANSWERED, "the bridge failed", traceback.format_exc())
        raise structlog.DropEvent

    before = structlog.get_config()
    structlog.configure(processors=[take])
    try:
        yield
    finally:
        structlog.configure(**before)
