"""Runs the real `mcp-bridge` command, and reads its log."""

import os
import signal
import subprocess
import sys
import time
from tempfile import NamedTemporaryFile

import psutil

from tests.support.memory.processes import RUNNING
from tests.support.observe import events_in
from tests.support.real.forked import Forked, can_fork

COMMAND = [sys.executable, "-m", "bridge"]


def wait_for(condition, what, seconds=30):
    """Poll until `condition()` is truthy, and return it."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def run(*args, env=None):
    """Run a command that ends by itself."""
    args, fork, env = list(map(str, args)), can_fork(env), os.environ | (env or {})
    if not fork:
        return subprocess.run([*COMMAND, *args], capture_output=True, text=True, timeout=60, env=env)
    with NamedTemporaryFile("r") as stdout, NamedTemporaryFile("r") as stderr:
        process = Forked(args, env, stdout.name, stderr.name)
        try:
            return subprocess.CompletedProcess(args, process.wait(), stdout.read(), stderr.read())
        finally:
            process.kill()


def alive(pid):
    """Say whether a process is running, be it a real one or a puppet in memory."""
    if pid in RUNNING:
        return True
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Daemon:
    """`mcp-bridge serve ARGS` on a free loopback port; `url` is its MCP endpoint."""

    def __init__(self, log_path, *args, env=None, listen="127.0.0.1:0", fork=False, command=COMMAND, **popen):
        self._log_path = log_path
        args = ["serve", *(["--listen", listen] if listen else []), *map(str, args)]
        fork = fork and can_fork(env) and not popen and command is COMMAND
        env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})
        with log_path.open("wb") as log:
            if fork:
                self.process = Forked(args, env, os.devnull, str(log_path))
            else:
                popen = {"stdin": subprocess.DEVNULL} | popen
                self.process = subprocess.Popen([*command, *args], stderr=log, env=env, **popen)
        wait_for(lambda: self.events("serving") or self.process.poll() is not None, "the start-up line")
        assert self.process.poll() is None, self.log
        self.url = self.events("serving")[0]["url"]
        self.admin = next((event["url"] for event in self.events("serving the admin pages")), None)

    @property
    def log(self):
        return self._log_path.read_text()

    def events(self, *names):
        return events_in(self.log, names)

    def stop(self):
        """At once, without a drain."""
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
