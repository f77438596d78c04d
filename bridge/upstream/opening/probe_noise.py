"""Keeps out of the log the stack trace with which some legacy servers greet `server/discover`."""

import math
import re

import trio

from bridge.upstream.server_log import ServerLog

_OPENS_TRACE = re.compile(r"Traceback \(most recent|Failed to validate|Exception|server/discover")
_MOST_LINES = 1000
_TRACE_LASTS = 1  # seconds. A line that comes later is no part of a stack trace
_AFTER_CRASH = 2  # seconds for a process to answer, once it has reported a crash at the probe


class ProbeNoise:
    """Holds back a process's stderr from the first line of a trace until its cause is known."""

    def __init__(self, server_log: ServerLog) -> None:
        self._server_log = server_log
        self._held: list[str] = []
        self.forget_crash()

    def forget_crash(self) -> None:
        """The next attempt goes to another process."""
        self._trace_ends, self.has_crashed = -math.inf, False
        self._wait = trio.CancelScope()

    def until_crash(self) -> trio.CancelScope:
        """A scope that ends if the probe has crashed the process. Its threads may keep it from exiting."""
        self._wait = trio.move_on_after(_AFTER_CRASH if self.has_crashed else math.inf)
        return self._wait

    def admits(self, line: str) -> bool:
        if "Traceback (most recent" in line:
            self._trace_ends = trio.current_time() + _TRACE_LASTS
        if trio.current_time() < self._trace_ends and "server/discover" in line and not self.has_crashed:
            self.has_crashed, self._wait.relative_deadline = True, _AFTER_CRASH
        if len(self._held) < _MOST_LINES and (self._held or _OPENS_TRACE.search(line)):
            self._held.append(line)
            return False
        return True

    def release(self, was_refused: bool) -> int:
        """Log the lines that were held, unless a refused probe caused them. Returns how many are left out."""
        held, self._held = self._held, []
        if was_refused and any("server/discover" in line for line in held):
            return len(held)
        for line in held:
            self._server_log.log("stderr", line.encode(errors="replace"))
        return 0
