"""One server's rollout on trial: its evidence is gathered here, and here it is rolled back."""

import time
from collections.abc import Callable

import structlog
from msgspec import structs

from bridge.config.validate_server import is_secret_name
from bridge.core.errors import CLIENT_FAULTS
from bridge.core.interface import SideName
from bridge.core.settings import RolloutSettings, ServerSettings, short_digest
from bridge.routing.trial.error_watch import ErrorWatch
from bridge.routing.trial.file import EvidenceFile
from bridge.telemetry.evidence import Evidence, Rollback, Terms

# These outcomes say nothing of a side: the call goes on, or the client or the operator ended it.
_NO_EVIDENCE = ("input_required", "cancelled", "interrupted", "draining", "sign_in_required", *CLIENT_FAULTS)


class Trial:
    """Keeps the evidence that holds for the present settings, and says which share next is to get."""

    def __init__(self, name: str, file: EvidenceFile) -> None:
        self.evidence = file.load() or Evidence(time.time())
        self.wanted: RolloutSettings | None = None  # as it is configured
        self.on_share_changed: Callable[[], None] = lambda: None
        self._file = file
        self._watch: ErrorWatch | None = None
        self._log = structlog.get_logger().bind(server=name)

    @property
    def share(self) -> RolloutSettings | None:
        """The settings of the rollout, with no share for next once it has been rolled back."""
        if self.wanted and self.evidence.rollback:
            return structs.replace(self.wanted, percent=0, callers=())
        return self.wanted

    def follow(self, settings: ServerSettings) -> None:
        """Take new settings, and drop the evidence that does not hold for them."""
        before, is_first = self.evidence, self.wanted is None
        self.wanted = settings.next
        self.evidence = before.under(_terms_of(settings), time.time())
        if self._watch is None or self.evidence.terms != before.terms:
            self._watch_anew()
        if before.rollback and not self.evidence.rollback:
            self._log.info("the rollback has been lifted, since next has changed")
        elif is_first and (rollback := self.evidence.rollback):
            self._log_rollback("the rollout is still rolled back", rollback)

    def _watch_anew(self) -> None:
        most = self.wanted.max_error_percent if self.wanted else None
        self._watch = None if most is None else ErrorWatch(self.evidence, most)

    def count_call(self, side: SideName, tool: str, outcome: str, seconds: float) -> None:
        """Count a call whose client got this side's outcome."""
        if outcome not in _NO_EVIDENCE:
            self.evidence.taken[side] = self.evidence.taken.get(side, 0) + 1
            self._compare(side, tool, outcome, seconds)

    def count_fallback(self, tool: str, reason: str, seconds: float) -> None:
        """Count a call that next did not run, and that is about to go to current."""
        self.evidence.fallbacks.add(1, time.time())
        if reason not in _NO_EVIDENCE:
            self._compare("next", tool, reason, seconds)

    def _compare(self, side: SideName, tool: str, outcome: str, seconds: float) -> None:
        evidence, failed, now = self.evidence, outcome not in ("ok", "task"), time.time()
        tool, totals = evidence.tool(tool)
        watch = self._watch if side == "next" and not evidence.rollback else None
        if watch:
            watch.before_counting(tool, totals)
        for each in totals, evidence.whole:
            each.of(side).count_call(failed, seconds, now)
        if watch and (rollback := watch.judge(tool, outcome if failed else None)):
            evidence.rollback, evidence.taken = rollback, {}
            self._log_rollback("rolled back", rollback)
            self.on_share_changed()

    def _log_rollback(self, event: str, rollback: Rollback) -> None:
        advice = "All calls go to current until you change the next table and reload."
        self._log.error(event, tool=rollback.tool, why=rollback.why, advice=advice)

    async def save(self) -> None:
        await self._file.save(self.evidence)

    # Through an upgrade

    def take(self) -> Evidence:
        """Give up the counts so far, for another process to add to its own."""
        taken = self.evidence
        self.evidence = Evidence(taken.since, terms=taken.terms, rollback=taken.rollback)
        self._watch_anew()
        return taken

    def add(self, other: Evidence) -> None:
        self.evidence.include(other.under(self.evidence.terms, time.time()))

    def replace(self, other: Evidence) -> None:
        """Take all of a predecessor's evidence, in place of what the file held."""
        self.evidence = other.under(self.evidence.terms, time.time())
        self._watch_anew()
        self.on_share_changed()


def _what_it_is(side: ServerSettings) -> object:
    """The settings that can make it another server. A new secret does not."""
    plain = {name: value for name, value in (side.env | side.headers).items() if not is_secret_name(name)}
    return side.command, side.args, side.cwd, side.url, plain


def _terms_of(settings: ServerSettings) -> Terms:
    if (rollout := settings.next) is None:
        return Terms()
    return Terms(
        short_digest(list(map(_what_it_is, settings.sides))),
        rollout.digest,
        short_digest([rollout.percent, sorted(rollout.callers)]),
        short_digest(sorted(rollout.mirror_ignore)),
    )
