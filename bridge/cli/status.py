"""Show each server of a running bridge: its health, sessions, and queued and parked calls.

The exit status is 1 if a side that takes calls is down or failing, the latest reload was refused, or a
bridge does not answer.
"""

import argparse
import json
import sys
import time

import msgspec

from bridge.admin import humanize
from bridge.admin.status import ServerStatus, Status
from bridge.cli import admin_client, terminal

_HEADING = [
    "SERVER",
    "HEALTH",
    "ERA",
    "SESSIONS",
    "RUNNING",
    "QUEUED",
    "PARKED",
    "OLDEST",
    "TASKS",
    "ROLLOUT",
]


def describe(parser: argparse.ArgumentParser) -> None:
    admin_client.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    found, missing = admin_client.read_all(arguments, "/status", Status)
    if arguments.json:
        replicas = [{"admin": at, **msgspec.to_builtins(each)} for at, each in found.items()]
        print(json.dumps({"replicas": replicas}, indent=2))
    elif found:
        first = 0 if len(found) + missing > 1 else 1  # a lone replica needs no column for its address
        rows = [[at, *_cells(server)][first:] for at, each in found.items() for server in each.servers]
        print(terminal.table(["REPLICA", *_HEADING][first:], rows))
        sys.stdout.flush()  # the causes follow the table, on stderr so that scripts can still parse that
        for at, each in found.items():
            for server in each.servers:
                name = server.name if first else f"{server.name} at {at}"
                for trouble in server.troubles(time.time()):
                    terminal.progress(terminal.plain(f"{name}: {trouble}"))
            for predecessor in each.predecessors:
                terminal.progress(
                    terminal.plain(("" if first else f"{at}: ") + predecessor.summary(time.time()))
                )
    refused = {at: each.refused_reload for at, each in found.items() if each.refused_reload}
    for at, why in refused.items():
        terminal.progress(terminal.plain(f"mcp-bridge: {at} refused its latest reload: {why}"))
    down = any(server.fails_calls for each in found.values() for server in each.servers)
    return 1 if missing or down or refused else 0


def _cells(server: ServerStatus) -> list[object]:
    return [
        server.name,
        f"{server.health} ({server.reason})" if server.reason else server.health,
        "both" if server.both else server.era,
        server.sessions,
        server.running,
        server.queued,
        server.parked,
        humanize.duration(server.parked_calls[0].seconds) if server.parked_calls else None,
        server.tasks,
        None if server.percent is None else f"{server.percent:g}% ({server.next_health})",
    ]
