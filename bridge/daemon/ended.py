"""The legacy sessions that have ended. Their ids would otherwise go on working, being tokens."""

import time
from contextlib import suppress
from pathlib import Path

import structlog

from bridge.core import limits
from bridge.core.errors import ConfigError
from bridge.daemon.state import write_file
from bridge.front.session_ids import LIFETIME

_HEADER = "mcp-bridge ended sessions, format 1"


class EndedSessions:
    """The file is the header, then a line for each session: its nonce in hex and when it was issued.

    Past the bound the earliest are forgotten, and every id issued no later counts as ended: the line
    `- TIME`. Their clients just initialise again.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._issued: dict[bytes, int] = {}
        self._floor = 0
        self._first_write = True  # which also drops the lines that have expired
        if path is None:
            return
        try:
            header, *lines = path.read_text("utf-8-sig", "replace").splitlines() or [_HEADER]
        except FileNotFoundError:
            return
        except OSError as cause:
            raise ConfigError(f"{path}: {cause.strerror}.") from None
        if header != _HEADER:
            raise ConfigError(f"{path}: this release does not know its format. Upgrade, or remove the file.")
        for line in lines:
            with suppress(ValueError):  # a crash may have cut a line short
                nonce, issued = line.split()
                if nonce == "-":
                    self._floor = int(issued)
                elif int(issued) > time.time() - LIFETIME:
                    self._issued[bytes.fromhex(nonce)] = int(issued)

    def covers(self, nonce: bytes, issued: int) -> bool:
        return nonce in self._issued or issued <= self._floor

    def add(self, nonce: bytes, issued: int) -> None:
        if self.covers(nonce, issued):
            return
        self._issued[nonce] = issued
        compact = len(self._issued) > limits.REVOKED_CLIENT_SESSIONS
        if compact:
            self._floor = sorted(self._issued.values())[limits.REVOKED_CLIENT_SESSIONS // 2]
            self._issued = {nonce: at for nonce, at in self._issued.items() if at > self._floor}
        try:
            if self._path and (compact or not self._path.exists() or self._first_write):
                lines = [_HEADER, f"- {self._floor}", *(f"{n.hex()} {at}" for n, at in self._issued.items())]
                write_file(self._path, "\n".join(lines).encode())
                self._first_write = False
            elif self._path:
                with self._path.open("a") as file:
                    file.write(f"\n{nonce.hex()} {issued}")
        except OSError as cause:
            structlog.get_logger().warning(
                "could not write a state file", path=str(self._path), why=cause.strerror
            )
