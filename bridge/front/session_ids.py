"""The `Mcp-Session-Id` token, which holds all that a legacy session needs to outlive the bridge."""

import hashlib
import time
from typing import Protocol

from msgspec import Struct

from bridge.core.interface import Caller
from bridge.core.node import Node
from bridge.front.host import Host
from bridge.front.legacy_session import Greeting
from bridge.protocol.fields import as_object, canonical, encode, read
from bridge.protocol.profile import Profile, offer, profile_of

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
    greeting: Greeting
    home: Node
    stateful: bool  # it cannot do without what its home holds


class Ended(Protocol):
    """The sessions that must get 404."""

    def add(self, nonce: bytes, issued: int) -> None: ...

    def covers(self, nonce: bytes, issued: int) -> bool: ...


class SessionIds:
    def __init__(self, host: Host, ended: Ended) -> None:
        self._server = host.settings.name
        self._sealer = host.sealer
        self._ended = ended
        self._node = host.node

    def _binding(self, caller: Caller) -> bytes:
        return hashlib.sha256(canonical([self._server, caller.name])).digest()[:16]

    def issue(
        self, nonce: bytes, caller: Caller, greeting: Greeting, stateful: bool
    ) -> tuple[SessionId, str]:
        claims = SessionId(
            nonce, self._binding(caller), int(time.time()), _shortened(greeting), self._node, stateful
        )
        return claims, self._sealer.seal(_PURPOSE, claims)

    def verify(self, token: str, caller: Caller) -> SessionId | None:
        claims = self._sealer.open(_PURPOSE, token, SessionId)
        if claims is None or claims.binding != self._binding(caller):
            return None
        return claims if time.time() < claims.issued + LIFETIME else None

    def has_ended(self, claims: SessionId) -> bool:
        return (claims.stateful and claims.home != self._node) or self._ended.covers(
            claims.nonce, claims.issued
        )

    def end(self, claims: SessionId) -> None:
        self._ended.add(claims.nonce, claims.issued)


def _shortened(greeting: Greeting) -> Greeting:
    capabilities, info = greeting.capabilities, greeting.info
    if len(capabilities) > _MAX_CAPABILITIES:
        profile = profile_of(as_object(capabilities) or {})
        short = len(profile.extensions) < _MAX_CAPABILITIES
        capabilities = encode(offer(profile if short else Profile(profile.abilities)))
    if len(info) > _MAX_INFO:
        info = encode(
            {key: (read(as_object(info) or {}, key, str) or "")[:64] for key in ("name", "version")}
        )
    return Greeting(greeting.revision, capabilities, info)
