"""Switch a running bridge to the version that is now installed.

Install the new version first. The bridge then starts a new process, which takes over once it is ready, so no
call is lost. The old process stays until its calls and sessions have ended, for at most upgrade_timeout.

examples:
  sudo mcp-bridge upgrade    # a bridge that runs as the systemd service
  mcp-bridge upgrade --control-socket state/control    # one with --state-dir state

The exit status is 1 if the new process fails, in which case nothing has changed, or if the bridge cannot be
reached.
"""

import argparse

from bridge.cli import control_client
from bridge.daemon.control import CommandVerdict


def describe(parser: argparse.ArgumentParser) -> None:
    control_client.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return control_client.run("upgrade", arguments, _summary)


def _summary(verdict: CommandVerdict) -> str:
    return f"Upgraded. mcp-bridge {verdict.version} is serving, with pid {verdict.pid}."
