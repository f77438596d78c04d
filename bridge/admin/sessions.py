"""What `/sessions?server=NAME` serves: a server's upstream sessions, and what each is doing.

It is apart from `/status`, which would else grow with the sessions. It has no arguments and no resource URIs.
"""

import heapq
from collections.abc import Iterable
from typing import Protocol

import trio
from msgspec import Struct

from bridge.admin.status import ServerStatus, including, status_of
from bridge.core import limits
from bridge.core.interface import client_name
from bridge.protocol.raw_json import value_of
from bridge.routing.generation import Generation
from bridge.routing.registry import Registry
from bridge.routing.server import Server
from bridge.upstream.pool.lease import Lease, LeaseState
from bridge.upstream.pool.slot import Slot

_DOING = {LeaseState.ACTIVE: "running", LeaseState.PARKED: "waiting", LeaseState.CANCELLED: "cancelled"}


class SessionCall(Struct):
    """A call on an upstream session."""

    state: str  # "running", "waiting" for its client's answer, or "cancelled" and not yet answered
    method: str | None  # None for a modern server's round, which the bridge does not keep
    name: str | None  # of the tool or prompt
    seconds: float  # in that state


class SessionStatus(Struct):
    """One upstream session."""

    session: str | None  # as `tap` names it
    pid: int | None  # None for a server at a URL
    caller: str  # empty if callers share it, or have no names
    client: str | None  # the legacy client that has it to itself
    seconds: float  # since it began to start
    side: str
    era: str | None  # None while it starts
    state: str  # "starting", "open", "retiring" or "stopping"
    calls: list[SessionCall]  # only those that have lasted longest
    call_count: int
    predecessor: int | None = None  # the pid of the process from before an upgrade that has it


class SessionList(Struct):
    """The sessions of one server that an operator is most likely to look for, and how many there are."""

    sessions: list[SessionStatus] = []
    total: int = 0


class ServerSessions(Struct):
    """What one replica has of one server."""

    server: ServerStatus | None  # None if it has no such server
    why: str | None = None  # and if so, a sentence that says what it has
    sessions: list[SessionStatus] = []
    total: int = 0
    unlisted_predecessors: list[int] = []  # the pids of those that have sessions, and did not list them


class SessionSource(Protocol):
    """The processes from before an upgrade."""

    def statuses_of(self, server: str) -> list[ServerStatus]: ...

    async def sessions_of(self, server: str) -> dict[int, SessionList | None]: ...


async def server_sessions(servers: Registry, name: str, predecessors: SessionSource) -> ServerSessions:
    if (server := servers.named.get(name)) is None:
        return ServerSessions(None, servers.why_unknown(name))
    status, own = including(status_of(server), predecessors.statuses_of(name)), sessions_of(server)
    theirs = await predecessors.sessions_of(name)
    for pid, found in theirs.items():
        for session in found.sessions if found else ():
            session.predecessor = pid
    lists = [own, *filter(None, theirs.values())]
    sessions = _foremost(session for each in lists for session in each.sessions)
    unlisted = [pid for pid, found in theirs.items() if found is None]
    return ServerSessions(status, None, sessions, sum(each.total for each in lists), unlisted)


def sessions_of(server: Server) -> SessionList:
    now = trio.current_time()
    found = [
        _session(slot, generation, generation in server.sides, now)
        for generation in server.generations
        for slot in generation.upstream.slots
    ]
    return SessionList(_foremost(found), len(found))


def _foremost(sessions: Iterable[SessionStatus]) -> list[SessionStatus]:
    """Idle sessions come last, and otherwise the longest call or the oldest session comes first."""

    def rank(each: SessionStatus) -> tuple[bool, float]:
        return each.state == "open" and not each.calls, -(
            each.calls[0].seconds if each.calls else each.seconds
        )

    return heapq.nsmallest(limits.LISTED_SESSIONS, sessions, key=rank)


def _session(slot: Slot, generation: Generation, takes_calls: bool, now: float) -> SessionStatus:
    session, info, connection = slot.session, slot.info, slot.connection
    calls, count = [], 0
    state = "stopping" if slot.is_ending else "starting"
    if session and not slot.is_ending:
        state = "open" if session.is_open and takes_calls else "retiring"
        leases = [*session.leases.live.values(), *session.leases.cancelled.values()]
        oldest = heapq.nsmallest(limits.LISTED_SESSION_CALLS, leases, key=lambda lease: lease.since)
        calls, count = [_call(lease, now) for lease in oldest], len(leases)
        if session.description.era == "modern" and (since := session.parked_since) is not None:
            calls.append(SessionCall("waiting", None, None, round(now - since, 1)))
            count += 1
    return SessionStatus(
        str(connection.number) if connection else None,
        connection.transport.pid if connection else None,
        info.caller.name[:128],
        client_name(info.client_session.client.info) if info.client_session else None,
        round(now - slot.began, 1),
        generation.side,
        session.description.era if session else None,
        state,
        calls,
        count,
    )


def _call(lease: Lease, now: float) -> SessionCall:
    name = value_of(lease.name) if lease.name else None
    name = name[:128] if isinstance(name, str) else None
    return SessionCall(_DOING[lease.state], lease.method, name, round(now - lease.since, 1))
