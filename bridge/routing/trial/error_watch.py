"""Decides whether the next side's errors call for a rollback.

Theory of operation
-------------------

Each tool is judged, and so are all calls together. Only next's latest calls count, so that a long good run
cannot hide a fault. They are set against current's calls of the same period, so that a fault which hits both
sides, such as in their database, is not blamed on next.

Next has failed if it has had enough calls, and its share of errors is over current's by more than
`max_error_percent`. Where current has errors too, the gap must also be too wide for chance. Otherwise a tool
that often fails on any server would sooner or later have a bad run on next.
"""

import math
import time
from collections import deque
from typing import NamedTuple

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.telemetry.evidence import Compared, Evidence, Rollback

ENOUGH_CALLS = 20
_STEP, _STEPS = 50, 10  # a window moves by 50 of next's calls at a time, and holds up to 500
_DEVIATIONS = 3  # standard deviations, beyond which a gap is not put down to chance


class _Count(NamedTuple):
    calls: int
    errors: int

    @property
    def rate(self) -> float:
        return self.errors / self.calls if self.calls else 0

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
        if self._is_too_bad(own, own.current.rate):
            return self._rollback(tool, _failures(f"calls of {tool}", own), outcome)
        # Only an error, or the first chance to judge, can tip the whole.
        if (outcome or whole.next.calls == ENOUGH_CALLS) and self._is_too_bad(whole, self._usual_rate):
            worst, window = max(self._tools.items(), key=lambda each: _excess(each[1]))
            most = f"; {worst} failed {window.next.errors} of {window.next.calls}"
            return self._rollback(worst, _failures("calls", whole) + most, outcome)
        return None

    @property
    def _usual_rate(self) -> float:
        """Current's share of errors, or what that would be for the tools that next's callers use."""
        windows = self._tools.values()
        expected = sum(each.next.calls * each.current.rate for each in windows)
        return max(self._whole.current.rate, expected / max(sum(each.next.calls for each in windows), 1))

    def _is_too_bad(self, window: _Window, usual: float) -> bool:
        calls, errors = window.next
        excess = errors - calls * usual
        if calls < ENOUGH_CALLS or 100 * excess <= calls * self._most:
            return False
        variance = calls * usual * (1 - usual) * (1 + calls / max(window.current.calls, 1))
        return excess > _DEVIATIONS * math.sqrt(max(variance, 0))

    def _rollback(self, tool: str, figures: str, outcome: str | None) -> Rollback:
        latest = f" The last ended with {outcome}." if outcome else ""
        return Rollback(tool, f"{figures}.{latest}", round(time.time(), 3))


def _excess(window: _Window) -> float:
    return window.next.errors - window.next.calls * window.current.rate


def _failures(what: str, window: _Window) -> str:
    (calls, errors), current = window.next, window.current
    figures = f"{errors} of {calls} {what} failed on next"
    if not current.calls:
        return f"{figures}, while current had no calls"
    return f"{figures}, against {current.errors:,} of {current.calls:,} on current"
