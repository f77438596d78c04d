"""The bridge's own errors: `BridgeError` goes to a client, and `ConfigError` to the operator."""

import json
import re
from typing import Literal

from bridge.protocol.jsonrpc import INTERNAL_ERROR, INVALID_PARAMS, HttpResponse, ProtocolError, Reply
from bridge.protocol.raw_json import fields, member, read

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
    "sign_in_required",
    "start_failed",
    "timeout",
    "too_large",
    "too_many_rounds",
    "unanswerable",
    "unreachable",
    "upstream_auth",
    "upstream_error",
    "wrong_era",
]
Key = tuple[str, ...]  # the path of a key in the configuration file

# The bridge got no further than the server's door. The message of such an error says what to change.
NOT_LET_IN = ("unreachable", "upstream_auth", "sign_in_required")
CLIENT_FAULTS = ("invalid_state", "invalid_answer", "expired")


class BridgeError(ProtocolError):
    """The bridge's own answer to a request that it could not carry out.

    `reason` names the cause. On the wire, `may_have_run` is `data.outcome`: "unknown", or "not_run" for a
    call that is safe to repeat.
    """

    http_status: int | None = None  # of the server's response, if that held no reply
    broke_off = False  # it is `interrupted`, by the server's doing and not the bridge's

    def __init__(
        self,
        server: str,
        reason: Reason,
        message: str,
        *,
        may_have_run: bool,
        challenge: HttpResponse | None = None,
    ) -> None:
        code = INVALID_PARAMS if reason in CLIENT_FAULTS else INTERNAL_ERROR
        outcome = "unknown" if may_have_run else "not_run"
        super().__init__(code, message, {"server": server, "reason": reason, "outcome": outcome})
        self.reply = Reply(self.reply.body, True, challenge)
        self.server = server
        self.reason = reason
        self.may_have_run = may_have_run
        # It is about one caller's credentials, so it says nothing of the server and holds back no other.
        self.is_about_caller = challenge is not None or reason == "sign_in_required"

    def as_not_run(self) -> "BridgeError":
        """The same failure, for a call that certainly has not run."""
        return self._copy(False, self.reply.challenge)

    def as_maybe_run(self) -> "BridgeError":
        """The same failure, without the HTTP challenge that would tell a client to send the call again."""
        return self._copy(True, None)

    def _copy(self, may_have_run: bool, challenge: HttpResponse | None) -> "BridgeError":
        copy = BridgeError(
            self.server, self.reason, str(self), may_have_run=may_have_run, challenge=challenge
        )
        copy.is_about_caller = self.is_about_caller
        return copy.with_code(self.code)

    def with_code(self, code: int) -> "BridgeError":
        self.code, self.reply = code, Reply(self.reply.body | fields(code=code), True, self.reply.challenge)
        return self


def reason_in(reply: Reply) -> str | None:
    """The reason of one of the bridge's own errors. Any other reply has none."""
    return read(member(reply.body, "data"), "reason", str) if reply.failed else None


def was_not_run(reply: Reply) -> bool:
    """Whether a reply is one of the bridge's own errors, for a call that is safe to repeat."""
    return reply.failed and read(member(reply.body, "data"), "outcome", str) == "not_run"


def one_line(text: str) -> str:
    """Another party's words for a message, with a single space for whatever is not printable."""
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def listed(names: list[str], most: int) -> str:
    """Names for a message, such as "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def spelt(key: Key) -> str:
    """A key as it is written in TOML, such as `servers."my server".url`."""
    return ".".join(part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part) for part in key)


class ConfigError(Exception):
    """Something is wrong in the configuration, and `fix` tells the operator how to mend it.

    It never quotes a value, which may be a secret.
    """

    def __init__(self, fix: str, key: Key | str = ()) -> None:
        self.key = tuple(key.split(".")) if isinstance(key, str) else key
        self.fix = fix
        super().__init__(f"{spelt(self.key)}: {fix}" if self.key else fix)

    def under(self, *table: str) -> "ConfigError":
        """The same error, with its key placed inside `table`."""
        return ConfigError(self.fix, (*table, *self.key))

    def in_file(self, path: object) -> "ConfigError":
        """Name the configuration file, if there is one and the error is at one of its keys."""
        return ConfigError(f"{path}: {self}") if path and self.key else self
