"""The `Mcp-Session-Id` token, which holds all that a legacy session needs to outlive the bridge."""

import hashlib
import time
from contextlib import suppress
from pathlib import Path
from typing import Protocol

import structlog
from msgspec import Struct

from bridge.core import limits
from bridge.core.errors import ConfigError
from bridge.core.interface import Caller
from bridge.core.state_dir import write_file
from bridge.core.tokens import Node
from bridge.front.context import FrontContext
from bridge.front.legacy.session import InitializeParams
from bridge.protocol.capabilities import Profile, offer, profile_of
from bridge.protocol.raw_json import as_object, canonical, encode, read

LIFETIME = 30 * 24 * 3600
_PURPOSE = "Mcp-Session-Id"
# The token travels in a header, which proxies limit to about 8 kB.
_MAX_CAPABILITIES = 2048
_MAX_INFO = 512


class SessionId(Struct, array_like=True, frozen=True):
    """Positional, so new claims go at the end, with defaults."""

    nonce: bytes
    binding: bytes  # a digest of the server's name and the caller
    issued: int
    initialize_params: InitializeParams
    home: Node
    stateful: bool  # it cannot do without what its home holds


class Revoked(Protocol):
    """The sessions that must get 404."""

    def add(self, nonce: bytes, issued: int) -> None: ...

    def covers(self, nonce: bytes, issued: int) -> bool: ...


class SessionIdSealer:
    def __init__(self, context: FrontContext, ended: Revoked) -> None:
        self._server = context.settings.name
        self._sealer = context.sealer
        self._revoked = ended
        self._node = context.node

    def _binding(self, caller: Caller) -> bytes:
        return hashlib.sha256(canonical([self._server, caller.name])).digest()[:16]

    def issue(
        self, nonce: bytes, caller: Caller, initialize_params: InitializeParams, stateful: bool
    ) -> tuple[SessionId, str]:
        claims = SessionId(
            nonce,
            self._binding(caller),
            int(time.time()),
            _shortened(initialize_params),
            self._node,
            stateful,
        )
        return claims, self._sealer.seal(_PURPOSE, claims)

    def verify(self, token: str, caller: Caller) -> SessionId | None:
        claims = self._sealer.open(_PURPOSE, token, SessionId)
        if claims is None or claims.binding != self._binding(caller):
            return None
        return claims if time.time() < claims.issued + LIFETIME else None

    def has_ended(self, claims: SessionId) -> bool:
        return (claims.stateful and claims.home != self._node) or self._revoked.covers(
            claims.nonce, claims.issued
        )

    def end(self, claims: SessionId) -> None:
        self._revoked.add(claims.nonce, claims.issued)


def _shortened(initialize_params: InitializeParams) -> InitializeParams:
    capabilities, info = initialize_params.capabilities, initialize_params.info
    if len(capabilities) > _MAX_CAPABILITIES:
        profile = profile_of(as_object(capabilities) or {})
        short = len(profile.extensions) < _MAX_CAPABILITIES
        capabilities = encode(offer(profile if short else Profile(profile.abilities)))
    if len(info) > _MAX_INFO:
        info = encode(
            {key: (read(as_object(info) or {}, key, str) or "")[:64] for key in ("name", "version")}
        )
    return InitializeParams(initialize_params.revision, capabilities, info)


_HEADER = "mcp-bridge ended sessions, format 1"


class RevokedSessions:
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
