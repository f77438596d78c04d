"""Counts of how one server has been used. They are bounded, and replicas' counts add up."""

import bisect
import math
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from msgspec import Struct, field, structs

from bridge.core import limits
from bridge.protocol.revisions import Era, era_of

K = TypeVar("K")
V = TypeVar("V")

LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
OTHERS = "(others)"
_MINUTES, _HOURS = 60, 30 * 24  # how many of each are kept
_CALLER_LENGTH = 128


class Seen(Struct):
    """How often something has happened, and when it last did."""

    count: int = 0
    last: float = 0  # in seconds since the epoch, as are all times here

    def add(self, count: int, last: float) -> None:
        self.count += count
        self.last = max(self.last, last)


class Program(Struct, frozen=True):
    """A client, as it describes itself."""

    name: str
    version: str
    revision: str

    @property
    def era(self) -> Era:
        return era_of(self.revision)


class CallerUse(Seen, omit_defaults=True):
    """The calls that one caller has made with one program. Each further field is a time, or 0 for never."""

    translated: float = 0
    beyond_probe: float = 0  # a call other than `server/discover`, which a client that falls back makes too
    earlier_spell: float = 0  # of a legacy program: its last use before its client's latest modern one

    def include(self, other: "CallerUse") -> None:
        self.add(other.count, other.last)
        self.translated = max(self.translated, other.translated)
        self.beyond_probe = max(self.beyond_probe, other.beyond_probe)
        self.earlier_spell = max(self.earlier_spell, other.earlier_spell)


class ClientUse(Seen, kw_only=True):
    """The calls that one program has made."""

    program: Program
    callers: dict[str, CallerUse] = {}  # the anonymous one is ""

    def by(self, caller: str) -> CallerUse:
        """A caller's entry. In a full table, the half that were seen longest ago are merged."""
        if caller not in self.callers:
            if len(self.callers) >= limits.COUNTED_CALLERS:
                by_age = sorted(self.callers.keys() - {OTHERS}, key=lambda name: self.callers[name].last)
                for old in by_age[: limits.COUNTED_CALLERS // 2]:
                    self.callers.setdefault(OTHERS, CallerUse()).include(self.callers.pop(old))
            self.callers.setdefault(caller, CallerUse())
        return self.callers[caller]

    def include(self, other: "ClientUse") -> None:
        self.add(other.count, other.last)
        for caller, use in other.callers.items():
            self.by(caller).include(use)


def modern_since(legacy: Program, caller: str, among: Iterable[ClientUse]) -> float:
    """When the client that used a legacy program last worked in the modern era; 0 if it is not known to.

    A client is a caller's program of one name. Anonymous callers may be many, so there the version must be
    the same too.
    """
    if legacy.name in ("", OTHERS) or caller == OTHERS:
        return 0
    same = (
        each.callers[caller].beyond_probe
        for each in among
        if each.program.name == legacy.name and each.program.era == "modern" and caller in each.callers
        if caller or each.program.version == legacy.version
    )
    return max(same, default=0)


class SideUse(Seen):
    """Some calls that one side of a server has served, with their errors and latencies."""

    errors: int = 0
    seconds: float = 0
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))

    def count_call(self, failed: bool, seconds: float, now: float) -> None:
        self.add(1, now)
        self.errors += failed
        self.seconds += seconds
        self.latencies[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1

    def include(self, other: "SideUse") -> None:
        self.add(other.count, other.last)
        self.errors += other.errors
        self.seconds += other.seconds
        self.latencies = [a + b for a, b in zip(self.latencies, other.latencies, strict=False)]

    @property
    def is_whole(self) -> bool:
        """Whether it has a count for each latency, as one from a damaged file may not."""
        return len(self.latencies) > len(LATENCY_BOUNDS)

    @property
    def error_rate(self) -> float:
        return self.errors / self.count if self.count else 0

    @property
    def mean(self) -> float | None:
        return self.seconds / self.count if self.count else None

    def percentile(self, share: float) -> float | None:
        """The bound that this share of the calls kept under."""
        passed = 0
        for bound, count in zip(LATENCY_BOUNDS, self.latencies, strict=False):
            if (passed := passed + count) >= share * self.count > 0:
                return bound
        return None


class Errors(Seen):
    """The calls of one tool that have failed, in whatever way."""

    outcome: str = ""  # of the latest: as in the log, or else "given_up" or "broke_off"
    in_a_row: int = 0  # that have reached the server and failed since one last worked
    # Each such failure adds one, up to 10, and each success takes off three. So it stays high while more
    # than three calls in four fail.
    score: int = 0

    def note_failure(self) -> None:
        self.in_a_row, self.score = self.in_a_row + 1, min(self.score + 1, 10)

    def note_success(self) -> None:
        self.in_a_row, self.score = 0, max(self.score - 3, 0)

    @property
    def keep_coming(self) -> bool:
        return self.score >= 5


class Traffic(Struct, array_like=True):
    """The calls of each era's clients in one minute or one hour."""

    legacy: int = 0
    modern: int = 0


class Usage(Struct):
    """All the counts of one server. This is the format of its usage file."""

    since: float
    version: int = 1
    saved: float | None = None
    watched_since: float = 0  # when counting resumed after the latest break, if there was one
    clients: list[ClientUse] = []
    features: dict[str, Seen] = {}
    translated: Seen = field(default_factory=Seen)  # calls between a client and a server of different eras
    sides: dict[str, SideUse] = {}  # by a digest of their settings
    minutes: dict[int, Traffic] = {}  # by the number of the minute since the epoch
    hours: dict[int, Traffic] = {}
    errors: dict[str, Errors] = {}  # by the name of the tool, or for other calls by their method
    errors_by_minute: dict[int, int] = {}

    def errors_in_last_hour(self, now: float) -> int:
        return sum(count for minute, count in self.errors_by_minute.items() if minute > now // 60 - _MINUTES)


class EndedCall(NamedTuple):
    """What is counted of one call."""

    program: Program
    caller: str
    side: str  # the key of the generation that took it
    failed: bool
    seconds: float
    translated: bool
    is_probe: bool


def _with_callers(usage: Usage) -> list[ClientUse]:
    """A usage's clients. Those that an older release counted have no callers, and are taken as anonymous."""
    return [
        each
        if each.callers
        else structs.replace(
            each, callers={"": CallerUse(each.count, each.last, min(each.last, usage.translated.last))}
        )
        for each in usage.clients
    ]


class Counting:
    """Adds to a `Usage`, and keeps its tables within their bounds."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage
        self._index(_with_callers(usage))

    def _index(self, clients: list[ClientUse]) -> None:
        self.usage.clients = clients
        self._clients = {each.program: each for each in clients}
        self._by_name: dict[str, list[ClientUse]] = {}
        for each in clients:
            self._by_name.setdefault(each.program.name, []).append(each)

    def client(self, program: Program) -> ClientUse:
        if program not in self._clients and len(self._clients) >= limits.COUNTED_CLIENTS:
            self._make_room()
        if program not in self._clients:
            self._clients[program] = ClientUse(program=program)
            self.usage.clients.append(self._clients[program])
            self._by_name.setdefault(program.name, []).append(self._clients[program])
        return self._clients[program]

    def _make_room(self) -> None:
        """Merge the half of the programs that were seen longest ago, by revision, so that no call is lost."""
        by_age = sorted(self._clients.values(), key=lambda each: each.last)
        for old in [each for each in by_age if each.program.name != OTHERS][: limits.COUNTED_CLIENTS // 2]:
            others = Program(OTHERS, "", old.program.revision)
            self._clients.setdefault(others, ClientUse(program=others)).include(old)
            del self._clients[old.program]
        self._index(list(self._clients.values()))

    def use(self, program: Program, caller: str, calls: int, now: float) -> CallerUse:
        (client := self.client(program)).add(calls, now)
        use, namesakes = client.by(caller := caller[:_CALLER_LENGTH]), self._by_name[program.name]
        if (
            len(namesakes) > 1
            and program.era == "legacy"
            and modern_since(program, caller, namesakes) > use.last
        ):
            use.earlier_spell = use.last
        use.add(calls, now)
        return use

    def call(self, call: EndedCall, now: float) -> None:
        usage, use = self.usage, self.use(call.program, call.caller, 1, now)
        if not call.is_probe:
            use.beyond_probe = now
        if call.translated:
            use.translated = now
            usage.translated.add(1, now)
        side = _entry(
            usage.sides, call.side, SideUse, limits.COUNTED_SIDES, lambda key: usage.sides[key].last
        )
        side.count_call(call.failed, call.seconds, now)
        for series, width, kept in (usage.minutes, 60, _MINUTES), (usage.hours, 3600, _HOURS):
            traffic = _entry(series, int(now // width), Traffic, kept, float)
            if call.program.era == "legacy":
                traffic.legacy += 1
            else:
                traffic.modern += 1

    def error(self, tool: str, outcome: str, by_server: bool, now: float) -> None:
        usage = self.usage
        errors = _entry(usage.errors, tool, Errors, limits.COUNTED_TOOLS, lambda key: usage.errors[key].last)
        errors.add(1, now)
        errors.outcome = outcome
        if by_server:
            errors.note_failure()
        minute = int(now // 60)
        usage.errors_by_minute[minute] = _entry(usage.errors_by_minute, minute, int, _MINUTES, float) + 1


def _entry(table: dict[K, V], key: K, new: Callable[[], V], most: int, age: Callable[[K], float]) -> V:
    if key not in table:
        while len(table) >= most:
            del table[min(table, key=age)]
        table[key] = new()
    return table[key]


def merged(parts: Iterable[Usage]) -> Usage:
    """The sum of several replicas' counts."""
    total = Counting(whole := Usage(math.inf))
    for part in parts:
        whole.since = min(whole.since, part.since)
        whole.watched_since = max(whole.watched_since, part.watched_since, part.since)
        whole.translated.add(part.translated.count, part.translated.last)
        for client in _with_callers(part):
            total.client(client.program).include(client)
        for name, seen in part.features.items():
            whole.features.setdefault(name, Seen()).add(seen.count, seen.last)
        for key, side in part.sides.items():
            whole.sides.setdefault(key, SideUse()).include(side)
        for tool, errors in part.errors.items():
            all_errors = whole.errors.setdefault(tool, Errors())
            all_errors.outcome = errors.outcome if errors.last >= all_errors.last else all_errors.outcome
            all_errors.in_a_row = max(all_errors.in_a_row, errors.in_a_row)
            all_errors.score = max(all_errors.score, errors.score)
            all_errors.add(errors.count, errors.last)
        for minute, count in part.errors_by_minute.items():
            whole.errors_by_minute[minute] = whole.errors_by_minute.get(minute, 0) + count
        for series, more in (whole.minutes, part.minutes), (whole.hours, part.hours):
            for number, traffic in more.items():
                sum_ = series.setdefault(number, Traffic())
                sum_.legacy += traffic.legacy
                sum_.modern += traffic.modern
    return whole
