"""Text for a terminal. What came from a client or a server is never able to drive it."""

import sys
from collections.abc import Iterable, Sequence


def plain(text: object) -> str:
    return "".join(
        each if each.isprintable() else each.encode("unicode_escape").decode() for each in str(text)
    )


def table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [heading, *([plain("-" if cell is None else cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
