"""The servers that the daemon has now, and the change from one configuration to the next."""

from collections.abc import Callable, Sequence

import structlog
import trio

from bridge.config.validate_server import missing_root
from bridge.core.settings import ServerSettings
from bridge.routing.process_context import ProcessContext
from bridge.routing.server import Server
from bridge.telemetry.metrics import ServerSnapshot
from bridge.telemetry.recorder import Telemetry
from bridge.upstream.transports import TRANSPORTS, TransportRow, transports_for

_REMOVED = "The server has been removed from the bridge."


class Registry:
    """Starts, changes and removes servers to match the settings, and finds one by its name or route."""

    def __init__(self, process: ProcessContext, telemetry: Telemetry, nursery: trio.Nursery) -> None:
        self.named: dict[str, Server] = {}  # includes removed servers, until their calls have ended
        self.by_prefix: dict[str, Server] = {}  # by the prefix of their routes; "" is for the only server
        self.node = process.node
        self.is_held_elsewhere: Callable[[str], bool] = lambda _: False  # by a predecessor, given its name
        self._process = process
        self._telemetry = telemetry
        self._nursery = nursery
        self._leaving: dict[str, trio.CancelScope] = {}

    async def apply(self, wanted: Sequence[ServerSettings]) -> dict[str, list[str]]:
        """Match the settings, and return the names that were added, changed and removed.

        On `ConfigError`, nothing has changed.
        """
        new = [settings for settings in wanted if settings.name not in self.named]
        added = {settings.name: Server(settings, self._process, self._telemetry) for settings in new}
        removed = sorted(self.named.keys() - self._leaving.keys() - {settings.name for settings in wanted})
        changed = []
        # Call off removals first, so that none can complete while the loop below waits.
        for name in self._leaving.keys() & {settings.name for settings in wanted}:
            self._leaving.pop(name).cancel()
        for settings in wanted:
            if settings.name in added:
                await self._nursery.start(added[settings.name].run)
                self.named[settings.name] = added[settings.name]
            elif await self.named[settings.name].apply(settings):
                changed.append(settings.name)
            for side in settings.sides:
                if why := why_unusable(side, self._process.transports):
                    log = structlog.get_logger()
                    log.error("the server cannot work as it is", server=settings.name, why=why)
        for name in removed:
            self.named[name].fronts.draining = _REMOVED
            self._leaving[name] = scope = trio.CancelScope()
            self._nursery.start_soon(self._remove_when_idle, self.named[name], scope)
        self.by_prefix = {f"/servers/{name}": server for name, server in self.named.items()}
        if len(wanted) == 1:
            self.by_prefix[""] = self.named[wanted[0].name]
        return {"added": list(added), "changed": changed, "removed": removed}

    async def _remove_when_idle(self, server: Server, removal: trio.CancelScope) -> None:
        """Remove a server once its calls have ended, unless a reload cancels `removal` first."""
        with removal:
            await server.fronts.work.wait()
            for generation in list(server.rollout.generations):
                await generation.finish()
            while self.is_held_elsewhere(server.name):  # noqa: ASYNC110 (rare)
                await trio.sleep(0.1)
        if not removal.cancel_called:
            del self.named[server.name], self._leaving[server.name]
            self.by_prefix = {prefix: each for prefix, each in self.by_prefix.items() if each is not server}
            await server.stop(_REMOVED)

    def is_leaving(self, name: str) -> bool:
        return name in self._leaving

    def snapshots(self) -> list[ServerSnapshot]:
        return [server.snapshot() for server in self.named.values()]

    def prefixes_of(self, server: Server) -> tuple[str, ...]:
        own = f"/servers/{server.name}"
        return (own, "") if self.by_prefix.get("") is server else (own,)

    async def stop(self, why: str) -> None:
        async with trio.open_nursery() as nursery:
            for server in self.named.values():
                nursery.start_soon(server.stop, why)


def why_unusable(settings: ServerSettings, table: Sequence[TransportRow] = TRANSPORTS) -> str | None:
    """What this machine lacks for the server. It may be put right without a reload."""
    transport = next(iter(transports_for(settings, table).values()))
    return transport.why_unusable(settings) or missing_root(settings)
