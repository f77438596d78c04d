"""The `requestState` token, which ties a retry to the call that it repeats."""

import hashlib
import time

from msgspec import Struct

from bridge.core.interface import Call, Origin
from bridge.core.tokens import Node
from bridge.front.context import FrontContext
from bridge.protocol.raw_json import canonical

_PURPOSE = "requestState"


class RequestState(Struct, array_like=True, frozen=True):
    """The claims of a `requestState`.

    They are encoded by position, so new ones go at the end, with defaults.
    """

    node: Node
    call: int
    round: int
    era: str  # the server's era
    binding: bytes  # a digest of the server's name, the caller, the method and its parameters
    expires: float
    inner: str | None = None  # a modern server's own `requestState`
    origin: Origin | None = None


class RequestStateSealer:
    """Issues `requestState` tokens, and checks that a retry repeats the call that got its token."""

    def __init__(self, context: FrontContext) -> None:
        self._context = context
        self._sealer = context.sealer

    def binding(self, call: Call) -> bytes:
        bound = [self._context.settings.name, call.client.caller.name, call.method, call.params]
        return hashlib.sha256(canonical(bound)).digest()

    def issue(self, binding: bytes, call: int, round: int) -> str:
        """The token for one round of a parked call."""
        expires = time.time() + self._context.settings.answer_timeout
        state = RequestState(self._context.node, call, round, "legacy", binding, expires)
        return self._sealer.seal(_PURPOSE, state)

    def wrap(self, call: Call, inner: str | None, origin: Origin) -> str:
        """Seal a modern server's own `requestState`, and bind it to the caller.

        The server cannot do that itself when all callers reach it with the same credentials.
        """
        expires = time.time() + self._context.settings.answer_timeout
        state = RequestState(self._context.node, 0, 0, "modern", self.binding(call), expires, inner, origin)
        return self._sealer.seal(_PURPOSE, state)

    def open(self, token: str) -> RequestState | None:
        return self._sealer.open(_PURPOSE, token, RequestState)

    def verify(self, token: str, call: Call) -> RequestState:
        state = self.open(token)
        if state is None:
            text = f"The requestState {self._sealer.why_unopened(token)}"
        elif state.binding != self.binding(call):
            text = "The requestState belongs to another caller, tool or arguments."
        elif state.era == "modern" and time.time() >= state.expires:
            text = f"The answer came after answer_timeout ({self._context.settings.answer_timeout:g} s)."
            raise self._context.settings.error("expired", text, may_have_run=True)
        else:
            return state
        raise self._context.settings.error("invalid_state", text, may_have_run=True)
