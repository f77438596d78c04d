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

from bridge import __version__
from bridge.cli import control_client, terminal
from bridge.daemon.control import CommandVerdict


def describe(parser: argparse.ArgumentParser) -> None:
    control_client.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return control_client.run("upgrade", arguments, _summary)


def _summary(verdict: CommandVerdict) -> str:
    if verdict.version != __version__:  # most likely, pip was run in another environment than the bridge's
        terminal.remark(f"the bridge does not run from this installation, of version {__version__}.")
    return f"Upgraded. mcp-bridge {verdict.version} is serving, with pid {verdict.pid}."
