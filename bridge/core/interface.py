"""Where fronts and upstreams meet."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from msgspec import Struct

from bridge.protocol.changes import Filter
from bridge.protocol.fields import Fields
from bridge.protocol.headers import Headers
from bridge.protocol.identity import Identity
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.profile import Profile
from bridge.protocol.questions import Question

ANONYMOUS = ""

Sink = Callable[[Notification], None]


class Client(Struct, frozen=True):
    caller: str
    profile: Profile


class Call(Struct, frozen=True):
    """A request, less what belongs to the client's era or connection."""

    client: Client
    method: str
    params: Fields  # without `_meta`
    meta: Fields = {}
    wants_progress: bool = False
    log_level: str | None = None
    headers: Headers | None = None  # of a modern HTTP request, for its `Mcp-Param-*`


class Outcome(Struct, frozen=True):
    """A reply in the era of the server that gave it."""

    reply: Reply
    server: Identity


class Peer(Protocol):
    """The way back to the client of one call."""

    async def ask(self, question: Question) -> Reply:
        """Put a question to the client. Cancel this to withdraw it."""

    def notify(self, notification: Notification) -> None:
        """Pass on a notification about the call. The front puts in the client's progress token."""


class Upstream(Protocol):
    """One server. Failures are raised as `ProtocolError`, most of them as `BridgeError`."""

    async def describe(self, client: Client) -> Identity: ...

    async def call(self, call: Call, peer: Peer) -> Outcome:
        """Run a call, at most once. Cancel this to cancel the call."""

    async def tell(self, client: Client, notification: Notification) -> None: ...

    def listen(self, client: Client, wanted: Filter, sink: Sink) -> AbstractAsyncContextManager[Filter]:
        """Send changes to `sink` while inside. Yields the part of `wanted` that is honoured."""
