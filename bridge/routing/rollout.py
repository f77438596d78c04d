"""Which generation of a server takes which calls: the current one or, during a rollout, the next."""

import hashlib
import random

import trio

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.interface import Caller, Client, GenerationLabels, Origin, SessionInfo
from bridge.core.settings import RolloutSettings, ServerSettings
from bridge.routing.generation import Generation, digest_of, identity_of
from bridge.routing.health import Health
from bridge.routing.process_context import ProcessContext
from bridge.routing.trial.fallback import holds_state_of
from bridge.routing.trial.trial import Trial
from bridge.telemetry.usage_store import UsageStore

# Seconds for which an old generation may keep a `single` one from starting, only to wait for its clients.
# It is half of the default `queue_timeout`, so that the calls that wait meanwhile are served.
SINGLE_HANDOVER = 15


class Rollout:
    """Starts and retires one server's generations as its settings change, and assigns clients to sides."""

    current: Generation

    def __init__(
        self, process: ProcessContext, usage_store: UsageStore, trial: Trial, nursery: trio.Nursery
    ) -> None:
        self.generations: list[Generation] = []  # oldest first, including those that are only finishing calls
        self.next: Generation | None = None
        self.share: RolloutSettings | None = None  # which clients go to the next side
        self.changed = trio.Event()
        self.trial = trial
        trial.on_share_changed = self._take_share_from_trial
        self._fallen_back: BoundedDict[bytes, None] = BoundedDict(limits.LIVE_CLIENT_SESSIONS)  # by nonce
        self._process = process
        self._usage_store = usage_store
        self._nursery = nursery

    @property
    def sides(self) -> list[Generation]:
        return [self.current, self.next] if self.next else [self.current]

    @property
    def leading(self) -> Generation:
        """The side whose health and era are reported as the server's: the next one at 100%."""
        return self.next if self.next and self.share and self.share.percent == 100 else self.current

    @property
    def serving(self) -> list[Generation]:
        """The sides that take calls, the leading one first."""
        if self.leading is self.current and self.share and (self.share.percent or self.share.callers):
            return self.sides
        return [self.leading]

    @property
    def falls_back(self) -> bool:
        """Whether a call that next has not run may go to current. A mode that keeps state rules that out."""
        is_wanted = self.share is not None and self.share.fallback
        return is_wanted and all(side.settings.sessions == "pooled" for side in self.sides)

    @property
    def health(self) -> Health:
        """The worst health among the sides that take calls. Current stands for a next that it covers for."""
        healths = [side.monitor.health for side in self.serving]
        if self.next and self.falls_back and self.next.monitor.health.status == "down":
            healths = [self.current.monitor.health]
        return max(
            healths, key=lambda health: (health.status == "down", not health.wants_calls, health.is_bad)
        )

    async def apply(self, settings: ServerSettings) -> bool:
        """Match the settings, and return whether anything changed.

        A generation whose identity is still wanted keeps its upstream sessions, even if it changes sides.
        """
        before = self.sides if self.generations else []
        spare, digests = list(before), [side.digest for side in before]

        async def generation_for(wanted: ServerSettings) -> Generation:
            if alike := [each for each in spare if each.identity == identity_of(wanted)]:
                kept = max(alike, key=lambda each: each.digest == digest_of(wanted))
                spare.remove(kept)
                old_key = kept.key
                kept.adjust(wanted)
                self._usage_store.rename_side(old_key, kept.key)
                return kept
            new = Generation(wanted, self._process, self._usage_store)
            await self._nursery.start(new.run)
            return new

        sides = [await generation_for(wanted) for wanted in settings.sides]
        self.trial.follow(settings)
        if (sides, share := self.trial.share) == (before, self.share):
            return digests != [side.digest for side in sides]
        if sides[:1] != before[:1]:
            self._fallen_back.clear()
        leaving = [old for old in self.generations if old not in sides]
        for new in [side for side in sides if side not in before]:
            self.generations.append(new)
            if new.settings.sessions == "single":  # such a server cannot run beside its old process
                new.comes_after = leaving
                for scope in [old.time_to_finish for old in leaving]:
                    scope.deadline = min(scope.deadline, trio.current_time() + SINGLE_HANDOVER)
        self.current, self.next, self.share = sides[0], sides[1] if share else None, share
        for side in sides:
            side.side = "current" if side is self.current else "next"
        for old in spare:
            self._nursery.start_soon(self._retire, old)
        self._move_clients(before)
        self._warn()
        return True

    def _warn(self) -> None:
        if (share := self.share) is None:
            return
        log, url = self.current.context.log, self.current.settings.url
        if share.fallback and not self.falls_back:
            advice = 'Only calls to a server with sessions = "pooled" on both sides can be moved.'
            log.warning("fallback has no effect, since a side keeps state", advice=advice)
        if isinstance(share.mirror, tuple) and url and share.server.url == url:
            text = "both sides have one url, so the mirror runs its tools twice there"
            log.warning(text, tools=share.mirror)

    def _take_share_from_trial(self) -> None:
        self.share = self.trial.share
        self._move_clients(self.sides)
        self._nursery.start_soon(self.trial.save)

    def _move_clients(self, former_sides: list[Generation]) -> None:
        for side in former_sides:
            self._close_reassigned_sessions(side)
        self.changed.set()
        self.changed = trio.Event()

    def note_fallback(self, client: Client, tool: str, reason: str, seconds: float) -> None:
        self.trial.count_fallback(tool, reason, seconds)
        if client.client_session:
            self._fallen_back[client.client_session.nonce] = None

    def count_call(self, generation: GenerationLabels, tool: str, outcome: str, seconds: float) -> None:
        """Add a call to the rollout's evidence, unless it ended on a generation that has been replaced."""
        if self.next and generation.key == (self.next if generation.side == "next" else self.current).key:
            self.trial.count_call(generation.side, tool, outcome, seconds)

    def _close_reassigned_sessions(self, generation: Generation) -> None:
        """Close the upstream sessions of legacy clients that now belong to another generation.

        Their running calls finish first, and one that has a task is left open.
        """
        with_tasks = generation.follow_ups.client_sessions

        def is_reassigned(session: SessionInfo) -> bool:
            owner = session.client_session
            if not owner or owner.nonce in with_tasks:
                return False
            return self.side_of(owner.client) is not generation

        generation.upstream.close_sessions(is_reassigned)

    async def _retire(self, old: Generation) -> None:
        old.monitor.stop()
        with old.time_to_finish:
            await old.finish()
        why = "The server was replaced."
        if old.time_to_finish.cancelled_caught:
            await old.finish_running()
        if old.time_to_finish.cancelled_caught and old.is_needed:
            why += " A single server cannot run twice,"
            why += f" so its clients had only {SINGLE_HANDOVER} s to answer."
            old.context.log.warning("stopped an old process that was still needed", calls=old.work.count)
        old.upstream.close_sessions(lambda _: True)  # so that what they held counts as lost to the reload
        old.stop(why)
        await old.stopped.wait()
        self.generations.remove(old)

    async def stop(self, why: str) -> None:
        for generation in self.generations:
            generation.stop(why)
        for generation in list(self.generations):
            await generation.stopped.wait()

    def side_of(self, client: Client, lot: float | None = None) -> Generation:
        """The side that a client is on.

        A caller that the rollout names is on the next side. Any other client goes by a hash of its caller's
        name, or else of its client session. An anonymous modern client has neither, and goes by `lot`, a
        number from 0 to 1. Without one, each call draws its own. A legacy client that has fallen back stays
        with the state that it has left on current.
        """
        session = client.client_session
        if session and session.nonce in self._fallen_back and holds_state_of(self.current, client):
            return self.current
        return self.side_of_caller(client.caller, session.nonce if session else None, lot)

    def side_of_caller(
        self, caller: Caller, session: bytes | None = None, lot: float | None = None
    ) -> Generation:
        if self.next is None or self.share is None:
            return self.current
        if caller.name in self.share.callers:
            return self.next
        if who := caller.name.encode() or session:
            digest = hashlib.sha256(self.current.settings.name.encode() + b" " + who).digest()
            lot = int.from_bytes(digest[:4]) / 2**32
        if lot is None:
            lot = random.random()
        return self.next if 100 * lot < self.share.percent else self.current

    async def for_new_work(self, client: Client, lot: float | None = None) -> Generation:
        """The client's side, once that is ready. Raises `BridgeError`."""
        side = self.side_of(client, lot)
        return await self.for_new_work(client, lot) if await self.until_ready(side, client) else side

    async def until_ready(self, side: Generation, client: Client) -> bool:
        """Wait until any generation that a side may not run beside has stopped. True if there was one.

        Raises `BridgeError`, also if the side needs a sign-in which the client's caller lacks.
        """
        if side.accounts:
            side.accounts.of(client.caller).check_signed_in()
        if not side.comes_after:
            return False
        with trio.move_on_after(side.settings.queue_timeout):
            for old in side.comes_after:
                await old.stopped.wait()
            side.comes_after = []
            return True
        text = "The server is being replaced, and its old process still has calls to finish."
        raise side.settings.error("busy", text, may_have_run=False)

    def source(self, origin: Origin) -> Generation | None:
        """The generation that gave an outcome, or else the most like it with the same command or URL."""

        def likeness(each: Generation) -> tuple[bool, bool, bool]:
            return (
                each.origin.generation == origin.generation,
                each.origin.settings == origin.settings,
                each.identity[:3] == origin.identity,
            )

        live = (each for each in reversed(self.generations) if not each.upstream.stopping)
        found = max(
            (each for each in live if each.origin.target == origin.target), key=likeness, default=None
        )
        return None if found and origin.in_rollout and not any(likeness(found)) else found
