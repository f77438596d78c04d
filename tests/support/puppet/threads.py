"""The runtime of a puppet that runs on real threads.

The puppet's logic is written once, as coroutines that wait only through a runtime. This runtime blocks a
thread wherever they wait, so it needs no event loop. `tests.support.memory.runtime` runs them on Trio.
"""

import os
import subprocess
import sys
import threading
import time

PATIENCE = 60  # the seconds after which a thread gives up, so that none outlives its test for long


def complete(coroutine):
    """Run a coroutine to its end. It never suspends, because each of its waits blocks the thread."""
    try:
        coroutine.send(None)
    except StopIteration:
        return
    raise AssertionError("the puppet awaited something other than its runtime")


class ThreadCondition:
    def __init__(self):
        self._condition = threading.Condition()

    def notify(self):
        with self._condition:
            self._condition.notify_all()

    async def until(self, predicate):
        """Wait until `predicate()` holds after a `notify`. Return False if the wait was given up."""
        with self._condition:
            return self._condition.wait_for(predicate, 2 * PATIENCE)


class ThreadRuntime:
    condition = ThreadCondition
    environ = os.environ

    def spawn(self, function, *args):
        threading.Thread(target=lambda: complete(function(*args)), daemon=True).start()

    async def sleep(self, seconds):
        time.sleep(seconds)

    async def until_exists(self, path):
        deadline = time.monotonic() + PATIENCE
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def exit(self, status):
        os._exit(status)

    def write_stderr(self, text):
        sys.stderr.write(text)
        sys.stderr.flush()

    def spawn_stubborn_child(self):
        return subprocess.Popen(["sh", "-c", f"trap '' TERM; exec sleep {PATIENCE}"]).pid
