"""Whether a server still needs the bridge."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from bridge.admin.holdouts import LegacyClients, LegacyUse, named
from bridge.admin.humanize import ago, day, duration, listed, plural
from bridge.admin.sides import Side
from bridge.telemetry.evidence import Evidence
from bridge.telemetry.usage import OTHERS, Usage

_NAMED_TOOLS = 10
_LISTED_HOLDOUTS = 200
_DOUBT_LASTS = 86400  # seconds for which a tool's errors or wrong copies count, unless it works again sooner

State = Literal["needed", "unneeded", "undecided"]


class Verdict(Struct):
    """Whether a server still needs the bridge, with the sentence and the figures that say why."""

    state: State
    text: str
    evidence: list[str]
    in_the_way: list[LegacyUse] = []  # the most recent first


class Judge:
    """Judges one server. The first of its `_objections` is the verdict."""

    def __init__(
        self, usage: Usage, sides: list[Side], rollout: Evidence | None, now: float, quiet_needed: float
    ) -> None:
        """`quiet_needed` is the seconds without translation after which a server needs none."""
        self._usage = usage
        self._rollout = rollout or Evidence(now)
        self._active = [side for side in sides if side.takes_calls]
        self._now = now
        self._quiet_needed = quiet_needed
        self._start = now - quiet_needed
        self._legacy = LegacyClients(usage, self._start)
        self._quiet = now - max(usage.watched_since, self._legacy.last_translated)
        self._was_translated = self._legacy.last_translated > self._start
        subjects = {subject for side in self._active for subject in side.needs_legacy}
        self._needs_legacy = sorted(subject.removeprefix("tools/call ") for subject in subjects)

    def verdict(self, additions: list[str], missing: int) -> Verdict:
        """`missing` is how many replicas gave no report."""
        evidence = list(self._figures())
        if objection := next(self._objections(missing), None):
            return Verdict(*objection, evidence, self._holdouts[:_LISTED_HOLDOUTS])
        if additions:
            evidence.append(f"the bridge also provides {', '.join(additions)}")
        if any(each.last > self._start for each in self._usage.clients):
            text = f"no translation for {duration(self._quiet)}: clients can connect directly"
        else:
            text = f"no calls for {duration(self._quiet_needed)} or more: the server may be unused"
        return Verdict("unneeded", text, evidence)

    def _figures(self) -> Iterator[str]:
        usage, now = self._usage, self._now
        calls = plural(sum(each.count for each in usage.clients), "call")
        yield f"{calls} in the {duration(now - usage.since)} since {day(usage.since)}"
        last = f", the last {ago(usage.translated.last, now)}" if usage.translated.count else ""
        yield f"{usage.translated.count:,} translated{last}"
        if self._legacy.fallen_back:
            yield f"modern since one fallback to legacy, so not counted: {named(self._legacy.fallen_back)}"
        if self._needs_legacy and self._quiet >= self._quiet_needed:
            yield self._legacy_need
        if wrong := {tool: each.last_wrong for tool, each in self._rollout.mirror.items() if each.last_wrong}:
            tools = listed(sorted(wrong), _NAMED_TOOLS)
            yield f"next's copies of {tools} differed or failed, the last {ago(max(wrong.values()), now)}"

    @property
    def _legacy_need(self) -> str:
        return f"the legacy era is still needed by {listed(self._needs_legacy, _NAMED_TOOLS)}"

    @property
    def _holdouts(self) -> list[LegacyUse]:
        """A legacy client can reach a server of both eras directly, unless it has needed translation."""
        is_direct = all(side.both for side in self._active) and not self._was_translated
        return [] if is_direct else self._legacy.holdouts

    def _objections(self, missing: int) -> Iterator[tuple[State, str]]:
        yield from self._era_objections()
        if holdouts := self._holdouts:
            count = plural(len({each.client for each in holdouts}), "legacy client")
            more = "at least " if any(each.client == OTHERS for each in holdouts) else ""
            seen = ago(holdouts[0].last, self._now)
            yield "needed", f"needed by {more}{count}, last seen {seen}: {named(holdouts)}"
        yield from (("undecided", f"undecided: {text}") for text in self._troubles())
        if missing:
            yield "undecided", f"undecided: {plural(missing, 'replica')} gave no report"
        if self._quiet < self._quiet_needed:
            quiet, needed = duration(self._quiet), duration(self._quiet_needed)
            yield "undecided", f"too early to tell: no translation for {quiet} of {needed}"

    def _era_objections(self) -> Iterator[tuple[State, str]]:
        as_legacy = [side for side in self._active if side.era == "legacy" and not side.both]
        if legacy_only := [side for side in as_legacy if not side.modern_untried]:
            share = sum(side.percent for side in legacy_only)
            partly = "" if share >= 100 else f" for {share:g}% of calls" if share else " for some callers"
            yield "needed", f"needed: the server is legacy{partly}"
        if as_legacy and self._was_translated:
            yield "needed", "needed: calls are translated, and the modern era was not tried"
        if as_legacy:
            yield "undecided", "undecided: the modern era was not tried"
        if self._needs_legacy and self._quiet < self._quiet_needed:
            yield "needed", f"needed: {self._legacy_need}"
        if unreached := [side.side for side in self._active if side.era is None]:
            yield (
                "undecided",
                f"undecided: {'next' if unreached == ['next'] else 'the server'} has not been reached yet",
            )

    def _troubles(self) -> Iterator[str]:
        for side in self._active:
            if side.trouble:
                yield f"{'next' if side.side == 'next' else 'the server'} is {side.trouble}"
        rollout, errors, recent = self._rollout, self._usage.errors, self._now - _DOUBT_LASTS
        if rollout.rollback:
            yield f"next was rolled back, for errors of {rollout.rollback.tool}"
        if failing := [tool for tool, each in errors.items() if each.keep_coming and each.last > recent]:
            yield f"calls keep failing for {listed(sorted(failing), _NAMED_TOOLS)}"
        if not any(side.side == "next" for side in self._active):
            return
        if rollout.fallbacks.last > max(recent, self._start):
            yield f"calls have fallen back to current, the last {ago(rollout.fallbacks.last, self._now)}"
        copies = rollout.mirror.items()
        if wrong := [
            tool for tool, each in copies if each.is_wrong_still and (each.last_wrong or 0) > recent
        ]:
            yield f"next's latest copy of {listed(sorted(wrong), _NAMED_TOOLS)} differed or failed"
