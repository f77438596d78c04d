"""The `requestState` token. It holds no user data, unless a modern server's own state does."""

import hashlib
import time

from msgspec import Struct

from bridge.core.interface import Call, Origin
from bridge.core.node import Node
from bridge.front.host import Host
from bridge.protocol.fields import canonical

_PURPOSE = "requestState"


class RequestState(Struct, array_like=True, frozen=True):
    """Positional, so new claims go at the end, with defaults."""

    node: Node
    call: int
    round: int
    era: str  # of the server
    binding: bytes  # a digest of the server's name, the caller, the method and its parameters
    expires: float
    inner: str | None = None  # a modern server's own `requestState`
    origin: Origin | None = None


class RequestStates:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._sealer = host.sealer

    def binding(self, call: Call) -> bytes:
        bound = [self._host.settings.name, call.client.caller.name, call.method, call.params]
        return hashlib.sha256(canonical(bound)).digest()

    def issue(self, binding: bytes, call: int, round: int) -> str:
        expires = time.time() + self._host.settings.answer_timeout
        return self._sealer.seal(
            _PURPOSE, RequestState(self._host.node, call, round, "legacy", binding, expires)
        )

    def wrap(self, call: Call, inner: str | None, origin: Origin) -> str:
        """A modern server's state, bound to the caller as a server behind shared credentials cannot."""
        expires = time.time() + self._host.settings.answer_timeout
        return self._sealer.seal(
            _PURPOSE,
            RequestState(self._host.node, 0, 0, "modern", self.binding(call), expires, inner, origin),
        )

    def open(self, token: str) -> RequestState | None:
        return self._sealer.open(_PURPOSE, token, RequestState)

    def verify(self, token: str, call: Call) -> RequestState:
        state = self.open(token)
        if state is None:
            text = f"The requestState {self._sealer.why_unopened(token)}"
        elif state.binding != self.binding(call):
            text = "The requestState belongs to another caller, tool or arguments."
        elif state.era == "modern" and time.time() >= state.expires:
            text = f"The answer came after answer_timeout ({self._host.settings.answer_timeout:g} s)."
            raise self._host.settings.error("expired", "unknown", text)
        else:
            return state
        raise self._host.settings.error("invalid_state", "unknown", text)
