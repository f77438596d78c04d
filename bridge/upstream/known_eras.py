"""What is known of the eras that a server speaks, and of those that its tools need."""

import hashlib
import math
from typing import Literal

import structlog
import trio

from bridge.core import limits
from bridge.core.interface import Call
from bridge.core.settings import ServerSettings
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.raw_json import read
from bridge.protocol.revisions import ASKING, Era
from bridge.upstream.findings import FindingsFile
from bridge.upstream.transports.base import Dialect

# How an attempt at an era failed: the server said no; it exited, stayed silent or reported a fault; HTTP
# failed in a way that is no answer of the server's; or any of those while other sessions of the era are open.
Refusal = Literal["refused", "mute", "trouble", "in use"]

# In seconds
_DOUBT_LASTS = 60  # for which no session is opened in an era that failed, perhaps by accident
_REFUSAL_STANDS = 600  # before a refused era may be tried again, if there is a reason to
_NAME_LENGTH = 128


def other_era(era: Era) -> Era:
    return "legacy" if era == "modern" else "modern"


def era_of_dialect(dialect: Dialect) -> Era:
    return "modern" if dialect == "modern" else "legacy"


def subject_of(call: Call) -> str | None:
    """The tool, prompt or resource that a call is for, as it is remembered. None for any other call."""
    if call.method not in ASKING or (name := read(call.params, ASKING[call.method], str)) is None:
        return None
    if call.method == "resources/read" or len(name) > _NAME_LENGTH:  # a URI may hold a secret
        name = hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
    return f"{call.method} {name}"


class KnownEras:
    """Learns from handshakes and from calls that fail, and says which era a kind of client should get."""

    def __init__(self, settings: ServerSettings, dialects: list[Dialect], file: FindingsFile) -> None:
        self.changed = trio.Event()  # set, and replaced, when some client's usual era changes
        self.has_opened = False  # whether a session has opened in this run
        self._allowed = dialects
        self._eras = {era_of_dialect(dialect) for dialect in dialects}
        self._follows_client = settings.era == "client" and settings.sessions != "single"
        self._file, self._found = file, file.findings
        self._log = structlog.get_logger().bind(server=settings.name)
        self._refused_at = -math.inf
        self._feigned: Era | None = None  # it is refused, though a session may open in it
        self._doubted: dict[Era, float] = {}  # when each era last failed, if it has not opened since

    # Which era to use

    def is_possible(self, era: Era) -> bool:
        """Whether the settings allow an era, and the server is not known to refuse it."""
        return era in self._eras and (len(self._eras) == 1 or self._found.refuses != era)

    def is_doubted(self, era: Era) -> bool:
        """Whether an attempt at an era has just failed in a way that proves nothing."""
        return era in self._doubted and trio.current_time() < self._doubted[era] + _DOUBT_LASTS

    def usual(self, client_era: Era) -> Era:
        """The era for a client whose call has shown no need of its own."""
        wanted = client_era if self._follows_client else era_of_dialect(self._found.dialect or "modern")
        return wanted if self.is_possible(wanted) else other_era(wanted)

    def needed_by(self, call: Call) -> Era | None:
        needs = self._found.needs.get(call.client.era)
        return needs.get(subject_of(call) or "") if needs else None

    def needed_by_all(self, client_era: Era) -> Era | None:
        """The one era that the known needs agree on. None under `client`, where the client's own is kept."""
        eras = set(self._found.needs.get(client_era, {}).values())
        return eras.pop() if len(eras) == 1 and not self._follows_client else None

    def dialects(self, first: Era) -> list[Dialect]:
        """The dialects that the settings allow, in the order in which to try them."""
        speaks = self._found.speaks
        return sorted(self._allowed, key=lambda each: (era_of_dialect(each) != first, each not in speaks))

    def feigns(self, era: Era) -> bool:
        """Whether a session would open in `era`, but could run no call."""
        return self._feigned == era == self._found.refuses

    def speaks(self, dialect: Dialect) -> bool:
        return dialect in self._found.speaks

    @property
    def slowest_probe(self) -> float:
        """The most seconds that the server has taken to answer `server/discover`, its start included."""
        return self._found.slowest_probe

    # What to report

    def reached_in(self, client_era: Era) -> Era | None:
        """The usual era for a client, as far as a session has shown that the server speaks it."""
        usual, spoken = self.usual(client_era), self._spoken
        if usual in spoken or len(self._eras) == 1:
            return usual
        return other_era(usual) if spoken else None

    @property
    def is_over_sse(self) -> bool:
        """Whether a legacy session would first be tried by HTTP+SSE."""
        return "sse" in self._allowed and self.dialects("legacy")[0] == "sse"

    @property
    def both(self) -> bool:
        """Whether the server is known to speak both eras."""
        spoken = self._spoken
        return (
            "modern" in spoken and (len(spoken) == 2 or self._found.lists_legacy) and not self._found.refuses
        )

    @property
    def is_modern_untried(self) -> bool:
        return "modern" not in self._spoken and self._found.refuses != "modern"

    @property
    def needing_legacy(self) -> list[str]:
        """The tools, prompts and resources that have failed in the modern era for want of the legacy one."""
        needs = self._found.needs.values()
        return sorted({subject for each in needs for subject, era in each.items() if era == "legacy"})

    @property
    def _spoken(self) -> set[Era]:
        return set(map(era_of_dialect, self._found.speaks))

    # Learning

    def note_opened(
        self, dialect: Dialect, server: ServerDescription, failure: Refusal | None, lists_legacy: bool
    ) -> None:
        """A session has opened in `dialect`. `failure` is that of the other era, if it was tried first."""
        found, era, before = self._found, era_of_dialect(dialect), self._usual_eras
        if self.feigns(era) and not failure:
            return  # its start began before that was known
        self.has_opened = True
        self._doubted.pop(era, None)
        build = hashlib.sha256(server.info).hexdigest()[:16]
        is_upgraded = found.build not in ("", build) and not self._refusal_stands
        if found.refuses == era or is_upgraded:
            found.refuses = None
        if not (found.refuses and found.build):
            found.build = build
        found.speaks = sorted({dialect, *(each for each in found.speaks if era_of_dialect(each) != era)})
        if era == "modern":
            found.lists_legacy = lists_legacy
        if failure and self._proves_nothing(other_era(era), failure):
            self._doubted[other_era(era)] = trio.current_time()
        elif failure:
            self._refuse(other_era(era))
            found.build = build
        self._choose_dialect(dialect)
        self._save(before)

    def _proves_nothing(self, era: Era, how: Refusal) -> bool:
        """Whether a failure may be an accident. A second in a row, a while later, is not taken for one."""
        if how == "in use" or self.is_doubted(era):
            return True
        if how == "refused" or era in self._doubted:
            return False
        return era in self._spoken or era == "legacy" or (how == "trouble" and self._follows_client)

    def _choose_dialect(self, opened: Dialect) -> None:
        """Keep the dialect of `era = "auto"` for as long as the server speaks it."""
        found, era = self._found, era_of_dialect(opened)
        if found.dialect:
            is_found = era_of_dialect(found.dialect) == era or not self.is_possible(other_era(era))
        else:
            is_found = era == "modern" or not self.is_possible("modern")
        if is_found and found.dialect != opened and len(self._eras) > 1:
            self._log.info("found the server's era", dialect=opened, was=found.dialect)
            found.dialect = opened

    def note_refusal(self, era: Era) -> None:
        """The server cannot serve `era`, whatever it may say when a session opens."""
        before, self._feigned = self._usual_eras, era
        self._refuse(era)
        if self._found.speaks:
            self._choose_dialect(self._found.speaks[0])
        self._save(before)

    def _refuse(self, era: Era) -> None:
        self._found.refuses, self._refused_at = era, trio.current_time()
        self._found.speaks = [each for each in self._found.speaks if era_of_dialect(each) != era]
        self._found.build = ""  # the next session gives the build that the refusal holds for
        self._doubted.pop(era, None)

    def reconsider(self, era: Era) -> None:
        """A call has shown that it needs `era`. If that was refused long ago, let it be tried again."""
        if self._found.refuses == era and not self._refusal_stands:
            before, self._found.refuses = self._usual_eras, None
            self._save(before)

    @property
    def _refusal_stands(self) -> bool:
        return trio.current_time() < self._refused_at + _REFUSAL_STANDS

    def note_need(self, call: Call, era: Era) -> None:
        if subject := subject_of(call):
            needs = self._found.needs.setdefault(call.client.era, {})
            needs.pop(subject, None)
            needs[subject] = era
            if len(needs) > limits.KNOWN_NEEDS:
                del needs[next(iter(needs))]
            self._file.save()

    def note_probe_time(self, seconds: float) -> None:
        self._found.slowest_probe = max(self._found.slowest_probe, round(seconds))

    def note_late_probe(self, seconds: float) -> None:
        """A probe has succeeded after its time was up, whichever era the session then opens in."""
        self.note_probe_time(seconds)
        self._found.speaks = sorted({"modern", *self._found.speaks})

    @property
    def _usual_eras(self) -> tuple[Era, Era]:
        return self.usual("legacy"), self.usual("modern")

    def _save(self, usual_before: tuple[Era, Era]) -> None:
        if len(self._allowed) > 1:
            self._file.save()
        if self._usual_eras != usual_before:
            self.announce()

    def announce(self) -> None:
        """Wake those who wait for a client's era to change."""
        self.changed.set()
        self.changed = trio.Event()
