"""What a connection needs of a transport, and the reverse."""

from collections.abc import Mapping
from typing import Literal, Protocol

import trio

from bridge.core.errors import BridgeError
from bridge.protocol.framing import Oversized
from bridge.protocol.jsonrpc import Message, Response

# How a server is spoken to. For a child process, the two legacy dialects are the same.
Dialect = Literal["modern", "legacy", "sse"]


class Rejected(BridgeError):
    """An HTTP response that a server of another dialect might give."""


class InitializeRefused(Rejected):
    """An error in reply to `initialize`, which may be about what one client said of itself."""


class SessionGone(BridgeError):
    """A request found its session gone, and certainly did not run. It may be sent on another."""

    def __init__(self, server: str, message: str) -> None:
        super().__init__(server, "interrupted", message, may_have_run=False)


def has_room(message: Message, backlog: int, limit: int) -> bool:
    """Answers and cancels end work, so they are taken for twice as long as anything that adds to it."""
    return backlog <= limit or (backlog <= 2 * limit and ends_work(message))


def ends_work(message: Message) -> bool:
    return isinstance(message, Response) or message.method == "notifications/cancelled"


class Receiver(Protocol):
    def receive(self, data: bytes | Oversized, via_request: int | None = None) -> bool:
        """Take a line or event, and say whether it was JSON-RPC. `carrier`'s response stream held it."""

    def awaits(self, id: int) -> bool: ...

    def fail(self, id: int, cause: BridgeError) -> None:
        """One request will get no reply."""

    def expire(self) -> None:
        """The server no longer knows the session."""

    def close(self, cause: BridgeError) -> None:
        """No request will get a reply."""


class Transport(Protocol):
    async def run(self, receiver: Receiver, *, task_status: trio.TaskStatus[None]) -> None:
        """Serve until cancelled, then leave nothing behind. Raises `BridgeError` if it cannot start."""

    def send(self, message: Message, about: int | None, headers: Mapping[str, str]) -> None:
        """Queue a message. If it cannot be delivered, the request `about` fails."""

    async def begin(self, revision: str, initialized: Message) -> None:
        """End a legacy handshake, so that the server can reach us and has `initialized` before any call."""

    def abandon(self, id: int) -> None:
        """Stop listening for a request's reply."""

    def stderr_tail(self) -> str:
        """What may explain a failure to the operator. Never for a client."""
