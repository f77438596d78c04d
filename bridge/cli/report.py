"""Show who uses each server, and whether it still needs the bridge.

The bridge must be running, with --admin-listen or with admin_listen in its file. If you run several replicas,
give --admin once for each, and their counts are added up.

examples:
  mcp-bridge report
  mcp-bridge report --admin 10.0.0.1:8751 --admin 10.0.0.2:8751 --json

The exit status is 1 if a bridge does not answer.
"""

import argparse
import json
import textwrap
from collections.abc import Iterable, Iterator

import msgspec

from bridge.admin import humanize
from bridge.admin.report import QUIET_DAYS, Report, ServerReport, combined
from bridge.cli import admin_client, terminal
from bridge.core.errors import ConfigError

_NAMED_CALLERS = 6  # of one side; --json has them all
_LISTED_ERRORS = 10


def describe(parser: argparse.ArgumentParser) -> None:
    admin_client.add_options(parser)
    text = f"days without translation before a server is said to need none (default: {QUIET_DAYS:g})"
    parser.add_argument("--quiet-days", type=float, default=QUIET_DAYS, metavar="N", help=text)


def run(arguments: argparse.Namespace) -> int:
    if not 0 < arguments.quiet_days < 1e5:
        raise ConfigError("--quiet-days: give a number of days above 0.")
    found, missing = admin_client.read_all(arguments, "/report", Report)
    if found:
        report = combined(list(found.values()), arguments.quiet_days, missing)
        if arguments.json:
            print(json.dumps(msgspec.to_builtins(report), indent=2))
        else:
            print("\n\n".join("\n".join(_lines(server, report.now)) for server in report.servers))
    return 1 if missing else 0


def _lines(server: ServerReport, now: float) -> Iterator[str]:
    assert server.verdict
    era = "both" if server.both else server.era or "era unknown"
    yield terminal.plain(f"{server.name} ({era}): {server.verdict.text}")
    yield terminal.plain(f"  {'; '.join(server.verdict.evidence)}")
    if rollback := server.rollback:
        yield terminal.plain(f"  rolled back {humanize.ago(rollback.at, now)}: {rollback.why}")
    yield from _table(["CLIENT", "VERSION", "REVISION", "CALLS", "LAST SEEN"], _clients(server, now))
    yield from _table(["RETIRING FEATURE", "USES", "LAST USED"], _features(server, now))
    yield from _table(["CALL THAT FAILED", "ERRORS", "LAST ERROR", "OUTCOME"], _errors(server, now))
    if comparison := server.comparison:
        yield f"\n  The rollout, over the last {humanize.duration(now - comparison.since)}:"
        if count := comparison.fallbacks.count:
            last = humanize.ago(comparison.fallbacks.last, now)
            yield f"  {humanize.plural(count, 'call')} fell back, the last {last}."
        if count := comparison.replicas_left_out:
            yield f"  These figures leave out {humanize.plural(count, 'replica')} of an earlier release."
    if len(server.sides) > 1:
        heading = ["SIDE", "ERA", "SHARE", "CALLS", "ERRORS", "MEAN", "95% UNDER", "REAL SHARE", "CALLERS"]
        yield from _table(heading, _sides(server))
        yield from _table(
            ["TOOL", "ON CURRENT", "ERRORS", "MEAN", "ON NEXT", "ERRORS", "MEAN"], _tools(server)
        )
        yield from _table(
            ["MIRRORED", "SAME", "DIFFERENT", "FAILED", "DROPPED", "LAST WRONG", "WHERE"],
            _mirror(server, now),
        )


def _table(heading: list[str], rows: Iterable[list[object]]) -> Iterator[str]:
    if rows := list(rows):
        yield "\n" + textwrap.indent(terminal.table(heading, rows), "  ")


def _clients(server: ServerReport, now: float) -> Iterator[list[object]]:
    for use in server.clients:
        program, last = use.program, humanize.ago(use.last, now)
        yield [program.name or "(unnamed)", program.version or None, program.revision, use.count, last]


def _features(server: ServerReport, now: float) -> Iterator[list[object]]:
    for name, seen in sorted(server.usage.features.items()):
        yield [name, seen.count, humanize.ago(seen.last, now)]


def _errors(server: ServerReport, now: float) -> Iterator[list[object]]:
    for tool, errors in sorted(server.usage.errors.items(), key=lambda each: -each[1].last)[:_LISTED_ERRORS]:
        yield [tool, errors.count, humanize.ago(errors.last, now), errors.outcome]


def _sides(server: ServerReport) -> Iterator[list[object]]:
    for side in server.sides:
        use, share = server.use_of(side), " + ".join([f"{side.percent:g}%", *side.callers])
        latencies = map(humanize.latency, [use.mean, use.percentile(0.95)])
        real = None if side.real_percent is None else f"{side.real_percent:g}%"
        callers = humanize.listed(side.seen_callers, _NAMED_CALLERS) or None
        era = "both" if side.both else side.era
        yield [side.side, era, share, use.count, use.errors, *latencies, real, callers]


def _tools(server: ServerReport) -> Iterator[list[object]]:
    for tool, compared in server.comparison.tools.items() if server.comparison else ():
        cells = [
            (use.count, use.errors, humanize.latency(use.mean)) for use in (compared.current, compared.next)
        ]
        yield [tool, *cells[0], *cells[1]]


def _mirror(server: ServerReport, now: float) -> Iterator[list[object]]:
    for tool, copies in server.mirror.items():
        where = ", ".join(copies.faults) or None
        last = copies.last_wrong and humanize.ago(copies.last_wrong, now)
        yield [
            tool,
            copies.same,
            copies.different,
            copies.failed,
            copies.dropped,
            last,
            where,
        ]
