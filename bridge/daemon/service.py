"""The daemon as a service: what signals and commands do to it, and what systemd is told."""

import os
import signal
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import partial

import structlog
import trio
from msgspec import structs

from bridge import __version__
from bridge.core.concurrency import log_exceptions
from bridge.core.errors import ConfigError
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.core.settings import Settings
from bridge.daemon import control, sign_in, systemd
from bridge.daemon.control import Command, CommandVerdict, acceptance, refusal
from bridge.daemon.lifecycle import Daemon
from bridge.daemon.server_restart import restart_server
from bridge.oauth.errors import OAuthError
from bridge.oauth.steps import SignInStep
from bridge.upgrade.link import Topic
from bridge.upgrade.retirement import Retirement
from bridge.upgrade.successor import UpgradeRefused
from bridge.upgrade.takeover import Takeover

COMMAND_SIGNALS = {signal.SIGHUP.value: "reload", signal.SIGUSR2.value: "upgrade"}
_STATUS_INTERVAL = 5
_AFTER_DRAIN = 15  # seconds that systemd is asked to allow for stopping the children
_STOPPING = "The bridge is stopping."
_UNKNOWN = f"The running bridge, of release {__version__}, does not know this command."


class Service:
    """Runs a daemon until a signal stops it or it has retired, and keeps systemd informed."""

    _nursery: trio.Nursery

    def __init__(
        self, daemon: Daemon, load: Callable[[], Settings], takeover: Takeover | None = None
    ) -> None:
        self._daemon = daemon
        self._load = load
        self._takeover = takeover
        self._log = structlog.get_logger()
        self._one_command = trio.Lock()
        self._signalled: set[str] = set()  # the commands that signals have asked for, and that have not begun
        self._is_stopping = False
        self._upgrading = trio.CancelScope()
        self._successor = 0  # its pid, once it has taken over
        self._as_main = trio.CancelScope()  # around what only the main process does
        self._life = trio.CancelScope()

    async def run(self, signals: AsyncIterator[int], on_ready: Callable[[], None]) -> None:
        """The `COMMAND_SIGNALS` reload and upgrade, and any other stops."""
        daemon, takeover = self._daemon, self._takeover
        async with trio.open_nursery() as self._nursery:
            async with daemon.serving(takeover, self.serve_command):
                on_ready()
                self._begin_health_checks()
                if takeover:
                    await takeover.wait_until_released()
                systemd.notify(READY=1, STATUS=self._status())
                self._nursery.start_soon(self._act_as_main)
                with self._life:
                    await self._stop(await self._until_stop_signal(signals), signals)
            self._nursery.cancel_scope.cancel()

    async def _act_as_main(self) -> None:
        with self._as_main:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(systemd.feed_watchdog)
                if systemd.is_listening():
                    nursery.start_soon(self._report)
                if listener := self._daemon.listeners.control:
                    nursery.start_soon(control.serve_commands, listener, self._answer, self._nursery)

    @property
    def _retirement(self) -> Retirement | None:
        return self._daemon.upgrader.retirement

    async def _until_stop_signal(self, signals: AsyncIterator[int]) -> int:
        while name := COMMAND_SIGNALS.get(number := await anext(signals)):
            if self._retirement:
                self._log.warning(
                    "a predecessor ignores this signal; send it to the main process", command=name
                )
            elif name not in self._signalled:
                self._signalled.add(name)
                self._nursery.start_soon(self._execute, Command(name))
        return number

    # Commands

    async def serve_command(self, stream: trio.SocketStream) -> None:
        await control.answer_command(self._answer, stream)

    async def _answer(self, command: Command, lines: JsonLines) -> None:
        """A tap or a restart waits for no other command, and holds up none."""
        if command.version != control.VERSION or command.command not in ("tap", "restart"):
            await lines.send(await self._execute(command))
        elif self._retirement:  # it came just before the handover
            await lines.send(refusal("The bridge has just been upgraded. Try again."))
        else:
            await self._answer_here(command, lines)

    async def _answer_here(self, command: Command, lines: JsonLines) -> None:
        """Do this process's part of a command. The main process asks that of each predecessor too."""
        if command.command == "tap":
            await self._daemon.tapping.serve(command.server, lines)
        elif command.command == sign_in.RETIRE_ACCOUNT:
            await sign_in.retire_account(self._daemon.context, command)
            await lines.send(acceptance())
        elif command.command != "restart":
            await lines.send(refusal(_UNKNOWN))
        elif self._is_stopping:
            await lines.send(refusal(_STOPPING))
        else:
            await lines.send(await restart_server(self._daemon.context, command.server))

    async def _execute(self, command: Command) -> CommandVerdict:
        if command.sign_in and command.version == control.VERSION:  # it need not wait for other commands
            return await self._sign_in(command.server, command.sign_in)
        action = {"reload": self._reload, "upgrade": self._upgrade}.get(command.command)
        if action is None or command.version != control.VERSION:
            return refusal(_UNKNOWN)
        async with self._one_command:
            self._signalled.discard(command.command)
            if self._retirement:  # it has waited for an upgrade, and is now for the successor
                with suppress(OSError, Disconnected):
                    return await control.send_command(
                        command, await self._retirement.link.connect(Topic.COMMAND)
                    )
            if self._is_stopping or self._retirement:
                return refusal(_STOPPING)
            return await action()

    async def _sign_in(self, server: str, step: SignInStep) -> CommandVerdict:
        try:
            result = await sign_in.for_operator(self._daemon.context, server, step)
        except OAuthError as cause:
            return refusal(str(cause))
        return structs.replace(acceptance(), sign_in=result)

    def _begin_health_checks(self) -> None:
        for server in self._daemon.servers.named.values():
            for side in server.rollout.sides:
                side.monitor.begin()

    async def _reload(self) -> CommandVerdict:
        systemd.notify(RELOADING=1, MONOTONIC_USEC=time.monotonic_ns() // 1000)
        verdict = refusal("See the log.")
        with log_exceptions("a reload"):
            try:
                changes = await self._daemon.reload(await trio.to_thread.run_sync(self._load))
                verdict = structs.replace(verdict, ok=True, why=None, **changes)
            except ConfigError as error:
                verdict = refusal(str(error))
                self._log.error("refused the new configuration", why=verdict.why)
        self._begin_health_checks()
        self._daemon.context.refused_reload = verdict.why
        self._daemon.context.refused_reload_at = None if verdict.ok else round(time.time(), 3)
        self._daemon.metrics.reloads.labels("ok" if verdict.ok else "refused").inc()
        systemd.notify(READY=1, STATUS=self._status())
        return verdict

    async def _upgrade(self) -> CommandVerdict:
        why = "See the log."
        with log_exceptions("an upgrade"), trio.CancelScope() as self._upgrading:
            try:
                _check_may_exit()
                self._log.info("upgrading")
                successor = await self._daemon.hand_over(self._on_handed_over)
                self._log.info("handed over", pid=successor.pid, version=successor.release)
                return CommandVerdict(
                    True, successor.pid, successor.release, need_restart=successor.need_restart
                )
            except UpgradeRefused as cause:
                why = str(cause)
        why = _STOPPING if self._upgrading.cancelled_caught else why
        self._log.error("refused the upgrade", why=why)
        self._daemon.metrics.upgrades.labels("refused").inc()
        return refusal(why)

    def _on_handed_over(self, pid: int) -> None:
        self._successor = pid
        systemd.notify(MAINPID=pid, WATCHDOG=1)
        self._as_main.cancel()
        self._daemon.tapping.end_all("upgraded")
        self._nursery.start_soon(self._retire)

    async def _retire(self) -> None:
        with log_exceptions("retiring"):
            await self._daemon.upgrader.retire(partial(control.answer_command, self._answer_here))
        async with self._one_command:  # a command that is being passed on gets its verdict first
            self._life.cancel()

    # Stopping

    async def _stop(self, number: int, signals: AsyncIterator[int]) -> None:
        """SIGTERM drains first. SIGINT, or a second SIGTERM, does not wait."""
        daemon, was_main = self._daemon, not self._retirement
        self._is_stopping = True
        self._upgrading.cancel()
        if was_main:
            async with self._one_command:
                pass
        if retirement := self._retirement:
            if was_main:  # the signal came in the middle of the handover, and was meant for the whole bridge
                with suppress(ProcessLookupError):
                    os.kill(self._successor, number)
            if number == signal.SIGTERM:
                retirement.stop(daemon.context.settings.drain_timeout)
                await self._until_stop_signal(signals)
            retirement.stop(0)
            return

        async def drain() -> None:
            await daemon.drain()
            nursery.cancel_scope.cancel()

        allowed = daemon.longest_drain + _AFTER_DRAIN
        systemd.notify(STOPPING=1, STATUS=self._draining(), EXTEND_TIMEOUT_USEC=round(allowed * 1e6))
        if number == signal.SIGTERM:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(drain)
                await self._until_stop_signal(signals)
                nursery.cancel_scope.cancel()

    # What systemd is told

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
        if predecessors := self._daemon.upgrader.predecessors.living:
            status += f" Predecessors: {len(predecessors)}."
        for bad in "down", "failing":
            if names := [name for name, health in healths.items() if health == bad]:
                status += f" {bad.capitalize()}: {', '.join(names)}."
        complaint = self._daemon.context.refused_reload
        return status + (f" The latest reload was refused: {complaint}" if complaint else "")


def _check_may_exit() -> None:
    """Raise `UpgradeRefused` if the end of this process would be the end of its successor too."""
    if os.getpid() == 1:
        raise UpgradeRefused(
            "The bridge is its container's first process, which must not exit. Replace the container."
        )
    if systemd.is_main_process() and not systemd.is_listening():
        raise UpgradeRefused("systemd must be told of the new process, so the unit needs Type=notify.")
