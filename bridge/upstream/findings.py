"""What has been learned of a server, and the file in which that outlives the process."""

import hashlib

import msgspec
import structlog

from bridge.core.settings import ServerSettings
from bridge.core.state_dir import server_file, write_file
from bridge.upstream.transports.base import Dialect


def target_of(server: ServerSettings) -> bytes:
    """A digest of a server's command or URL, which tells whether two settings reach the same server."""
    return hashlib.sha256(msgspec.json.encode([server.command, server.args, server.url])).digest()


class _Record(msgspec.Struct):
    """The format of the state file in which `LearnedFacts` are kept."""

    version: int
    target: str  # a digest of the command or URL, so that another server of this name starts afresh
    interactive: bool = False
    dialect: Dialect | None = None


class LearnedFacts:
    """A server's dialect, and whether it asks questions, kept across restarts.

    If the file is lost, they are just learned again.
    """

    def __init__(self, state_dir: str | None, server: ServerSettings) -> None:
        target = target_of(server).hex()
        self._log = structlog.get_logger().bind(server=server.name)
        self._path = server_file(state_dir, server.name, f".{target[:8]}.json")
        self._record = _Record(1, target)
        if self._path:
            try:
                stored = msgspec.json.decode(self._path.read_text("utf-8-sig"), type=_Record)
            except FileNotFoundError:
                return
            except (OSError, ValueError) as cause:
                self._log.warning("ignored an unreadable state file", path=str(self._path), why=str(cause))
                return
            if (stored.version, stored.target) == (1, target):
                self._record = stored

    @property
    def has_asked(self) -> bool:
        return self._record.interactive

    def remember_asking(self) -> None:
        self._record.interactive = True
        self._save()

    @property
    def dialect(self) -> Dialect | None:
        return self._record.dialect

    def remember_dialect(self, dialect: Dialect) -> None:
        self._record.dialect = dialect
        self._save()

    def _save(self) -> None:
        if self._path:
            try:
                write_file(self._path, msgspec.json.encode(self._record))
            except OSError as cause:
                self._log.warning("could not write a state file", path=str(self._path), why=cause.strerror)
