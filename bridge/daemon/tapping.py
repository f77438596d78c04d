"""Serves `mcp-bridge tap`: sends the messages that pass through this process to a reader, masked.

Theory of operation
-------------------

On a call's path, a tap only puts the start of each message in a bounded queue, or counts it as lost. The
tap's own task masks and sends them. That task shares the event loop with the calls, so it works in short
bursts, and rests for long enough that all taps together take a tenth of the time at most.

The main process also taps each of its predecessors, and passes on what they send. At an upgrade it ends its
taps, and their commands attach to the successor.
"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Literal
from urllib.parse import unquote, urlsplit

import structlog
import trio
from msgspec import Struct, structs

from bridge.core import limits
from bridge.core.concurrency import WaitGroup, Wakeup
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.core.taps import SeenMessage, Wire
from bridge.core.tokens import Node, Sealer
from bridge.daemon.context import DaemonContext
from bridge.daemon.control import Command, CommandVerdict, acceptance, refusal
from bridge.routing.group.group import mount_name
from bridge.routing.process_context import ProcessContext
from bridge.telemetry.masking import Masker
from bridge.upgrade.link import Topic
from bridge.upgrade.predecessors import Predecessor

_BURST = 0.001  # seconds of masking, after which calls get their turn
_SHARE = 0.1  # of the event loop's time
_GATHER = 0.02  # seconds for messages to gather, since to wake for each would cost more than to mask it
_PREDECESSORS_WAIT = 1  # seconds for them to attach, before the reader is told that the tap has
_LAST_WORDS = 0.25  # seconds for a reader to take the rest, when its tap ends

Ending = Literal["upgraded", "stopped"]


class TapEvent(Struct, frozen=True, omit_defaults=True):
    """A line that follows the verdict on a tap. It has one of these."""

    message: SeenMessage | None = None  # with its credentials masked
    lost: int = 0  # messages that found the queue full
    notice: str | None = None
    ending: Ending | None = None


@lru_cache(64)
def _prefix_under(secret: bytes) -> str:
    """How every token begins that is sealed with this secret: its format, and the secret's label."""
    return Sealer([secret]).seal("", Node())[:5]


class _Tap:
    """One reader's queue."""

    def __init__(self, name: str, daemon: DaemonContext) -> None:
        self.name = name  # of a server or a group, or empty for all
        self.queue: deque[SeenMessage | TapEvent] = deque()
        self.news = Wakeup()
        self.scope = trio.CancelScope()
        self.is_ending = False
        self.shown = self.lost = 0
        self._groups = daemon.servers.groups
        self._bytes = 0
        self._is_full = False

    def wants(self, wire: Wire) -> bool:
        if not self.name or wire.server == self.name:
            return True
        group = self._groups.get(self.name) if wire.party == "server" else None
        return group is not None and any(member.name == wire.server for member in group.servers)

    def put(self, seen: SeenMessage) -> None:
        if self.is_ending or not self.wants(seen.wire):
            return
        # A queue that has filled must empty by half, so that the reader gets runs of messages and not scraps.
        fullness = max(len(self.queue) / limits.TAP_QUEUE, self._bytes / limits.TAP_QUEUE_BYTES)
        self._is_full = fullness >= (0.5 if self._is_full else 1)
        if self._is_full:
            self.lose(1)
        else:
            self._bytes += len(seen.text)
            self.tell(seen)

    def lose(self, count: int) -> None:
        self.lost += count
        if self.queue and isinstance(last := self.queue[-1], TapEvent) and last.lost:
            count += last.lost
            self.queue.pop()
        self.tell(TapEvent(lost=count))

    def tell(self, item: SeenMessage | TapEvent) -> None:
        self.queue.append(item)
        self.news.wake()

    def take(self, masker: Masker) -> TapEvent:
        if isinstance(seen := self.queue.popleft(), TapEvent):
            return seen
        self._bytes -= len(seen.text)
        self.shown += 1
        return TapEvent(structs.replace(seen, text=masker.mask(seen.text, seen.is_cut)))


class TapService:
    """Runs this process's taps."""

    def __init__(self, daemon: DaemonContext, process: ProcessContext) -> None:
        self._daemon = daemon
        self._process = process
        self._taps: list[_Tap] = []
        self._running = WaitGroup()
        self._masker = Masker()
        self._log = structlog.get_logger()

    async def serve(self, name: str, lines: JsonLines) -> None:
        """Send the verdict, and then events until the tap ends. Raises `Disconnected`."""
        mounts = self._daemon.servers.mounts
        name = mount_name(name) if name not in mounts and mount_name(name) in mounts else name
        if name and name not in mounts:
            return await lines.send(refusal(self._daemon.servers.why_unknown(name, or_group=True)))
        if len(self._taps) >= limits.TAPS:
            return await lines.send(refusal(f"{limits.TAPS} taps are attached, which is the most. End one."))
        self._taps.append(tap := _Tap(name, self._daemon))
        self._process.taps.append(tap.put)
        self.learn_secrets()
        self._log.info("a tap began", server=name or None)
        try:
            with self._running, tap.scope:
                await self._run(tap, lines)
        finally:
            self._taps.remove(tap)
            self._process.taps.remove(tap.put)
            self._log.info("a tap ended", server=name or None, messages=tap.shown, lost=tap.lost)
            if not self._taps:
                self._masker = Masker()

    async def _run(self, tap: _Tap, lines: JsonLines) -> None:
        async def end_with_reader() -> None:
            with suppress(Disconnected):
                await lines.receive(Command)
            tap.scope.cancel()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(end_with_reader)
            attached = {each: trio.Event() for each in self._daemon.predecessors.living.values()}
            for predecessor, event in attached.items():
                nursery.start_soon(self._relay, predecessor, tap, event)
            with trio.move_on_after(_PREDECESSORS_WAIT):
                for event in attached.values():
                    await event.wait()
            with suppress(Disconnected):
                await lines.send(acceptance())
                await self._send_events(tap, lines)
            nursery.cancel_scope.cancel()

    async def _send_events(self, tap: _Tap, lines: JsonLines) -> None:
        while tap.queue or not tap.is_ending:
            if not tap.queue:
                await tap.news.wait()
                continue
            began = time.perf_counter()
            self.learn_secrets()
            until, events = time.perf_counter() + _BURST, [tap.take(self._masker)]
            while tap.queue and time.perf_counter() < until:
                events.append(tap.take(self._masker))
            worked = time.perf_counter() - began
            await lines.send(*events)
            if not tap.is_ending:
                rest = min(worked * (len(self._taps) / _SHARE - 1), 1)
                await trio.sleep(rest if tap.queue else max(rest, _GATHER))

    async def _relay(self, predecessor: Predecessor, tap: _Tap, attached: trio.Event) -> None:
        """Queue a predecessor's messages. They are masked again, for the secrets that it does not know."""
        verdict = None
        with (
            suppress(OSError, Disconnected),
            JsonLines(await predecessor.link.connect(Topic.COMMAND)) as lines,
        ):
            await lines.send(Command("tap", server=tap.name))
            verdict = await lines.receive(CommandVerdict)
            attached.set()
            while verdict.ok:
                event = await lines.receive(TapEvent)
                if seen := event.message:
                    tap.put(seen)
                elif event.lost:
                    tap.lose(event.lost)
        attached.set()
        is_relevant = not tap.name or self._daemon.predecessors.hold_any_of(tap.name)
        if is_relevant and not (verdict and verdict.ok):
            who = f"pid {predecessor.record.pid}, {predecessor.record.release}"
            tap.tell(
                TapEvent(notice=f"A predecessor ({who}) cannot be tapped, so what it serves is not shown.")
            )

    def learn_secrets(self) -> None:
        """Call this before a reload too, which may withdraw a secret that a queued message has."""
        if self._taps:
            self._masker.learn(self._secrets(), self._sealed_prefixes())

    def _sealed_prefixes(self) -> list[str]:
        return [_prefix_under(key) for key in self._process.sealer.keys]

    def _secrets(self) -> Iterator[str]:
        settings = self._daemon.settings
        yield from self._process.taps.tokens
        yield from settings.auth.tokens.values()
        yield from settings.tracing.headers.values() if settings.tracing else ()
        if settings.fleet and settings.fleet.directory:
            yield unquote(urlsplit(settings.fleet.directory).password or "")
        for server in self._daemon.servers.named.values():
            for generation in server.generations:
                yield from generation.settings.secrets

    def end_all(self, ending: Ending) -> None:
        for tap in self._taps:
            if not tap.is_ending:
                tap.is_ending, tap.scope.relative_deadline = True, _LAST_WORDS
                tap.tell(TapEvent(ending=ending))

    async def stop(self) -> None:
        self.end_all("stopped")
        with trio.move_on_after(_LAST_WORDS):
            await self._running.wait()
