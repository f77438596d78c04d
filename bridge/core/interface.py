"""Where fronts and upstreams meet: a front calls `await upstream.call(call, peer)`."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import Literal, Protocol

import trio
from msgspec import Raw, Struct, field

from bridge.core.errors import reason_in, was_not_run
from bridge.core.settings import FrontSettings
from bridge.protocol.capabilities import Profile, ServerDescription
from bridge.protocol.headers import Headers
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.notifications import Filter
from bridge.protocol.questions import Question, unanswered
from bridge.protocol.raw_json import Fields, as_object, read
from bridge.protocol.revisions import Era, Revision
from bridge.protocol.tasks import TaskState

Sink = Callable[[Notification], None]
SideName = Literal["current", "next"]  # of a rollout
# The features that the specification is retiring. Their use is counted, since a migration must end it.
Feature = Literal["sampling", "roots", "logging", "experimental tasks", "HTTP+SSE"]
# Why an upstream session ended while it held state that its client had not given up.
Loss = Literal[
    "reclaimed",
    "idle",
    "crash",
    "hung",
    "forgotten",
    "reload",
    "cancel",
    "retired",
    "stopped",
    "upgrade",
    "restarted",
]
STATE_LOST = (
    "The session with the server has ended, and what earlier calls left in it is gone. This call was not run."
)
# What goes wrong with a server, as the metrics count it.
Failure = Literal["restart", "hung_session", "start_failure", "question_undeclared", "question_unowned", Loss]


class Caller(Struct, frozen=True):
    """An authenticated identity. Without authentication there is only one, `ANONYMOUS`."""

    name: str
    authorization: str | None = None  # the caller's own header, for a server with `forward_auth`


ANONYMOUS = Caller("")


class Peer(Protocol):
    """The way back to the client of one call."""

    async def ask(self, question: Question) -> Reply:
        """Put a question to the client. Cancel this to withdraw it."""

    def notify(self, notification: Notification) -> None:
        """Pass on a notification about the call. The front puts in the client's progress token."""


class GenerationLabels(Struct, frozen=True):
    """Which generation took a call, as the logs, metrics and usage counts name it."""

    side: SideName
    key: str  # a digest of its settings
    era: Era | None  # None until the server has been reached
    over_sse: bool  # it is reached by HTTP+SSE


class CallPeer(Peer, Protocol):
    """The peer of a call, which is also told of the call's task and of the generation that served it."""

    def show_task(self, state: TaskState) -> None:
        """Report that the call has become a task, or that its task has changed.

        Raises `BridgeError` if the call cannot become a task.
        """

    def served_by(self, generation: GenerationLabels) -> None:
        """Report the generation on which the call ended, with or without a result. Middleware uses this."""
        return

    def before_sending(self) -> None:
        """The call has its upstream session. Raises `BridgeError` if it is not to be sent after all."""
        return

    def taken_by(self, member: FrontSettings) -> None:
        """Report the member of a group that has taken the call, and whose limits now apply to it."""
        return


class _Silent(CallPeer):
    """The peer of a call that has no client."""

    async def ask(self, question: Question) -> Reply:
        return unanswered(question, "There is no client to ask.")

    def notify(self, notification: Notification) -> None:
        """Do nothing: there is no client."""

    def show_task(self, state: TaskState) -> None:
        """Do nothing: there is no client."""


SILENT: CallPeer = _Silent()


class RelayingPeer(CallPeer):
    """What a middleware puts in a peer's place. It passes everything on, unless a subclass overrides that."""

    has_asked = False  # whether the server has had a question for the client

    def __init__(self, peer: CallPeer) -> None:
        self._peer = peer

    def before_sending(self) -> None:
        self._peer.before_sending()

    async def ask(self, question: Question) -> Reply:
        self.has_asked = True
        return await self._peer.ask(question)

    def notify(self, notification: Notification) -> None:
        self._peer.notify(notification)

    def show_task(self, state: TaskState) -> None:
        self._peer.show_task(state)

    def served_by(self, generation: GenerationLabels) -> None:
        self._peer.served_by(generation)


class ClientSessionPeer(Peer, Protocol):
    """A client session, as an upstream sees it. It is the peer for messages that belong to no call."""

    nonce: bytes
    client: "Client"
    group: str | None  # set if it is with a group, and so may have an upstream session with each member
    absent_since: float | None  # since when its client has had no request or stream open; None while it has
    dropped_for: Loss | None  # why the bridge ended it, if its client did not

    @property
    def ended(self) -> bool:
        """Whether its client must initialize again."""

    def on_upstream_opened(self) -> None:
        """The client session now has an upstream session of its own."""

    def on_upstream_closed(self, name: str, server: ServerDescription, held_state: bool) -> None:
        """Its session with the named server has ended. If that `held_state`, its calls had run on it."""

    def report_loss(self, name: str) -> None:
        """Raise `BridgeError`, once, if state was lost and only a call's failure can tell the client so."""


class Client(Struct, frozen=True):
    """Who makes a call, and what that client can do."""

    caller: Caller
    profile: Profile
    revision: Revision
    capabilities: Raw  # as the client declared them
    info: Raw | None = None
    client_session: ClientSessionPeer | None = None  # only a legacy client has one
    handle: bytes = b""  # names a modern client's upstream session, under `sessions = "handles"`
    relayed: Revision | None = None  # that of the legacy client for which another bridge is calling
    is_stand_in: bool = False  # it makes the copies of a mirror, which must give way to real calls

    @property
    def era(self) -> Era:
        return self.revision.era


def client_name(info: Raw | bytes | None) -> str | None:
    """The name in a `clientInfo`, for an operator to read."""
    return (read(as_object(info) or {}, "name", str) or "")[:128] or None


class Origin(Struct, array_like=True, frozen=True):
    """Where an outcome came from, so that a retry or a poll goes to the same place. Tokens carry this."""

    target: bytes = b""  # a digest of the command or URL
    settings: bytes = b""  # a digest of all that the server ran with at the time
    generation: bytes = b""  # random; it names the generation
    session: bytes = b""  # random; it names the upstream session, and so a child process
    follow_up_id: int = 0
    in_rollout: bool = False  # if so, the same target with other settings was a different server
    identity: bytes = b""  # a digest of the settings that a reload cannot change in place


class Call(Struct, frozen=True):
    """A client's request, without what belongs to the client's era or connection."""

    client: Client
    method: str
    params: Fields  # without `_meta`
    meta: Fields = {}
    progress_token: Raw | None = None
    log_level: str | None = None
    headers: Headers | None = None  # of a modern HTTP request, for its `Mcp-Param-*`
    retry: Fields = {}  # `inputResponses` and `requestState`, which only a modern server is given
    resumes: bool = False  # it answers a modern server's `input_required`, so only that server may take it
    origin: Origin | None = None  # where the outcome that this call follows up came from

    @property
    def takes_task(self) -> bool:
        """Whether its client may be given a task in place of the result."""
        asks = "task" in self.params if self.client.era == "legacy" else self.client.profile.tasks
        return asks and self.method == "tools/call"


class HeldState(Struct):
    """Stands for whatever a server keeps in one upstream session, and outlives that session."""

    loss: Loss | None = None  # why it is gone, once it is


def tells_of_loss(reply: Reply) -> bool:
    """Whether a reply is one of the bridge's errors that say that the call's upstream session has ended."""
    reason = reason_in(reply)
    return reason == "server_exited" or (reason == "expired" and was_not_run(reply))


class Outcome(Struct, frozen=True):
    """A reply in the era of the server that gave it."""

    reply: Reply
    server: ServerDescription
    wraps_output: bool = False  # the tool's `outputSchema` is not that of an object
    origin: Origin = Origin()
    age: float = 0  # seconds that it has been in a cache
    state: HeldState | None = None  # where the call may have left something for later calls
    takes_refusals: bool = False  # its questions are a legacy server's, which may be answered with errors

    @property
    def list_ttl(self) -> float:
        """For how many more seconds a client may cache the reply, if it is a legacy server's list."""
        return max(0, self.server.list_ttl - self.age)


class Subscription(Struct, frozen=True):
    """What a subscriber has been granted."""

    honoured: Filter | None  # the part of what it wanted that it gets; None while the server cannot say
    server: ServerDescription | None = None  # None if it needs no upstream session
    # Set when no more changes will come. Only an upstream beneath `routing` ever sets it.
    ended: trio.Event = field(default_factory=trio.Event)


class SessionInfo(Struct, frozen=True):
    """What other packages may know of an upstream session that is starting or open."""

    caller: Caller  # anonymous if callers share it
    client_session: ClientSessionPeer | None  # the legacy client that has it to itself
    starting_since: float | None = None  # None once it is open


SessionFilter = Callable[[SessionInfo], bool]


class Stats(Struct, frozen=True):
    """An upstream's sessions and waiting calls at one moment."""

    sessions: list[SessionInfo]
    queued: int  # calls that wait for an upstream session


class Upstream(Protocol):
    """Runs calls on one server. Failures are raised as `ProtocolError`, most of them as `BridgeError`."""

    async def describe(self, client: Client, peer: CallPeer = SILENT) -> ServerDescription:
        """What the server says of itself to this client, for `initialize` or `server/discover`."""

    def call(self, call: Call, peer: CallPeer) -> Awaitable[Outcome]:
        """Run a call, at most once. Cancel this to cancel the call.

        It may be an `async def`. One that has nothing to do after the call returns the inner awaitable
        instead, since each coroutine that a call waits in adds half a percent to its cost.
        """

    async def open_handle(self, call: Call, peer: CallPeer) -> Outcome:
        """Open an upstream session for `call.client.handle`. The call itself is not sent to the server."""

    async def close_handle(self, call: Call, peer: CallPeer) -> Outcome:
        """Close the upstream session of `call.client.handle`. The call itself is not sent to the server."""

    async def tell(self, client: Client, notification: Notification) -> None:
        """Pass on a client's notification."""

    def listen(self, client: Client, wanted: Filter, sink: Sink) -> AbstractAsyncContextManager[Subscription]:
        """Send the server's change notifications to `sink` for as long as the `async with` block lasts.

        If the server fails, a front's subscription is restored without the front's help. Only a modern
        client, which must be told what it gets, is refused when the first attempt fails.
        """

    def abandon(self, origin: Origin) -> None:
        """Release what is kept for an `input_required` outcome, because no retry will come."""

    def keep_alive(self, client: Client) -> None:
        """A legacy client has pinged, so keep the upstream session that holds its state, if it has one."""

    def forget(self, client: Client) -> None:
        """Release what is kept for a client session that has ended."""

    def stats(self) -> Stats:
        """The upstream sessions and waiting calls at this moment."""

    def close_sessions(self, chosen: SessionFilter, interrupt: str | None = None) -> None:
        """Close some upstream sessions when their calls have ended, or at once if `interrupt` says why."""


Run = Callable[[Call, CallPeer], Awaitable[Outcome]]  # `call`, `open_handle` or `close_handle`
Middleware = Callable[[Upstream], Upstream]


class Wrapper(Upstream):
    """An upstream that passes everything on to another. A middleware overrides only what it changes."""

    def __init__(self, inner: Upstream) -> None:
        self.inner = inner

    async def describe(self, client: Client, peer: CallPeer = SILENT) -> ServerDescription:
        return await self.inner.describe(client, peer)

    def call(self, call: Call, peer: CallPeer) -> Awaitable[Outcome]:
        return self.inner.call(call, peer)

    async def open_handle(self, call: Call, peer: CallPeer) -> Outcome:
        return await self.inner.open_handle(call, peer)

    async def close_handle(self, call: Call, peer: CallPeer) -> Outcome:
        return await self.inner.close_handle(call, peer)

    async def tell(self, client: Client, notification: Notification) -> None:
        await self.inner.tell(client, notification)

    def listen(self, client: Client, wanted: Filter, sink: Sink) -> AbstractAsyncContextManager[Subscription]:
        return self.inner.listen(client, wanted, sink)

    def abandon(self, origin: Origin) -> None:
        self.inner.abandon(origin)

    def keep_alive(self, client: Client) -> None:
        self.inner.keep_alive(client)

    def forget(self, client: Client) -> None:
        self.inner.forget(client)

    def stats(self) -> Stats:
        return self.inner.stats()

    def close_sessions(self, chosen: SessionFilter, interrupt: str | None = None) -> None:
        self.inner.close_sessions(chosen, interrupt)
