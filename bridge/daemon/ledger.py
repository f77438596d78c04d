"""One server's running counts, and the file that keeps its usage between runs."""

import time
from collections import Counter
from pathlib import Path

import msgspec
import structlog
import trio

from bridge.core.interface import Feature
from bridge.daemon.state import write_file
from bridge.daemon.usage import LATENCY_BOUNDS, Counting, Program, Seen, Usage
from bridge.upstream.context import Mishap

_BREAK = 3600
_SAVE_ANYWAY = 600  # seconds, so that a quiet time is not taken for a break


class Ledger:
    def __init__(self, path: Path | None) -> None:
        self.mishaps: Counter[Mishap] = Counter()  # since the bridge started
        self._path = path
        self._log = structlog.get_logger().bind(path=str(path))
        self._saving = trio.Lock()
        self._unsaved = True
        self.usage = self._load() or Usage(time.time())
        self._counting = Counting(self.usage)

    def _load(self) -> Usage | None:
        try:
            usage = msgspec.json.decode(self._path.read_text("utf-8-sig"), type=Usage) if self._path else None
            if usage and (
                usage.version != 1
                or any(len(s.latencies) <= len(LATENCY_BOUNDS) for s in usage.sides.values())
            ):
                raise ValueError("this release does not know its format")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as cause:
            self._log.error(
                "left an unreadable usage file alone; remove it to keep counts again", why=str(cause)
            )
            self._path = None
            return None
        if usage and usage.saved and time.time() > usage.saved + _BREAK:
            usage.watched_since = time.time()  # silence means nothing while no one could call
        return usage

    def count_call(
        self, program: Program, legacy: bool, side: str, failed: bool, seconds: float, translated: bool
    ) -> None:
        self._counting.call(program, legacy, side, failed, seconds, now := time.time())
        if translated:
            self.usage.translated.add(1, now)
        self._unsaved = True

    def count_use(self, feature: Feature) -> None:
        self.usage.features.setdefault(feature, Seen()).add(1, time.time())
        self._unsaved = True

    def note_presence(self, program: Program) -> None:
        """A legacy client is there, though it makes no call."""
        self._counting.client(program).add(0, time.time())
        self._unsaved = True

    async def save(self) -> None:
        async with self._saving:
            if self._path and (self._unsaved or time.time() > (self.usage.saved or 0) + _SAVE_ANYWAY):
                self._unsaved, self.usage.saved = False, time.time()
                try:
                    await trio.to_thread.run_sync(write_file, self._path, msgspec.json.encode(self.usage))
                except OSError as cause:
                    self._unsaved = True
                    self._log.warning("could not write a state file", why=cause.strerror)
