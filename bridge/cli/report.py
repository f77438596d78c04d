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
    yield terminal.plain(f"{server.name} ({server.era or 'era unknown'}): {server.verdict.text}")
    yield terminal.plain(f"  {'; '.join(server.verdict.evidence)}")
    tables: list[tuple[list[str], list[list[object]]]] = [
        (
            ["CLIENT", "VERSION", "REVISION", "CALLS", "LAST SEEN"],
            [
                [
                    each.program.name or "(unnamed)",
                    each.program.version or None,
                    each.program.revision,
                    each.count,
                    humanize.ago(each.last, now),
                ]
                for each in server.clients
            ],
        ),
        (
            ["RETIRING FEATURE", "USES", "LAST USED"],
            [
                [name, seen.count, humanize.ago(seen.last, now)]
                for name, seen in sorted(server.usage.features.items())
            ],
        ),
        (
            ["SIDE", "ERA", "SHARE", "CALLS", "ERRORS", "MEAN", "95% UNDER"],
            list(_sides(server)) if server.sides[1:] else [],
        ),
    ]
    for heading, rows in tables:
        if rows:
            yield "\n" + textwrap.indent(terminal.table(heading, rows), "  ")


def _sides(server: ServerReport) -> Iterator[list[object]]:
    for side in server.sides:
        use, share = server.use_of(side), " + ".join([f"{side.percent:g}%", *side.callers])
        yield [
            side.side,
            side.era,
            share,
            use.count,
            use.errors,
            *map(humanize.latency, [use.mean, use.percentile(0.95)]),
        ]
