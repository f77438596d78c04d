"""What `/status` serves: each server's health, and what it holds at this moment."""

import trio
from msgspec import Struct

from bridge.core import limits
from bridge.front.modern.parked_call import ParkedCall
from bridge.protocol.raw_json import read
from bridge.routing.server import Server


class Parked(Struct):
    """One parked call, as the status lists it."""

    method: str
    name: str | None  # of the tool or prompt
    caller: str
    seconds: float  # since its questions went out


class ServerStatus(Struct):
    """One server's health, and its counts of upstream sessions, calls and tasks."""

    name: str
    health: str
    reason: str | None
    era: str | None
    sessions: int
    running: int
    queued: int
    parked: int
    tasks: int
    percent: float | None  # the next side's share of calls, during a rollout
    next_health: str | None
    parked_calls: list[Parked]  # only those that have waited longest
    next_has_callers: bool = False
    both: bool = False  # it speaks both eras, and `era` is the one that a modern client gets

    @property
    def fails_calls(self) -> bool:
        takes_calls = bool(self.percent or self.next_has_callers)
        return self.health == "down" or (takes_calls and self.next_health == "down")


class Status(Struct):
    """The status of one replica."""

    version: str
    draining: bool
    servers: list[ServerStatus]
    refused_reload: str | None = None  # if the latest reload was refused, the reason


def _parked(parked: ParkedCall) -> Parked:
    call = parked.call
    name = None if call.method == "resources/read" else (read(call.params, "name", str) or "")[:128]
    seconds = round(trio.current_time() - parked.parked_at, 1)
    return Parked(call.method, name, call.client.caller.name[:128], seconds)


def status_of(server: Server) -> ServerStatus:
    rollout, waiting = server.rollout, sorted(server.modern.parking.waiting, key=lambda each: each.parked_at)
    stats, health = server.fronts.upstream.stats(), rollout.leading.health
    return ServerStatus(
        server.name,
        "draining" if server.fronts.draining else health.status,
        health.reason,
        rollout.leading.era,
        len(stats.sessions),
        max(0, sum(each.work.count for each in rollout.generations) - stats.queued - len(waiting)),
        stats.queued,
        len(waiting),
        len(server.fronts.tasks),
        rollout.share.percent if rollout.share else None,
        rollout.next.health.status if rollout.next else None,
        [_parked(each) for each in waiting[: limits.LISTED_PARKED_CALLS]],
        bool(rollout.share and rollout.share.callers),
        rollout.leading.both,
    )
