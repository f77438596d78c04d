"""The old process's side of the handover: it starts a successor, and kills one that fails."""

import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import trio

from bridge.core.json_lines import Disconnected, JsonLines
from bridge.upgrade.formats import VARIABLE, Commit, HandoverOffer, Progress
from bridge.upgrade.link import stream_of

_START_TIMEOUT = 60  # seconds
_COMMIT_TIMEOUT = 10  # meanwhile, connections wait
_LAST_WORDS = 1  # for a successor that has failed to end by itself
# systemd addresses these to one process id.
_OWN_VARIABLES = ("LISTEN_PID", "LISTEN_FDS", "LISTEN_FDNAMES", "LISTEN_PIDFDID", "WATCHDOG_PID")


class UpgradeRefused(Exception):
    """The upgrade did not happen, and nothing has changed. The message says why."""


def installed_command() -> list[str]:
    """The command that started this process.

    A script is run again by its path and not by this interpreter, since it may now lead to another
    environment.
    """
    script = Path(sys.argv[0])
    if script.name == "mcp-bridge" and script.is_file() and os.access(script, os.X_OK):
        return [str(script.absolute()), *sys.argv[1:]]
    return [sys.executable, *sys.orig_argv[1:]]


class Successor:
    """A process that is on its way to becoming the main one."""

    def __init__(self, process: trio.Process, lines: JsonLines) -> None:
        self.pid = process.pid  # until it says otherwise, as it does if it forks
        self.release = ""
        self.need_restart: list[str] = []
        self.has_taken_over = False
        self._process = process
        self._lines = lines

    async def get_ready(self, offer: HandoverOffer) -> None:
        await self._exchange(offer, 2, _START_TIMEOUT, "was ready")

    async def take_over(self, commit: Commit) -> None:
        with trio.CancelScope(shield=True):
            await self._exchange(commit, 1, _COMMIT_TIMEOUT, "had taken over")
        self.has_taken_over = True

    async def _exchange(self, message: object, steps: int, seconds: float, goal: str) -> None:
        """Send a message, and wait for the successor to take some steps. Raises `UpgradeRefused`."""
        try:
            with trio.fail_after(seconds):
                await self._lines.send(message)
                for _ in range(steps):
                    progress = await self._lines.receive(Progress)
                    self.pid, self.release, self.need_restart = (
                        progress.pid,
                        progress.release,
                        progress.need_restart,
                    )
                    if progress.refusal:
                        raise UpgradeRefused(progress.refusal)
        except trio.TooSlowError:
            await self.kill()
            raise UpgradeRefused(
                f"The new process was stopped, since {seconds} s passed before it {goal}."
            ) from None
        except Disconnected:
            with trio.move_on_after(_LAST_WORDS):
                await self._process.wait()
            raise UpgradeRefused(f"The new process {self._fate} before it {goal}. See the log.") from None

    @property
    def _fate(self) -> str:
        status = self._process.returncode
        if status is None or self.pid != self._process.pid:
            return "ended"
        return f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"

    async def kill(self) -> None:
        """It has started no server yet, so it leaves nothing behind."""
        self._process.kill()
        with trio.move_on_after(_LAST_WORDS, shield=True), suppress(Disconnected):
            await self._process.wait()
            while True:
                # The socket closes with the process, whose id may then be another's.
                with trio.move_on_after(0.01):
                    self.pid = (await self._lines.receive(Progress)).pid
                    continue
                if self.pid != self._process.pid:
                    with suppress(ProcessLookupError):
                        os.kill(self.pid, signal.SIGKILL)


@asynccontextmanager
async def start_successor(descriptors: list[int], nursery: trio.Nursery) -> AsyncIterator[Successor]:
    """Start a process that inherits `descriptors`. Unless it has taken over by the end, it is killed."""
    ours, theirs = socket.socketpair()
    environment = {key: value for key, value in os.environ.items() if key not in _OWN_VARIABLES}
    environment[VARIABLE], command = str(theirs.fileno()), installed_command()
    with JsonLines(stream_of(ours)) as lines:
        try:
            with theirs:
                inherited = [theirs.fileno(), *descriptors]
                process = await trio.lowlevel.open_process(command, env=environment, pass_fds=inherited)
        except OSError as cause:
            raise UpgradeRefused(f"Cannot run {command[0]}: {cause.strerror}.") from None
        nursery.start_soon(process.wait)
        successor = Successor(process, lines)
        try:
            yield successor
        finally:
            if not successor.has_taken_over:
                await successor.kill()
