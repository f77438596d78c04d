"""The main process's view of its predecessors: what they hold, what they count, and their end."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import structlog
import trio

from bridge.admin.sessions import SessionList
from bridge.admin.status import PredecessorStatus, ServerStatus, totals_of
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.core.succession import Succession
from bridge.front.legacy.session_ids import Revocations
from bridge.routing.registry import Registry
from bridge.telemetry.metrics import Metrics
from bridge.upgrade.formats import Notice, PredecessorRecord, Snapshot, Update
from bridge.upgrade.holdings import Holdings
from bridge.upgrade.ledger import Ledger
from bridge.upgrade.link import Handler, ProcessLink, Topic

# In seconds
_REFRESH_TIMEOUT = 1
_STOP_TIMEOUT = 10  # for one to stop its children
_SILENT_AFTER = 5  # without an update, it is not asked for one
_FROZEN_AFTER = 30  # likewise, it may be killed
_ORPHANS_TIMEOUT = 2  # for the reaper of one that died to kill its children

_NOTHING = Holdings()


class Predecessor:
    """One predecessor, as of its latest update."""

    def __init__(self, record: PredecessorRecord, link: ProcessLink) -> None:
        self.record = record
        self.link = link
        self.heard_at = trio.current_time()
        self.has_exited = False
        self.is_forgotten = trio.Event()

    def holdings(self, server: str) -> Holdings:
        return self.record.snapshot.holdings.get(server, _NOTHING)

    def send_signal(self, number: int) -> None:
        if not self.has_exited:
            with suppress(ProcessLookupError):
                os.kill(self.record.pid, number)


class Predecessors:
    """Listens to each predecessor until it has gone, or until this process is a predecessor too."""

    def __init__(
        self,
        succession: Succession,
        servers: Registry,
        metrics: Metrics,
        ledger: Ledger,
        notice: Callable[[], Notice],
    ) -> None:
        self.living: dict[bytes, Predecessor] = {}  # by run, oldest first
        self._succession = succession
        self._servers = servers
        self._metrics = metrics
        self._ledger = ledger
        self._notice = notice
        self._watches: list[trio.CancelScope] = []
        self._log = structlog.get_logger()
        metrics.carried.gauges_elsewhere = lambda: [each.gauges for each in self.snapshots]

    @property
    def snapshots(self) -> list[Snapshot]:
        return [each.record.snapshot for each in self.living.values()]

    def has_sessions_of(self, server: str) -> bool:
        return any(each.holdings(server).has_sessions for each in self.living.values())

    def hold_any_of(self, server: str) -> bool:
        return any(each.holdings(server) != _NOTHING for each in self.living.values())

    def adopt(
        self,
        record: PredecessorRecord,
        link: ProcessLink,
        handlers: dict[Topic, Handler],
        nursery: trio.Nursery,
    ) -> None:
        self.living[record.run] = predecessor = Predecessor(record, link)
        self._watches.append(scope := trio.CancelScope())
        handlers = handlers | {Topic.UPDATE: partial(self._take_update, predecessor)}
        nursery.start_soon(self._watch, predecessor, handlers, scope, nursery)

    def hand_over(self) -> list[ProcessLink]:
        """Leave the predecessors to a successor, and return their links."""
        for scope in self._watches:
            scope.cancel()
        links, self.living = [each.link for each in self.living.values()], {}
        return links

    async def _watch(
        self,
        predecessor: Predecessor,
        handlers: dict[Topic, Handler],
        scope: trio.CancelScope,
        nursery: trio.Nursery,
    ) -> None:
        with scope:
            async with trio.open_nursery() as watching:
                watching.start_soon(self._kill_if_frozen, predecessor)
                await predecessor.link.serve(handlers, nursery)
                watching.cancel_scope.cancel()
            predecessor.has_exited = True
            if predecessor.record.snapshot.ending is None:
                await _until_gone(predecessor.record.snapshot.children)
            await self._succession.decided()
            if self._succession.is_main:
                self._forget(predecessor)

    async def _take_update(self, predecessor: Predecessor, stream: trio.SocketStream) -> None:
        with JsonLines(stream) as lines, suppress(Disconnected):
            update = await lines.receive(Update)
            # If it is not taken, it is sent again, to whichever process turns out to be the main one.
            if self._succession.is_main:
                self._ledger.add(update.counts)
                predecessor.record.snapshot, predecessor.heard_at = update.snapshot, trio.current_time()
                await lines.send(self._notice())

    async def _kill_if_frozen(self, predecessor: Predecessor) -> None:
        """A predecessor keeps to `upgrade_timeout` by itself, unless it has stopped running."""
        while True:
            await trio.sleep(1)
            is_late = time.time() > predecessor.record.since + self._notice().upgrade_timeout
            if is_late and trio.current_time() > predecessor.heard_at + _FROZEN_AFTER:
                predecessor.send_signal(signal.SIGKILL)

    def _forget(self, predecessor: Predecessor) -> None:
        record = predecessor.record
        ending = record.snapshot.ending or "killed"
        self._metrics.predecessors.labels(ending).inc()
        if ending == "killed":
            held = totals_of(record.snapshot.status)
            self._log.error("a predecessor died, and what it held is lost", pid=record.pid, **held)
            for name, mount in self._servers.mounts.items():
                mount.revoked.add_all(Revocations(issued=predecessor.holdings(name).stateful))
        else:
            self._log.info("a predecessor has ended", pid=record.pid, outcome=ending)
        del self.living[record.run]
        predecessor.link.close()
        predecessor.is_forgotten.set()

    async def refresh(self) -> None:
        """Have each predecessor send an update now. One that is slow to do so is not waited for."""

        async def ask(predecessor: Predecessor) -> None:
            with suppress(OSError, trio.BrokenResourceError):
                async with await predecessor.link.connect(Topic.UPDATE) as stream:
                    await stream.receive_some()

        with trio.move_on_after(_REFRESH_TIMEOUT):
            async with trio.open_nursery() as nursery:
                for predecessor in self.living.values():
                    if trio.current_time() < predecessor.heard_at + _SILENT_AFTER:
                        nursery.start_soon(ask, predecessor)

    def statuses(self) -> list[PredecessorStatus]:
        records, timeout = [each.record for each in self.living.values()], self._notice().upgrade_timeout
        return [
            PredecessorStatus(
                each.pid, each.release, each.since, each.since + timeout, **totals_of(each.snapshot.status)
            )
            for each in records
        ]

    def statuses_of(self, server: str) -> list[ServerStatus]:
        return [status for each in self.snapshots for status in each.status if status.name == server]

    async def sessions_of(self, server: str) -> dict[int, SessionList | None]:
        """Ask for a server's sessions, by pid. None is for one that is slow, or of a release that cannot."""
        holders = [each for each in self.living.values() if each.holdings(server).has_sessions]
        found: dict[int, SessionList | None] = {each.record.pid: None for each in holders}

        async def ask(predecessor: Predecessor) -> None:
            with (
                suppress(OSError, Disconnected),
                JsonLines(await predecessor.link.connect(Topic.SESSIONS)) as lines,
            ):
                await lines.send(server)
                found[predecessor.record.pid] = await lines.receive(SessionList)

        with trio.move_on_after(_REFRESH_TIMEOUT):
            async with trio.open_nursery() as nursery:
                for predecessor in holders:
                    nursery.start_soon(ask, predecessor)
        return found

    async def stop(self) -> None:
        """Interrupt what they are running, and wait until they and their children have gone."""
        for number, seconds in (signal.SIGINT, _STOP_TIMEOUT), (signal.SIGKILL, _ORPHANS_TIMEOUT + 1):
            left = list(self.living.values())
            for predecessor in left:
                predecessor.send_signal(number)
            with trio.move_on_after(seconds):
                for predecessor in left:
                    await predecessor.is_forgotten.wait()


async def _until_gone(groups: list[int]) -> None:
    with trio.move_on_after(_ORPHANS_TIMEOUT):
        for group in groups:
            with suppress(OSError):
                while True:
                    os.killpg(group, 0)  # this only asks whether the group exists
                    await trio.sleep(0.02)
