"""The chart's days are those of the calendar, in the bridge's time zone."""

import time
from datetime import datetime

import pytest

from bridge.admin.chart import axis_of, chart_of
from bridge.telemetry.usage import Traffic, Usage

BERLIN, SANTIAGO = "CET-1CEST,M3.5.0,M10.5.0/3", "<-04>4<-03>,M9.1.6/24,M4.1.6/24"
INDIA, NEPAL = "IST-5:30", "<+0545>-5:45"


@pytest.fixture
def local():
    """`local(zone, text)` moves this process to the zone, and returns that moment there."""

    def moment(zone, text):
        patch.setenv("TZ", zone)
        time.tzset()
        return datetime.fromisoformat(text).timestamp()

    with pytest.MonkeyPatch.context() as patch:
        yield moment
    time.tzset()


def calls_by_label(moments, since, now):
    usage = Usage(since)
    for moment in moments:
        usage.hours.setdefault(int(moment // 3600), Traffic()).legacy += 1
        usage.minutes.setdefault(int(moment // 60), Traffic()).legacy += 1
    return {bar.label: bar.legacy for bar in chart_of(usage, axis_of(since, now)).bars if bar.legacy}


@pytest.mark.parametrize(
    ("zone", "today", "hours"),
    [
        (BERLIN, "2026-03-30", {"28 Mar": 24, "29 Mar": 23, "30 Mar": 10}),
        (BERLIN, "2026-10-26", {"24 Oct": 24, "25 Oct": 25, "26 Oct": 10}),
        (SANTIAGO, "2026-09-07", {"05 Sep": 24, "06 Sep": 23, "07 Sep": 10}),  # which skips a midnight
        (SANTIAGO, "2026-04-06", {"04 Apr": 25, "05 Apr": 24, "06 Apr": 10}),
    ],
)
def test_a_day_on_which_the_clocks_change_has_its_own_hours(local, zone, today, hours):
    now = local(zone, f"{today} 09:30")
    found = calls_by_label([now - back * 3600 for back in range(100)], now - 5 * 86400, now)
    assert dict(list(found.items())[-3:]) == hours


@pytest.mark.parametrize(
    ("zone", "called", "now", "label"),
    [
        (INDIA, "06-09 23:20", "06-10 09:00", "09 Jun"),
        (INDIA, "06-10 00:40", "06-10 09:00", "10 Jun"),
        (INDIA, "06-10 00:10", "06-10 00:15", "09 Jun"),  # the hour from 23:30 cannot be split
        (NEPAL, "06-10 00:10", "06-10 09:00", "10 Jun"),
        (NEPAL, "06-09 23:50", "06-09 23:55", "09 Jun"),  # never a day that has not begun
    ],
)
def test_an_hour_that_spans_midnight_is_counted_once(local, zone, called, now, label):
    called, now = local(zone, f"2026-{called}"), local(zone, f"2026-{now}")
    assert calls_by_label([called], now - 5 * 86400, now) == {label: 1}


@pytest.mark.parametrize("age", [0, 59, 3570, 3599, 3600, 47 * 3600 - 1, 48 * 3600 - 1, 29 * 86400])
def test_every_scale_reaches_back_to_the_first_call(local, age):
    now = local("UTC0", "2026-06-10 09:00:10")
    assert sum(calls_by_label([now - age, now], now - age, now).values()) == 2
