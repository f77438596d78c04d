"""The response that ends one modern request."""

from msgspec import Struct

from bridge.protocol.jsonrpc import ProtocolError, Reply


class ModernResponse(Struct, frozen=True):
    """A reply, with what the front must know to choose its HTTP status and to check a retry's client."""

    reply: Reply
    refused: bool = False  # the error is the bridge's own, not the server's
    needs: frozenset[str] = frozenset()  # the abilities that its `inputRequests` rely on

    @classmethod
    def refusal(cls, cause: ProtocolError) -> "ModernResponse":
        return cls(cause.reply, refused=True)
