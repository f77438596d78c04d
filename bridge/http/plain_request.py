"""Reads the kind of request that nearly every call is, ten times as fast as hypercorn's parser does.

A *plain* request is one small HTTP/1.1 POST with a `Content-Length`, on a connection that stays open. All
else, mistakes included, is left to hypercorn, which must read a plain request exactly as this does.
"""

from typing import NamedTuple

import httptools

MAX_BYTES = 2**16  # of the head and the body together
_START = b"POST /"
# With one of these, a request is more than a head and a body of known length.
_SPECIAL = frozenset([b"transfer-encoding", b"expect", b"upgrade"])


class PlainRequest(NamedTuple):
    """A request's head, and as much of its body as has arrived."""

    target: bytes
    headers: list[tuple[bytes, bytes]]  # with names in lower case
    head_size: int
    size: int  # of the whole request


class _Head:
    """Collects what httptools finds."""

    __slots__ = ("headers", "target")

    def __init__(self) -> None:
        self.target = b""
        self.headers: list[tuple[bytes, bytes]] = []

    def on_url(self, target: bytes) -> None:
        self.target = target

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name.lower(), value.strip(b" \t")))


def plain_request_in(data: bytes) -> PlainRequest | None:
    """The request that `data` begins with, if it is plain, its head is whole, and nothing follows it."""
    head_size = data.find(b"\r\n\r\n") + 4
    if head_size < 4 or not data.startswith(_START):
        return None
    parser = httptools.HttpRequestParser(head := _Head())
    try:
        parser.feed_data(data[:head_size])
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return None
    named, lines = dict(head.headers), data.count(b"\n", 0, head_size)
    length = named.get(b"content-length", b"")
    if (
        data.startswith(b" HTTP/1.1\r\n", len(b"POST ") + len(head.target))
        and head.target.isascii()
        and len(named) == lines - 2  # so no header is repeated, or folded over two lines
        and b"host" in named
        and _SPECIAL.isdisjoint(named)
        and named.get(b"connection", b"keep-alive").lower() == b"keep-alive"
        and 0 < len(length) < 10
        and len(data) <= (size := head_size + int(length)) <= MAX_BYTES
    ):
        return PlainRequest(head.target, head.headers, head_size, size)
    return None
