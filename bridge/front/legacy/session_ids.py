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
from bridge.core.succession import Succession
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
        self._succession = revoked.succession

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
        is_own = claims.home == self._node or claims.home.run in self._succession.ancestors
        return (claims.stateful and not is_own) or self._revoked.covers(claims.nonce, claims.issued)

    @property
    def has_successor(self) -> bool:
        return not self._succession.is_main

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


class Revocations(Struct):
    """Ended client sessions, as one process hands them to another."""

    floor: int = 0  # every id that was issued no later than this has ended
    issued: dict[bytes, int] = {}  # when each of the others was issued, by its nonce


class RevokedSessions:
    """The client sessions that have ended, whose ids must get 404 though they still verify.

    The file has a header, then a line for each id: its nonce in hex and the time when it was issued. When
    there are too many, the earlier half are replaced by the line `- TIME`, which revokes every id that was
    issued no later than TIME. A client that loses its id in this way just initializes again.
    """

    def __init__(self, path: Path | None, succession: Succession) -> None:
        self.succession = succession
        self._path = path
        self._issued: dict[bytes, int] = {}
        self._floor = 0
        self._is_file_stale = True  # so the next write replaces it, and drops the lines that have expired
        self._untaken: dict[bytes, int] = {}  # those that were added while another process wrote the file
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
        self.add_all(Revocations(issued={nonce: issued}))

    def add_all(self, ended: Revocations) -> None:
        new = {nonce: at for nonce, at in ended.issued.items() if not self.covers(nonce, at)}
        floor = self._floor
        self._issued |= new
        self._floor = max(floor, ended.floor)
        if len(self._issued) > limits.REVOKED_CLIENT_SESSIONS:
            self._floor = sorted(self._issued.values())[-limits.REVOKED_CLIENT_SESSIONS // 2 - 1]
            self._issued = {nonce: at for nonce, at in self._issued.items() if at > self._floor}
        self._is_file_stale |= self._floor != floor or not self.succession.is_main
        if not self.succession.is_main:
            self._untaken |= new
        elif self._path and (new or self._floor != floor):
            self._write(self._path, new)

    def take(self, everything: bool) -> Revocations:
        """The ended sessions that the file's writer has not been given yet, or else `everything`."""
        taken, self._untaken = self._untaken, {}
        return Revocations(self._floor, dict(self._issued) if everything else taken)

    def put_back(self, taken: Revocations) -> None:
        """Undo `take`, since the other process was not reached."""
        self._untaken |= taken.issued

    def save(self) -> None:
        """Write those that ended during a handover that has failed."""
        self._untaken = {}
        if self._path and self._issued:
            self._write(self._path, {})

    def _write(self, path: Path, new: dict[bytes, int]) -> None:
        try:
            if self._is_file_stale or not path.exists():
                lines = [_FILE_HEADER, f"- {self._floor}"]
                lines += (f"{each.hex()} {at}" for each, at in self._issued.items())
                write_file(path, "\n".join(lines).encode())
                self._is_file_stale = False
            else:
                with path.open("a") as file:
                    file.writelines(f"\n{nonce.hex()} {at}" for nonce, at in new.items())
        except OSError as cause:
            structlog.get_logger().warning(
                "could not write a state file", path=str(self._path), why=cause.strerror
            )
