"""Show how the servers of a running bridge are doing.

For each server it shows the health, the open sessions, the calls that are queued, and those that are parked,
which means waiting for a client's answer. With a NAME, it lists that server's sessions and what each is
doing. The bridge must have been started with --admin-listen, or have admin_listen in its file.

examples:
  mcp-bridge status
  mcp-bridge status files --admin 127.0.0.1:8751

The exit status is 1 if a server (or a replacement that takes some of its calls) is down or failing, a rollout
was rolled back, the latest reload was refused, or a bridge does not answer. With a NAME, it is 1 if that
server is down, failing or unknown, or a bridge does not answer.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Mapping
from urllib.parse import quote

import msgspec

from bridge.admin import humanize
from bridge.admin.sessions import ServerSessions, SessionCall, SessionStatus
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
_SESSION_HEADING = ["SESSION", "PID", "CALLER", "CLIENT", "AGE", "SIDE", "ERA", "DOING"]


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a server, whose sessions are then listed")
    admin_client.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    if arguments.name is not None:
        return _list_sessions(arguments)
    found, missing = admin_client.read_all(arguments, "/status", Status)
    if arguments.json:
        _print_json(found)
    elif found:
        first = 0 if len(found) + missing > 1 else 1  # a lone replica needs no column for its address
        rows = [[at, *_cells(server)][first:] for at, each in found.items() for server in each.servers]
        print(terminal.table(["REPLICA", *_HEADING][first:], rows))
        sys.stdout.flush()  # the causes follow the table, on stderr so that scripts can still parse that
        for at, each in found.items():
            for server in each.servers:
                name = server.name if first else f"{server.name} at {at}"
                for trouble in _troubles(server):
                    terminal.progress(terminal.plain(f"{name}: {trouble}"))
            for predecessor in each.predecessors:
                terminal.progress(
                    terminal.plain(("" if first else f"{at}: ") + predecessor.summary(time.time()))
                )
    refused = {at: each.refused_reload for at, each in found.items() if each.refused_reload}
    for at, why in refused.items():
        terminal.remark(f"{at} refused its latest reload: {why}")
    down = any(server.fails_calls or server.rollback for each in found.values() for server in each.servers)
    return 1 if missing or down or refused else 0


def _troubles(server: ServerStatus) -> Iterator[str]:
    yield from server.troubles(now := time.time())
    if rollback := server.rollback:
        yield f"rolled back {humanize.ago(rollback.at, now)}: {rollback.why}"


def _print_json(found: Mapping[str, object]) -> None:
    replicas = [{"admin": at, **msgspec.to_builtins(each)} for at, each in found.items()]
    print(json.dumps({"replicas": replicas}, indent=2))


def _list_sessions(arguments: argparse.Namespace) -> int:
    path = "/sessions?server=" + quote(arguments.name[:256], safe="", errors="replace")
    too_old = (
        "If that is a bridge's admin_listen, its release cannot list sessions. Upgrade it, or give no NAME."
    )
    found, missing = admin_client.read_all(arguments, path, ServerSessions, too_old)
    first = 0 if len(found) + missing > 1 else 1
    if arguments.json:
        _print_json(found)
    elif any(each.server for each in found.values()):
        rows = [[at, *_session_cells(one)][first:] for at, each in found.items() for one in each.sessions]
        print(terminal.table(["REPLICA", *_SESSION_HEADING][first:], rows), flush=True)
    for at, each in found.items():
        name = (arguments.name if each.server else "mcp-bridge") + ("" if first else f" at {at}")
        for note in _notes(each) if not (arguments.json and each.server) else ():
            terminal.progress(terminal.plain(f"{name}: {note}"))
    return 1 if missing or any(not each.server or each.server.fails_calls for each in found.values()) else 0


def _notes(found: ServerSessions) -> Iterator[str]:
    if found.server is None:
        yield found.why or ""
        return
    yield from _troubles(found.server)
    if not found.total and not found.unlisted_predecessors:
        yield "it has no session. One starts when a call needs it."
    if left_out := found.total - len(found.sessions):
        yield f"{left_out:,} of its {found.total:,} sessions are left out. Idle ones are left out first."
    if found.server.queued:
        yield f"{humanize.plural(found.server.queued, 'call')} queued for a session."
    for pid in found.unlisted_predecessors:
        yield f"a predecessor (pid {pid}) did not list its sessions. It is busy, or of an earlier release."


def _session_cells(session: SessionStatus) -> list[object]:
    doing = [_doing(call) for call in session.calls[:2]]
    if session.call_count > len(doing):
        doing.append(f"{session.call_count - len(doing):,} more")
    if session.state != "open":
        doing.insert(0, session.state)
    if session.predecessor:
        doing = [*(doing or ["idle"]), f"held by predecessor {session.predecessor}"]
    return [
        session.session,
        session.pid,
        session.caller or None,
        session.client,
        humanize.duration(session.seconds),
        session.side,
        session.era,
        "; ".join(doing) or "idle",
    ]


def _doing(call: SessionCall) -> str:
    what = call.name or call.method
    lasted = f"{call.seconds:.0f} s" if call.seconds < 120 else humanize.duration(call.seconds)
    if call.state == "running":
        return f"running {what or 'a request of the bridge'} for {lasted}"
    doing = "waiting for an answer" if call.state == "waiting" else "finishing a cancelled call"
    return f"{doing}{f' to {what}' if what else ''} for {lasted}"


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
        None
        if server.percent is None
        else f"{server.percent:g}% ({'rolled back' if server.rollback else server.next_health})",
    ]
