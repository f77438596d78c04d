"""Restart one server of a running bridge, and leave the others alone.

The server gets new processes, or new sessions if it is at a URL. Running calls have 5 seconds to finish, and
then fail as interrupted. Cached lists are forgotten, and any state that the old sessions held is lost.

examples:
  sudo mcp-bridge restart files
  mcp-bridge restart files --json --control-socket state/control

The exit status is 1 if there is no such server, a server that was down or failing does not start, a process
from before an upgrade keeps its sessions, or the bridge cannot be reached.
"""

import argparse
from functools import partial

from bridge.admin.humanize import plural
from bridge.cli import control_client
from bridge.daemon.control import CommandVerdict


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the server; `default` if the bridge has no --config")
    control_client.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return control_client.run("restart", arguments, partial(_summary, arguments.name), arguments.name)


def _summary(name: str, verdict: CommandVerdict) -> str:
    assert verdict.restarted
    sessions, calls = verdict.restarted.sessions, verdict.restarted.interrupted
    ended = f"ended {plural(sessions, 'session')}" if sessions else "it had no session"
    interrupted = f", and interrupted {plural(calls, 'call')}" if calls else ""
    return f"Restarted {name}: {ended}{interrupted}. New sessions start as calls need them."
