"""One test's stand-in for the operating system: a clock, a network and processes, none of them real."""

import errno
import logging
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import ExitStack, contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from unittest.mock import patch

import httpx2
import structlog
import trio
import trio.testing

from tests.support.memory import wiring
from tests.support.memory.current import CURRENT
from tests.support.memory.daemon import MemoryDaemon, Stderr
from tests.support.memory.network import Network
from tests.support.memory.processes import PuppetProcess, signal_group

_MAX_STEPS = 200_000  # that tasks may take at one instant, which is enough for thousands of calls
# A bridge would take these for messages from its own service manager.
_FROM_SYSTEMD = ("NOTIFY_SOCKET", "WATCHDOG_USEC", "LISTEN_PID", "STATE_DIRECTORY", "JOURNAL_STREAM")
_REAL = [
    (socket.socket, "bind"),
    (socket.socket, "connect"),
    (socket.socket, "connect_ex"),
    (subprocess.Popen, "__init__"),
    (threading.Thread, "start"),
    (time, "sleep"),
]


class Machine:
    def __init__(self, max_steps=_MAX_STEPS):
        self._max_steps = max_steps
        self.clock = trio.testing.MockClock(autojump_threshold=0)
        self.network, self.daemons = Network(), []
        self.nursery = None  # for all that runs beside the test
        self._environment = {key: value for key, value in os.environ.items() if key not in _FROM_SYSTEMD}

    def run(self, test, **_):
        """Stands in for `trio.run`."""
        __tracebackhide__ = True
        watchdog, failures = _Watchdog(self.clock, self._max_steps), []

        async def main():
            with watchdog.scope:
                async with trio.open_nursery() as self.nursery:
                    try:
                        await test()
                    except Exception as failure:
                        failures.append(_unwrapped(failure))
                    for daemon in self.daemons:
                        await daemon.stop()
                    self.nursery.cancel_scope.cancel()

        with self._installed(), wiring.installed():
            trio.run(main, clock=self.clock, instruments=[watchdog])
        assert not watchdog.scope.cancel_called, "something loops without letting the clock move"
        if failures:
            raise failures[0]

    def serve(self, *args, **options):
        assert self.nursery, "a test that starts a bridge in memory must be an async function"
        self.daemons.append(MemoryDaemon(self, *args, **options))
        return self.daemons[-1]

    def set_environment(self, variables):
        """A process has one environment, so that of the latest bridge applies to all."""
        os.environ.clear()
        os.environ.update(self._environment | variables)

    async def _open_process(self, command, *, env, cwd=None, **_):
        Path(cwd or ".").stat()  # raises as changing to the directory would
        if not shutil.which(command[0], path=env.get("PATH")):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        self.nursery.start_soon((process := PuppetProcess(command, env)).run)
        await trio.lowlevel.checkpoint()
        return process

    @contextmanager
    def _installed(self):
        now, wall, monotonic = self.clock.current_time, time.time(), time.monotonic()
        replacements = [
            (time, "time", lambda: wall + now()),
            (time, "monotonic", lambda: monotonic + now()),
            (httpx2.AsyncHTTPTransport, "handle_async_request", staticmethod(self.network.request)),
            (trio, "open_tcp_stream", self.network.connect),
            (trio.socket, "getaddrinfo", self.network.look_up),
            (trio.lowlevel, "open_process", self._open_process),
            (os, "killpg", signal_group),
            (trio, "open_signal_receiver", lambda *_: nullcontext(CURRENT.get().process.signals)),
            (trio.to_thread, "run_sync", _run_inline),
            (logging.root, "handlers", []),
            *((owner, name, _forbidden(getattr(owner, name))) for owner, name in _REAL),
        ]
        with ExitStack() as stack:
            stack.callback(structlog.configure, **structlog.get_config())
            stack.enter_context(patch.dict(os.environ))
            stack.enter_context(redirect_stderr(Stderr()))
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            yield


def _unwrapped(failure):
    """Take a lone exception out of its nurseries' groups, so that pytest can show where it came from."""
    while isinstance(failure, ExceptionGroup) and len(failure.exceptions) == 1:
        [failure] = failure.exceptions
    return failure


async def _run_inline(function, *args, **_):
    """The mock clock would jump while a thread worked."""
    await trio.lowlevel.checkpoint()
    return function(*args)


def _forbidden(real):
    """Threads that earlier tests left behind may still use the real thing."""
    tester = threading.current_thread()

    def refuse(*args, **options):
        if threading.current_thread() is tester:
            raise AssertionError(f"a test that needs {real.__qualname__} belongs in tests/system")
        return real(*args, **options)

    return refuse


class _Watchdog(trio.abc.Instrument):
    """Ends a test whose tasks never all wait, since the clock then stands still and no deadline comes."""

    def __init__(self, clock, max_steps):
        self.scope = trio.CancelScope()
        self._clock, self._max_steps = clock, max_steps
        self._instant, self._steps = None, 0

    def before_task_step(self, task):
        now = self._clock.current_time()
        self._instant, self._steps = now, self._steps + 1 if now == self._instant else 0
        if self._steps == self._max_steps:
            self.scope.cancel()
