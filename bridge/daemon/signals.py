"""The daemon as a service: what signals do to it, and what systemd is told."""

import signal
import time
from collections.abc import AsyncIterator, Callable

import structlog
import trio

from bridge.core.concurrency import log_exceptions
from bridge.core.errors import ConfigError
from bridge.core.settings import Settings
from bridge.daemon import systemd
from bridge.daemon.lifecycle import Daemon

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_STATUS_INTERVAL = 5
_AFTER_DRAIN = 15  # seconds that systemd is asked to allow for stopping the children


class Service:
    """Runs a daemon until a signal stops it, and keeps systemd informed."""

    def __init__(self, daemon: Daemon, load: Callable[[], Settings]) -> None:
        self._daemon = daemon
        self._load = load

    async def run(self, signals: AsyncIterator[int], on_ready: Callable[[], None]) -> None:
        """SIGHUP reloads, and the other `SIGNALS` stop."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(systemd.feed_watchdog)
            async with self._daemon.serving():
                on_ready()
                self._begin_health_checks()
                systemd.notify(READY=1, STATUS=self._status())
                if systemd.is_listening():
                    nursery.start_soon(self._report)
                while (number := await anext(signals)) == signal.SIGHUP:
                    await self._reload()
                await self._stop(number, signals)
            nursery.cancel_scope.cancel()

    def _begin_health_checks(self) -> None:
        for server in self._daemon.servers.named.values():
            for side in server.rollout.sides:
                side.monitor.begin()

    async def _reload(self) -> None:
        systemd.notify(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
        complaint: str | None = "See the log."
        with log_exceptions("a reload"):
            try:
                await self._daemon.reload(await trio.to_thread.run_sync(self._load))
                complaint = None
            except ConfigError as error:
                complaint = str(error)
                structlog.get_logger().error("refused the new configuration", why=complaint)
        self._begin_health_checks()
        self._daemon.context.refused_reload = complaint
        self._daemon.telemetry.metrics.reloads.labels("refused" if complaint else "ok").inc()
        systemd.notify(READY=1, STATUS=self._status())

    async def _stop(self, number: int, signals: AsyncIterator[int]) -> None:
        """SIGTERM drains first. SIGINT, or a second SIGTERM, does not wait."""

        async def drain() -> None:
            await self._daemon.drain()
            nursery.cancel_scope.cancel()

        allowed = self._daemon.context.policy.settings.drain_timeout + _AFTER_DRAIN
        systemd.notify(STOPPING=1, STATUS=self._draining(), EXTEND_TIMEOUT_USEC=round(allowed * 1e6))
        if number == signal.SIGTERM:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(drain)
                while await anext(signals) == signal.SIGHUP:
                    pass
                nursery.cancel_scope.cancel()

    async def _report(self) -> None:
        while True:
            await trio.sleep(_STATUS_INTERVAL)
            systemd.notify(STATUS=self._draining() if self._daemon.context.draining else self._status())

    def _draining(self) -> str:
        return f"Draining. Calls in flight: {self._daemon.calls}."

    def _status(self) -> str:
        servers = self._daemon.servers.named
        healths = {name: server.rollout.health.status for name, server in servers.items()}
        status = f"Servers: {len(servers)}. Calls in flight: {self._daemon.calls}."
        for bad in "down", "failing":
            if names := [name for name, health in healths.items() if health == bad]:
                status += f" {bad.capitalize()}: {', '.join(names)}."
        complaint = self._daemon.context.refused_reload
        return status + (f" The latest reload was refused: {complaint}" if complaint else "")
