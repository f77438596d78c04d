"""Makes a failed write to stdout, as on a full disk, an error that no other can be mistaken for."""

import io
import os
import select
import sys
from typing import Any


class OutputFailed(Exception):
    """Stdout cannot be written. It is no `OSError`, so that code which handles those lets it through."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(f"cannot write to stdout: {cause.strerror or cause}.")


class _Stdout(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            while (written := super().write(data)) is None:  # another process has made it non-blocking
                select.select([], [self], [])
        except BrokenPipeError:
            raise
        except OSError as cause:
            discard(self.fileno())
            raise OutputFailed(cause) from None
        return written


def guard_stdout() -> None:
    """Have `print` raise `OutputFailed`, and escape the characters that stdout's encoding lacks."""
    if (old := sys.__stdout__) is not None and old is sys.stdout:  # else a caller of `main` captures it
        buffer = io.BufferedWriter(_Stdout(old.fileno(), "w", closefd=False))
        by_line = old.line_buffering or old.write_through
        sys.stdout = io.TextIOWrapper(buffer, old.encoding, "backslashreplace", line_buffering=by_line)


def discard(descriptor: int) -> None:
    """Send the rest of a stream nowhere, or Python would try it again at exit, and complain."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
