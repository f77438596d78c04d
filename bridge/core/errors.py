"""The bridge's own errors. Each names its cause, and says whether the call may have run."""

import json
import re
from typing import Literal

from bridge.protocol.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, HttpResponse, ProtocolError, Reply
from bridge.protocol.raw_json import fields

Reason = Literal[
    "bad_response",
    "busy",
    "directory",
    "draining",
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
    def __init__(
        self, server: str, reason: Reason, outcome: Ran, message: str, challenge: HttpResponse | None = None
    ) -> None:
        code = INVALID_PARAMS if reason in _CLIENT_FAULTS else INTERNAL_ERROR
        super().__init__(code, message, {"server": server, "reason": reason, "outcome": outcome})
        self.reply = Reply(self.reply.body, True, challenge)
        self.server = server
        self.reason = reason
        self.outcome = outcome

    def with_outcome(self, outcome: Ran) -> "BridgeError":
        # A client takes a challenge to mean that it may send the call again.
        challenge = self.reply.challenge if outcome == "not_run" else None
        return BridgeError(self.server, self.reason, outcome, str(self), challenge)

    def with_code(self, code: int) -> "BridgeError":
        self.code, self.reply = code, Reply(self.reply.body | fields(code=code), True)
        return self


class ConfigError(Exception):
    """An operator's mistake. The message says how to put it right."""


Key = tuple[str, ...]


def spelt(key: Key) -> str:
    return ".".join(part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part) for part in key)


class Mistake(ConfigError):
    def __init__(self, key: Key | str, fix: str) -> None:
        self.key = tuple(key.split(".")) if isinstance(key, str) else key
        self.fix = fix
        super().__init__(f"{spelt(self.key)}: {fix}" if self.key else fix)

    def under(self, *table: str) -> "Mistake":
        return Mistake((*table, *self.key), self.fix)
