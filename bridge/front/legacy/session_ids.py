"""The `Mcp-Session-Id` token, and the list of those that have been revoked.

The token holds all that a client session needs to outlive the bridge's process, so an id stays good until it
expires or is revoked.
"""

import hashlib
import time
from contextlib import suppress
from pathlib import Path

import structlog
from msgspec import Struct

from bridge.core import limits
from bridge.core.errors import ConfigError
from bridge.core.interface import Caller
from bridge.core.state_dir import write_file
from bridge.core.tokens import Node
from bridge.front.context import FrontContext
from bridge.protocol.capabilities import Profile, offer, profile_of
from bridge.protocol.jsonrpc import INVALID_PARAMS, ProtocolError, Request
from bridge.protocol.raw_json import as_object, canonical, encode, member, raw, read
from bridge.protocol.revisions import LEGACY, NEWEST_LEGACY

LIFETIME = 30 * 24 * 3600  # seconds for which an id is good
_PURPOSE = "Mcp-Session-Id"
# The token travels in a header, which proxies limit to about 8 kB.
_MAX_CAPABILITIES = 2048
_MAX_INFO = 512
_FILE_HEADER = "mcp-bridge ended sessions, format 1"


class InitializeParams(Struct, array_like=True, frozen=True):
    """What a client said of itself in `initialize`, with the revision that was agreed."""

    revision: str
    capabilities: bytes
    info: bytes

    @classmethod
    def of(cls, initialize: Request) -> "InitializeParams":
        params = initialize.params
        if (revision := read(params, "protocolVersion", str)) is None:
            raise ProtocolError(INVALID_PARAMS, "initialize needs params.protocolVersion, a string.")
        capabilities, info = (bytes(raw(member(params, key))) for key in ("capabilities", "clientInfo"))
        agreed = revision if revision in LEGACY else NEWEST_LEGACY.name
        return cls(agreed, capabilities, b"" if info == b"{}" else info)


class SessionId(Struct, array_like=True, frozen=True):
    """The claims of a client session's id.

    They are encoded by position, so new ones go at the end, with defaults.
    """

    nonce: bytes
    binding: bytes  # a digest of the server's name and the caller
    issued: int
    initialize_params: InitializeParams
    home: Node  # the process that issued it
    stateful: bool  # the client session has state at its home, and ends with that process


class SessionIdSealer:
    """Issues, verifies and revokes the ids of one server's client sessions."""

    def __init__(self, context: FrontContext, revoked: "RevokedSessions") -> None:
        self._server = context.settings.name
        self._sealer = context.sealer
        self._revoked = revoked
        self._node = context.node

    def _binding(self, caller: Caller) -> bytes:
        return hashlib.sha256(canonical([self._server, caller.name])).digest()[:16]

    def issue(
        self, nonce: bytes, caller: Caller, params: InitializeParams, stateful: bool
    ) -> tuple[SessionId, str]:
        binding, now = self._binding(caller), int(time.time())
        claims = SessionId(nonce, binding, now, _shortened(params), self._node, stateful)
        return claims, self._sealer.seal(_PURPOSE, claims)

    def verify(self, token: str, caller: Caller) -> SessionId | None:
        claims = self._sealer.open(_PURPOSE, token, SessionId)
        if claims is None or claims.binding != self._binding(caller):
            return None
        return claims if time.time() < claims.issued + LIFETIME else None

    def has_ended(self, claims: SessionId) -> bool:
        state_is_elsewhere = claims.stateful and claims.home != self._node
        return state_is_elsewhere or self._revoked.covers(claims.nonce, claims.issued)

    def end(self, claims: SessionId) -> None:
        self._revoked.add(claims.nonce, claims.issued)


def _shortened(initialize_params: InitializeParams) -> InitializeParams:
    """Cut oversized capabilities and `clientInfo` down to what the bridge uses, so that the id fits."""
    capabilities, info = initialize_params.capabilities, initialize_params.info
    if len(capabilities) > _MAX_CAPABILITIES:
        profile = profile_of(as_object(capabilities) or {})
        short = len(profile.extensions) < _MAX_CAPABILITIES
        capabilities = encode(offer(profile if short else Profile(profile.abilities)))
    if len(info) > _MAX_INFO:
        members = as_object(info) or {}
        info = encode({key: (read(members, key, str) or "")[:64] for key in ("name", "version")})
    return InitializeParams(initialize_params.revision, capabilities, info)


class RevokedSessions:
    """The client sessions that have ended, whose ids must get 404 though they still verify.

    The file has a header, then a line for each id: its nonce in hex and the time when it was issued. When
    there are too many, the earlier half are replaced by the line `- TIME`, which revokes every id that was
    issued no later than TIME. A client that loses its id in this way just initializes again.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._issued: dict[bytes, int] = {}
        self._floor = 0
        self._first_write = True  # the first write replaces the file, to drop the lines that have expired
        if path is None:
            return
        try:
            header, *lines = path.read_text("utf-8-sig", "replace").splitlines() or [_FILE_HEADER]
        except FileNotFoundError:
            return
        except OSError as cause:
            raise ConfigError(f"{path}: {cause.strerror}.") from None
        if header != _FILE_HEADER:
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
                lines = [_FILE_HEADER, f"- {self._floor}"]
                lines += (f"{each.hex()} {at}" for each, at in self._issued.items())
                write_file(self._path, "\n".join(lines).encode())
                self._first_write = False
            elif self._path:
                with self._path.open("a") as file:
                    file.write(f"\n{nonce.hex()} {issued}")
        except OSError as cause:
            structlog.get_logger().warning(
                "could not write a state file", path=str(self._path), why=cause.strerror
            )
