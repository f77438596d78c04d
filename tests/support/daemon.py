"""Runs the real `mcp-bridge` command, and reads its log."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil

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
    command = [*COMMAND, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=os.environ | (env or {}))


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Daemon:
    """`mcp-bridge serve ARGS` on a free loopback port; `url` is its MCP endpoint."""

    def __init__(self, log_path, *args, env=None, listen="127.0.0.1:0", **popen):
        self._log_path = log_path
        with log_path.open("wb") as log:
            self.process = subprocess.Popen(
                [*COMMAND, "serve", *(["--listen", listen] if listen else []), *map(str, args)],
                stdin=subprocess.DEVNULL,
                stderr=log,
                env=os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {}),
                **popen,
            )
        wait_for(lambda: self.events("serving") or self.process.poll() is not None, "the start-up line")
        assert self.process.poll() is None, self.log
        self.url = self.events("serving")[0]["url"]

    @property
    def log(self):
        return self._log_path.read_text()

    def events(self, *names):
        lines = [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line["event"] in names]

    def stop(self):
        """At once, without a drain."""
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(30)
        finally:
            self.process.kill()
