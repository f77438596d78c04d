"""The stdio transport: a child process in a process group of its own."""

import errno
import fcntl
import os
import shutil
import signal
import subprocess
import termios
from collections import deque
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import cast

import trio

from bridge.core import limits, net
from bridge.core.concurrency import Wakeup
from bridge.core.interface import Caller
from bridge.core.settings import ServerSettings
from bridge.protocol import jsonrpc
from bridge.protocol.framing import EDGE, LineReader, Oversized
from bridge.protocol.jsonrpc import Message, Request
from bridge.upstream.child_environment import advice_on_variables, environment
from bridge.upstream.server_log import LINE_BYTES
from bridge.upstream.transports.base import Receiver, Transport, TransportContext, ends_work, has_room
from bridge.upstream.transports.inflow import Inflow, Pace, pieces

_GRACE = 2  # seconds after closing stdin, and again after SIGTERM, as the official clients give
_LINES_PER_SECOND = 5000  # on each pipe: several times what calls can cause
_STDERR_BYTES = 4 * LINE_BYTES  # more than is shown, so that secrets are redacted before the text is cut


def _is_cut_short(last: bytes | Oversized) -> bool:
    """Whether the server died while it wrote this message. Its death is then the error to report."""
    if isinstance(last, Oversized):
        return False
    return jsonrpc.identify(last[:EDGE], last[-EDGE:]) is not None and not jsonrpc.from_server(last)


def _holds_bytes(pipe: object) -> bool:
    """Whether a pipe has bytes that its reader has not read. One that has been closed has none."""
    descriptor = cast(trio.lowlevel.FdStream, pipe).fileno()
    return descriptor >= 0 and any(fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)))


class StdioTransport(Transport):
    """Starts a child process, and exchanges lines of JSON with it."""

    name = "stdio"
    runs_server = True
    may_stay_silent = True

    _process: trio.Process
    _receiver: Receiver

    def __init__(self, context: TransportContext, caller: Caller) -> None:
        super().__init__(context, caller)
        self._reaper = context.reaper
        self._server_log = context.server_log
        self._backlog: deque[memoryview] = deque()
        self._backlog_bytes = 0
        self._backlog_room = self._account.request()
        self._stdout = Inflow(
            self._account, Pace(_LINES_PER_SECOND), lambda seconds: self._receiver.held_back(seconds, None)
        )
        self._stderr_pace = Pace(_LINES_PER_SECOND)
        self._unanswered = False  # nothing has been read since the last write
        self._is_midway = False  # some of what has been read from stdout has not been passed on
        self._has_spoken = False  # the server has sent a message
        self._is_stopping = self._takes_no_input = False
        self._group_has_ended = False
        self._backlogged = Wakeup()
        self._stderr_tail = b""
        self._stdout_ended = trio.Event()
        self._stderr_ended = trio.Event()

    @classmethod
    def why_unusable(cls, settings: ServerSettings) -> str | None:
        assert settings.command
        if settings.cwd and not os.path.isdir(settings.cwd):  # noqa: PTH112 (which never raises)
            return f"The working directory {settings.cwd!r} does not exist, or cannot be reached."
        if "/" in settings.command:
            file = Path(settings.cwd or "", settings.command).absolute()
            where = "" if str(file) == settings.command else f" at {str(file)!r}"
            hint = " Write ${HOME} for ~." if settings.command.startswith("~") else ""
            why = f"The command {settings.command!r} is not an executable file{where}.{hint}"
            return None if shutil.which(file) else why
        path = environment(settings).get("PATH", os.defpath)
        if shutil.which(settings.command, path=path) is None:
            hint = " Put its arguments in args." if " " in settings.command else ""
            return f"The command {settings.command!r} was not found on the PATH {path!r}.{hint}"
        return None

    async def run(self, receiver: Receiver, *, task_status: trio.TaskStatus[None]) -> None:
        self._receiver = receiver
        with trio.CancelScope(shield=True):
            await self._launch()
        self.pid = self._process.pid
        self._reaper.watch(self.pid)
        pipes = trio.CancelScope(shield=True)  # drained to the end, or the child could block as it exits
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._serve_pipes, pipes)
            try:
                task_status.started()
                if await self._process.wait() == 0 and not self._has_spoken:
                    await self._outlive_launcher()
                self._hurry()
                # A grandchild may hold the pipe open, so its end is not waited for long.
                with trio.move_on_after(0.2):
                    await self._stdout_ended.wait()
                await self._report_end()
            finally:
                with trio.CancelScope(shield=True):
                    await self._stop()
                pipes.cancel()

    def _hurry(self) -> None:
        self._stdout.hurry()
        self._stderr_pace.is_limited = False

    async def _outlive_launcher(self) -> None:
        """Go on while stdout is open, since a launcher such as `setsid` exits and leaves it to the server."""
        if not self._signal_group(0):
            self._group_has_ended = True  # so its number may be given to another, which must not be signalled
            self._reaper.release(self._process.pid)
        await self._stdout_ended.wait()

    async def _launch(self) -> None:
        settings = self._settings
        assert settings.command
        try:
            self._process = await self._open([settings.command, *settings.args])
        except OSError as cause:
            failed = f"The command {settings.command!r} failed: {cause.strerror}."
            text = self.why_unusable(settings) or failed
            raise settings.error("start_failed", text, may_have_run=False) from None

    async def _open(self, command: list[str]) -> trio.Process:
        open_process = partial(
            trio.lowlevel.open_process,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment(self._settings, self.caller.name),
            cwd=self._settings.cwd,
            start_new_session=True,
        )
        try:
            return await open_process(command)
        except OSError as cause:
            if cause.errno != errno.ENOEXEC:
                raise
        # A script with no `#!` line is the shell's, as execvp(3) has it, and so for clients on Node.js.
        return await open_process(["/bin/sh", "-c", 'exec "$0" "$@"', *command])

    async def _serve_pipes(self, scope: trio.CancelScope) -> None:
        process = self._process
        assert process.stdin and process.stdout and process.stderr
        with scope:
            async with process.stdin, process.stdout, process.stderr, trio.open_nursery() as nursery:
                nursery.start_soon(self._read_stdout, process.stdout)
                nursery.start_soon(self._read_stderr, process.stderr)
                nursery.start_soon(self._write_backlog, process.stdin)

    async def _read_stdout(self, stream: trio.abc.ReceiveStream) -> None:
        assert isinstance(stream, trio.lowlevel.FdStream)
        lines = LineReader(self._settings.max_message_bytes)
        with self._stdout as inflow:
            while chunk := await net.read(stream.fileno()):
                lines.limit = self._settings.max_message_bytes  # a reload may have changed it
                self._unanswered, self._is_midway = False, True
                for piece, count in pieces(chunk):
                    self._take_lines(lines.feed(piece))
                    await inflow.wait(count, lines.held)
                self._is_midway = not chunk.endswith(b"\n")
            self._take_lines([last for last in lines.feed(b"\n") if not _is_cut_short(last)])
        self._stdout_ended.set()
        await self._report_end()

    def _take_lines(self, lines: list[bytes | Oversized]) -> None:
        for line in lines:
            if isinstance(line, Oversized):
                if not self._receiver.receive(line):
                    self._server_log.log("skipped a line over max_message_bytes", b"")
            elif line and not line.isspace():
                if self._receiver.receive(line):
                    self._has_spoken = True
                else:
                    self._server_log.log_stray(line)

    async def _read_stderr(self, stream: trio.abc.ReceiveStream) -> None:
        lines = LineReader(_STDERR_BYTES)
        ended = False
        while not ended:
            chunk = bytes(await stream.receive_some(net.READ_BYTES))
            ended = not chunk
            self._stderr_tail = (self._stderr_tail + chunk)[-_STDERR_BYTES:]
            await self._log_stderr(lines, chunk or b"\n")
        self._stderr_ended.set()

    async def _log_stderr(self, lines: LineReader, chunk: bytes) -> None:
        read = 0
        for piece, count in pieces(chunk):
            if self.stderr_filter is None and self._server_log.is_full:
                # None of the rest would be logged, so a talkative server need not wait for each line.
                self._server_log.drop(chunk.count(b"\n", read))
                lines.skip(chunk[read:])
                await self._stderr_pace.take_turn()
                return
            read += len(piece)
            for line in lines.feed(piece):
                text = b"[a line of over %d bytes]" % _STDERR_BYTES if isinstance(line, Oversized) else line
                if text.strip() and self._is_worth_logging(text):
                    self._server_log.log("stderr", text, pid=self._process.pid)
            await self._stderr_pace.take(count)

    def _is_worth_logging(self, line: bytes) -> bool:
        return self.stderr_filter is None or self.stderr_filter(line.decode(errors="replace").rstrip())

    async def _report_end(self) -> None:
        with trio.move_on_after(0.2):
            await self._process.wait()
            await self._stderr_ended.wait()
        status = self._process.returncode
        if status is None:
            how = "closed its output"
        else:
            how = f"exited with status {status}" if status >= 0 else f"was killed by signal {-status}"
        if status and status > 0:
            self._advise_on_variables()
        self._receiver.close(self._settings.error("server_exited", f"The server {how}.", may_have_run=True))

    def _advise_on_variables(self) -> None:
        """A missing key is the commonest reason why a server that runs in a shell exits here as it starts."""
        may_be_the_probe = self.stderr_filter is not None and self._settings.finds_era
        if self._has_spoken or self._is_stopping or may_be_the_probe:
            return
        if advice := advice_on_variables(self._settings, self.stderr_tail()):
            self._server_log.advise_once("the server may lack a variable", advice)

    def send(self, message: Message, about: int | None, headers: Mapping[str, str]) -> None:
        limit = max(limits.UNSENT_TO_SERVER_BYTES, 2 * self._settings.max_message_bytes)
        if not has_room(message, self._backlog_bytes, limit, self._account.memory):
            cause = self._settings.error("busy", "The server is not reading its input.", may_have_run=False)
            if isinstance(message, Request) and about is not None:
                self._receiver.fail(about, cause)
            elif ends_work(message):
                self._receiver.close(cause.as_maybe_run())
            return
        line, stdin = jsonrpc.dump(message) + b"\n", cast(trio.lowlevel.FdStream, self._process.stdin)
        # While the server is busy, lines wait a turn of the event loop and go in one write.
        is_busy = self._backlog or self._unanswered
        data = memoryview(line) if is_busy else net.write_at_once(stdin.fileno(), line)
        self._unanswered = True
        if data:
            self._backlog.append(data)
            self._count_backlog(len(data))
            self._backlogged.wake()

    def _count_backlog(self, change: int) -> None:
        self._backlog_bytes += change
        if not self._takes_no_input:
            self._backlog_room.set(self._backlog_bytes)

    async def _write_backlog(self, stream: trio.abc.SendStream) -> None:
        try:
            while True:
                await self._backlogged.wait()
                while self._backlog:
                    await self._write_some(stream)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            await self._report_end()
        finally:
            self._takes_no_input = True
            self._backlog.clear()
            self._backlog_room.release()

    async def _write_some(self, stream: trio.abc.SendStream) -> None:
        """Write one large line, or several small ones. They stay in the backlog, so none is overtaken."""
        if len(self._backlog[0]) < net.READ_BYTES:
            gathered = bytearray()
            while self._backlog and max(len(gathered), len(self._backlog[0])) < net.READ_BYTES:
                gathered += self._backlog.popleft()
            self._backlog.appendleft(memoryview(gathered))
        await stream.send_all(self._backlog[0])
        self._count_backlog(-len(self._backlog.popleft()))

    def has_read_all(self) -> bool:
        return not _holds_bytes(self._process.stdin)

    def has_unread(self) -> bool:
        return self._is_midway or _holds_bytes(self._process.stdout)

    def stderr_tail(self) -> str:
        return self._settings.redact(self._stderr_tail.decode(errors="replace"))[-LINE_BYTES:].strip()

    async def _stop(self) -> None:
        assert self._process.stdin
        self._is_stopping = True
        self._hurry()
        with trio.move_on_after(0.2):
            while self._backlog and self._process.returncode is None:  # noqa: ASYNC110 (last cancels and answers)
                await trio.sleep(0.005)
        await self._process.stdin.aclose()
        with trio.move_on_after(_GRACE):
            await self._process.wait()
        # Launchers such as npx leave the real server behind, so the group is signalled either way.
        self._signal_group(signal.SIGTERM)
        with trio.move_on_after(_GRACE):
            await self._process.wait()
            while self._signal_group(0):  # noqa: ASYNC110 (a process group cannot be waited for)
                await trio.sleep(0.02)
        self._signal_group(signal.SIGKILL)
        await self._process.wait()
        if not self._group_has_ended:
            self._reaper.release(self._process.pid)

    def _signal_group(self, number: int) -> bool:
        if self._group_has_ended:
            return False
        try:
            os.killpg(self._process.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True
