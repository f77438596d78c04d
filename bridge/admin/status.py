"""What `/status` serves: each server's health, and what it holds at this moment."""

from collections.abc import Sequence

import trio
from msgspec import Struct, structs

from bridge.admin import humanize
from bridge.core import limits
from bridge.protocol.raw_json import read
from bridge.routing.server import Server
from bridge.telemetry.evidence import Rollback
from bridge.telemetry.waiting_calls import WaitingCall

_BAD = ("down", "failing")
_COUNTS = ("sessions", "running", "queued", "parked", "tasks")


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
    detail: str | None = None  # while it is down or failing, a sentence with the cause
    since: float | None = None  # and when that began, in seconds since the epoch
    next_reason: str | None = None
    next_detail: str | None = None
    next_since: float | None = None
    rollback: Rollback | None = None

    @property
    def fails_calls(self) -> bool:
        takes_calls = bool(self.percent or self.next_has_callers)
        return self.health in _BAD or (takes_calls and self.next_health in _BAD)

    def troubles(self, now: float) -> list[str]:
        """A sentence for each side that is down or failing."""
        sides = [("next", self.next_health, self.next_detail, self.next_since)]
        if self.percent != 100:  # or else `health` is that of the next side too
            sides.insert(0, ("current" if self.next_health else "", self.health, self.detail, self.since))
        return [
            f"{side} {health} for {humanize.duration(now - since)}: {detail}".lstrip()
            for side, health, detail, since in sides
            if health in _BAD and since is not None
        ]


class PredecessorStatus(Struct):
    """A process from before an upgrade, and what it still holds of all servers together."""

    pid: int
    version: str
    since: float  # when it handed over, in seconds since the epoch
    until: float  # when its `upgrade_timeout` passes
    sessions: int
    running: int
    queued: int
    parked: int
    tasks: int

    def summary(self, now: float) -> str:
        counts = {
            "session": self.sessions,
            "running call": self.running,
            "queued call": self.queued,
            "parked call": self.parked,
            "task": self.tasks,
        }
        held = ", ".join(humanize.plural(n, noun) for noun, n in counts.items() if n) or "no call or session"
        left = humanize.duration(max(self.until - now, 0))
        return f"A predecessor (pid {self.pid}, {self.version}) still has {held}. It may stay for {left}."


class Status(Struct):
    """The status of one replica. Its servers' counts include what its predecessors hold."""

    version: str
    draining: bool
    servers: list[ServerStatus]
    refused_reload: str | None = None  # if the latest reload was refused, the reason
    pid: int | None = None  # of the main process
    predecessors: list[PredecessorStatus] = []
    refused_reload_at: float | None = None  # in seconds since the epoch


def totals_of(servers: Sequence[ServerStatus]) -> dict[str, int]:
    return {key: sum(getattr(server, key) for server in servers) for key in _COUNTS}


def including(own: ServerStatus, elsewhere: Sequence[ServerStatus]) -> ServerStatus:
    """A server's status, with what predecessors hold of it."""
    parts = [own, *elsewhere]
    totals, calls = totals_of(parts), [call for each in parts for call in each.parked_calls]
    return structs.replace(
        own,
        health="ok" if own.health == "idle" and totals["sessions"] else own.health,
        era=next(filter(None, (each.era for each in parts)), None),
        parked_calls=sorted(calls, key=lambda call: -call.seconds)[: limits.LISTED_PARKED_CALLS],
        **totals,
    )


def _parked(parked: WaitingCall) -> Parked:
    call = parked.call
    name = None if call.method == "resources/read" else (read(call.params, "name", str) or "")[:128]
    seconds = round(trio.current_time() - parked.since, 1)
    return Parked(call.method, name, call.client.caller.name[:128], seconds)


def status_of(server: Server) -> ServerStatus:
    rollout, legacy = server.rollout, server.waiting_calls
    held = [WaitingCall(each.call, each.parked_at) for each in server.modern.parking.waiting]
    held += legacy.in_call.values()
    waiting = sorted([*held, *legacy.between_rounds.values()], key=lambda each: each.since)
    stats, health = server.fronts.upstream.stats(), rollout.leading.monitor.health
    next_health = rollout.next.monitor.health if rollout.next else None
    return ServerStatus(
        server.name,
        "draining" if server.fronts.draining else health.status,
        health.reason,
        rollout.leading.era,
        len(stats.sessions),
        max(0, sum(each.work.count for each in rollout.generations) - stats.queued - len(held)),
        stats.queued,
        len(waiting),
        len(server.fronts.tasks),
        rollout.share.percent if rollout.share else None,
        next_health.status if next_health else None,
        [_parked(each) for each in waiting[: limits.LISTED_PARKED_CALLS]],
        bool(rollout.share and rollout.share.callers),
        rollout.leading.both,
        health.detail,
        health.since,
        next_health.reason if next_health else None,
        next_health.detail if next_health else None,
        next_health.since if next_health else None,
        server.trial.evidence.rollback,
    )
