"""Notifications on their way to one client, which may be slow to read them."""

import math
from typing import Protocol

import trio

from bridge.core import limits
from bridge.core.concurrency import CoarseTimers, Wakeup
from bridge.core.memory import Account
from bridge.protocol import jsonrpc
from bridge.protocol.framing import KEEP_ALIVE_INTERVAL
from bridge.protocol.jsonrpc import Message


class Stream(Protocol):
    """Where the messages that precede a response go."""

    async def write(self, lines: list[bytes]) -> None:
        """Send encoded messages; with none, show that the request is still being served."""


class Outbox:
    """Queues the notifications of one request, so that whoever sends one never waits for the client."""

    def __init__(self, stream: Stream, timers: CoarseTimers, account: Account) -> None:
        self.account = account
        self._timers = timers
        self.overflowed = False
        self._stream = stream
        self._lines: list[bytes] = []
        self._size = 0
        self._room = account.response()  # for those lines
        self._response_room = account.response()
        self._wakeup = Wakeup()
        self._keep_alive_due = self._is_closed = False

    def put(self, message: Message) -> None:
        """Queue a message, or drop it if the client is too far behind."""
        if self._is_closed:
            return
        if self._size <= limits.UNREAD_NOTIFICATION_BYTES and self._room.take(
            self._size + len(line := jsonrpc.dump(message))
        ):
            self._lines.append(line)
            self._size += len(line)
        else:
            self.overflowed = True
        self._wakeup.wake()

    def announce_response(self, size: int) -> None:
        """The response is ready. It is held until the client has read the notifications before it."""
        self._response_room.set(size)
        self._wakeup.wake()

    def close(self) -> None:
        self._is_closed = True
        self._room.release()
        self._response_room.release()

    def wake(self) -> None:
        self._wakeup.wake()

    async def flush(self) -> None:
        if self._lines:
            await self._write()

    async def pump(self, deadline: float = math.inf) -> None:
        """Wait for a message, a `wake` or the deadline, and write whatever is due."""
        self._timers.set(self._call_for_keep_alive, KEEP_ALIVE_INTERVAL)
        try:
            if deadline == math.inf:
                await self._wakeup.wait()
            else:
                with trio.move_on_at(deadline):
                    await self._wakeup.wait()
        finally:
            self._timers.clear(self._call_for_keep_alive)
        if self._lines or self._keep_alive_due:
            await self._write()

    def _call_for_keep_alive(self) -> None:
        self._keep_alive_due = True
        self._wakeup.wake()

    async def _write(self) -> None:
        lines, self._lines, self._size, self._keep_alive_due = self._lines, [], 0, False
        self._room.set(0)  # the stream counts what it is writing
        await self._stream.write(lines)
