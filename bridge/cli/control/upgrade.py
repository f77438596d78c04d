"""Move the running bridge to the code that is now installed, without losing a call.

The bridge starts a new process, and hands it its sockets once that is ready. The old process stays until its
calls and sessions have ended, for at most upgrade_timeout. The exit status is 1 if the new process fails, in
which case nothing has changed, or if the bridge cannot be reached.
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
