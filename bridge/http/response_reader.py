"""Parses one HTTP/1.1 response as its bytes arrive. It does no I/O.

httptools does the work, with the parser that Node.js uses. A head that it refuses gets a second chance with
h11, which the Python SDK uses. So the bridge can read any server that either official client can.
"""

import re
from collections import deque
from typing import NamedTuple

import h11
import httptools

from bridge.http.header_lines import Header, says_close

_MAX_HEAD = 100 * 1024  # bytes of a head, and of what may lie between two pieces of a body
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FRAMING = (b"content-length", b"transfer-encoding")


class BadResponse(Exception):
    """What has arrived is not HTTP, or the connection closed before the response was whole."""


class ResponseHead(NamedTuple):
    """A response's status, and its headers with their names in lower case."""

    status: int
    headers: list[Header]


class _Found:
    """Collects what httptools finds."""

    def __init__(self) -> None:
        self.headers: list[Header] = []
        self.pieces: deque[bytes] = deque()
        self.on_body = self.pieces.append
        self.is_complete = False

    def on_message_begin(self) -> None:
        if self.is_complete:
            raise BadResponse  # which stops the parser, so that a second response never joins the first

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.strip(b" \t")))

    def on_message_complete(self) -> None:
        self.is_complete = True


class ResponseReader:
    """Is fed a connection's bytes, and gives first the response's heads and then the pieces of its body."""

    _parser: httptools.HttpResponseParser

    def __init__(self) -> None:
        self._unparsed = bytearray()  # until the final head has been read
        self._searched = 0  # how much of that is known not to hold the head's end
        self._found: _Found | None = None  # from then on
        self._ends_at_close = self._keeps_connection = self._has_closed = self._is_malformed = False
        self._without_progress = 0  # bytes

    @property
    def is_complete(self) -> bool:
        """Whether all of the response has arrived, and has been taken."""
        return self._found is not None and self._found.is_complete and not self._found.pieces

    @property
    def allows_reuse(self) -> bool:
        """Whether the connection may carry another request."""
        return self.is_complete and self._keeps_connection and not (self._has_closed or self._is_malformed)

    def feed(self, data: bytes) -> None:
        """Take the next bytes, or none when the connection has closed."""
        if not data:
            self._has_closed = True
        elif (found := self._found) is None:
            self._unparsed += data
        else:
            waiting = len(found.pieces)
            try:
                self._parser.feed_data(data)
            except (httptools.HttpParserError, httptools.HttpParserUpgrade):
                self._is_malformed = True  # the pieces before the fault are still given
            self._without_progress = 0 if len(found.pieces) > waiting else self._without_progress + len(data)
            self._is_malformed |= self._without_progress > _MAX_HEAD

    def next_head(self) -> ResponseHead | None:
        """The next head, or None if more must be fed. After a status under 200, another head follows."""
        unparsed = self._unparsed
        if not b"HTTP/".startswith(unparsed[:5]):
            raise BadResponse("The response is not HTTP.")
        if (end := _END_OF_HEAD.search(unparsed, self._searched, _MAX_HEAD)) is None:
            if self._has_closed or len(unparsed) >= _MAX_HEAD:
                raise BadResponse("The response's head is cut short, or too long.")
            self._searched = max(len(unparsed) - 2, 0)
            return None
        text, self._unparsed, self._searched = unparsed[: end.end()], unparsed[end.end() :], 0
        try:
            head, found = self._parse(text)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            head, found = self._parse_leniently(bytes(text))
        if head.status >= 200:
            self._begin_body(head, found, is_current=text.startswith(b"HTTP/1.1"))
        elif head.status < 100 or head.status == 101:
            raise BadResponse("The response's status is not one that was asked for.")
        return head

    def _parse(self, text: bytes | bytearray) -> tuple[ResponseHead, _Found]:
        self._parser = httptools.HttpResponseParser(found := _Found())
        self._parser.set_dangerous_leniencies(lenient_spaces_after_chunk_size=True)  # as h11 allows
        self._parser.feed_data(text)
        headers, found.headers = found.headers, []  # any more are trailers
        return ResponseHead(self._parser.get_status_code(), headers), found

    def _parse_leniently(self, text: bytes) -> tuple[ResponseHead, _Found]:
        """Have h11 read a head, and tell httptools no more of it than how the body ends."""
        parser = h11.Connection(h11.CLIENT, _MAX_HEAD)
        parser.send(h11.Request(method="GET", target="/", headers=[("host", "server")]))
        parser.receive_data(text)
        try:
            event = parser.next_event()
            assert isinstance(event, h11.Response | h11.InformationalResponse)
            headers = list(event.headers)
            framing = max((header for header in headers if header[0] in _FRAMING), default=(b"x", b""))
            _, found = self._parse(b"HTTP/1.1 %03d \r\n%s: %s\r\n\r\n" % (event.status_code, *framing))
        except (h11.ProtocolError, httptools.HttpParserError):
            raise BadResponse("The response's head is malformed.") from None
        return ResponseHead(event.status_code, headers), found

    def _begin_body(self, head: ResponseHead, found: _Found, is_current: bool) -> None:
        named = dict(head.headers)
        is_chunked = named.get(b"transfer-encoding", b"").lower().endswith(b"chunked")
        self._ends_at_close = not (is_chunked or b"content-length" in named)
        self._keeps_connection = is_current and not says_close(head.headers)
        self._found = found
        if rest := self._unparsed:
            self._unparsed = bytearray()
            self.feed(bytes(rest))

    def next_piece(self) -> bytes | None:
        """The next piece of the body, which is empty at its end. None if more must be fed."""
        assert self._found
        if self._found.pieces:
            return self._found.pieces.popleft()
        if self._found.is_complete or (self._has_closed and self._ends_at_close):
            return b""
        if self._has_closed or self._is_malformed:
            raise BadResponse("The response's body is cut short, or malformed.")
        return None
