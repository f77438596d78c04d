"""Writes headers as they go on the wire, and tells whether they end their connection."""

import re
from collections.abc import Sequence

Header = tuple[bytes, bytes]

_ARE_VALID = re.compile(rb"(?:[-!#$%&'*+.^`|~\w]++: [^\x00\n\r\x0b\x0c]*+\r\n)*+").fullmatch


def header_lines(headers: Sequence[Header]) -> bytes | None:
    """The lines of these headers, or None if one has a character that HTTP does not allow there."""
    lines = b"".join([b"%s: %s\r\n" % header for header in headers])
    return lines if _ARE_VALID(lines) and lines.count(b"\n") == len(headers) else None


def says_close(headers: Sequence[Header]) -> bool:
    """Whether these headers, with names in lower case, make their exchange the last on its connection."""
    return any(b"close" in value.lower() for name, value in headers if name == b"connection")
