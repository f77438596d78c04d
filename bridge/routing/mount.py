"""What a server and a group have in common: a name, routes, and the fronts that serve them."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import trio

from bridge.core.interface import Client, Feature, Upstream
from bridge.core.settings import FrontSettings
from bridge.core.state_dir import server_file
from bridge.front.context import FrontContext
from bridge.front.endpoint import Endpoint
from bridge.front.legacy.session_ids import RevokedSessions, SessionIdSealer
from bridge.front.legacy.sse import SseEndpoint
from bridge.front.legacy.streamable_http import StreamableHttp
from bridge.front.modern.handler import ModernFront
from bridge.routing.activity import Activity
from bridge.routing.generation import Generation
from bridge.routing.process_context import ProcessContext

_SWEEP_INTERVAL = 10  # seconds
LAST_RESPONSES = 2  # seconds for clients to read their last responses


class Mount(ABC):
    """Serves clients of both eras from one upstream, sweeps what expires, and stops in good order."""

    # These exist once it runs.
    fronts: FrontContext
    modern: ModernFront
    endpoint: Endpoint
    sse: SseEndpoint
    legacy: StreamableHttp

    def __init__(self, name: str, process: ProcessContext) -> None:
        """Raises `ConfigError`."""
        self.name = name
        self.revoked = RevokedSessions(server_file(process.state_dir, name, ".ended"), process.succession)
        self.interrupted = trio.Event()  # from then on, this process runs nothing for it
        self._process = process
        self._life = trio.CancelScope()

    # What each kind does in its own way

    @property
    @abstractmethod
    def prefix(self) -> str:
        """The path under which its routes are."""

    @property
    @abstractmethod
    def sides(self) -> list[Generation]:
        """The generations that take its new calls. A group has none of its own."""

    @property
    @abstractmethod
    def generations(self) -> list[Generation]:
        """Its sides, and the generations that are only finishing calls."""

    @property
    @abstractmethod
    def longest_idle_timeout(self) -> float: ...

    @abstractmethod
    def activity(self) -> Activity: ...

    @abstractmethod
    async def finish(self) -> None:
        """Wait until no call is running, and no client is likely to come back with an answer or a poll."""

    @abstractmethod
    async def _start(self, nursery: trio.Nursery) -> None:
        """Start its upstream, and call `_open_fronts`."""

    @abstractmethod
    def count_use(self, feature: Feature) -> None: ...

    @abstractmethod
    def note_presence(self, client: Client) -> None: ...

    @abstractmethod
    async def _stop_upstream(self, why: str) -> None: ...

    async def _save(self) -> None:  # noqa: B027 (optional)
        """Write what is kept between runs."""

    # What they share

    @property
    def modes(self) -> set[str]:
        """The `sessions` of its sides."""
        return {side.settings.sessions for side in self.sides}

    @property
    def has_single(self) -> bool:
        return "single" in self.modes

    @property
    def keeps_state(self) -> bool:
        return any(side.settings.keeps_state for side in self.sides)

    @property
    def legacy_clients_share(self) -> bool:
        """If not, each legacy client has an upstream session of its own."""
        return self.has_single or any(
            side.context.eras.reached_in("legacy") == "modern" for side in self.sides
        )

    def _open_fronts(
        self,
        settings: FrontSettings,
        upstream: Upstream,
        nursery: trio.Nursery,
        modern_front: Callable[[FrontContext], ModernFront] = ModernFront,
    ) -> None:
        process = self._process
        self.fronts = fronts = FrontContext(
            settings, upstream, process.sealer, process.node, process.memory, process.taps, nursery
        )
        fronts.note_presence = self.note_presence
        self.modern = modern_front(fronts)
        self.legacy = StreamableHttp(fronts, SessionIdSealer(fronts, self.revoked))
        self.sse = SseEndpoint(fronts, self.count_use)
        self.endpoint = Endpoint(fronts, self.modern, self.legacy, self.sse)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve until cancelled, or until a little after `stop`."""
        with self._life:
            async with trio.open_nursery() as nursery:
                await self._start(nursery)
                task_status.started()
                while True:
                    await trio.sleep(_SWEEP_INTERVAL)
                    self._process.memory.sweep()
                    self.legacy.sessions.sweep()
                    self.sse.sweep()
                    await self._save()

    def drain(self, why: str) -> None:
        """Take no new call, and end the streams that no call needs, so that their clients go elsewhere."""
        self.fronts.draining = why
        for side in self.sides:
            side.monitor.stop()
        self.modern.end_streams()
        self.legacy.sessions.end_idle_streams()
        self.sse.end_idle_streams()

    async def interrupt(self, why: str) -> None:
        """Interrupt what is running, and wait until every child is gone. Results can still be collected."""
        self.interrupted.set()
        self.drain(why)
        self.legacy.sessions.stop()
        self.sse.stop()
        await self._stop_upstream(why)

    async def stop(self, why: str) -> None:
        await self.interrupt(why)
        await self._save()
        self._life.relative_deadline = LAST_RESPONSES
