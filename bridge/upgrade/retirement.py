"""A predecessor's life, from the handover until it holds nothing."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

import structlog
import trio

from bridge.admin.sessions import SessionList, sessions_of
from bridge.admin.status import status_of, totals_of
from bridge.core.concurrency import Wakeup
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.core.settings import Settings
from bridge.fleet.locks import DirectoryError, lock_key
from bridge.front.endpoint import ClassifiedRequest, RequestKind
from bridge.routing.activity import Activity
from bridge.routing.mount import Mount
from bridge.routing.process_context import ProcessContext
from bridge.routing.registry import Registry
from bridge.telemetry.carried_metrics import CarriedMetrics
from bridge.upgrade.formats import Ending, Notice, Snapshot, Update
from bridge.upgrade.hold import TICK, GroupHold, ServerHold
from bridge.upgrade.ledger import Ledger
from bridge.upgrade.link import Handler, ProcessLink, Topic

# In seconds
_UPDATE_INTERVAL = 1
_LAST_UPDATE_TIMEOUT = 5
# An idle connection stays open for this long, which is more than the official SDKs keep one. If it were
# closed, its client might be sending a request at that very moment.
_IDLE_CONNECTIONS = 6

_TIMED_OUT = "The bridge was upgraded, and upgrade_timeout has passed."
_STOPPED = "The bridge is shutting down."


class RetiringProcess(Protocol):
    """What a retirement needs of the daemon's HTTP side."""

    @property
    def has_requests(self) -> bool: ...

    @property
    def quiet_for(self) -> float | None:
        """Seconds since any open connection of a client was used; None if there is none."""

    def drop_idle_connections(self) -> None: ...

    def activity(self) -> Activity: ...

    def end_streams(self, chosen: Callable[[ClassifiedRequest, Mount], bool]) -> None: ...

    async def release_locks(self, keep: Callable[[str], bool]) -> None: ...


class Retirement:
    """Runs a hold for each server, keeps the main process informed, and says when this process may exit."""

    def __init__(
        self,
        link: ProcessLink,
        settings: Settings,
        process: ProcessContext,
        servers: Registry,
        metrics: CarriedMetrics,
        ledger: Ledger,
        daemon: RetiringProcess,
    ) -> None:
        """This changes nothing until it runs, since the handover may yet fail."""
        self.link = link
        self.since = time.time()
        self._servers = {name: ServerHold(server, self._on_change) for name, server in servers.named.items()}
        self._groups: dict[str, GroupHold] = {}
        for name, group in servers.groups.items():
            members = [self._servers[each.name] for each in group.servers if each.name in self._servers]
            self._groups[name] = GroupHold(group, members, self._on_change)
        self.holds: dict[str, ServerHold | GroupHold] = self._servers | self._groups
        self.is_orphan = trio.Event()  # the main process has gone
        self.is_over = False  # if so, it passes no more requests on, since it could not see them through
        self._process = process
        self._metrics = metrics
        self._ledger = ledger
        self._daemon = daemon
        self._ending: Ending = "finished"
        self._has_stopped = False
        self._upgrade_timeout = settings.upgrade_timeout  # until the main process gives its own
        self._drain_timeout = settings.drain_timeout
        self._news = Wakeup()
        self._updating = trio.Lock()
        self._log = structlog.get_logger()

    def snapshot(self) -> Snapshot:
        return Snapshot(
            {name: hold.holdings for name, hold in self.holds.items()},
            [status_of(hold.server) for hold in self._servers.values() if not hold.has_ended],
            self._metrics.own_gauges(),
            self._daemon.activity(),
            self._process.reaper.groups,
            self._ending if self._has_stopped else None,
        )

    def stop(self, seconds: float) -> None:
        """Take no new call, and in `seconds` stop waiting for clients."""
        self._give_up("stopped", _STOPPED, seconds)

    def _give_up(self, ending: Ending, why: str, seconds: float) -> None:
        self._ending = ending if self._ending == "finished" else self._ending
        for hold in self.holds.values():
            # Whatever starts the bridge again knows nothing of an orphan's `single` servers.
            running = 0 if self.is_orphan.is_set() and hold.holdings.is_single else self._drain_timeout
            hold.give_up("upgrade" if ending == "timeout" else "stopped", why, seconds, running)

    def _on_change(self) -> None:
        self._end_streams()
        self._news.wake()

    def _end_streams(self) -> None:
        """End the streams that should be opened again at the main process.

        They end with no closing result, which is what tells a modern client to open another (2026-07-28,
        basic/patterns/subscriptions). An HTTP+SSE stream stays, since its client session would end with it.
        """

        def is_misplaced(request: ClassifiedRequest, server: Mount) -> bool:
            if (
                request.kind not in (RequestKind.LISTEN, RequestKind.SESSION_GET)
                or not request.exchange.streaming
            ):
                return False
            return not (request.exchange.from_successor and self.holds[server.name].admits(request))

        self._daemon.end_streams(is_misplaced)

    async def run(self, handlers: dict[Topic, Handler], nursery: trio.Nursery) -> None:
        """Return when this process is to stop. Its link goes on being served in `nursery`."""
        nursery.start_soon(self._serve_link, handlers, nursery)
        nursery.start_soon(self._send_updates)
        self._end_streams()
        for hold in self.holds.values():
            nursery.start_soon(hold.run)
        while (holds_any := self._holds_any()) or self._has_idle_connections():
            if holds_any and self._ending == "finished" and time.time() > self.since + self._upgrade_timeout:
                self._log.warning("upgrade_timeout has passed", **totals_of(self.snapshot().status))
                self._give_up("timeout", _TIMED_OUT, 0)
            await trio.sleep(TICK)
            self._end_streams()
        self.is_over = True
        self._daemon.drop_idle_connections()
        self._end_streams()
        with trio.move_on_after(self._drain_timeout):
            while self._daemon.activity().is_running:  # noqa: ASYNC110 (such as a call that it only forwards)
                await trio.sleep(TICK)

    def _holds_any(self) -> bool:
        """Whether a server runs here, or else a client may come back for a result or is being served."""
        if not all(hold.has_ended for hold in self.holds.values()):
            return True
        self._process.memory.sweep()
        return self._ending == "finished" and bool(
            self._process.memory.uncollected.size or self._daemon.has_requests
        )

    def _has_idle_connections(self) -> bool:
        age, quiet_for = time.time() - self.since, self._daemon.quiet_for
        if quiet_for is None or self._ending != "finished" or age > self._upgrade_timeout:
            return False
        return min(age, quiet_for) < _IDLE_CONNECTIONS

    async def _serve_link(self, handlers: dict[Topic, Handler], nursery: trio.Nursery) -> None:
        async def update_now(_: trio.SocketStream) -> None:
            await self._update()

        async def list_sessions(stream: trio.SocketStream) -> None:
            with JsonLines(stream) as lines, suppress(Disconnected):
                hold = self._servers.get(await lines.receive(str))
                await lines.send(sessions_of(hold.server) if hold else SessionList())

        await self.link.serve(handlers | {Topic.UPDATE: update_now, Topic.SESSIONS: list_sessions}, nursery)
        self._log.warning("the main process has gone, so this predecessor stops too")
        self.is_orphan.set()
        self.stop(0)

    async def _send_updates(self) -> None:
        while not self.is_orphan.is_set():
            is_sent = await self._update()
            with trio.move_on_after(_UPDATE_INTERVAL if is_sent else TICK):
                await self._news.wait()

    async def say_goodbye(self) -> None:
        """Send the last counts. Call this when the servers have stopped."""
        self._has_stopped = True
        with trio.move_on_after(_LAST_UPDATE_TIMEOUT):
            while not (self.is_orphan.is_set() or await self._update()):  # noqa: ASYNC110
                await trio.sleep(TICK)

    async def _update(self) -> bool:
        """Send an update, and return whether the main process has taken it."""
        async with self._updating:
            # First, so that the main process does not find the lock of something that has been let go.
            with suppress(DirectoryError):
                await self._daemon.release_locks(self._needs_lock)
            try:
                with (
                    JsonLines(await self.link.connect(Topic.UPDATE)) as lines,
                    self._ledger.giving() as counts,
                ):
                    await lines.send(Update(self.snapshot(), counts))
                    notice = await lines.receive(Notice)
            except (OSError, Disconnected):
                return False
            self._process.sealer.use(notice.secrets)
            self._upgrade_timeout = notice.upgrade_timeout
            for name, hold in self._servers.items():
                await hold.follow(notice.servers.get(name))
            for name, group in self._groups.items():
                group.follow(notice.groups.get(name))
        return True

    def _needs_lock(self, key: str) -> bool:
        """Whether a lock in the fleet's directory covers anything that is still held."""
        server, is_servers, _ = key.rpartition(":")
        if not is_servers:
            return any(bytes.fromhex(key) in hold.holdings.client_sessions for hold in self.holds.values())
        if server not in self.holds or not (holdings := self.holds[server].holdings).has_sessions:
            return False
        callers = holdings.modern_callers
        return (
            holdings.is_single or callers == "all" or any(lock_key(server, name) == key for name in callers)
        )
