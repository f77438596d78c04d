"""Counts of how one server has been used, and their file. They are bounded, and replicas' counts add up."""

import bisect
import math
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec
import structlog
import trio
from msgspec import Struct, field

from bridge.core import limits
from bridge.core.interface import Failure, Feature
from bridge.core.state_dir import write_file
from bridge.core.succession import Succession
from bridge.protocol.revisions import Era, era_of

K = TypeVar("K")
V = TypeVar("V")

LATENCY_BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
OTHERS = "(others)"
_MINUTES, _HOURS = 60, 30 * 24  # how many of each are kept
_BREAK = 3600  # seconds without a save, after which the bridge is taken to have been down
_SAVE_ANYWAY = 600  # seconds between saves when nothing changes, so that a quiet time is not taken for that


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


class ClientUse(Seen, kw_only=True):
    """The calls that one program has made."""

    program: Program


class SideUse(Seen):
    """The calls that a server has served under one set of settings, with their errors and latencies."""

    errors: int = 0
    seconds: float = 0
    latencies: list[int] = field(default_factory=lambda: [0] * (len(LATENCY_BOUNDS) + 1))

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

    outcome: str = ""  # of the latest: "tool_error", "error", or the reason of one of the bridge's errors
    in_a_row: int = 0  # that have reached the server and failed since one last worked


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


class Counting:
    """Adds to a `Usage`, and keeps its tables within their bounds."""

    def __init__(self, usage: Usage) -> None:
        self.usage = usage
        self._clients = {each.program: each for each in usage.clients}

    def client(self, program: Program) -> ClientUse:
        if program not in self._clients and len(self._clients) >= limits.COUNTED_CLIENTS:
            self._make_room()
        if program not in self._clients:
            self._clients[program] = ClientUse(program=program)
            self.usage.clients.append(self._clients[program])
        return self._clients[program]

    def _make_room(self) -> None:
        """Merge the half of the programs that were seen longest ago, by revision, so that no call is lost."""
        by_age = sorted(self._clients.values(), key=lambda each: each.last)
        for old in [each for each in by_age if each.program.name != OTHERS][: limits.COUNTED_CLIENTS // 2]:
            others = Program(OTHERS, "", old.program.revision)
            self._clients.setdefault(others, ClientUse(program=others)).add(old.count, old.last)
            del self._clients[old.program]
        self.usage.clients = list(self._clients.values())

    def call(
        self, program: Program, legacy: bool, side: str, failed: bool, seconds: float, now: float
    ) -> None:
        usage = self.usage
        self.client(program).add(1, now)
        use = _entry(usage.sides, side, SideUse, limits.COUNTED_SIDES, lambda key: usage.sides[key].last)
        use.add(1, now)
        use.errors += failed
        use.seconds += seconds
        use.latencies[bisect.bisect_left(LATENCY_BOUNDS, seconds)] += 1
        for series, width, kept in (usage.minutes, 60, _MINUTES), (usage.hours, 3600, _HOURS):
            traffic = _entry(series, int(now // width), Traffic, kept, float)
            if legacy:
                traffic.legacy += 1
            else:
                traffic.modern += 1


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
        for client in part.clients:
            total.client(client.program).add(client.count, client.last)
        for name, seen in part.features.items():
            whole.features.setdefault(name, Seen()).add(seen.count, seen.last)
        for key, side in part.sides.items():
            (into := whole.sides.setdefault(key, SideUse())).add(side.count, side.last)
            into.errors += side.errors
            into.seconds += side.seconds
            into.latencies = [a + b for a, b in zip(into.latencies, side.latencies, strict=False)]
        for tool, errors in part.errors.items():
            all_errors = whole.errors.setdefault(tool, Errors())
            all_errors.outcome = errors.outcome if errors.last >= all_errors.last else all_errors.outcome
            all_errors.in_a_row = max(all_errors.in_a_row, errors.in_a_row)
            all_errors.add(errors.count, errors.last)
        for minute, count in part.errors_by_minute.items():
            whole.errors_by_minute[minute] = whole.errors_by_minute.get(minute, 0) + count
        for series, more in (whole.minutes, part.minutes), (whole.hours, part.hours):
            for number, traffic in more.items():
                sum_ = series.setdefault(number, Traffic())
                sum_.legacy += traffic.legacy
                sum_.modern += traffic.modern
    return whole


def _is_known_format(usage: Usage) -> bool:
    has_all_buckets = all(len(side.latencies) > len(LATENCY_BOUNDS) for side in usage.sides.values())
    return usage.version == 1 and has_all_buckets


class UsageStore:
    """Keeps one server's counts, and saves them to its usage file if it has one."""

    def __init__(self, path: Path | None, succession: Succession | None = None) -> None:
        self._succession = succession or Succession()
        self.failure_counts: Counter[Failure] = Counter()  # since the bridge started
        self._path = path
        self._log = structlog.get_logger().bind(path=str(path))
        self._saving = trio.Lock()
        self.replace(self._load() or Usage(time.time()))

    def replace(self, usage: Usage) -> None:
        self.usage, self._counting, self._unsaved = usage, Counting(usage), True

    def take(self) -> Usage:
        """Give up the counts so far, for another process to add to its own."""
        taken = self.usage
        self.replace(Usage(taken.since))
        return taken

    def add(self, usage: Usage) -> None:
        self.replace(merged([self.usage, usage]))

    def _load(self) -> Usage | None:
        try:
            usage = msgspec.json.decode(self._path.read_text("utf-8-sig"), type=Usage) if self._path else None
            if usage and not _is_known_format(usage):
                raise ValueError("this release does not know its format")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as cause:
            self._log.error(
                "left an unreadable usage file alone; remove it to keep counts again", why=str(cause)
            )
            self._path = None
            return None
        if usage and usage.saved and time.time() > usage.saved + _BREAK:
            usage.watched_since = time.time()  # silence means nothing while no one could call
        return usage

    def count_call(
        self, program: Program, legacy: bool, side: str, failed: bool, seconds: float, translated: bool
    ) -> None:
        self._counting.call(program, legacy, side, failed, seconds, now := time.time())
        if translated:
            self.usage.translated.add(1, now)
        self._unsaved = True

    def count_error(self, tool: str, outcome: str, by_server: bool) -> None:
        """Count a failed call. It is `by_server` if the server took it, and then failed at it."""
        usage, now = self.usage, time.time()
        errors = _entry(usage.errors, tool, Errors, limits.COUNTED_TOOLS, lambda key: usage.errors[key].last)
        errors.add(1, now)
        errors.outcome = outcome
        errors.in_a_row += by_server
        minute = int(now // 60)
        usage.errors_by_minute[minute] = _entry(usage.errors_by_minute, minute, int, _MINUTES, float) + 1
        self._unsaved = True

    def note_success(self, tool: str) -> None:
        if errors := self.usage.errors.get(tool):
            errors.in_a_row = 0

    def count_use(self, feature: Feature) -> None:
        self.usage.features.setdefault(feature, Seen()).add(1, time.time())
        self._unsaved = True

    def note_presence(self, program: Program) -> None:
        """Note that a legacy client is connected, though it makes no call."""
        self._counting.client(program).add(0, time.time())
        self._unsaved = True

    async def save(self) -> None:
        async with self._saving:
            is_due = self._unsaved or time.time() > (self.usage.saved or 0) + _SAVE_ANYWAY
            if self._path and self._succession.is_main and is_due:
                self._unsaved, self.usage.saved = False, time.time()
                try:
                    await trio.to_thread.run_sync(write_file, self._path, msgspec.json.encode(self.usage))
                except OSError as cause:
                    self._unsaved = True
                    self._log.warning("could not write a state file", why=cause.strerror)
