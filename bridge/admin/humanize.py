"""Formats numbers, times and untrusted text for a person to read."""

import time

from bridge.core.errors import listed as listed

_UNITS = ((86400, "day"), (3600, "hour"), (60, "minute"))


def plain(text: object) -> str:
    """Escape whatever is not printable, so that the text cannot drive a terminal or reorder a page."""
    if (whole := str(text)).isprintable():
        return whole
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in whole)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    size, unit = next((each for each in _UNITS if seconds >= each[0]), (1, "second"))
    return plural(max(0, int(seconds / size + 1e-9)), unit)


def day(moment: float) -> str:
    return time.strftime("%Y-%m-%d", time.localtime(moment))


def clock(moment: float, now: float) -> str:
    """The time of day with its zone, and the date too unless that is today."""
    date = "" if day(moment) == day(now) else f"{day(moment)} "
    return date + time.strftime("%H:%M:%S %Z", time.localtime(moment))


def ago(moment: float, now: float) -> str:
    if now - moment < 86400:
        return f"{duration(now - moment)} ago"
    return f"on {time.strftime('%A', time.localtime(moment)) if now - moment < 6 * 86400 else day(moment)}"


def latency(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds:.3g} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"
