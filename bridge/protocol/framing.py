"""Splitting a byte stream into messages, in bounded memory: lines for stdio, events for SSE."""

import re

from msgspec import Struct

EDGE = 256  # bytes kept from each end of a message that is too large
KEEP_ALIVE = b": keep-alive\n\n"
KEEP_ALIVE_INTERVAL = 15  # seconds of silence on a stream, after which a keep-alive is sent

_FIELD = re.compile(rb"([^:]*):? ?")
_MAX_FIELD = 4096  # bytes, for every field of an event but `data`


class Oversized(Struct, frozen=True):
    """The first and last bytes of a message that is over the size limit. Its id is usually among them."""

    head: bytes
    tail: bytes


class Accumulator:
    """Collects the pieces of one message. Once they pass the limit, it keeps only the two ends."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # which may change while a message arrives
        self._kept = bytearray()  # a list would take fifty times the size of pieces of one byte
        self._head = b""
        self.size = 0

    def add(self, piece: bytes) -> None:
        self._kept += piece
        self.size += len(piece)
        if self.size > self.limit and self.size >= EDGE:
            self._head = self._head or bytes(self._kept[:EDGE])
            self._kept = self._kept[-EDGE:]

    @property
    def held(self) -> int:
        """The bytes that it keeps, about."""
        return 0 if self._head else self.size

    def take(self) -> bytes | Oversized:
        kept, head = bytes(self._kept), self._head
        fits = not head and self.size <= self.limit
        self._kept, self._head, self.size = bytearray(), b"", 0
        return kept if fits else Oversized(head or kept, kept)


class LineReader:
    """Splits chunks of bytes into lines of at most `limit` bytes."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._line = Accumulator(limit)

    @property
    def held(self) -> int:
        """The bytes of a line that has not ended yet."""
        return self._line.held

    def feed(self, chunk: bytes) -> list[bytes | Oversized]:
        self._line.limit = self.limit
        *ends, rest = chunk.split(b"\n")
        lines: list[bytes | Oversized] = []
        for end in ends:
            if self._line.size or len(end) > self.limit:
                self._line.add(end)
                lines.append(self._line.take())
            else:
                lines.append(end)
        if rest:
            self._line.add(rest)
        return lines

    def skip(self, chunk: bytes) -> None:
        """Like `feed`, but discard the lines, which takes no time for each."""
        if (end := chunk.rfind(b"\n")) >= 0:
            self._line.take()
        self._line.add(chunk[end + 1 :])


class Event(Struct, frozen=True):
    """One server-sent event."""

    name: bytes
    data: bytes | Oversized


class EventReader:
    """Parses the event stream format of the HTML standard. `last_id` and `retry` serve to resume a stream."""

    def __init__(self, limit: int, last_id: bytes = b"", retry: float | None = None) -> None:
        self.last_id = self._id = last_id
        self.retry = retry
        self.limit = limit
        self._data = Accumulator(limit)
        self._has_data = False
        self._name = b""
        self._line = b""  # the start of the current line
        self._in_data = False  # the rest of the current line goes straight to `_data`
        self._after_cr = False
        self._first_line = True

    @property
    def held(self) -> int:
        """The bytes of an event that has not ended yet."""
        return self._data.held

    def resumed(self) -> "EventReader":
        """A reader for the stream's next connection."""
        return EventReader(self.limit, self.last_id, self.retry)

    def feed(self, chunk: bytes) -> list[Event]:
        if not chunk:
            return []
        self._data.limit = self.limit
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        events = []
        for line in chunk.splitlines(keepends=True):
            text = line.rstrip(b"\r\n")
            if self._in_data:
                self._data.add(text)
            else:
                self._line += text
                if len(self._line) > _MAX_FIELD:
                    self._spill()
            if len(text) < len(line) and (event := self._end_line()):
                events.append(event)
        return events

    def _split(self) -> tuple[bytes, bytes]:
        line = self._line.removeprefix(b"\xef\xbb\xbf") if self._first_line else self._line
        field = _FIELD.match(line)
        assert field
        return field[1], line[field.end() :]

    def _spill(self) -> None:
        """Empty a line that has grown long: `data` goes to the accumulator, and other fields are dropped."""
        name, value = self._split()
        if name == b"data":
            self._add_data(value)
            self._in_data = True
        self._line = b":"

    def _add_data(self, value: bytes) -> None:
        if self._has_data:
            self._data.add(b"\n")
        self._data.add(value)
        self._has_data = True

    def _end_line(self) -> Event | None:
        blank = not self._line
        name, value = self._split()
        self._line, self._in_data, self._first_line = b"", False, False
        if blank:
            event = Event(self._name or b"message", self._data.take()) if self._has_data else None
            self.last_id, self._name, self._has_data = self._id, b"", False
            return event
        if name == b"data":
            self._add_data(value)
        elif name == b"event":
            self._name = value
        elif name == b"id" and b"\0" not in value:
            self._id = value
        elif name == b"retry" and value.isdigit():
            self.retry = float(value) / 1000
        return None


def event_parts(line: bytes, id: bytes = b"", name: bytes = b"message") -> tuple[bytes, bytes, bytes]:
    """One server-sent event whose data is `line`, which is not copied."""
    return b"%sevent: %s\ndata: " % (b"id: %s\n" % id if id else b"", name), line, b"\n\n"


def event(line: bytes, id: bytes = b"", name: bytes = b"message") -> bytes:
    return b"".join(event_parts(line, id, name))
