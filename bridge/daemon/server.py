"""One configured server: its upstream, and the fronts before it."""

from collections.abc import Callable
from functools import partial

import trio

from bridge.core.settings import ServerSettings
from bridge.core.tokens import Sealer
from bridge.daemon.state import Memory
from bridge.front.endpoint import Endpoint
from bridge.front.modern import ModernFront
from bridge.upstream.chatter import Chatter
from bridge.upstream.connection import Tap
from bridge.upstream.context import ServerContext
from bridge.upstream.legacy import LegacyUpstream
from bridge.upstream.process import ProcessTransport
from bridge.upstream.reaper import Reaper
from bridge.upstream.transport import Transport


class Server:
    def __init__(
        self, settings: ServerSettings, sealer: Sealer, memory: Memory, reaper: Reaper, tap: Tap | None
    ) -> None:
        self.settings = settings
        chatter = Chatter(settings.name)
        new_transport: Callable[[], Transport]
        self._http = None
        if settings.url is None:
            new_transport = partial(ProcessTransport, settings, reaper, chatter)
        else:
            # Imported here because httpx2 costs memory that a bridge for child processes need not pay.
            from bridge.upstream.http_client import HttpClient
            from bridge.upstream.streamable import StreamableTransport

            self._http = HttpClient(settings)
            new_transport = partial(StreamableTransport, settings, self._http)
        self.upstream = LegacyUpstream(
            ServerContext(
                settings,
                new_transport,
                chatter,
                has_asked=memory.has_asked,
                remember_asking=memory.remember_asking,
                tap=tap,
            )
        )
        self._modern = ModernFront(settings, self.upstream, sealer)
        self.endpoint = Endpoint(settings, self._modern)
        self.stopped = trio.Event()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Serve until cancelled. The fronts outlast `stop`, so that they can answer what was running."""
        async with trio.open_nursery() as nursery:
            await nursery.start(self._modern.run)
            await self.upstream.run(task_status)
            if self._http:
                await self._http.aclose()
            self.stopped.set()

    def stop(self, why: str) -> None:
        self._modern.stop()
        self.upstream.stop(why)
