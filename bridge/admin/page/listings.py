"""Which of a server's clients and errors its card has room for."""

from bridge.admin.report import ServerReport
from bridge.telemetry.usage import ClientUse, Errors

_LIVE = 3600  # seconds since its last sign of life, within which a client counts as live
_FEWEST_CLIENTS, _MOST_CLIENTS = 4, 20  # of each era
_ERRORS_LISTED_FOR = 86400  # seconds


def listed_clients(report: ServerReport, now: float) -> list[ClientUse]:
    """The live clients of each era, and a few of the latest if there are not many. Legacy ones come first."""
    listed: list[ClientUse] = []
    by_era: dict[str, list[ClientUse]] = {}
    for client in report.clients:
        by_era.setdefault(client.program.era, []).append(client)
    for clients in by_era.values():
        live = sum(each.last > now - _LIVE for each in clients[:_MOST_CLIENTS])
        listed += clients[: max(live, _FEWEST_CLIENTS)]
    return listed


def recent_errors(report: ServerReport, now: float) -> list[tuple[str, Errors]]:
    """The tools that have failed within a day. Of the last hour's, those that keep failing come first."""

    def urgency(entry: tuple[str, Errors]) -> tuple[int, float]:
        errors = entry[1]
        return errors.in_a_row if errors.last > now - 3600 else 0, errors.last

    recent = [entry for entry in report.usage.errors.items() if entry[1].last > now - _ERRORS_LISTED_FOR]
    return sorted(recent, key=urgency, reverse=True)
