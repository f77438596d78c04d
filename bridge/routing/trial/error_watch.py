"""Decides whether the next side's errors call for a rollback.

Theory of operation
-------------------

Each tool is judged, and so are all calls together. Only next's latest calls count, so that a long good run
cannot hide a fault. They are set against current's calls of the same period, so that a fault which hits both
sides, such as in their database, is not blamed on next.

Next is *allowed* current's share of errors plus `max_error_percent`. It has failed if it has had enough
calls, and more errors than chance would give a server with just that share. Without this margin, one of many
tools would soon have a bad run on any server, since each is looked at after every call.
"""

import math
import time
from collections import deque
from typing import NamedTuple

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.telemetry.evidence import Compared, Evidence, Rollback

ENOUGH_CALLS = 20
_FEWEST = 5  # of current's calls, from which a share of errors is taken
_STEP, _STEPS = 50, 10  # a window moves by 50 of next's calls at a time, and holds up to 500
_DEVIATIONS = 3  # standard deviations, beyond which a gap is not put down to chance


class _Count(NamedTuple):
    calls: int
    errors: int

    def since(self, earlier: "_Count") -> "_Count":
        return _Count(self.calls - earlier.calls, self.errors - earlier.errors)


class _Window:
    """The latest part of some totals: what they have gained since the oldest of a few marks."""

    def __init__(self, totals: Compared) -> None:
        self.totals = totals
        self._marks = deque([self._now], _STEPS)

    @property
    def _now(self) -> tuple[_Count, _Count]:
        current, next_side = self.totals.current, self.totals.next
        return _Count(current.count, current.errors), _Count(next_side.count, next_side.errors)

    def advance(self) -> None:
        if self.totals.next.count >= self._marks[-1][1].calls + _STEP:
            self._marks.append(self._now)

    @property
    def next(self) -> _Count:
        return self._now[1].since(self._marks[0][1])

    @property
    def current(self) -> _Count:
        """Current's calls of the same period, or all of them if those are too few, as they are at 100%."""
        recent = self._now[0].since(self._marks[0][0])
        return recent if recent.calls >= ENOUGH_CALLS else self._now[0]

    @property
    def usual_rate(self) -> float:
        """Current's share of errors. One error in one call does not show that a tool always fails."""
        return self.current.errors / max(self.current.calls, _FEWEST)

    @property
    def excess(self) -> float:
        return self.next.errors - self.next.calls * self.usual_rate


class ErrorWatch:
    """Judges next by the calls that it takes from now on."""

    def __init__(self, evidence: Evidence, max_error_percent: float) -> None:
        self._most = max_error_percent
        self._whole = _Window(evidence.whole)
        self._tools: BoundedDict[str, _Window] = BoundedDict(limits.COUNTED_TOOLS + 1)

    def before_counting(self, tool: str, totals: Compared) -> None:
        """Call this before one of next's calls is added to its tool's totals."""
        window = self._tools.get(tool)
        self._tools[tool] = window = window if window and window.totals is totals else _Window(totals)
        window.advance()
        self._whole.advance()

    def judge(self, tool: str, outcome: str | None) -> Rollback | None:
        """Call this after. `outcome` says how the call failed, if it did."""
        own, whole = self._tools[tool], self._whole
        if self._is_too_bad(own, own.usual_rate):
            return _rollback(tool, _failures(f"calls of {tool}", own), outcome)
        # Only an error, or the first chance to judge, can tip the whole.
        if (outcome or whole.next.calls == ENOUGH_CALLS) and self._is_too_bad(whole, self._usual_rate_of_all):
            worst, window = max(self._tools.items(), key=lambda each: each[1].excess)
            most = f"; {worst} failed {window.next.errors} of {window.next.calls}"
            return _rollback(worst, _failures("calls", whole) + most, outcome)
        return None

    @property
    def _usual_rate_of_all(self) -> float:
        """Next's callers may use other tools than current's do, and so meet more errors."""
        windows = self._tools.values()
        expected = sum(each.next.calls * each.usual_rate for each in windows)
        return max(self._whole.usual_rate, expected / max(sum(each.next.calls for each in windows), 1))

    def _is_too_bad(self, window: _Window, usual: float) -> bool:
        (calls, errors), allowed = window.next, min(usual + self._most / 100, 1)
        # The variance of the errors comes from next's luck and from current's. A tool that has had no error
        # on current may just have been lucky, if other tools have had some.
        spread = max(rate * (1 - rate) for rate in (usual, self._whole.usual_rate))
        variance = calls * max(allowed * (1 - allowed), spread)
        variance += calls**2 * spread / max(window.current.calls, ENOUGH_CALLS)
        return calls >= ENOUGH_CALLS and errors > calls * allowed + _DEVIATIONS * math.sqrt(max(variance, 0))


def _rollback(tool: str, figures: str, outcome: str | None) -> Rollback:
    latest = f" The last ended with {outcome}." if outcome else ""
    return Rollback(tool, f"{figures}.{latest}", round(time.time(), 3))


def _failures(what: str, window: _Window) -> str:
    (calls, errors), current = window.next, window.current
    figures = f"{errors} of {calls} {what} failed on next"
    if not current.calls:
        return f"{figures}, while current had no calls"
    return f"{figures}, against {current.errors:,} of {current.calls:,} on current"
