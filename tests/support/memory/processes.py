"""Puppets that look to the bridge like child processes.

Each is a group of Trio tasks behind three real pipes, so the bridge's own stdio transport runs unchanged.
The kernel makes a pipe readable as soon as it is written, so the mock clock never jumps past a message.
"""

import itertools
import json
import os
import signal
from contextlib import closing, suppress

import trio
from trio.lowlevel import FdStream

from tests.support import puppet
from tests.support.memory.runtime import TrioCondition, TrioRuntime
from tests.support.puppet.sessions import process_session

_PIDS = itertools.count(10_000_000)  # above any real one, so that none can be mistaken for a real process
_START_UP = 0.02  # seconds; as with a real process, requests made together all find it starting
RUNNING = {}  # by pid


class _Output:
    """A pipe that a script writes to without waiting. `reader` is the bridge's end."""

    def __init__(self):
        self.reader, self._writer = map(FdStream, os.pipe())
        self._pending, self._changed, self._ended = [], TrioCondition(), False

    def write(self, data):
        if not self._ended:
            self._pending.append(data)
            self._changed.notify()

    def end(self):
        self._ended = True
        self._changed.notify()

    async def pump(self):
        with closing(self._writer), suppress(trio.BrokenResourceError):
            while self._pending or not self._ended:
                await self._changed.until(lambda: self._pending or self._ended)
                data, self._pending = b"".join(self._pending), []
                await self._writer.send_all(data)


class PuppetProcess(TrioRuntime):
    """What the bridge uses of `trio.Process`, and the runtime of the puppet inside."""

    def __init__(self, command, env):
        *program, self._home, options = command
        assert program[-1:] == list(puppet.__path__), f"only a puppet can run in memory, not {command}"
        self._options, self.environ = json.loads(options), env
        self.pid, self.returncode = next(_PIDS), None
        self._input, self.stdin = map(FdStream, os.pipe())
        self._stdout, self._stderr = _Output(), _Output()
        self.stdout, self.stderr = self._stdout.reader, self._stderr.reader
        self._life, self._scripts = trio.CancelScope(), trio.CancelScope()
        self._status, self._ended = None, trio.Event()
        RUNNING[self.pid] = self

    async def run(self):
        try:
            with self._life:
                async with self._input, trio.open_nursery() as pumps:
                    pumps.start_soon(self._stdout.pump)
                    pumps.start_soon(self._stderr.pump)
                    with self._scripts:
                        async with trio.open_nursery() as self.nursery:
                            await self._serve()
        finally:
            self.returncode = self._status
            del RUNNING[self.pid]
            self._ended.set()

    async def _serve(self):
        await trio.sleep(_START_UP)
        session = process_session(self, self._home, self._options, self.pid, self._stdout.write)
        await session.play(self._options.get("at_start", []))
        partial = []
        async for chunk in self._input:
            *lines, rest = chunk.split(b"\n")
            for line in lines:
                session.receive(b"".join([*partial, line, b"\n"]).decode())
                partial = []
            partial.append(rest)
        if self._options.get("stubborn"):
            await trio.sleep_forever()
        await trio.lowlevel.checkpoint()
        self.exit(0)

    async def wait(self):
        await self._ended.wait()
        return self.returncode

    def send_signal(self, number):
        if number == signal.SIGKILL:
            self.exit(-number)
            self._life.cancel()
        elif number == signal.SIGTERM and not self._options.get("stubborn"):
            self.exit(0)

    def exit(self, status):
        """Stop every script. The process ends once what it has written is in its pipes."""
        if self._status is None:
            self._status = status
        self._scripts.cancel()
        self._stdout.end()
        self._stderr.end()

    def write_stderr(self, text):
        self._stderr.write(text.encode())


def signal_group(pid, number):
    """Stands in for `os.killpg`."""
    if pid not in RUNNING:
        raise ProcessLookupError
    RUNNING[pid].send_signal(number)
