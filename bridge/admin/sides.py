"""The sides of a server, as the report gives them."""

from collections.abc import Iterable

from msgspec import Struct, structs

from bridge.core.interface import Caller, SideName
from bridge.routing.generation import Generation
from bridge.routing.server import Server
from bridge.telemetry.usage import OTHERS


class Side(Struct):
    """One side of a server's rollout, and the share of calls that it takes."""

    side: SideName
    key: str  # its key in `Usage.sides`
    era: str | None
    percent: float
    callers: list[str]  # those that the rollout names
    both: bool = False  # it speaks both eras
    modern_untried: bool = False
    needs_legacy: list[str] = []  # the method and name of each call that has failed in the modern era
    trouble: str | None = None  # while it is down or failing, such as "down (start_failed)"
    seen_callers: list[str] = []  # during a rollout, the callers who are on it, the most recent first
    real_percent: float | None = None  # of the calls since the share was set

    @property
    def takes_calls(self) -> bool:
        return bool(self.percent or self.callers)


def sides_of(server: Server) -> list[Side]:
    rollout, share = server.rollout, server.rollout.share
    if not (rollout.next and share):
        return [_side(rollout.current, 100, [], [])]
    uses = [pair for client in server.usage_store.usage.clients for pair in client.callers.items()]
    names = dict.fromkeys(name for name, _ in sorted(uses, key=lambda pair: -pair[1].last))
    on: dict[Generation, list[str]] = {rollout.current: [], rollout.next: []}
    for name in [name for name in names if name not in ("", OTHERS)]:
        on[rollout.side_of_caller(Caller(name))].append(name)
    return [
        _side(rollout.current, 100 - share.percent, [], on[rollout.current]),
        _side(rollout.next, share.percent, list(share.callers), on[rollout.next]),
    ]


def _side(generation: Generation, percent: float, callers: list[str], seen_callers: list[str]) -> Side:
    eras, health = generation.context.eras, generation.monitor.health
    known = eras.both, eras.is_modern_untried, eras.needing_legacy
    trouble = f"{health.status} ({health.reason})" if health.is_bad else None
    return Side(
        generation.side, generation.key, generation.era, percent, callers, *known, trouble, seen_callers
    )


def merged_sides(known: Iterable[Side]) -> list[Side]:
    """What several replicas know of a server's sides."""
    sides: dict[tuple[str, str], Side] = {}
    for side in known:
        sides[side.side, side.key] = _merged(sides.get((side.side, side.key), side), side)
    return list(sides.values())


def _merged(one: Side, other: Side) -> Side:
    return structs.replace(
        max(one, other, key=lambda each: each.takes_calls),
        era=oldest_era(each.era for each in (one, other) if not each.modern_untried) or one.era or other.era,
        both=one.both or other.both,
        modern_untried=one.modern_untried and other.modern_untried,
        needs_legacy=sorted({*one.needs_legacy, *other.needs_legacy}),
        trouble=one.trouble or other.trouble,
        seen_callers=list(dict.fromkeys([*one.seen_callers, *other.seen_callers])),
    )


def oldest_era(eras: Iterable[str | None]) -> str | None:
    return min(filter(None, eras), default=None)
