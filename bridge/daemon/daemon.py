"""The daemon's life: bind, serve until a signal, and leave nothing behind."""

import resource
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog
import trio

from bridge import __version__
from bridge.core.errors import ConfigError
from bridge.core.settings import Settings
from bridge.core.tokens import Sealer
from bridge.daemon import listeners
from bridge.daemon.guard import Guard
from bridge.daemon.httpd import HttpServer
from bridge.daemon.routes import Routes
from bridge.daemon.server import Server
from bridge.daemon.state import load_secrets
from bridge.upstream.connection import Tap
from bridge.upstream.reaper import Reaper

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_LAST_RESPONSES = 2  # seconds for clients to read their last responses
_DESCRIPTORS = 65536


class Daemon:
    def __init__(self, settings: Settings, tap: Tap | None = None) -> None:
        """Raises `ConfigError`."""
        _raise_descriptor_limit()
        self._listeners = [listeners.bind(address) for address in settings.listen]
        if not settings.anonymous and not all(map(listeners.is_local, self._listeners)):
            raise ConfigError(
                "listen: anyone who can reach this address could use the server. "
                "Listen on loopback, or add --anonymous if something else keeps others out."
            )
        sealer = Sealer(load_secrets(settings.secret_file, settings.state_dir))
        self._reaper = Reaper()
        self._servers = {
            server.name: Server(server, settings.state_dir, sealer, self._reaper, tap)
            for server in settings.servers
        }
        self._stopping = False
        own_hosts = filter(None, map(listeners.host_of, self._listeners))
        guard = Guard(
            [*settings.allowed_hosts, *set(own_hosts) - {"0.0.0.0", "::"}], settings.allowed_origins
        )
        self._http = HttpServer(Routes(self._servers, guard, lambda: not self._stopping))
        self.urls = [f"{listeners.base_url(listener)}/mcp" for listener in self._listeners]

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        """Serve while inside. On the way out, answer what is running and stop every child."""
        log = structlog.get_logger()
        try:
            async with trio.open_nursery() as nursery:
                for server in self._servers.values():
                    await nursery.start(server.run)
                nursery.start_soon(self._http.serve, self._listeners)
                for url in self.urls:
                    log.info("serving", url=url, version=__version__)
                yield
                log.info("stopping")
                await self._stop()
                nursery.cancel_scope.cancel()
        finally:
            self._reaper.close()

    async def _stop(self) -> None:
        self._stopping = True
        for server in self._servers.values():
            server.stop("The bridge is shutting down.")
        with trio.move_on_after(_LAST_RESPONSES):
            await self._http.finish_requests()
        for server in self._servers.values():
            await server.stopped.wait()


def _raise_descriptor_limit() -> None:
    """Each stream and session needs descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
