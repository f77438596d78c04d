"""Compare a server with the version that is to replace it.

The replacement is the server's [servers.NAME.next] table in the configuration. Both are started, and their
tools, prompts, resources, schemas and capabilities are compared. No tool is called.

examples:
  mcp-bridge diff --config bridge.toml files
  mcp-bridge diff --config bridge.toml files --breaking

The exit status is 0 if they offer the same, and 1 if they differ or one failed. With --breaking, changes
that break no caller are still listed, but leave the status at 0.
"""

import argparse
import json
from pathlib import Path

from bridge.cli import terminal
from bridge.cli.diff.listings import KINDS, Difference, Offer, differences
from bridge.cli.probe import probe_all
from bridge.config.load import load
from bridge.core.errors import ConfigError


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", required=True, help="the bridge's TOML file")
    parser.add_argument("name", metavar="NAME", help="a server that has a [servers.NAME.next] table")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--breaking", action="store_true", help="exit 1 only for changes that break callers")


def run(arguments: argparse.Namespace) -> int:
    servers = {server.name: server for server in load(arguments.config, {}).servers}
    name = arguments.name
    if name not in servers:
        raise ConfigError(f"{arguments.config}: there is no server {name!r}. It has {', '.join(servers)}.")
    if len(sides := servers[name].sides) < 2:
        raise ConfigError(f"{arguments.config}: add a [servers.{name}.next] table, to compare {name} with.")
    results = probe_all(dict(zip(("current", "next"), sides, strict=True)), KINDS)
    offers = []
    for side, found in results.items():
        if found.description and not found.failure and not found.wants_token:
            offers.append(Offer(found.description, found.lists))
        else:
            why = found.failure or "It wants a client's own token."
            terminal.progress(terminal.failure(side, why, found.stderr))
    if len(offers) < 2:
        return 1
    changes = differences(*offers)
    revisions = {side: offer.description.revision.name for side, offer in zip(results, offers, strict=True)}
    groups = {
        "breaking": [each for each in changes if each.breaking],
        "compatible": [each for each in changes if not each.breaking],
    }
    if arguments.json:
        listed = {
            group: [{"kind": c.kind, "name": c.name, "change": c.text} for c in each]
            for group, each in groups.items()
        }
        print(json.dumps({"server": name, "revisions": revisions, **listed}, indent=2))
    else:
        print(f"{name}: current speaks {revisions['current']}, and next speaks {revisions['next']}.")
        print(_section("Changes that break callers", groups["breaking"]))
        print(_section("Changes that do not", groups["compatible"]))
    return 1 if (groups["breaking"] if arguments.breaking else changes) else 0


def _section(heading: str, changes: list[Difference]) -> str:
    lines = [terminal.plain(f"  {each.kind} {each.name}: {each.text}") for each in changes]
    return "\n".join([f"\n{heading}:", *(lines or ["  none"])])
