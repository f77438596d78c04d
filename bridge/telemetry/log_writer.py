"""Writes the log to stderr without ever waiting for its reader.

A pipe, a socket or a terminal blocks once it is full. Its descriptor is shared with other processes, which
`O_NONBLOCK` would upset, so a thread does the waiting. A file has no reader, and is written at once.
"""

import os
import select
import stat
import sys
import threading
import time
from collections import deque

import structlog

_UNWRITTEN_BYTES = 2**20  # past it, lines are dropped
_GATHER = 0.005  # seconds for lines to gather, since waking the thread for each would slow every call
_LARGE_WRITE = 2**16
# Seconds that an exit waits: for a reader that takes nothing, and for one that is only slow
_STALL, _LONGEST_FLUSH = 1, 5


class LogWriter:
    """The logger that structlog writes finished lines to. It counts those that it has to drop."""

    def __init__(self) -> None:
        self.dropped = 0
        self._reported = 0  # how many of those the log has been told of
        self._descriptor: int | None = None  # None while lines are written at once
        self._lines: deque[bytes] = deque()
        self._unwritten = 0  # bytes, with those that are being written
        self._lock = threading.RLock()  # a finalizer may log while its thread holds this
        self._has_lines = threading.Event()
        self._thread: threading.Thread | None = None

    def attach(self) -> None:
        """Choose how to write, by what stderr is."""
        try:
            descriptor = sys.stderr.fileno()
            self._descriptor = None if stat.S_ISREG(os.fstat(descriptor).st_mode) else descriptor
        except (OSError, ValueError):
            self._descriptor = None

    def msg(self, line: str) -> None:
        if self._descriptor is None:
            self._write_at_once(line)
            return
        data = f"{line}\n".encode(sys.stderr.encoding, "backslashreplace")
        with self._lock:
            if self._unwritten + len(data) > _UNWRITTEN_BYTES:
                self.dropped += 1
                return
            self._lines.append(data)
            self._unwritten += len(data)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, args=[self._descriptor], daemon=True)
                self._thread.start()
        if not self._has_lines.is_set():
            self._has_lines.set()

    debug = info = warning = error = exception = critical = msg

    def _write_at_once(self, line: str) -> None:
        try:
            sys.stderr.write(line + "\n")
            sys.stderr.flush()
        except OSError:  # a full disk must not fail calls
            self.dropped += 1
        else:
            self._report_drops()

    def _report_drops(self) -> None:
        if count := self.dropped - self._reported:
            self._reported += count
            structlog.get_logger().error("dropped log lines that stderr did not take", count=count)

    def flush(self) -> None:
        """Before an exit, give the reader a little time to take the last lines."""
        began = progressed = time.monotonic()
        left = self._unwritten
        while left and (now := time.monotonic()) < min(progressed + _STALL, began + _LONGEST_FLUSH):
            time.sleep(_GATHER)
            if left != self._unwritten:
                left, progressed = self._unwritten, now

    def _run(self, descriptor: int) -> None:
        while True:
            self._has_lines.wait()
            time.sleep(_GATHER)
            self._has_lines.clear()
            while self._lines:
                batch = self._take_batch()
                try:
                    _write_all(descriptor, data := b"".join(batch))
                except OSError:  # the reader has gone
                    with self._lock:
                        self.dropped += len(batch)
                else:
                    if self._unwritten - len(data) < _UNWRITTEN_BYTES // 2:
                        self._report_drops()
                with self._lock:
                    self._unwritten -= len(data)

    def _take_batch(self) -> list[bytes]:
        """Whole lines. Up to `PIPE_BUF`, no other writer's text can come between them."""
        room = select.PIPE_BUF if self._unwritten < _UNWRITTEN_BYTES // 2 else _LARGE_WRITE
        batch = [self._lines.popleft()]
        room -= len(batch[0])
        while self._lines and (room := room - len(self._lines[0])) >= 0:
            batch.append(self._lines.popleft())
        return batch


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:  # another process has set O_NONBLOCK, as Node.js does
            select.select([], [descriptor], [])


STDERR = LogWriter()  # a process has one stderr
