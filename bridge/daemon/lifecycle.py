"""The daemon's life: it serves, reloads, drains, and stops without leaving a child process behind."""

import os
import ssl
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import structlog
import trio
from msgspec import structs

from bridge import __version__
from bridge.core.interface import Caller
from bridge.core.memory import Memory
from bridge.core.settings import Fleet, ServerSettings, Settings
from bridge.core.state_dir import load_secrets, lock_usage
from bridge.core.succession import Succession
from bridge.core.taps import Taps
from bridge.core.tokens import Node, Sealer
from bridge.daemon import restart, sign_in
from bridge.daemon.context import DaemonContext
from bridge.daemon.control import remove_control_socket
from bridge.daemon.policy import Policy
from bridge.daemon.tapping import TapService
from bridge.daemon.upgrader import Upgrader
from bridge.fleet import locks
from bridge.fleet.forwarder import Forwarder, open_replica
from bridge.fleet.router import Router
from bridge.http.acceptor import Acceptor, Tls
from bridge.http.listeners import Listeners, base_url, host_of, is_local
from bridge.oauth.context import SignInContext, store_in
from bridge.routing.activity import Activity
from bridge.routing.mount import LAST_RESPONSES
from bridge.routing.process_context import ProcessContext
from bridge.routing.registry import Registry
from bridge.telemetry.memory_metrics import MemoryCollector
from bridge.telemetry.metrics import Metrics, SnapshotCollector
from bridge.telemetry.recorder import Telemetry
from bridge.upgrade.formats import HandoverOffer
from bridge.upgrade.link import Handler
from bridge.upgrade.successor import Successor
from bridge.upgrade.takeover import Takeover
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.transports import TRANSPORTS, TransportRow
from bridge.upstream.transports.reaper import Reaper

_STOPPING = "The bridge is shutting down."
_FIXED_AT_START = ("listen", "admin_listen", "control_socket", "state_dir", "log_level", "fleet", "tracing")
_DRAIN_TICK = 0.02  # seconds


class Daemon:
    """Serves the configured servers on listeners that are already bound.

    It changes nothing that belongs to the whole process, so a test can run several in its own.
    """

    # These exist while it serves.
    servers: Registry
    context: DaemonContext
    upgrader: Upgrader
    tapping: TapService

    _usage_lock: BinaryIO | None

    def __init__(
        self,
        settings: Settings,
        listeners: Listeners,
        transports: Sequence[TransportRow] = TRANSPORTS,
        offer: HandoverOffer | None = None,
    ) -> None:
        """A successor is given its predecessor's `offer`. Raises `ConfigError`."""
        self._first_settings = first = (
            structs.replace(settings, **structs.asdict(offer.fixed)) if offer else settings
        )
        self.listeners = listeners
        self._control_path = listeners.control and str(
            Path(listeners.control.socket.getsockname()).absolute()
        )
        is_secret_stored = first.secret_file or first.state_dir
        sealer = Sealer(
            offer.secrets
            if offer and not is_secret_stored
            else load_secrets(first.secret_file, first.state_dir)
        )
        self._first_policy = Policy(settings, self.listeners, sealer)
        if offer:
            self._usage_lock = None if offer.usage_lock is None else os.fdopen(offer.usage_lock, "wb")
        else:
            self._usage_lock = lock_usage(first.state_dir) if first.state_dir else None
        self.taps = Taps()
        self._process = ProcessContext(
            first.state_dir,
            sealer,
            Reaper(),
            self.taps,
            Node(address=settings.fleet.advertise.removesuffix("/") if settings.fleet else ""),
            Memory(settings.max_memory_bytes),
            sign_ins=SignInContext(store_in(first.state_dir), self._advise_sign_in, is_daemon=True),
            transports=transports,
            keeps_usage=bool(self._usage_lock),
            succession=Succession("undecided", offer.findings) if offer else Succession(),
            may_open=self._may_open,
        )
        self._former_secrets = offer.secrets if offer else []
        self.metrics = Metrics()
        self.telemetry = Telemetry(self.metrics)
        if settings.tracing:
            from bridge.telemetry.tracing import Tracer

            self.telemetry.tracer = Tracer(settings.tracing)
        self._router = self._fleet_router(settings.fleet) if settings.fleet else None
        self._acceptor = Acceptor(lambda: self.context.policy.max_connections, self._process.memory)
        self._log = structlog.get_logger()

    def _fleet_router(self, fleet: Fleet) -> Router:
        directory = None
        if fleet.directory:
            from bridge.fleet.directory import Directory  # it needs an extra

            directory = Directory(fleet.directory, fleet.ca_file, self._process.node, self._process.sealer)
        connect = partial(open_replica, tls=ssl.create_default_context(cafile=fleet.ca_file))
        return Router(Forwarder(connect), directory, self.metrics)

    def _advise_sign_in(self, settings: ServerSettings, caller: Caller) -> str:
        return sign_in.advice(self.context, self._control_path, settings, caller)

    async def _seal_sign_ins(
        self, settings: Settings, secrets: Sequence[bytes], former: Sequence[bytes] = ()
    ) -> None:
        store = self._process.sign_ins.store
        sides = [side for server in settings.servers for side in server.sides]
        if store.has_keys or any(side.sign_in or (side.oauth and not side.oauth.token_url) for side in sides):
            await store.seal_with(secrets, former)

    def _may_open(self, settings: ServerSettings, pool: PoolKey) -> bool:
        """Whether an upstream session is for this process to open, and not for a predecessor or replica."""
        if settings.sessions == "single" and self.upgrader.predecessors.has_sessions_of(settings.name):
            return False
        directory = self._router and self._router.directory
        return not directory or locks.may_open(directory.holds, settings, pool)

    @property
    def urls(self) -> list[str]:
        route = "/mcp" if "" in self.servers.by_prefix else "/servers/NAME/mcp"
        return [url + route for url in self.context.policy.urls]

    @asynccontextmanager
    async def serving(
        self, takeover: Takeover | None = None, serve_command: Handler | None = None
    ) -> AsyncIterator[None]:
        """Serve while inside. On the way out, interrupt what is running and stop every child.

        A successor first takes over, and raises `Disconnected` if it may not. `serve_command` then gets the
        commands that its predecessors pass on.
        """
        metrics, directory = self.metrics, self._router.directory if self._router else None
        try:
            async with trio.open_nursery() as nursery:
                self.servers = Registry(self._process, self.telemetry, nursery)
                self.context = DaemonContext(self.servers, self._first_policy, metrics)
                self.upgrader = Upgrader(self.context, self._process, self._router, self._acceptor, nursery)
                self.tapping = TapService(self.context, self._process)
                if directory:
                    await nursery.start(directory.run)
                await self._seal_sign_ins(
                    self._first_settings, self._process.sealer.keys, self._former_secrets
                )
                await self.servers.apply(self._first_settings)
                metrics.registry.register(SnapshotCollector(self.servers.snapshots))
                metrics.registry.register(MemoryCollector(self._process.memory))
                need_restart = self._warn(self.context.settings)
                if takeover and serve_command:
                    await self.upgrader.take_over(takeover, serve_command, need_restart)
                self._listen(nursery)
                yield
                await self._stop()
                nursery.cancel_scope.cancel()
        finally:
            self._process.reaper.close()
            if self._usage_lock:
                self._usage_lock.close()
            if self.listeners.control and self._process.succession.is_main:
                remove_control_socket(self.listeners.control)
            if self.telemetry.tracer:
                self.telemetry.tracer.close()

    async def _stop(self) -> None:
        self._log.info("stopping")
        self._refuse_new_calls()
        # The listeners close last, so that a refused connection means that the children are gone.
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.servers.stop, _STOPPING)
            nursery.start_soon(self.upgrader.predecessors.stop)
        for server in list(self.servers.named.values()):
            await server.usage_store.save()  # again, for the predecessors' last counts
        with suppress(locks.DirectoryError):
            await self.upgrader.release_locks(lambda _: False)
        if retirement := self.upgrader.retirement:
            await retirement.say_goodbye()
        with trio.move_on_after(LAST_RESPONSES):
            await self._acceptor.close()
            await self.upgrader.link_acceptor.close()
        await self.tapping.stop()

    def _listen(self, nursery: trio.Nursery) -> None:
        application = self.upgrader.application
        nursery.start_soon(self._acceptor.timers.run)
        for listener in self.listeners.admin:
            local = is_local(listener)
            tls: Tls = (lambda: None) if local else lambda: self.context.policy.tls
            nursery.start_soon(self._acceptor.serve, listener, partial(application.admin, local), tls)
            self._log.info("serving the admin pages", url=base_url(listener, tls=bool(tls())))
        for listener, url in zip(self.listeners.main, self.urls, strict=True):
            tls = (lambda: self.context.policy.tls) if host_of(listener) else lambda: None
            nursery.start_soon(self._acceptor.serve, listener, application.main, tls)
            self._log.info(
                "serving", url=url, version=__version__, pid=os.getpid(), servers=list(self.servers.named)
            )

    async def reload(self, settings: Settings) -> dict[str, list[str]]:
        """Apply new settings without interrupting a call, and return the changes as a verdict names them.

        On `ConfigError`, nothing has changed.
        """
        stored = settings.secret_file or self._first_settings.state_dir
        secrets = load_secrets(settings.secret_file, self._first_settings.state_dir) if stored else None
        policy = Policy(settings, self.listeners, self._process.sealer, self.context.policy)
        await self._seal_sign_ins(settings, secrets or self._process.sealer.keys)
        self.tapping.learn_secrets()
        changes = await self.servers.apply(settings)
        self.context.policy = policy
        self._process.memory.change_limit(settings.max_memory_bytes)
        if secrets:
            self._process.sealer.use(secrets)
        self.upgrader.application.end_forbidden_streams()
        need_restart = self._warn(settings)
        await self.upgrader.predecessors.refresh()  # which tells them of the change
        self._log.info("reloaded", **changes)
        return changes | {"need_restart": need_restart}

    async def hand_over(self, on_done: Callable[[int], None]) -> Successor:
        """Make a new process the main one, and give its pid to `on_done`. Raises `UpgradeRefused`."""
        successor = await self.upgrader.hand_over(
            self.listeners, self._usage_lock, self._first_settings, on_done
        )
        if self._usage_lock:
            self._usage_lock.close()
        if self.listeners.control:
            self.listeners.control.socket.close()
        return successor

    def _warn(self, settings: Settings) -> list[str]:
        """Log what the operator should know of settings, and return the keys that have not taken effect."""
        first = self._first_settings
        if keys := [key for key in _FIXED_AT_START if getattr(settings, key) != getattr(first, key)]:
            self._log.warning("these keys take effect only at a restart", keys=keys)
        for note in settings.notes:
            self._log.warning("read a client's file", note=note)
        names = [server.name for server in settings.servers if server.sessions in ("sticky", "single")]
        if names and self._router and not self._router.directory:
            self._log.warning("without fleet.directory, each replica has sessions of its own", servers=names)
        if (names := [server.name for server in settings.servers if server.sign_in]) and not first.state_dir:
            self._log.warning(
                "without a state_dir, sign-ins last only as long as this process", servers=names
            )
        sign_in.warn_of_missing(self.context)
        return keys

    def _refuse_new_calls(self) -> None:
        self.context.draining = self._acceptor.closing = True
        if self._router:
            self._router.end_streams()

    @property
    def _serves_out(self) -> bool:
        """Whether the next process will have these very sockets, and no replica can serve meanwhile."""
        return not self._router and all(listener.inherited for listener in self.listeners.main)

    @property
    def longest_drain(self) -> float:
        return self.context.settings.drain_timeout * (restart.LONGEST if self._serves_out else 1)

    async def drain(self) -> None:
        """Let the calls in flight finish, each for up to `drain_timeout`."""
        self.context.draining = self._acceptor.closing = True
        self._log.info("draining", calls=self.calls)
        seconds = self.context.settings.drain_timeout
        if self._serves_out:
            await restart.serve_out(seconds, self._activity, self._set_accepting)
        else:
            self._refuse_new_calls()
            for mount in self.servers.mounts.values():
                mount.drain(_STOPPING)
            with trio.move_on_after(seconds):
                while not (await self._activity()).is_idle:  # noqa: ASYNC110 (follow-ups just expire)
                    await trio.sleep(_DRAIN_TICK)
        if self.calls:
            self._log.warning("drain_timeout has passed", interrupted=self.calls)

    async def _activity(self) -> Activity:
        await self.upgrader.predecessors.refresh()
        return self.upgrader.activity()

    def _set_accepting(self, accepts: bool) -> None:
        if accepts:
            self._acceptor.resume()
        else:
            self._acceptor.pause(self.listeners.main)
            self._acceptor.drop_unused(self.listeners.main)

    @property
    def calls(self) -> int:
        """The calls in flight, with those of predecessors."""
        elsewhere = [status for each in self.upgrader.predecessors.snapshots for status in each.status]
        own = sum(server.fronts.work.count for server in self.servers.named.values())
        return own + sum(each.running + each.queued + each.parked for each in elsewhere)
