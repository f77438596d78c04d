"""What `/status` serves."""

import trio
from msgspec import Struct

from bridge.core import limits
from bridge.protocol.raw_json import read
from bridge.routing.server import Server


class Parked(Struct):
    method: str
    name: str | None  # of the tool or prompt
    caller: str
    seconds: float  # since its questions went out


class ServerStatus(Struct):
    name: str
    health: str
    reason: str | None
    era: str | None
    sessions: int
    running: int
    queued: int
    parked: int
    tasks: int
    percent: float | None  # of a rollout
    next_health: str | None
    parked_calls: list[Parked]  # the oldest
    next_has_callers: bool = False

    @property
    def fails_calls(self) -> bool:
        takes_calls = bool(self.percent or self.next_has_callers)
        return self.health == "down" or (takes_calls and self.next_health == "down")


class Status(Struct):
    version: str
    draining: bool
    servers: list[ServerStatus]
    refused_reload: str | None = None  # why, if the latest one was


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
        [
            Parked(
                each.call.method,
                None
                if each.call.method == "resources/read"
                else (read(each.call.params, "name", str) or "")[:128],
                each.call.client.caller.name[:128],
                round(trio.current_time() - each.parked_at, 1),
            )
            for each in waiting[: limits.LISTED_PARKED_CALLS]
        ],
        bool(rollout.share and rollout.share.callers),
    )
