"""The servers and groups that the daemon has now, and the change from one configuration to the next."""

from collections.abc import Callable, Sequence

import structlog
import trio

from bridge.config.validate_server import missing_root
from bridge.core.errors import listed
from bridge.core.settings import ServerSettings, Settings
from bridge.routing.group.group import Group, mount_name
from bridge.routing.group.member import Placement
from bridge.routing.mount import Mount
from bridge.routing.process_context import ProcessContext
from bridge.routing.server import Server
from bridge.telemetry.recorder import Telemetry
from bridge.telemetry.snapshot import ServerSnapshot
from bridge.upstream.transports import TRANSPORTS, TransportRow, transports_for

_NAMED = 20  # servers, in a message


class Registry:
    """Starts, changes and removes servers and groups to match the settings, and finds each one."""

    def __init__(self, process: ProcessContext, telemetry: Telemetry, nursery: trio.Nursery) -> None:
        # These include what has been removed, until its calls have ended.
        self.named: dict[str, Server] = {}
        self.groups: dict[str, Group] = {}  # by their names as mounts, which no server has
        self.mounts: dict[str, Mount] = {}  # both of those
        self.by_prefix: dict[str, Mount] = {}  # by the prefix of their routes; "" is for the only server
        self.node = process.node
        self.is_held_elsewhere: Callable[[str], bool] = lambda _: False  # by a predecessor, given its name
        self.placement: Placement | None = None
        self._process = process
        self._telemetry = telemetry
        self._nursery = nursery
        self._leaving: dict[str, trio.CancelScope] = {}

    async def apply(self, wanted: Settings) -> dict[str, list[str]]:
        """Match the settings, and return the names that were added, changed and removed.

        On `ConfigError`, nothing has changed.
        """
        new_servers = {
            settings.name: Server(settings, self._process, self._telemetry)
            for settings in wanted.servers
            if settings.name not in self.named
        }
        servers = self.named | new_servers
        members = {name: [servers[each] for each in group.servers] for name, group in wanted.groups.items()}
        new_groups = {
            mount_name(name): Group(name, members[name], self._process, self.placement)
            for name in wanted.groups
            if mount_name(name) not in self.groups
        }
        names = {settings.name for settings in wanted.servers} | set(map(mount_name, wanted.groups))
        removed = sorted(self.mounts.keys() - self._leaving.keys() - names)
        # Call off removals first, so that none can complete while the steps below wait.
        for name in self._leaving.keys() & names:
            self._leaving.pop(name).cancel()
        changed = await self._apply_servers(wanted.servers, new_servers)
        changed += await self._apply_groups(members, new_groups, changed)
        for name in removed:
            self.mounts[name].fronts.draining = why = _why_removed(self.mounts[name])
            self._leaving[name] = scope = trio.CancelScope()
            self._nursery.start_soon(self._remove_when_idle, self.mounts[name], why, scope)
        self.by_prefix = {mount.prefix: mount for mount in self.mounts.values()}
        if len(wanted.servers) == 1:
            self.by_prefix[""] = self.named[wanted.servers[0].name]
        return {"added": [*new_servers, *new_groups], "changed": changed, "removed": removed}

    async def _apply_servers(self, wanted: Sequence[ServerSettings], new: dict[str, Server]) -> list[str]:
        changed = []
        for settings in wanted:
            if server := new.get(settings.name):
                await self._nursery.start(server.run)
                self.named[server.name] = self.mounts[server.name] = server
            elif await self.named[settings.name].apply(settings):
                changed.append(settings.name)
            for side in settings.sides:
                if why := why_unusable(side, self._process.transports):
                    log = structlog.get_logger()
                    log.error("the server cannot work as it is", server=settings.name, why=why)
        return changed

    async def _apply_groups(
        self, wanted: dict[str, list[Server]], new: dict[str, Group], changed_servers: list[str]
    ) -> list[str]:
        changed = []
        for name, members in wanted.items():
            if group := new.get(mount_name(name)):
                await self._nursery.start(group.run)
                self.groups[group.name] = self.mounts[group.name] = group
            else:
                (group := self.groups[mount_name(name)]).fronts.draining = None
                if group.apply(members, changed_servers):
                    changed.append(group.name)
        return changed

    async def _remove_when_idle(self, mount: Mount, why: str, removal: trio.CancelScope) -> None:
        """Remove a server or a group once its calls have ended, unless a reload cancels `removal` first."""
        with removal:
            await mount.finish()
            while self.is_held_elsewhere(mount.name):  # noqa: ASYNC110 (rare)
                await trio.sleep(0.1)
        if not removal.cancel_called:
            del self.mounts[mount.name], self._leaving[mount.name]
            self.named.pop(mount.name, None)
            self.groups.pop(mount.name, None)
            self.by_prefix = {prefix: each for prefix, each in self.by_prefix.items() if each is not mount}
            await mount.stop(why)

    def why_unknown(self, name: str, or_group: bool = False) -> str:
        """What to tell an operator who has named a server that is not here."""
        if group := self.groups.get(name) or self.groups.get(mount_name(name)):
            members = listed([each.name for each in group.servers], _NAMED)
            return f"{name} is a group, and has no sessions of its own. Name one of its servers: {members}."
        kind, names = ("server or group", self.mounts) if or_group else ("server", self.named)
        return f"There is no {kind} named {name[:128]!r}. The bridge has: {listed(list(names), _NAMED)}."

    def is_leaving(self, name: str) -> bool:
        return name in self._leaving

    def snapshots(self) -> list[ServerSnapshot]:
        return [server.snapshot() for server in self.named.values()]

    def prefixes_of(self, mount: Mount) -> tuple[str, ...]:
        return (mount.prefix, "") if self.by_prefix.get("") is mount else (mount.prefix,)

    async def stop(self, why: str) -> None:
        for group in self.groups.values():
            group.drain(why)  # first, so that it knows why its members' sessions end
        async with trio.open_nursery() as nursery:
            for mount in self.mounts.values():
                nursery.start_soon(mount.stop, why)


def _why_removed(mount: Mount) -> str:
    return f"The {'group' if isinstance(mount, Group) else 'server'} has been removed from the bridge."


def why_unusable(settings: ServerSettings, table: Sequence[TransportRow] = TRANSPORTS) -> str | None:
    """What this machine lacks for the server. It may be put right without a reload."""
    transport = next(iter(transports_for(settings, table).values()))
    return transport.why_unusable(settings) or missing_root(settings)
