"""The file in which a rollout's evidence, and so its rollback, outlives the process."""

from functools import partial
from pathlib import Path

import msgspec
import structlog
import trio

from bridge.core.state_dir import read_file, write_file
from bridge.core.succession import Succession
from bridge.telemetry.evidence import Evidence


def _is_known_format(evidence: Evidence) -> bool:
    counts = [evidence.whole, *evidence.tools.values()]
    return evidence.version == 1 and all(each.current.is_whole and each.next.is_whole for each in counts)


class EvidenceFile:
    """Reads and writes one server's rollout file, which exists only during a rollout."""

    def __init__(self, path: Path | None, succession: Succession) -> None:
        self._path = path
        self._succession = succession
        self._log = structlog.get_logger().bind(path=str(path))
        self._saving = trio.Lock()
        self._saved = b""  # what the file holds; empty if there is none

    def load(self) -> Evidence | None:
        try:
            evidence = read_file(self._path, Evidence, _is_known_format)
        except ValueError as cause:
            text = "left an unreadable rollout file alone; remove it to keep a rollback through restarts"
            self._log.error(text, why=str(cause))
            self._path = None
            return None
        self._saved = msgspec.json.encode(evidence) if evidence else b""
        return evidence

    async def save(self, evidence: Evidence) -> None:
        async with self._saving:
            if self._path is None or not self._succession.is_main:
                return
            data = msgspec.json.encode(evidence) if evidence.terms.sides else b""
            if data == self._saved:
                return
            write = partial(write_file, self._path, data) if data else partial(self._path.unlink, True)
            try:
                await trio.to_thread.run_sync(write)
                self._saved = data
            except OSError as cause:
                self._log.warning("could not write a state file", why=cause.strerror)
