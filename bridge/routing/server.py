"""One configured server: its fronts, which last as long as its name does, and the rollout behind them."""

from collections.abc import Sequence
from functools import partial

import trio

from bridge.core.interface import Client, Feature, Middleware, Upstream
from bridge.core.settings import ServerSettings
from bridge.core.state_dir import server_file
from bridge.routing.activity import Activity
from bridge.routing.caller_share import CallerShare
from bridge.routing.dispatch import Dispatcher
from bridge.routing.generation import Generation
from bridge.routing.loss_notices import LatestStates, LossNotices
from bridge.routing.mirror.middleware import Mirror
from bridge.routing.mount import Mount
from bridge.routing.process_context import ProcessContext
from bridge.routing.rollout import Rollout
from bridge.routing.tool_filter import LiveFilters, ToolFilter
from bridge.routing.trial.file import EvidenceFile
from bridge.routing.trial.trial import Trial
from bridge.telemetry.recorder import Recorder, Telemetry
from bridge.telemetry.snapshot import ServerSnapshot
from bridge.telemetry.usage_store import UsageStore


class Server(Mount):
    """Joins one server's fronts to its generations, through its middleware."""

    rollout: Rollout  # once it runs

    def __init__(
        self,
        settings: ServerSettings,
        process: ProcessContext,
        telemetry: Telemetry,
        innermost: Sequence[Middleware] = (),
    ) -> None:
        """`innermost` is middleware that only one command wants. Raises `ConfigError`."""
        super().__init__(settings.name, process)
        self._innermost = innermost
        self._first_settings = settings
        self._telemetry = telemetry
        state_dir = process.state_dir if process.keeps_usage else None
        self.usage_store = UsageStore(server_file(state_dir, self.name, ".usage"), process.succession)
        self.trial = Trial(
            self.name, EvidenceFile(server_file(state_dir, self.name, ".rollout"), process.succession)
        )
        self.latest_states = LatestStates()
        self.waiting_calls = telemetry.waiting_calls[settings.name]
        self.filters = LiveFilters(settings.name, settings.filters)

    @property
    def prefix(self) -> str:
        return f"/servers/{self.name}"

    @property
    def sides(self) -> list[Generation]:
        return self.rollout.sides

    @property
    def generations(self) -> list[Generation]:
        return self.rollout.generations

    @property
    def longest_idle_timeout(self) -> float:
        return max(side.settings.idle_timeout for side in self.sides)

    def middleware(self) -> list[Middleware]:
        """What every call passes through between its front and the rollout, outermost first."""
        recorder = partial(
            Recorder,
            server=self.name,
            telemetry=self._telemetry,
            usage=self.usage_store,
            compare=self.rollout.count_call,
        )
        share = partial(CallerShare, server=self.name, memory=self._process.memory)
        tool_filter = partial(ToolFilter, filters=self.filters)
        return [
            recorder,
            tool_filter,
            share,
            partial(LossNotices, latest=self.latest_states),
            *self._innermost,
        ]

    async def _start(self, nursery: trio.Nursery) -> None:
        self.rollout = Rollout(self._process, self.usage_store, self.trial, nursery)
        await self.rollout.apply(self._first_settings)
        upstream: Upstream = Dispatcher(self.rollout, self._process.sealer, nursery)
        upstream = Mirror(upstream, self.rollout, self.filters, self.usage_store, nursery)
        for wrap in reversed(self.middleware()):
            upstream = wrap(upstream)
        self._open_fronts(self._first_settings.front, upstream, nursery)
        self.fronts.idle_timeout_of = lambda client: self.rollout.side_of(client).settings.idle_timeout

    async def finish(self) -> None:
        await self.fronts.work.wait()
        for generation in list(self.generations):
            await generation.finish()

    async def _stop_upstream(self, why: str) -> None:
        await self.rollout.stop(why)

    async def _save(self) -> None:
        await self.usage_store.save()
        await self.trial.save()
        await self._process.sign_ins.store.retry_writes()

    def count_use(self, feature: Feature) -> None:
        self.usage_store.count_use(feature)

    def note_presence(self, client: Client) -> None:
        program = self._telemetry.program_of(bytes(client.info or b""), client.revision.name)
        self.usage_store.note_presence(program, client.caller.name)

    def snapshot(self) -> ServerSnapshot:
        rollout, stats = self.rollout, self.fronts.upstream.stats()
        return ServerSnapshot(
            self.name,
            {side.side: not side.monitor.health.is_bad for side in rollout.sides},
            rollout.share.percent if rollout.share else 0,
            len(stats.sessions),
            stats.queued,
            len(self.modern.parking.waiting) + len(self.waiting_calls),
            self.usage_store.failure_counts,
            self.trial.evidence if rollout.next else None,
        )

    def activity(self) -> Activity:
        work, legacy = self.fronts.work, self.waiting_calls
        waits = [call.parked_at for call in self.modern.parking.waiting]
        waits += (each.since for each in [*legacy.in_call.values(), *legacy.between_rounds.values()])
        waits += self.fronts.tasks.awaited.values()
        is_running = work.count > len(waits)
        waits += (each.follow_ups.newest for each in self.rollout.generations if each.awaits_clients)
        return Activity.of(work, waits, is_running)

    async def apply(self, settings: ServerSettings) -> bool:
        """Take new settings, and return whether that changes what any call does."""
        self.fronts.settings, self.fronts.draining = settings.front, None
        are_filters_new = self.filters.change(settings.filters)
        has_changed = await self.rollout.apply(settings)
        await self.trial.save()
        return has_changed or are_filters_new
