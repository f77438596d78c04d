"""Settings, with their defaults. docs/configuration.md describes each."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from bridge.core.errors import BridgeError, Ran, Reason
from bridge.protocol.revisions import MAX_ROUNDS

Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Count = Annotated[int, Meta(ge=1)]

DEFAULT_LISTEN = "127.0.0.1:8750"
MAX_MESSAGE_BYTES = 32 * 2**20


class ServerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str = "default"
    command: str | None = None
    args: tuple[str, ...] = ()
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    ca_file: str | None = None
    era: Literal["auto", "legacy", "modern"] = "auto"
    transport: Literal["auto", "http", "sse"] = "auto"
    sessions: Literal["pooled", "sticky", "single"] = "pooled"
    interactive: bool | Literal["auto"] = "auto"
    isolate_callers: bool = True
    roots: Literal["none", "client", "upfront"] | tuple[str, ...] = "none"
    max_sessions: Count = 32
    start_timeout: Seconds = 60
    queue_timeout: Seconds = 30
    call_timeout: Seconds = 600
    answer_timeout: Seconds = 600
    idle_timeout: Seconds = 900
    list_ttl: Annotated[float, Meta(ge=0, le=1e9)] = 30
    max_message_bytes: Count = MAX_MESSAGE_BYTES

    def error(self, reason: Reason, outcome: Ran, message: str) -> BridgeError:
        return BridgeError(self.name, reason, outcome, message)

    def too_many_rounds(self) -> BridgeError:
        return self.error(
            "too_many_rounds", "unknown", f"The server still wanted input after {MAX_ROUNDS} rounds."
        )

    def internal_error(self) -> BridgeError:
        return self.error("internal", "unknown", "The bridge failed. See its log.")

    def request_too_large(self) -> BridgeError:
        return self.error(
            "too_large", "not_run", f"The message is over max_message_bytes ({self.max_message_bytes})."
        )

    def too_large(self) -> BridgeError:
        text = f"The server sent a message over max_message_bytes ({self.max_message_bytes})."
        return self.error("too_large", "unknown", text)


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    servers: tuple[ServerSettings, ...]
    listen: tuple[str, ...] = (DEFAULT_LISTEN,)
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()
    anonymous: bool = False
    state_dir: str | None = None
    secret_file: str | None = None
