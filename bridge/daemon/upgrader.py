"""Joins the parts of `bridge.upgrade` to a daemon's listeners and routes."""

import os
import socket
from collections.abc import Callable
from functools import partial
from typing import BinaryIO

import msgspec
import trio

from bridge import __version__
from bridge.core import limits
from bridge.core.settings import Settings
from bridge.daemon.app import Application
from bridge.daemon.context import DaemonContext
from bridge.daemon.member_requests import MemberRequests
from bridge.fleet.router import Router
from bridge.front.endpoint import ClassifiedRequest
from bridge.http.acceptor import Acceptor
from bridge.http.listeners import Listener, Listeners
from bridge.routing.activity import Activity
from bridge.routing.mount import Mount
from bridge.routing.process_context import ProcessContext
from bridge.routing.server import Server
from bridge.upgrade.formats import (
    VERSION,
    Commit,
    FixedKeys,
    HandedSocket,
    HandoverOffer,
    Notice,
    PredecessorRecord,
    ServerNotice,
)
from bridge.upgrade.ledger import Ledger
from bridge.upgrade.link import Handler, ProcessLink, Topic
from bridge.upgrade.predecessors import Predecessors
from bridge.upgrade.retirement import Retirement
from bridge.upgrade.router import UpgradeRouter
from bridge.upgrade.successor import Successor, UpgradeRefused, start_successor
from bridge.upgrade.takeover import Takeover, inherited_socket


class Upgrader:
    """Takes over from an old process, hands over to a new one, and then retires."""

    def __init__(
        self,
        context: DaemonContext,
        process: ProcessContext,
        fleet: Router | None,
        acceptor: Acceptor,
        nursery: trio.Nursery,
    ) -> None:
        self._context = context
        self._process = process
        self._succession = process.succession
        self._fleet = fleet
        self._acceptor = acceptor
        self._nursery = nursery
        # The links' connections are kept apart, since they stay in use while those of clients are closing.
        self.link_acceptor = Acceptor(lambda: context.policy.max_connections, process.memory)
        self._ledger = Ledger(context.servers, context.metrics.carried)
        self.predecessors = Predecessors(
            process.succession, context.servers, context.metrics, self._ledger, self._notice
        )
        context.predecessors = self.predecessors
        context.servers.is_held_elsewhere = self.predecessors.hold_any_of
        self.router = UpgradeRouter(process.succession, self.predecessors)
        self.application = Application(context, fleet, self.router)
        context.servers.placement = MemberRequests(
            process.succession, self.predecessors, fleet, self.application.route
        )
        self._handed_links: list[ProcessLink] = []
        nursery.start_soon(self.link_acceptor.timers.run)

    @property
    def retirement(self) -> Retirement | None:
        return self.router.retirement

    def _serve_http(self, from_successor: bool) -> Handler:
        app = partial(self.application.linked, from_successor)
        return lambda stream: self.link_acceptor.serve_connection(stream, app)

    def _notice(self) -> Notice:
        def notice_of(server: Server) -> ServerNotice:
            allow, filters = server.fronts.settings.allow, server.filters.now
            if self._context.servers.is_leaving(server.name):
                return ServerNotice([], allow=allow, filters=filters)
            identities = [side.identity for side in server.sides]
            notice = ServerNotice(identities, server.has_single, allow=allow, filters=filters)
            if share := server.rollout.share:
                notice.percent, notice.callers = share.percent, share.callers
                notice.fallback, notice.next_digest = share.fallback, share.digest
            return notice

        servers = {name: notice_of(server) for name, server in self._context.servers.named.items()}
        groups = {
            name: [each.name for each in group.servers]
            for name, group in self._context.servers.groups.items()
        }
        return Notice(self._process.sealer.keys, self._context.settings.upgrade_timeout, servers, groups)

    # As the successor

    async def take_over(self, takeover: Takeover, serve_command: Handler, need_restart: list[str]) -> None:
        """Become the main process. Raises `Disconnected` if the old one has changed its mind, or has gone."""
        commit = await takeover.commit()
        links = {
            run: ProcessLink(inherited_socket(descriptor)) for run, descriptor in takeover.offer.links.items()
        }
        self._succession.ancestors = commit.ancestors
        self._ledger.add(commit.counts, replaces_files=True)
        await takeover.confirm(need_restart)
        self._context.metrics.upgrades.labels("ok").inc()
        self._succession.become("main")
        handlers = {Topic.HTTP: self._serve_http(from_successor=False), Topic.COMMAND: serve_command}
        for record in commit.predecessors:
            self.predecessors.adopt(record, links.pop(record.run), handlers, self._nursery)
        for link in links.values():  # these have ended since the offer
            link.close()
        await self.predecessors.refresh()  # so that they have its tool filters before it forwards a call

    # As the old process

    async def hand_over(
        self,
        listeners: Listeners,
        usage_lock: BinaryIO | None,
        first: Settings,
        on_done: Callable[[int], None],
    ) -> Successor:
        """Start a successor, and make it the main process. Raises `UpgradeRefused`.

        `on_done` is given its pid while the successor still waits for that.
        """
        if len(self.predecessors.living) >= limits.PREDECESSORS:
            text = (
                "predecessors still hold something. Wait for one to end, or lower upgrade_timeout and reload."
            )
            raise UpgradeRefused(f"{limits.PREDECESSORS} {text}")
        ours, theirs = socket.socketpair()
        # Duplicates, since a predecessor may end, and its link be closed, before the successor has started.
        links = {run: os.dup(each.link.fileno()) for run, each in self.predecessors.living.items()}
        links[self._process.node.run] = theirs.detach()
        link, offer = ProcessLink(ours), self._offer(listeners, usage_lock, first, links)
        sockets = [each.descriptor for each in [*offer.main, *offer.admin, offer.control] if each]
        try:
            async with start_successor(
                [*sockets, *links.values(), *filter(None, [offer.usage_lock])], self._nursery
            ) as successor:
                await successor.get_ready(offer)
                await self._commit(successor, link, listeners)
                on_done(successor.pid)
        finally:
            for descriptor in links.values():
                os.close(descriptor)
            if not self.retirement:
                link.close()
        return successor

    def _offer(
        self, listeners: Listeners, usage_lock: BinaryIO | None, first: Settings, links: dict[bytes, int]
    ) -> HandoverOffer:
        def handed(listener: Listener) -> HandedSocket:
            return HandedSocket(listener.socket.fileno(), listener.inherited)

        files = [
            side.findings for server in self._context.servers.named.values() for side in server.rollout.sides
        ]
        return HandoverOffer(
            VERSION,
            list(map(handed, listeners.main)),
            list(map(handed, listeners.admin)),
            handed(listeners.control) if listeners.control else None,
            usage_lock.fileno() if usage_lock else None,
            links,
            self._process.sealer.keys,
            FixedKeys(first.listen, first.admin_listen, first.control_socket, first.state_dir),
            {file.key: msgspec.Raw(msgspec.json.encode(file.findings)) for file in files},
        )

    async def _commit(self, successor: Successor, link: ProcessLink, listeners: Listeners) -> None:
        """Until the successor confirms, this process begins nothing, so what it holds stays true."""
        context, succession, run = self._context, self._succession, self._process.node.run
        self._acceptor.pause([*listeners.main, *listeners.admin])
        succession.become("undecided")
        try:
            retirement = Retirement(
                link,
                context.settings,
                self._process,
                context.servers,
                context.metrics.carried,
                self._ledger,
                self,
            )
            records = [each.record for each in self.predecessors.living.values()]
            records.append(
                PredecessorRecord(run, os.getpid(), __version__, retirement.since, retirement.snapshot())
            )
            with self._ledger.giving() as counts:
                await successor.take_over(
                    Commit(records, [*succession.ancestors, run][-limits.ANCESTORS :], counts)
                )
        except BaseException:
            succession.become("main")
            self._acceptor.resume()
            for mount in context.servers.mounts.values():
                mount.revoked.save()
            raise
        self.router.retirement = retirement
        succession.become("predecessor")
        # These stay open, since a request that this process is forwarding over one may have to probe it.
        self._handed_links = self.predecessors.hand_over()
        self._acceptor.closing = True
        self._acceptor.close_listeners()
        self._acceptor.drop_unused(listeners.admin, even_if_recent=True)

    async def retire(self, serve_command: Handler) -> None:
        """Return when this process, which has handed over, is to stop."""
        retirement = self.retirement
        assert retirement
        self._nursery.start_soon(self._close_links_if_orphaned, retirement)
        handlers = {Topic.HTTP: self._serve_http(from_successor=True), Topic.COMMAND: serve_command}
        await retirement.run(handlers, self._nursery)

    async def _close_links_if_orphaned(self, retirement: Retirement) -> None:
        """An older predecessor learns that the main process has gone only when no process has its link."""
        await retirement.is_orphan.wait()
        for link in self._handed_links:
            link.close()

    # What a retirement needs

    @property
    def has_requests(self) -> bool:
        return self.application.has_requests

    @property
    def quiet_for(self) -> float | None:
        return self._acceptor.quiet_for

    def drop_idle_connections(self) -> None:
        self._acceptor.drop_unused(even_if_recent=True)

    def activity(self) -> Activity:
        """What is in flight in this process, and in the predecessors that it looks after."""
        servers, requests = self._context.servers.named.values(), self.application.requests
        parts = [mount.activity() for mount in self._context.servers.mounts.values()] + [
            each.activity for each in self.predecessors.snapshots
        ]
        # A legacy client's request stays open while its call waits for an answer.
        waiting = sum(len(server.waiting_calls) for server in servers)
        waiting += sum(each.parked for snapshot in self.predecessors.snapshots for each in snapshot.status)
        return Activity.of_all(
            [*parts, Activity(requests.oldest, requests.newest, None, requests.count > waiting)]
        )

    def end_streams(self, chosen: Callable[[ClassifiedRequest, Mount], bool]) -> None:
        self.application.end_streams(chosen)

    async def release_locks(self, keep: Callable[[str], bool]) -> None:
        if self._fleet and self._fleet.directory:
            await self._fleet.directory.release(keep)
