"""Keeps one server's usage counts, and their file."""

import time
from collections import Counter
from pathlib import Path

import msgspec
import structlog
import trio

from bridge.core.interface import Failure, Feature
from bridge.core.state_dir import read_file, write_file
from bridge.core.succession import Succession
from bridge.telemetry.usage import Counting, EndedCall, Program, Seen, SideUse, Usage, merged

_BREAK = 3600  # seconds without a save, after which the bridge is taken to have been down
_SAVE_ANYWAY = 600  # seconds between saves when nothing changes, so that a quiet time is not taken for that


def _is_known_format(usage: Usage) -> bool:
    return usage.version == 1 and all(side.is_whole for side in usage.sides.values())


class UsageStore:
    """Keeps one server's counts, and saves them to its usage file if it has one."""

    def __init__(self, path: Path | None, succession: Succession | None = None) -> None:
        self._succession = succession or Succession()
        self.failure_counts: Counter[Failure] = Counter()  # since the bridge started
        self._path = path
        self._log = structlog.get_logger().bind(path=str(path))
        self._saving = trio.Lock()
        self.replace(self._load() or Usage(time.time()))

    def replace(self, usage: Usage) -> None:
        self.usage, self._counting, self._unsaved = usage, Counting(usage), True

    def take(self) -> Usage:
        """Give up the counts so far, for another process to add to its own."""
        taken = self.usage
        self.replace(Usage(taken.since))
        return taken

    def add(self, usage: Usage) -> None:
        self.replace(merged([self.usage, usage]))

    def _load(self) -> Usage | None:
        try:
            usage = read_file(self._path, Usage, _is_known_format)
        except ValueError as cause:
            self._log.error(
                "left an unreadable usage file alone; remove it to keep counts again", why=str(cause)
            )
            self._path = None
            return None
        if usage and usage.saved and time.time() > usage.saved + _BREAK:
            usage.watched_since = time.time()  # silence means nothing while no one could call
        return usage

    def count_call(self, call: EndedCall) -> None:
        self._counting.call(call, time.time())
        self._unsaved = True

    def rename_side(self, old_key: str, new_key: str) -> None:
        """A reload has changed a side's settings in place, so its counts go on under another key."""
        if old_key != new_key and (counts := self.usage.sides.pop(old_key, None)):
            self.usage.sides.setdefault(new_key, SideUse()).include(counts)
            self._unsaved = True

    def count_error(self, tool: str, outcome: str, by_server: bool) -> None:
        """Count a failed call. It is `by_server` if the server took it, and then failed at it."""
        self._counting.error(tool, outcome, by_server, time.time())
        self._unsaved = True

    def note_success(self, tool: str) -> None:
        if errors := self.usage.errors.get(tool):
            errors.note_success()

    def count_use(self, feature: Feature) -> None:
        self.usage.features.setdefault(feature, Seen()).add(1, time.time())
        self._unsaved = True

    def note_presence(self, program: Program, caller: str) -> None:
        """Note that a legacy client is connected, though it makes no call."""
        self._counting.use(program, caller, 0, time.time())
        self._unsaved = True

    async def save(self) -> None:
        async with self._saving:
            is_due = self._unsaved or time.time() > (self.usage.saved or 0) + _SAVE_ANYWAY
            if self._path and self._succession.is_main and is_due:
                self._unsaved, self.usage.saved = False, time.time()
                try:
                    await trio.to_thread.run_sync(write_file, self._path, msgspec.json.encode(self.usage))
                except OSError as cause:
                    self._unsaved = True
                    self._log.warning("could not write a state file", why=cause.strerror)
