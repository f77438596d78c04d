"""What `/report` serves: each server's usage, its rollout's evidence, and the verdict on it."""

from collections.abc import Sequence

from msgspec import Struct

from bridge.admin.sides import Side, merged_sides, oldest_era, sides_of
from bridge.admin.verdict import Judge, Verdict
from bridge.core.interface import SideName
from bridge.core.settings import Settings
from bridge.routing.server import Server
from bridge.telemetry.evidence import Compared, Evidence, Mirrored, Rollback
from bridge.telemetry.usage import ClientUse, Seen, SideUse, Usage, merged

QUIET_DAYS = 14.0


class Comparison(Struct):
    """The calls that the two sides of a rollout have taken since it began."""

    since: float
    whole: Compared
    tools: dict[str, Compared]  # those that do worst on next come first
    fallbacks: Seen
    taken: dict[SideName, int]  # since the share was set
    replicas_left_out: int = 0  # those of an earlier release, which compares nothing


class ServerReport(Struct):
    """One server's part of the report."""

    name: str
    era: str | None
    sides: list[Side]
    additions: list[str]  # what clients would lose with the bridge, besides translation
    usage: Usage
    verdict: Verdict | None = None
    both: bool = False
    comparison: Comparison | None = None  # during a rollout
    mirror: dict[str, Mirrored] = {}  # those with differences or failures come first
    rollback: Rollback | None = None

    @property
    def clients(self) -> list[ClientUse]:
        """The legacy ones first, and within an era the most recent."""
        return sorted(self.usage.clients, key=lambda each: (each.program.era == "modern", -each.last))

    def use_of(self, side: Side) -> SideUse:
        if self.comparison:
            return self.comparison.whole.of(side.side)
        return self.usage.sides.get(side.key) or SideUse()

    @property
    def evidence(self) -> Evidence | None:
        if (found := self.comparison) is None:
            return None
        return Evidence(
            found.since,
            whole=found.whole,
            tools=found.tools,
            fallbacks=found.fallbacks,
            taken=found.taken,
            mirror=self.mirror,
            rollback=self.rollback,
        )

    def show(self, evidence: Evidence, replicas_left_out: int = 0) -> None:
        tools = sorted(
            evidence.tools.items(), key=lambda each: (-max(each[1].excess_errors, 0), -each[1].count)
        )
        copies = sorted(
            evidence.mirror.items(), key=lambda each: (-each[1].different - each[1].failed, each[0])
        )
        self.comparison = Comparison(
            evidence.since, evidence.whole, dict(tools), evidence.fallbacks, evidence.taken, replicas_left_out
        )
        self.mirror, self.rollback = dict(copies), evidence.rollback
        for side in self.sides:
            side.real_percent = evidence.real_percent(side.side)


class Report(Struct):
    """The report of one replica, or of several that have been combined."""

    replicas: list[str]  # the run id of each process whose counts it holds
    now: float
    servers: list[ServerReport]


def report_of(server: Server, daemon_settings: Settings) -> ServerReport:
    rollout, settings = server.rollout, server.fronts.settings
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
    report = ServerReport(server.name, rollout.leading.era, sides_of(server), provided, usage, both=both)
    if rollout.next:
        report.show(server.trial.evidence)
    return report


def combined(reports: Sequence[Report], quiet_days: float = QUIET_DAYS, missing: int = 0) -> Report:
    """The reports of several replicas as one, with its verdicts. `missing` is how many gave none."""
    distinct = {tuple(report.replicas): report for report in reports}
    now, by_name = max(report.now for report in reports), dict[str, list[ServerReport]]()
    for server in [server for report in distinct.values() for server in report.servers]:
        by_name.setdefault(server.name, []).append(server)
    servers = []
    for parts in by_name.values():
        sides = merged_sides(side for part in parts for side in part.sides)
        era, usage = oldest_era(part.era for part in parts), merged(part.usage for part in parts)
        server = ServerReport(parts[0].name, era, sides, parts[0].additions, usage)
        server.both = any(part.both for part in parts)
        if evidence := _sum_of([each for part in parts if (each := part.evidence)]):
            server.show(evidence, sum(len(part.sides) > 1 and not part.comparison for part in parts))
        server.verdict = Judge(usage, sides, evidence, now, quiet_days * 86400).verdict(
            server.additions, missing
        )
        servers.append(server)
    return Report([run for runs in distinct for run in runs], now, servers)


def _sum_of(parts: list[Evidence]) -> Evidence | None:
    """Each replica rolls back for itself. The first to have done so speaks for all."""
    if not parts:
        return None
    rollbacks = [part.rollback for part in parts if part.rollback]
    total = Evidence(parts[0].since, rollback=min(rollbacks, key=lambda each: each.at, default=None))
    for part in parts:
        total.include(part)
    return total
