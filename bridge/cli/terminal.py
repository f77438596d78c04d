"""Text for a terminal. Whatever came from a client or a server is escaped, so that it cannot drive one."""

import re
import sys
from collections.abc import Iterable, Sequence

import msgspec

from bridge.admin.humanize import plain as plain
from bridge.protocol.raw_json import encode
from bridge.telemetry.log_writer import STDERR

_STDERR_LINES = 12
# What moves the cursor, starts an escape sequence or reorders a line. Tabs and the ends of lines do not.
_CONTROLS = re.compile(r"\r(?!\n)|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def prose(text: str) -> str:
    """Like `plain`, for text of many lines. It also keeps tabs, unusual spaces and joined emoji."""
    return _CONTROLS.sub(lambda found: plain(found[0]), text)


def as_json(value: object) -> str:
    """Indented JSON. Undecoded parts keep their digits, and control characters become JSON's escapes."""
    text = msgspec.json.format(encode(value), indent=2).decode(errors="replace")
    return _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [heading, *([plain("-" if cell is None else cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def tail(stderr: str) -> list[str]:
    return [f"  | {plain(line)}" for line in stderr.splitlines()[-_STDERR_LINES:]]


def failure(name: str, why: str, stderr: str) -> str:
    return "\n".join([f"\n{name}: {plain(why)}", *tail(stderr)])


def notice(text: str) -> None:
    """Say something on stderr without waiting, since the client that launched the bridge may not read it."""
    STDERR.msg(text)


def remark(text: str) -> None:
    """Say something on stderr in the command's name."""
    progress(plain(f"mcp-bridge: {text}"))


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
