"""One configured server: its upstream, and the fronts before it."""

from typing import TYPE_CHECKING

import trio

from bridge.core.settings import ServerSettings
from bridge.core.tokens import Sealer
from bridge.daemon.ended import EndedSessions
from bridge.daemon.state import Memory, server_file
from bridge.front.endpoint import Endpoint
from bridge.front.legacy_http import LegacyHttp
from bridge.front.legacy_session import Host
from bridge.front.modern import ModernFront
from bridge.front.session_ids import SessionIds
from bridge.front.sse import SseEndpoint
from bridge.upstream.chatter import Chatter
from bridge.upstream.connection import Tap
from bridge.upstream.context import ServerContext
from bridge.upstream.process import ProcessTransport
from bridge.upstream.reaper import Reaper
from bridge.upstream.server import ServerUpstream
from bridge.upstream.transport import Dialect, Transport

if TYPE_CHECKING:
    from bridge.upstream.http_client import HttpClient

_SWEEP_INTERVAL = 10


class Server:
    # These exist once it runs.
    host: Host
    modern: ModernFront
    endpoint: Endpoint
    sse: SseEndpoint
    _legacy: LegacyHttp

    def __init__(
        self,
        settings: ServerSettings,
        state_dir: str | None,
        sealer: Sealer,
        reaper: Reaper,
        tap: Tap | None = None,
    ) -> None:
        self.settings = settings
        self.stopped = trio.Event()
        self._sealer = sealer
        self._reaper = reaper
        self._chatter = Chatter(settings.name)
        self._http: HttpClient | None = None
        self._ended = EndedSessions(server_file(state_dir, settings.name, ".ended"))
        memory = Memory(state_dir, settings)
        self.upstream = ServerUpstream(
            ServerContext(settings, self._new_transport, self._chatter, memory, tap)
        )

    def _new_transport(self, dialect: Dialect) -> Transport:
        if self.settings.url is None:
            return ProcessTransport(self.settings, self._reaper, self._chatter)
        # Imported here because httpx2 costs memory that a bridge for child processes need not pay.
        from bridge.upstream.http_client import HttpClient
        from bridge.upstream.sse import SseTransport
        from bridge.upstream.stateless import StatelessTransport
        from bridge.upstream.streamable import StreamableTransport

        self._http = self._http or HttpClient(self.settings)
        if dialect == "sse":
            return SseTransport(self.settings, self._http)
        return (StatelessTransport if dialect == "modern" else StreamableTransport)(self.settings, self._http)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve until cancelled. The fronts outlast `stop`, so that they can answer what was running."""
        settings = self.settings
        async with trio.open_nursery() as nursery:
            self.host = Host(settings, self.upstream, nursery)
            self.modern = ModernFront(settings, self.upstream, self._sealer, nursery)
            self._legacy = LegacyHttp(self.host, SessionIds(settings.name, self._sealer, self._ended))
            self.endpoint = Endpoint(settings, self.modern, self._legacy)
            self.sse = SseEndpoint(self.host)
            nursery.start_soon(self._sweep)
            await self.upstream.run(task_status)
            if self._http:
                await self._http.aclose()
            self.stopped.set()

    async def _sweep(self) -> None:
        while True:
            await trio.sleep(_SWEEP_INTERVAL)
            self.modern.sweep()
            self._legacy.sweep()

    def stop(self, why: str) -> None:
        for front in (self.modern, self._legacy, self.sse):
            front.stop()
        self.upstream.stop(why)
