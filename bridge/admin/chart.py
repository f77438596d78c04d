"""The admin page's bar chart of calls over time, by the era of their clients."""

import time
from typing import NamedTuple

from bridge.telemetry.usage import Traffic, Usage

_FEWEST_BARS = 12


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


def chart_of(usage: Usage, since: float, now: float) -> Chart:
    """A chart at the finest scale that shows everything since `since`, up to 30 days."""
    if now - since < 3600:
        unit, series, width, step, count, label = "minute", usage.minutes, 60, 1, 60, "%H:%M"
    elif now - since < 48 * 3600:
        unit, series, width, step, count, label = "hour", usage.hours, 3600, 1, 48, "%a %H:%M"
    else:
        unit, series, width, step, count, label = "day", usage.hours, 3600, 24, 30, "%d %b"
    bars, needed = [], int((now - since) // (width * step)) + 2
    for back in reversed(range(min(count, max(needed, _FEWEST_BARS)))):
        last = int(now // width) - back * step
        parts = [series.get(number, Traffic()) for number in range(last - step + 1, last + 1)]
        when = time.strftime(label, time.localtime(last * width))
        bars.append(Bar(when, sum(each.legacy for each in parts), sum(each.modern for each in parts)))
    return Chart(unit, bars, max(bar.legacy + bar.modern for bar in bars))
