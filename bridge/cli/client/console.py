"""Lines to the person on stderr, and lines from them on stdin, be that a terminal, a pipe or a file."""

import os
import select
import sys
import termios
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from bridge.cli import terminal
from bridge.protocol.framing import LineReader, Oversized

_LINE_BYTES = 2**20
_HELD_LINES = 200
_LOOK_AGAIN = 1  # seconds, after which a thread that waits for input ends


class NoAnswer(Exception):
    """The person will not answer. `action` is what an elicitation's result says of that."""

    def __init__(self, action: str) -> None:
        super().__init__(action)
        self.action = action


class Console:
    """Holds one conversation at a time, and keeps other news from interrupting it."""

    def __init__(self) -> None:
        self.is_terminal = os.isatty(0)
        self._turn = trio.Lock()
        self._reader = LineReader(_LINE_BYTES)
        self._lines: deque[bytes | Oversized] = deque()
        self._held: deque[str] = deque(maxlen=_HELD_LINES)

    def say(self, text: str) -> None:
        terminal.progress(terminal.prose(text))

    def mention(self, text: str) -> None:
        """Say something now, or when the conversation is over."""
        (self._held.append if self._turn.locked() else self.say)(text)

    @asynccontextmanager
    async def conversation(self) -> AsyncIterator[None]:
        async with self._turn:
            try:
                yield
            except trio.Cancelled:
                self.say("\nNo answer is needed any more.")
                if self.is_terminal:  # half an answer must not go to the next question, or to the shell
                    with suppress(termios.error):
                        termios.tcflush(0, termios.TCIFLUSH)
                raise
            finally:
                while self._held:
                    self.say(self._held.popleft())

    async def ask(self, prompt: str) -> str:
        """The next line. Raises `NoAnswer` at `:decline`, at `:cancel` and at the end of the input."""
        print(terminal.plain(prompt), end=" ", file=sys.stderr, flush=True)
        line = await self._next_line()
        if not isinstance(line, bytes):
            why = "The input has ended" if line is None else f"That line is over {_LINE_BYTES:,} bytes"
            self.say(f"\n{why}, so the question is cancelled.")
            raise NoAnswer("cancel")
        if not self.is_terminal:
            self.say("")  # a terminal echoes the end of the line
        text = line.decode(errors="replace").removesuffix("\r")
        if text.strip() in (":decline", ":cancel"):
            raise NoAnswer(text.strip()[1:])
        return text

    def put_back(self, text: str) -> None:
        """Leave a line for the next question."""
        self._lines.appendleft(text.encode())

    async def _next_line(self) -> bytes | Oversized | None:
        while not self._lines:
            if not (chunk := await _read()):
                return self._reader.feed(b"\n")[0] or None  # the last line may lack its end
            self._lines += self._reader.feed(chunk)
            if not self._lines and not self._reader.held:  # it is too long, and may never end
                return Oversized(b"", b"")
        return self._lines.popleft()


async def _read() -> bytes:
    """Trio cannot wait on a file, so a thread waits. It reads nothing, so cancelling it loses no input."""

    def is_readable() -> bool:
        return bool(select.select([0], [], [], _LOOK_AGAIN)[0])

    try:
        while not await trio.to_thread.run_sync(is_readable, abandon_on_cancel=True):
            pass
        return os.read(0, 2**16)
    except OSError:
        return b""
