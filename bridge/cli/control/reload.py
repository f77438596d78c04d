"""Make a running bridge read its configuration again.

Running calls are not interrupted. If the new configuration has a mistake, the bridge keeps the old one, and
this command tells you what is wrong.

examples:
  sudo mcp-bridge reload    # a bridge that runs as the systemd service
  mcp-bridge reload --control-socket state/control    # one with --state-dir state

The exit status is 1 if the bridge refuses the configuration, or cannot be reached.
"""

import argparse

from bridge.cli import control_client
from bridge.daemon.control import CommandVerdict


def describe(parser: argparse.ArgumentParser) -> None:
    control_client.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return control_client.run("reload", arguments, _summary)


def _summary(verdict: CommandVerdict) -> str:
    changes = {"Added": verdict.added, "Changed": verdict.changed, "Removed": verdict.removed}
    return " ".join(
        ["Reloaded.", *(f"{how}: {', '.join(names)}." for how, names in changes.items() if names)]
    )
