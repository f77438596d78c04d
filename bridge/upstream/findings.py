"""What has been learned of a server, and the file in which that outlives the process."""

import hashlib
from collections.abc import Mapping

import msgspec
import structlog

from bridge.core.settings import ServerSettings
from bridge.core.state_dir import read_file, server_file, write_file
from bridge.protocol.revisions import Era
from bridge.upstream.transports.base import Dialect


def target_of(server: ServerSettings) -> bytes:
    """A digest of a server's command or URL, which tells whether two settings reach the same server."""
    return hashlib.sha256(msgspec.json.encode([server.command, server.args, server.url])).digest()


class Findings(msgspec.Struct, omit_defaults=True):
    """The format of the file. A release ignores the fields that were added after it."""

    version: int
    target: str  # a digest of the command or URL, so that another server of this name starts afresh
    interactive: bool = False
    dialect: Dialect | None = None  # the one that `era = "auto"` uses
    speaks: list[Dialect] = []  # at most one of each era
    lists_legacy: bool = False  # its reply to `server/discover` names a legacy revision
    refuses: Era | None = None
    build: str = ""  # a digest of its `serverInfo`. If that changes, a refusal may no longer hold
    needs: dict[Era, dict[str, Era]] = {}  # by the client's era, then by method and name, oldest first
    slowest_probe: float = 0  # seconds


class FindingsFile:
    """Keeps a server's findings across restarts. If the file is lost, they are just learned again."""

    def __init__(
        self, state_dir: str | None, server: ServerSettings, inherited: Mapping[str, msgspec.Raw] = {}
    ) -> None:
        """`inherited` has a predecessor's findings by their `key`, for want of a file."""
        target = target_of(server).hex()
        self.key = f"{server.name} {target}"
        self._log = structlog.get_logger().bind(server=server.name)
        self._path = server_file(state_dir, server.name, f".{target[:8]}.json")
        self.findings = Findings(1, target)
        self._saved = b""
        if self._path:
            try:
                stored = read_file(self._path, Findings)
            except ValueError as cause:
                self._log.warning("ignored an unreadable state file", path=str(self._path), why=str(cause))
                return
            if stored and (stored.version, stored.target) == (1, target):
                self.findings = _completed(stored, server)
                self._saved = msgspec.json.encode(self.findings)
        elif self.key in inherited:
            self.findings = msgspec.json.decode(inherited[self.key], type=Findings)

    def save(self) -> None:
        """Write the findings, if they have changed."""
        if self._path and (data := msgspec.json.encode(self.findings)) != self._saved:
            self._saved = data
            try:
                write_file(self._path, data)
            except OSError as cause:
                self._log.warning("could not write a state file", path=str(self._path), why=cause.strerror)


def _completed(stored: Findings, server: ServerSettings) -> Findings:
    """Fill in what a file with only a `dialect` implies: a legacy one means that the probe once failed."""
    if stored.dialect and not (stored.speaks or stored.refuses):
        stored.speaks = [stored.dialect]
        # The server may only have been slow, and under `client` a modern client is owed another probe.
        stored.refuses = None if stored.dialect == "modern" or server.era == "client" else "modern"
    return stored
