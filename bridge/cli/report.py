"""Say who uses each server of a running bridge, and whether it still needs the bridge.

Give --admin for every replica: their counts are added up. The exit status is 1 if one does not answer.
"""

import argparse
import json
import textwrap
from collections.abc import Iterator

import msgspec

from bridge.admin import humanize
from bridge.admin.report import QUIET_DAYS, Report, ServerReport, combined
from bridge.cli import admin_client, terminal
from bridge.core.errors import ConfigError


def describe(parser: argparse.ArgumentParser) -> None:
    admin_client.add_options(parser)
    text = f"how long a server must go without translation before it is said to need none ({QUIET_DAYS:g})"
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
    tables = [
        (["CLIENT", "VERSION", "REVISION", "CALLS", "LAST SEEN"], list(_clients(server, now))),
        (["RETIRING FEATURE", "USES", "LAST USED"], list(_features(server, now))),
    ]
    if len(server.sides) > 1:
        heading = ["SIDE", "ERA", "SHARE", "CALLS", "ERRORS", "MEAN", "95% UNDER"]
        tables.append((heading, list(_sides(server))))
    for heading, rows in tables:
        if rows:
            yield "\n" + textwrap.indent(terminal.table(heading, rows), "  ")


def _clients(server: ServerReport, now: float) -> Iterator[list[object]]:
    for use in server.clients:
        program, last = use.program, humanize.ago(use.last, now)
        yield [program.name or "(unnamed)", program.version or None, program.revision, use.count, last]


def _features(server: ServerReport, now: float) -> Iterator[list[object]]:
    for name, seen in sorted(server.usage.features.items()):
        yield [name, seen.count, humanize.ago(seen.last, now)]


def _sides(server: ServerReport) -> Iterator[list[object]]:
    for side in server.sides:
        use, share = server.use_of(side), " + ".join([f"{side.percent:g}%", *side.callers])
        latencies = map(humanize.latency, [use.mean, use.percentile(0.95)])
        yield [side.side, "both" if side.both else side.era, share, use.count, use.errors, *latencies]
