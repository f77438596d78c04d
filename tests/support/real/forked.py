"""Runs the command in a process forked from one that has imported it, which saves most of a test's time."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from subprocess import TimeoutExpired

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["bridge.cli.main", "tests.support.real.preloaded"])
_LOCK = threading.Lock()  # an exit status can be read only once, and starting a process reads them all


def can_fork(env):
    """The interpreter reads some variables only as it starts."""
    return not any(name.startswith(("PYTHON", "LC_", "LANG")) for name in env or ())


def _become_the_command(args, env, stdout, stderr):
    from bridge.__main__ import run

    os.environ.clear()
    os.environ.update(env)
    for number, path in enumerate([os.devnull, stdout, stderr]):
        if (opened := os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)) != number:
            os.dup2(opened, number)
            os.close(opened)
    sys.argv = ["mcp-bridge", *args]
    sys.orig_argv = [sys.executable, "-m", "bridge", *args]  # which an upgrade runs
    sys.exit(run())


class Forked:
    """What the tests use of `subprocess.Popen`. `stdout` and `stderr` are paths."""

    def __init__(self, args, env, stdout, stderr):
        self.returncode = None
        self._process = _CONTEXT.Process(target=_become_the_command, args=(args, env, stdout, stderr))
        with _LOCK:
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        with _LOCK:
            self.returncode = self._process.exitcode
        return self.returncode

    def wait(self, timeout=60):
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise TimeoutExpired("mcp-bridge", timeout)
            time.sleep(0.01)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
