"""How troubled a server is, and what its row in the overview says. The page decides that nowhere else."""

from enum import IntEnum
from typing import NamedTuple

from bridge.admin.humanize import ago, listed, plural
from bridge.admin.report import ServerReport
from bridge.admin.status import ServerStatus

_IN_A_ROW = 3  # failures after which a tool is taken to be broken


class Severity(IntEnum):
    """The overview lists servers in this order."""

    DOWN = 0
    FAILING = 1
    ROLLED_BACK = 2
    BROKEN_TOOL = 3
    ERRORS = 4
    NOTICE = 5  # no call has failed for it
    FINE = 6


class Triage(NamedTuple):
    """One server's row in the overview. The filter matches its label."""

    severity: Severity
    label: str  # a word or two
    text: str = ""  # what is wrong

    @property
    def is_troubled(self) -> bool:
        return self.severity < Severity.FINE

    @property
    def tone(self) -> str:
        """The CSS class that gives it its colour."""
        if self.severity <= Severity.FAILING:
            return "bad"
        return "warn" if self.is_troubled else "good" if self.label == "ok" else "faint"


def triage(server: ServerStatus, report: ServerReport, now: float) -> Triage:
    """The worst that can be said of a server."""
    troubles = " ".join(server.troubles(now))
    if server.fails_calls:
        is_own = server.health in ("down", "failing")
        health = server.health if is_own else server.next_health
        severity = Severity.DOWN if health == "down" else Severity.FAILING
        label = server.health if is_own else f"next {health}"
        return Triage(severity, label, troubles.removeprefix(f"{label} "))
    if rollback := report.rollback:
        return Triage(
            Severity.ROLLED_BACK, "rolled back", f"{ago(rollback.at, now)}, for errors of {rollback.tool}"
        )
    if count := report.usage.errors_in_last_hour(now):
        text = f"{plural(count, 'error')} in the last hour"
        recent = {tool: each for tool, each in report.usage.errors.items() if each.last > now - 3600}
        tool = max(recent, key=lambda name: recent[name].in_a_row, default=None)
        if tool is not None and recent[tool].in_a_row >= _IN_A_ROW:
            text += f"; {tool} has failed {recent[tool].in_a_row:,} times in a row"
            return Triage(Severity.BROKEN_TOOL, "errors", text)
        if recent:
            text += f", the latest {ago(max(each.last for each in recent.values()), now)}"
        return Triage(Severity.ERRORS, "errors", text)
    if troubles:  # of a next that takes no calls
        label = f"next {server.next_health}"
        return Triage(Severity.NOTICE, label, troubles.removeprefix(f"{label} "))
    if wrong := [tool for tool, copies in report.mirror.items() if (copies.last_wrong or 0) > now - 3600]:
        return Triage(Severity.NOTICE, "next differs", f"in the last hour, for {listed(wrong, 3)}")
    return Triage(Severity.FINE, server.health)
