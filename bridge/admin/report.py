"""What `/report` serves: each server's usage, and whether it still needs the bridge."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, structs

from bridge.admin.humanize import ago, day, duration, plural
from bridge.core.settings import Settings
from bridge.routing.generation import Generation
from bridge.routing.server import Server
from bridge.telemetry.usage import OTHERS, ClientUse, SideUse, Usage, merged

QUIET_DAYS = 14.0
_NAMED_TOOLS = 10


class Side(Struct):
    """One side of a server's rollout, and the share of calls that it takes."""

    side: Literal["current", "next"]
    key: str  # its key in `Usage.sides`
    era: str | None
    percent: float
    callers: list[str]
    both: bool = False  # it speaks both eras
    modern_untried: bool = False
    needs_legacy: list[str] = []  # the method and name of each call that has failed in the modern era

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
    both: bool = False

    @property
    def clients(self) -> list[ClientUse]:
        """The legacy ones first, and within an era the most recent."""
        return sorted(self.usage.clients, key=lambda each: (each.program.era == "modern", -each.last))

    def use_of(self, side: Side) -> SideUse:
        return self.usage.sides.get(side.key) or SideUse()


class Report(Struct):
    """The report of one replica, or of several that have been combined."""

    replicas: list[str]  # the run id of each process whose counts it holds
    now: float
    servers: list[ServerReport]


def _side(generation: Generation, percent: float, callers: list[str]) -> Side:
    eras = generation.context.eras
    known = eras.both, eras.is_modern_untried, eras.needing_legacy
    return Side(generation.side, generation.key, generation.era, percent, callers, *known)


def report_of(server: Server, daemon_settings: Settings) -> ServerReport:
    rollout, settings, share = server.rollout, server.fronts.settings, server.rollout.share
    sides = [_side(rollout.current, 100 - share.percent if share else 100, [])]
    if rollout.next and share:
        sides.append(_side(rollout.next, share.percent, list(share.callers)))
    leading = rollout.leading.settings
    additions = {
        "a URL for its command": rollout.leading.connector.runs_server,
        "authentication": daemon_settings.auth.identifies,
        "TLS": daemon_settings.tls_cert,
        "its credentials": leading.oauth or leading.headers,
        "handles": settings.handles,
        "its roots": isinstance(leading.roots, tuple),
        "tool filters": server.filters.now.is_set,
        "its place in a group": any(
            server.name in group.servers for group in daemon_settings.groups.values()
        ),
    }
    provided = [name for name, on in additions.items() if on]
    usage, both = server.usage_store.usage, rollout.leading.both
    return ServerReport(server.name, rollout.leading.era, sides, provided, usage, both=both)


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
            sides[side.side, side.key] = _merged(sides.get((side.side, side.key), side), side)
        era, usage = _oldest({part.era for part in parts}), merged(part.usage for part in parts)
        server = ServerReport(parts[0].name, era, list(sides.values()), parts[0].additions, usage)
        server.both = any(part.both for part in parts)
        server.verdict = _verdict(server, now, quiet_days * 86400, missing)
        servers.append(server)
    return Report([run for runs in distinct for run in runs], now, servers)


def _merged(one: Side, other: Side) -> Side:
    """What two replicas know of one side."""
    return structs.replace(
        max(one, other, key=lambda each: each.takes_calls),
        era=_oldest({each.era for each in (one, other) if not each.modern_untried}) or one.era or other.era,
        both=one.both or other.both,
        modern_untried=one.modern_untried and other.modern_untried,
        needs_legacy=sorted({*one.needs_legacy, *other.needs_legacy}),
    )


def _named(subjects: set[str]) -> str:
    """Tools by their names, and prompts and resources by their methods too."""
    names = sorted(subject.removeprefix("tools/call ") for subject in subjects)
    more = f" and {len(names) - _NAMED_TOOLS} more" if len(names) > _NAMED_TOOLS else ""
    return ", ".join(names[:_NAMED_TOOLS]) + more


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
    as_legacy = [side for side in active if side.era == "legacy" and not side.both]
    if legacy_only := [side for side in as_legacy if not side.modern_untried]:
        share = sum(side.percent for side in legacy_only)
        partly = "" if share >= 100 else f" for {share:g}% of calls" if share else " for some callers"
        return Verdict("needed", f"needed: the server is legacy{partly}", evidence)
    was_translated = usage.translated.last > now - quiet_needed
    if as_legacy:
        if was_translated:
            return Verdict(
                "needed", "needed: calls are translated, and the modern era was not tried", evidence
            )
        return Verdict("undecided", "undecided: the modern era was not tried", evidence)
    if subjects := {subject for side in active for subject in side.needs_legacy}:
        text = f"the legacy era is still needed by {_named(subjects)}"
        if quiet < quiet_needed:
            return Verdict("needed", f"needed: {text}", evidence)
        evidence.append(text)
    if unreached := [side.side for side in active if side.era is None]:
        which = "next" if unreached == ["next"] else "the server"
        return Verdict("undecided", f"undecided: {which} has not been reached yet", evidence)
    # A legacy client can reach a server of both eras directly, unless the bridge has been translating for it.
    if legacy and (was_translated or not all(side.both for side in active)):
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
