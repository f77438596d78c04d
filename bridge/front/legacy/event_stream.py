"""Messages for a legacy client, numbered and kept so that a broken connection can be resumed."""

import itertools
from collections import deque
from collections.abc import Awaitable, Callable

import trio

from bridge.core import limits
from bridge.core.concurrency import Wakeup
from bridge.core.memory import Account, Reservation
from bridge.protocol import jsonrpc
from bridge.protocol.framing import KEEP_ALIVE_INTERVAL
from bridge.protocol.jsonrpc import HttpResponse, Message, Notification, Response

# A function that sends lines to the client, given the number of the first. No lines means a keep-alive.
Write = Callable[[int, list[bytes]], Awaitable[None]]


class EventStream:
    """A numbered queue of encoded messages, with at most one reader at a time."""

    def __init__(self, account: Account, name: str = "", owed: int | None = None) -> None:
        """The stream finishes after `owed` responses. If that is None, it lasts until it is closed."""
        self.name = name
        self.owed = owed
        self.size = 0
        self.responses_only = True  # nothing but responses has been put on it so far
        # The server's HTTP challenge, if the latest response has one.
        self.challenge: HttpResponse | None = None
        self.takes_messages = True  # it may carry requests and notifications, as well as responses
        self.on_finished: Callable[[], None] | None = None
        self._lines: deque[bytes] = deque()
        self._last = 0  # the number of the newest line
        self._sent = 0
        self._unsent_size = 0
        self._unsent_room = account.response()  # while it is being delivered
        self._account = account
        self._gathered: list[Reservation] = []  # for responses that wait for the rest of their batch
        self._deliveries = 0
        self._reader: Wakeup | None = None
        self._writers = trio.lowlevel.ParkingLot()

    @property
    def attached(self) -> bool:
        return self._reader is not None

    @property
    def finished(self) -> bool:
        return self.owed == 0

    @property
    def lines(self) -> list[bytes]:
        return list(self._lines)

    def put(self, message: Message) -> None:
        self.responses_only &= isinstance(message, Response)
        self.add(jsonrpc.dump(message), droppable=isinstance(message, Notification))
        if isinstance(message, Response) and self.owed:
            self.owed -= 1
            self.challenge = message.reply.challenge
            if self.finished:
                self._release_gathered()
                if self.on_finished:
                    self.on_finished()

    def make_room_for(self, size: int) -> bool:
        """Whether a response of `size` bytes may be put here. Only a batch that is sent whole can lack room.

        Back-pressure cannot help such a batch, since its client gets nothing until all of it has come.
        """
        if size <= limits.SMALL_MESSAGE_BYTES or self._deliveries or (self.owed or 0) <= 1:
            return True
        if self.takes_messages and self.attached:
            self.responses_only = False  # so that the responses go out one by one, as events
            return True
        self._gathered.append(self._account.parked())
        return self._gathered[-1].take(size)

    def _release_gathered(self) -> None:
        while self._gathered:
            self._gathered.pop().release()

    def add(self, line: bytes, droppable: bool) -> None:
        """Queue an encoded message. One that is `droppable` is dropped if the client is far behind."""
        if droppable and not self._takes_notification(len(line)):
            return
        self._lines.append(line)
        self._last += 1
        self.size += len(line)
        self._unsent_size += len(line)
        self._count_unsent()
        if self._reader:
            self._reader.wake()

    def _takes_notification(self, size: int) -> bool:
        if not self.attached:
            return self._unsent_size + size <= limits.REPLAY_BYTES
        if self._unsent_size > limits.UNREAD_NOTIFICATION_BYTES:
            return False
        return not self._deliveries or self._unsent_room.take(self._unsent_size + size)

    def _count_unsent(self) -> None:
        self._unsent_room.set(self._unsent_size if self._deliveries else 0)

    async def wait_for_room(self) -> None:
        while self._unsent_size > limits.UNREAD_NOTIFICATION_BYTES:
            await self._writers.park()

    def close(self) -> None:
        self.owed = 0
        if self._reader:
            self._reader.wake()

    async def decide_form(self) -> bool:
        """Wait until it is known whether the responses can go out as plain JSON, and return that."""
        self._reader = wakeup = Wakeup()
        try:
            with trio.move_on_after(KEEP_ALIVE_INTERVAL if self.takes_messages else float("inf")):
                while self.responses_only and not self.finished:
                    await wakeup.wait()
        finally:
            self._reader = None
        return self.responses_only and self.finished

    def attach(self) -> Wakeup:
        """Become the stream's reader. Any earlier reader's `deliver` returns."""
        if self._reader:
            self._reader.wake()
        self._reader = Wakeup()
        return self._reader

    def detach(self, reader: Wakeup) -> None:
        if self._reader is reader:
            self._reader = None

    def position(self, after: int | None) -> int:
        """Where a reader starts: after the line that it names, or else after all that was sent."""
        oldest = self._last - len(self._lines)
        return self._sent if after is None else min(max(after, oldest), self._sent)

    async def deliver(self, reader: Wakeup, write: Write, position: int) -> None:
        """Write the lines after `position`, until the stream finishes or has another reader."""
        self._deliveries += 1
        try:
            while self._reader is reader:
                if position < self._last:
                    first, position = position + 1, self._last
                    await self._write_from(first, write)
                elif self.finished:
                    return
                else:
                    with trio.move_on_after(KEEP_ALIVE_INTERVAL) as quiet:
                        await reader.wait()
                    if quiet.cancelled_caught:
                        await write(position, [])
        finally:
            self._deliveries -= 1
            self._count_unsent()

    async def _write_from(self, first: int, write: Write) -> None:
        lines = list(itertools.islice(reversed(self._lines), self._last - first + 1))[::-1]
        self._sent, self._unsent_size = self._last, 0
        self._count_unsent()  # from here on, the writer counts them
        self._release_gathered()
        self._writers.unpark_all()
        self._trim(keep=1)  # the newest may be a result, however large
        await write(self._sent - len(lines) + 1, lines)
        if not self.finished:
            self._trim(keep=self._last - self._sent)

    def _trim(self, keep: int) -> None:
        while self.size > limits.REPLAY_BYTES and len(self._lines) > keep:
            self.size -= len(self._lines.popleft())
