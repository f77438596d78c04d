"""What `/report` serves: each server's usage, and whether it still needs the bridge."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, structs

from bridge.admin.humanize import ago, day, duration, plural
from bridge.core.settings import Settings
from bridge.routing.server import Server
from bridge.telemetry.usage import OTHERS, ClientUse, SideUse, Usage, merged

QUIET_DAYS = 14.0


class Side(Struct):
    """One side of a server's rollout, and the share of calls that it takes."""

    side: Literal["current", "next"]
    key: str  # its key in `Usage.sides`
    era: str | None
    percent: float
    callers: list[str]

    @property
    def takes_calls(self) -> bool:
        return bool(self.percent or self.callers)


class Verdict(Struct):
    """Whether a server still needs the bridge, with the sentence and the figures that say why."""

    state: Literal["needed", "unneeded", "undecided"]
    text: str
    evidence: list[str]


class ServerReport(Struct):
    """One server's part of the report."""

    name: str
    era: str | None
    sides: list[Side]
    additions: list[str]  # what clients would lose with the bridge, besides translation
    usage: Usage
    verdict: Verdict | None = None

    @property
    def clients(self) -> list[ClientUse]:
        return sorted(self.usage.clients, key=lambda each: (each.program.era == "modern", -each.count))

    def use_of(self, side: Side) -> SideUse:
        return self.usage.sides.get(side.key) or SideUse()


class Report(Struct):
    """The report of one replica, or of several that have been combined."""

    replicas: list[str]  # the run id of each process whose counts it holds
    now: float
    servers: list[ServerReport]


def report_of(server: Server, daemon_settings: Settings) -> ServerReport:
    rollout, settings, share = server.rollout, server.fronts.settings, server.rollout.share
    current = rollout.current
    sides = [Side("current", current.key, current.era, 100 - share.percent if share else 100, [])]
    if rollout.next and share:
        sides.append(Side("next", rollout.next.key, rollout.next.era, share.percent, list(share.callers)))
    leading = rollout.leading.settings
    additions = {
        "a URL for its command": rollout.leading.connector.runs_server,
        "authentication": daemon_settings.auth.identifies,
        "TLS": daemon_settings.tls_cert,
        "its credentials": leading.oauth or leading.headers,
        "handles": settings.handles,
        "its roots": isinstance(leading.roots, tuple),
    }
    provided = [name for name, on in additions.items() if on]
    return ServerReport(server.name, rollout.leading.era, sides, provided, server.usage_store.usage)


def combined(reports: Sequence[Report], quiet_days: float = QUIET_DAYS, missing: int = 0) -> Report:
    """The reports of several replicas as one, with its verdicts. `missing` is how many gave none."""
    distinct = {tuple(report.replicas): report for report in reports}
    now, by_name = max(report.now for report in reports), dict[str, list[ServerReport]]()
    for server in [server for report in distinct.values() for server in report.servers]:
        by_name.setdefault(server.name, []).append(server)
    servers = []
    for parts in by_name.values():
        sides: dict[tuple[str, str], Side] = {}
        for side in [side for part in parts for side in part.sides]:
            known = sides.setdefault((side.side, side.key), side)
            active = max(known, side, key=lambda each: each.takes_calls)
            sides[side.side, side.key] = structs.replace(active, era=_oldest({known.era, side.era}))
        era, usage = _oldest({part.era for part in parts}), merged(part.usage for part in parts)
        server = ServerReport(parts[0].name, era, list(sides.values()), parts[0].additions, usage)
        server.verdict = _verdict(server, now, quiet_days * 86400, missing)
        servers.append(server)
    return Report([run for runs in distinct for run in runs], now, servers)


def _oldest(eras: set[str | None]) -> str | None:
    return min(filter(None, eras), default=None)


def _verdict(server: ServerReport, now: float, quiet_needed: float, missing: int) -> Verdict:
    """Judge a server. `quiet_needed` is the seconds without translation after which it needs none."""
    usage, active = server.usage, [side for side in server.sides if side.takes_calls]
    recent = [each for each in usage.clients if each.last > now - quiet_needed]
    legacy = [each for each in recent if each.program.era == "legacy"]
    last_translated = f", the last {ago(usage.translated.last, now)}" if usage.translated.count else ""
    calls = plural(sum(each.count for each in usage.clients), "call")
    evidence = [
        f"{calls} in the {duration(now - usage.since)} since {day(usage.since)}",
        f"{usage.translated.count:,} translated{last_translated}",
    ]
    quiet = now - max(usage.watched_since, usage.translated.last)
    if any(side.era == "legacy" for side in active):
        share = sum(side.percent for side in active if side.era == "legacy")
        partly = "" if share >= 100 else f" for {share:g}% of calls" if share else " for some callers"
        return Verdict("needed", f"needed: the server is legacy{partly}", evidence)
    if unreached := [side.side for side in active if side.era is None]:
        which = "next" if unreached == ["next"] else "the server"
        return Verdict("undecided", f"undecided: {which} has not been reached yet", evidence)
    if legacy:
        count = plural(len({each.program.name for each in legacy}), "legacy client")
        more = "at least " if any(each.program.name == OTHERS for each in legacy) else ""
        seen = ago(max(each.last for each in legacy), now)
        return Verdict("needed", f"needed by {more}{count}, last seen {seen}", evidence)
    if missing:
        return Verdict("undecided", f"undecided: {plural(missing, 'replica')} gave no report", evidence)
    if quiet < quiet_needed:
        text = f"too early to tell: no translation for {duration(quiet)} of {duration(quiet_needed)}"
        return Verdict("undecided", text, evidence)
    if server.additions:
        evidence.append(f"the bridge also provides {', '.join(server.additions)}")
    if recent:
        text = f"no translation for {duration(quiet)}: clients can connect directly"
    else:
        text = f"no calls for {duration(quiet_needed)} or more: the server may be unused"
    return Verdict("unneeded", text, evidence)
