"""How fast a server's output is read: no faster than there is memory for it, and never as a flood."""

import math
import re
from collections.abc import Callable, Iterator

import trio

from bridge.core import net
from bridge.core.memory import Account

_LINES_IN_A_TURN = 16  # after so many, other tasks get a turn of the event loop
_BURST = 4  # seconds' worth of lines that are read at full speed
_TURN_OF_LINES = re.compile(rb"(?:[^\r\n]*+[\r\n]){1,%d}|.+" % _LINES_IN_A_TURN, re.DOTALL)


class Pace:
    """Limits the lines that are read of one upstream session. Each takes the time of the whole process."""

    def __init__(self, lines_per_second: int) -> None:
        self.is_limited = True
        self._rate = lines_per_second
        self._paid_until = -math.inf
        self._in_this_turn = 0

    async def take(self, lines: int) -> None:
        self._in_this_turn += lines
        if self._in_this_turn >= _LINES_IN_A_TURN:
            now = trio.current_time()
            self._paid_until = max(self._paid_until, now - _BURST) + self._in_this_turn / self._rate
            self._in_this_turn = 0
            await trio.sleep(max(self._paid_until - now, 0) if self.is_limited else 0)

    async def take_turn(self) -> None:
        await self.take(_LINES_IN_A_TURN)


def pieces(chunk: bytes) -> Iterator[tuple[bytes, int]]:
    """Cut a chunk into pieces that each take little time, and give each with its count of lines."""
    for start in range(0, len(chunk), net.READ_BYTES):
        window = chunk[start : start + net.READ_BYTES]
        # Looking for a byte is many times as fast as counting it.
        lines = window.count(b"\n") if b"\n" in window else 0
        if b"\r" in window:
            lines = max(lines, window.count(b"\r"))
        if lines <= _LINES_IN_A_TURN:
            yield window, lines
        else:
            yield from ((found[0], _LINES_IN_A_TURN) for found in _TURN_OF_LINES.finditer(window))


class Inflow:
    """Holds back the reader of one pipe or response. Its `with` block keeps a partial message's room."""

    def __init__(self, account: Account, pace: Pace, on_waited: Callable[[float], None]) -> None:
        self._account = account
        self._room = account.response()
        self._pace = pace
        self._on_waited = on_waited
        self._waiting = trio.CancelScope()

    def __enter__(self) -> "Inflow":
        return self

    def __exit__(self, *_: object) -> None:
        self._room.hand_over()

    async def wait(self, lines: int, held: int) -> None:
        """Wait until more may be read, after `lines` lines and with `held` bytes of a partial message."""
        if held < self._room.size:  # that message has ended
            self._room.hand_over()
            self._room = self._account.response()
        if not self._pace.is_limited:
            self._room.set(held)
        elif not self._room.try_grow_to(held):
            with trio.CancelScope() as self._waiting:
                await self._room.grow_to(held, self._on_waited)
        await self._pace.take(lines)

    def hurry(self) -> None:
        """Stop holding the reader back, since little is left, and it would otherwise be lost."""
        self._pace.is_limited = False
        self._waiting.cancel()
