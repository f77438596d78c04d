"""The daemon's life: it serves, reloads, drains, and stops without leaving a child process behind."""

import ssl
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

import structlog
import trio
from msgspec import structs

from bridge import __version__
from bridge.core.memory import Memory
from bridge.core.settings import Fleet, Settings
from bridge.core.state_dir import load_secrets, lock_usage
from bridge.core.tokens import Node, Sealer
from bridge.daemon.app import Application
from bridge.daemon.context import DaemonContext
from bridge.daemon.policy import Policy
from bridge.fleet.locks import DirectoryError
from bridge.http.acceptor import Acceptor, Tls
from bridge.http.listeners import Listeners, base_url, host_of, is_local
from bridge.routing.process_context import ProcessContext
from bridge.routing.registry import Registry
from bridge.routing.server import LAST_RESPONSES
from bridge.telemetry.memory_metrics import MemoryCollector
from bridge.telemetry.metrics import SnapshotCollector
from bridge.telemetry.recorder import Telemetry
from bridge.upstream.connection import Tap
from bridge.upstream.transports import TRANSPORTS, TransportRow
from bridge.upstream.transports.reaper import Reaper

if TYPE_CHECKING:
    from bridge.fleet.router import Router

_STOPPING = "The bridge is shutting down."
_FIXED_AT_START = ("listen", "admin_listen", "state_dir", "log_level", "fleet", "tracing")


class Daemon:
    """Serves the configured servers on listeners that are already bound.

    It changes nothing that belongs to the whole process, so a test can run several in its own.
    """

    # These exist while it serves.
    servers: Registry
    context: DaemonContext
    application: Application

    def __init__(
        self,
        settings: Settings,
        listeners: Listeners,
        tap: Tap | None = None,
        transports: Sequence[TransportRow] = TRANSPORTS,
    ) -> None:
        """Raises `ConfigError`."""
        self._first_settings = settings
        self._listeners = listeners
        sealer = Sealer(load_secrets(settings.secret_file, settings.state_dir))
        self._first_policy = Policy(settings, self._listeners, sealer)
        self._process = ProcessContext(
            settings.state_dir,
            sealer,
            Reaper(),
            tap,
            Node(address=settings.fleet.advertise.removesuffix("/") if settings.fleet else ""),
            Memory(settings.max_memory_bytes),
            transports=transports,
        )
        self._usage_lock = lock_usage(settings.state_dir) if settings.state_dir else None
        if self._usage_lock:
            self._process = structs.replace(self._process, keeps_usage=True)
        self.telemetry = Telemetry()
        if settings.tracing:
            from bridge.telemetry.tracing import Tracer

            self.telemetry.tracer = Tracer(settings.tracing)
        self._router = self._fleet_router(settings.fleet) if settings.fleet else None
        self._acceptor = Acceptor(lambda: self.context.policy.max_connections, self._process.memory)
        self._log = structlog.get_logger()

    def _fleet_router(self, fleet: Fleet) -> "Router":
        # These are imported here, since a bridge without replicas needs none of them.
        from bridge.fleet.forwarder import Forwarder, ReplicaConnection
        from bridge.fleet.locks import may_open
        from bridge.fleet.router import Router

        directory = None
        if fleet.directory:
            from bridge.fleet.directory import Directory

            directory = Directory(fleet.directory, fleet.ca_file, self._process.node, self._process.sealer)
            self._process = structs.replace(self._process, may_open=partial(may_open, directory.holds))
        connect = partial(ReplicaConnection.open, tls=ssl.create_default_context(cafile=fleet.ca_file))
        return Router(Forwarder(connect), directory, self.telemetry.metrics)

    @property
    def urls(self) -> list[str]:
        route = "/mcp" if "" in self.servers.by_prefix else "/servers/NAME/mcp"
        return [url + route for url in self.context.policy.urls]

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Serve while inside. On the way out, interrupt what is running and stop every child."""
        metrics = self.telemetry.metrics
        try:
            async with trio.open_nursery() as nursery:
                self.servers = Registry(self._process, self.telemetry, nursery)
                self.context = DaemonContext(self.servers, self._first_policy, metrics)
                self.application = Application(self.context, self._router)
                directory = self._router.directory if self._router else None
                if directory:
                    await nursery.start(directory.run)
                await self.servers.apply(self._first_settings.servers)
                metrics.registry.register(SnapshotCollector(self.servers.snapshots))
                metrics.registry.register(MemoryCollector(self._process.memory))
                self._warn(self._first_settings)
                self._listen(nursery)
                yield
                self._log.info("stopping")
                self._refuse_new_calls()
                # The listeners close last, so that a refused connection means that the children are gone.
                await self.servers.stop(_STOPPING)
                if directory:
                    with suppress(DirectoryError):
                        await directory.release()
                with trio.move_on_after(LAST_RESPONSES):
                    await self._acceptor.close()
                nursery.cancel_scope.cancel()
        finally:
            self._process.reaper.close()
            if self._usage_lock:
                self._usage_lock.close()
            if self.telemetry.tracer:
                self.telemetry.tracer.close()

    def _listen(self, nursery: trio.Nursery) -> None:
        application = self.application
        nursery.start_soon(self._acceptor.timers.run)
        for listener in self._listeners.admin:
            local = is_local(listener)
            tls: Tls = (lambda: None) if local else lambda: self.context.policy.tls
            nursery.start_soon(self._acceptor.serve, listener, partial(application.admin, local), tls)
            self._log.info("serving the admin pages", url=base_url(listener, tls=bool(tls())))
        for listener, url in zip(self._listeners.main, self.urls, strict=True):
            tls = (lambda: self.context.policy.tls) if host_of(listener) else lambda: None
            nursery.start_soon(self._acceptor.serve, listener, application.main, tls)
            self._log.info("serving", url=url, version=__version__, servers=list(self.servers.named))

    async def reload(self, settings: Settings) -> None:
        """Apply new settings, without interrupting a call. On `ConfigError`, nothing has changed."""
        stored = settings.secret_file or self._first_settings.state_dir
        secrets = load_secrets(settings.secret_file, self._first_settings.state_dir) if stored else None
        policy = Policy(settings, self._listeners, self._process.sealer, self.context.policy)
        changes = await self.servers.apply(settings.servers)
        self.context.policy = policy
        self._process.memory.change_limit(settings.max_memory_bytes)
        if secrets:
            self._process.sealer.use(secrets)
        self.application.end_forbidden_streams()
        first = self._first_settings
        if keys := [key for key in _FIXED_AT_START if getattr(settings, key) != getattr(first, key)]:
            self._log.warning("these keys take effect only at a restart", keys=keys)
        self._warn(settings)
        self._log.info("reloaded", **changes)

    def _warn(self, settings: Settings) -> None:
        for note in settings.notes:
            self._log.warning("read a client's file", note=note)
        names = [server.name for server in settings.servers if server.sessions in ("sticky", "single")]
        if names and self._router and not self._router.directory:
            self._log.warning("without fleet.directory, each replica has sessions of its own", servers=names)

    def _refuse_new_calls(self) -> None:
        self.context.draining = self._acceptor.closing = True
        if self._router:
            self._router.end_streams()

    async def drain(self) -> None:
        """Take no new call, and wait for those in flight, for up to `drain_timeout`."""
        self._refuse_new_calls()
        self._log.info("draining", calls=self.calls)
        with trio.move_on_after(self.context.policy.settings.drain_timeout) as timeout:
            await self.servers.drain(_STOPPING)
            await self.application.requests.wait()
        if timeout.cancelled_caught and self.calls:
            self._log.warning("drain_timeout has passed", interrupted=self.calls)

    @property
    def calls(self) -> int:
        return sum(server.fronts.work.count for server in self.servers.named.values())
