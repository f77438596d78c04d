"""Runs `mcp-bridge stdio` as a task of the test's own event loop, and is the client that launched it."""

import contextvars
import io
import json
import os
from contextlib import asynccontextmanager
from unittest.mock import patch

import trio
from trio.lowlevel import FdStream

from tests.support.memory import wiring
from tests.support.memory.current import CURRENT
from tests.support.memory.daemon import MemoryProcess
from tests.support.observe import events_in


class LaunchedBridge:
    def __init__(self, stdin, stdout):
        self.process, self.stderr = MemoryProcess(), io.StringIO()
        self._stdin, self._stdout, self._unread = stdin, stdout, b""

    async def send(self, *messages):
        """Write the messages in one piece. Bytes go as they are."""
        lines = (each if isinstance(each, bytes) else json.dumps(each).encode() for each in messages)
        await self._stdin.send_all(b"".join(line + b"\n" for line in lines))

    async def receive(self):
        while b"\n" not in self._unread:
            chunk = await self._stdout.receive_some()
            assert chunk, "the bridge has closed its output"
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return json.loads(line)

    def events(self, *names):
        return events_in(self.stderr.getvalue(), names)


@asynccontextmanager
async def launch(machine, *args, env=None):
    """Yield a bridge that runs with these arguments. It must stop cleanly when its input ends."""
    (their_input, our_output), (our_input, their_output) = os.pipe(), os.pipe()
    async with FdStream(our_output) as stdin, FdStream(our_input) as stdout, trio.open_nursery() as nursery:
        bridge, context = LaunchedBridge(stdin, stdout), contextvars.copy_context()
        machine.set_environment(env or {})
        context.run(CURRENT.set, bridge)
        with patch.object(os, "dup", {0: their_input, 1: their_output}.get):
            serve = context.run(wiring.prepare, ["stdio", *map(str, args)])
        assert serve, bridge.stderr.getvalue()
        context.run(nursery.start_soon, serve)
        yield bridge
        await stdin.aclose()
    assert "Traceback" not in bridge.stderr.getvalue(), bridge.stderr.getvalue()
