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

_CLIENT_FAULTS = ("invalid_state", "invalid_answer", "expired")


class BridgeError(ProtocolError):
    """The bridge's own answer to a request that it could not carry out.

    On the wire, `may_have_run` is `data.outcome`: "unknown", or "not_run" for a call that is safe to repeat.
    """

    def __init__(
        self,
        server: str,
        reason: Reason,
        message: str,
        *,
        may_have_run: bool,
        challenge: HttpResponse | None = None,
    ) -> None:
        code = INVALID_PARAMS if reason in _CLIENT_FAULTS else INTERNAL_ERROR
        outcome = "unknown" if may_have_run else "not_run"
        super().__init__(code, message, {"server": server, "reason": reason, "outcome": outcome})
        self.reply = Reply(self.reply.body, True, challenge)
        self.server = server
        self.reason = reason
        self.may_have_run = may_have_run

    def as_not_run(self) -> "BridgeError":
        """The same failure, for a call that certainly has not run."""
        challenge = self.reply.challenge
        return BridgeError(self.server, self.reason, str(self), may_have_run=False, challenge=challenge)

    def as_maybe_run(self) -> "BridgeError":
        """The same failure, without the HTTP challenge that would tell a client to send the call again."""
        return BridgeError(self.server, self.reason, str(self), may_have_run=True)

    def with_code(self, code: int) -> "BridgeError":
        self.code, self.reply = code, Reply(self.reply.body | fields(code=code), True)
        return self


Key = tuple[str, ...]


def spelt(key: Key) -> str:
    return ".".join(part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part) for part in key)


class ConfigError(Exception):
    """An operator's mistake. `fix` says how to mend it. It never holds a value, which may be a secret."""

    def __init__(self, fix: str, key: Key | str = ()) -> None:
        self.key = tuple(key.split(".")) if isinstance(key, str) else key
        self.fix = fix
        super().__init__(f"{spelt(self.key)}: {fix}" if self.key else fix)

    def under(self, *table: str) -> "ConfigError":
        return ConfigError(self.fix, (*table, *self.key))

    def in_file(self, path: object) -> "ConfigError":
        """Name the configuration file, if there is one and the mistake is at one of its keys."""
        return ConfigError(f"{path}: {self}") if path and self.key else self
