"""Text for a terminal. Whatever came from a client or a server is escaped, so that it cannot drive one."""

import sys
from collections.abc import Iterable, Sequence

from bridge.admin.humanize import plain as plain
from bridge.telemetry.log_writer import STDERR

_STDERR_LINES = 12


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [heading, *([plain("-" if cell is None else cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def failure(name: str, why: str, stderr: str) -> str:
    tail = (f"  | {plain(line)}" for line in stderr.splitlines()[-_STDERR_LINES:])
    return "\n".join([f"\n{name}: {plain(why)}", *tail])


def notice(text: str) -> None:
    """Say something on stderr without waiting, since the client that launched the bridge may not read it."""
    STDERR.msg(text)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
