"""The admin page's bar chart of calls over time, by the era of their clients."""

import math
import time
from collections.abc import Sequence
from datetime import date, datetime, timedelta
from itertools import pairwise
from typing import Literal, NamedTuple

from bridge.telemetry.usage import Usage

_FEWEST_BARS = 12


class TimeAxis(NamedTuple):
    """The stretch of time that each bar covers. All the charts of one page share it."""

    unit: Literal["minute", "hour", "day"]
    labels: list[str]  # oldest first
    spans: list[range]  # for each bar, its keys in `Usage.minutes` or `Usage.hours`


class Bar(NamedTuple):
    """The calls of each era in one minute, hour or day."""

    label: str
    legacy: int
    modern: int


class Chart(NamedTuple):
    """The bars, with the time that each covers and the height of the tallest."""

    unit: str
    bars: list[Bar]  # oldest first
    peak: int

    def strokes(self, with_modern: bool) -> str:
        """An SVG path with a vertical line for each bar. A bar's place is 10 wide and 100 high."""
        heights = (bar.legacy + bar.modern * with_modern for bar in self.bars)
        return "".join(
            f"M{10 * place + 5} 100v-{math.ceil(100 * height / self.peak)}"
            for place, height in enumerate(heights)
            if height
        )


def axis_of(since: float, now: float) -> TimeAxis:
    """The finest scale that shows everything since `since`, up to 30 days."""
    if now - since < 59 * 60:  # which touches 60 minutes of the clock at most
        return TimeAxis("minute", *_even_steps(since, now, 60, 60, "%H:%M"))
    if now - since < 47 * 3600:
        return TimeAxis("hour", *_even_steps(since, now, 3600, 48, "%a %H:%M"))
    today = date.fromtimestamp(now)
    needed = (today - date.fromtimestamp(max(since, now - 31 * 86400))).days + 1
    days = [today - timedelta(back) for back in reversed(range(_bar_count(needed, 30)))]
    edges = [*map(_first_hour, days), int(now // 3600) + 1]
    return TimeAxis("day", [f"{day:%d %b}" for day in days], [range(*pair) for pair in pairwise(edges)])


def _bar_count(needed: int, most: int) -> int:
    return min(most, max(needed, _FEWEST_BARS))


def _even_steps(since: float, now: float, width: int, most: int, label: str) -> tuple[list[str], list[range]]:
    end = int(now // width) + 1
    numbers = range(end - _bar_count(end - int(since // width), most), end)
    labels = [time.strftime(label, time.localtime(number * width)) for number in numbers]
    return labels, [range(number, number + 1) for number in numbers]


def _first_hour(day: date) -> int:
    """The key in `Usage.hours` at which a local day begins.

    Those are hours of UTC. In a zone such as India's one of them spans midnight, and counts for the day that
    has more of it, or else for the earlier day.
    """
    midnight = datetime(day.year, day.month, day.day).timestamp()
    return int((midnight + 1800) // 3600)


def chart_of(usage: Usage, axis: TimeAxis) -> Chart:
    series, bars = usage.minutes if axis.unit == "minute" else usage.hours, []
    for label, span in zip(axis.labels, axis.spans, strict=True):
        legacy = modern = 0
        for traffic in filter(None, map(series.get, span)):
            legacy += traffic.legacy
            modern += traffic.modern
        bars.append(Bar(label, legacy, modern))
    return _chart(axis, bars)


def total_of(charts: Sequence[Chart], axis: TimeAxis) -> Chart:
    bars = []
    for place, label in enumerate(axis.labels):
        parts = [chart.bars[place] for chart in charts]
        bars.append(Bar(label, sum(each.legacy for each in parts), sum(each.modern for each in parts)))
    return _chart(axis, bars)


def _chart(axis: TimeAxis, bars: list[Bar]) -> Chart:
    return Chart(axis.unit, bars, max(bar.legacy + bar.modern for bar in bars))
