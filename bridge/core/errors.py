"""The bridge's own errors. Each names its cause, and says whether the call may have run."""

from typing import Literal

from bridge.protocol.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, ProtocolError

Reason = Literal[
    "bad_response",
    "busy",
    "expired",
    "internal",
    "interrupted",
    "invalid_answer",
    "invalid_state",
    "server_exited",
    "start_failed",
    "timeout",
    "too_large",
    "too_many_rounds",
    "unanswerable",
    "unreachable",
    "upstream_auth",
    "upstream_error",
]
Ran = Literal["not_run", "unknown"]

_CLIENT_FAULTS = ("invalid_state", "invalid_answer", "expired")


class BridgeError(ProtocolError):
    def __init__(self, server: str, reason: Reason, outcome: Ran, message: str) -> None:
        code = INVALID_PARAMS if reason in _CLIENT_FAULTS else INTERNAL_ERROR
        super().__init__(code, message, {"server": server, "reason": reason, "outcome": outcome})
        self.server = server
        self.reason = reason
        self.outcome = outcome

    def with_outcome(self, outcome: Ran) -> "BridgeError":
        return BridgeError(self.server, self.reason, outcome, str(self))


class ConfigError(Exception):
    """An operator's mistake. The message says how to put it right."""
