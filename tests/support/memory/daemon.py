"""Runs `mcp-bridge serve` as a task of the test's own event loop."""

import contextvars
import io
import math
import signal
import sys
from contextlib import ExitStack
from functools import partial

import trio

from tests.support.memory import wiring
from tests.support.memory.current import CURRENT
from tests.support.observe import events_in


class Stderr(io.TextIOBase):
    """Sends what a bridge writes to that bridge's log."""

    def __init__(self):
        self._real = sys.stderr

    def write(self, text):
        daemon = CURRENT.get(None)
        return (daemon.stderr if daemon else self._real).write(text)


class MemoryProcess:
    """What the tests use of `subprocess.Popen`, except that `wait` must be awaited."""

    def __init__(self):
        self.returncode = None
        self._sent, self.signals = trio.open_memory_channel(math.inf)
        self._ended = trio.Event()

    def poll(self):
        return self.returncode

    def send_signal(self, number):
        assert number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM), "this needs a real process"
        self._sent.send_nowait(number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    async def wait(self, timeout=60):
        with trio.fail_after(timeout):
            await self._ended.wait()
        return self.returncode

    def end(self, status):
        self.returncode = status
        self._ended.set()


class MemoryDaemon:
    """The counterpart of `Daemon`. It starts at the test's next `await`, and requests wait until it has."""

    def __init__(self, machine, *args, env=None, listen="127.0.0.1:0"):
        args = [*(["--listen", listen] if listen else []), *map(str, args)]
        if not {"--config", "--admin-listen"} & set(args):
            args = ["--admin-listen", "127.0.0.1:0", *args]  # so that a test can wait for a state
        self.process, self.stderr = MemoryProcess(), io.StringIO()
        self.at_exit = ExitStack()  # what the operating system would release
        self.ports, self.admin_ports = [], []
        self._network, self._has_started = machine.network, False
        machine.set_environment(env or {})
        context = contextvars.copy_context()
        context.run(CURRENT.set, self)
        serve = context.run(wiring.prepare, ["serve", *args])
        assert serve, self.stderr.getvalue()
        self._start_soon = partial(context.run, machine.nursery.start_soon)
        self._start_soon(self._run, serve)
        self._serve_command = wiring.command_handler(serve)
        self.url = f"http://127.0.0.1:{self.ports[0].number}/mcp"
        self.admin = f"http://127.0.0.1:{self.admin_ports[0].number}" if self.admin_ports else None

    def listen(self, address):
        host, _, number = address.rpartition(":")
        assert number.isdecimal(), f"a test that listens on {address} belongs in tests/system"
        port = self._network.listen(host.strip("[]") or "127.0.0.1", int(number))
        self.at_exit.callback(port.reset)
        return port

    def control(self):
        """A new connection, as to the control socket."""
        ours, theirs = map(trio.SocketStream, trio.socket.socketpair())
        self._start_soon(self._serve_command, theirs)
        return ours

    async def _run(self, serve):
        self._has_started = True
        with self.at_exit:
            await serve()
        self.process.end(0)

    @property
    def log(self):
        # An empty log would let a test pass that asserts the absence of an event.
        assert self._has_started, "the bridge has not run yet: await settle() before reading its log"
        return self.stderr.getvalue()

    def events(self, *names):
        return events_in(self.log, names)

    async def stop(self):
        """Stop at once, without a drain, and return the exit status."""
        self.process.send_signal(signal.SIGINT)
        return await self.process.wait(30)
