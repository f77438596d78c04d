"""What a rollout has shown so far: how its two sides compare for each tool, and any rollback.

It holds names, counts and paths, and never a value. It is bounded, and replicas' evidence adds up.
"""

from collections.abc import Collection

from msgspec import Struct, field, structs

from bridge.core import limits
from bridge.core.interface import SideName
from bridge.telemetry.usage import OTHERS, Seen, SideUse


class Compared(Struct):
    """The calls that each side has taken over the same period."""

    current: SideUse = field(default_factory=SideUse)
    next: SideUse = field(default_factory=SideUse)

    def of(self, side: SideName) -> SideUse:
        return self.next if side == "next" else self.current

    def include(self, other: "Compared") -> None:
        self.current.include(other.current)
        self.next.include(other.next)

    @property
    def count(self) -> int:
        return self.current.count + self.next.count

    @property
    def has_worked(self) -> bool:
        return self.count > self.current.errors + self.next.errors

    @property
    def excess_errors(self) -> float:
        """How many more errors next has had than it would have at current's rate."""
        return self.next.errors - self.next.count * self.current.error_rate


class Mirrored(Struct):
    """What became of the copies of one tool's calls."""

    same: int = 0
    different: int = 0
    failed: int = 0
    dropped: int = 0  # never compared, as under load
    paths: list[str] = []  # at which results have differed
    failure: str | None = None  # how the latest failed copy ended
    last_wrong: float | None = None  # when a copy last differed or failed
    last_same: float | None = None

    @property
    def is_wrong_still(self) -> bool:
        return (self.last_wrong or 0) > (self.last_same or 0)

    @property
    def faults(self) -> list[str]:
        return [*self.paths, *([f"({self.failure})"] if self.failure else [])]

    def include(self, other: "Mirrored") -> None:
        self.same += other.same
        self.different += other.different
        self.failed += other.failed
        self.dropped += other.dropped
        self.paths = list(dict.fromkeys([*self.paths, *other.paths]))[: limits.MIRRORED_PATHS]
        self.failure = other.failure or self.failure
        self.last_wrong = max(filter(None, [self.last_wrong, other.last_wrong]), default=None)
        self.last_same = max(filter(None, [self.last_same, other.last_same]), default=None)


class Rollback(Struct, frozen=True):
    """Why the bridge has stopped sending calls to next."""

    tool: str  # the one that failed most; or a method, such as `initialize`
    why: str
    at: float  # in seconds since the epoch, as are all times here


class Terms(Struct, frozen=True):
    """Digests of the settings under which evidence was gathered. Each part lasts while its own holds."""

    sides: str = ""  # what the two servers are; empty outside a rollout
    next: str = ""  # the `next` table, for a rollback
    share: str = ""  # for `taken`
    ignored: str = ""  # `mirror_ignore`, for `mirror`


def _lacks_room(table: Collection[str], name: str) -> bool:
    return name not in table and name != OTHERS and len(table) - (OTHERS in table) >= limits.COUNTED_TOOLS


class Evidence(Struct):
    """All the evidence of one server's rollout. This is the format of its rollout file."""

    since: float
    version: int = 1
    terms: Terms = Terms()
    whole: Compared = field(default_factory=Compared)
    tools: dict[str, Compared] = {}  # other calls are here too, under their methods
    fallbacks: Seen = field(default_factory=Seen)
    taken: dict[SideName, int] = {}  # the calls that each side has served since the share last changed
    mirror: dict[str, Mirrored] = {}
    rollback: Rollback | None = None

    def real_percent(self, side: SideName) -> float | None:
        total = sum(self.taken.values())
        return round(100 * self.taken.get(side, 0) / total, 1) if total else None

    def tool(self, name: str) -> tuple[str, Compared]:
        """A tool's entry, and the name under which it is counted.

        A client can make up any name. So in a full table, one that has never worked makes room.
        """
        if _lacks_room(self.tools, name):
            doubtful = [key for key, each in self.tools.items() if not each.has_worked and key != OTHERS]
            if not doubtful:
                name = OTHERS
            else:
                least = self.tools.pop(min(doubtful, key=lambda key: self.tools[key].count))
                self.tools.setdefault(OTHERS, Compared()).include(least)
        if name not in self.tools:
            self.tools[name] = Compared()
        return name, self.tools[name]

    def mirrored(self, name: str) -> Mirrored:
        return self.mirror.setdefault(OTHERS if _lacks_room(self.mirror, name) else name, Mirrored())

    def include(self, other: "Evidence") -> None:
        """Add the counts of another process."""
        self.since = min(self.since, other.since)
        self.whole.include(other.whole)
        self.fallbacks.add(other.fallbacks.count, other.fallbacks.last)
        for name, compared in other.tools.items():
            self.tool(name)[1].include(compared)
        for side, count in other.taken.items():
            self.taken[side] = self.taken.get(side, 0) + count
        for name, mirrored in other.mirror.items():
            self.mirrored(name).include(mirrored)

    def under(self, terms: Terms, now: float) -> "Evidence":
        """What still holds of it under other terms. To lift a rollback is to try again, from nothing."""
        before = self.terms
        rollback = self.rollback if terms.next == before.next else None
        if terms.sides != before.sides or rollback != self.rollback:
            return Evidence(now, terms=terms, rollback=rollback)
        taken = self.taken if terms.share == before.share else {}
        mirror = self.mirror if terms.ignored == before.ignored else {}
        return structs.replace(self, terms=terms, taken=taken, mirror=mirror)
