"""What a connection needs of a transport, and the reverse."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Protocol, TypeVar

import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import Caller
from bridge.core.limits import SMALL_MESSAGE_BYTES, Descriptors
from bridge.core.memory import Account, Memory
from bridge.core.settings import ServerSettings
from bridge.core.taps import Taps
from bridge.oauth.context import SignInContext
from bridge.protocol.framing import Oversized
from bridge.protocol.jsonrpc import Message, Response
from bridge.upstream.server_log import ServerLog
from bridge.upstream.transports.reaper import Reaper

# How a server is spoken to. For a child process, the two legacy dialects are the same.
Dialect = Literal["modern", "legacy", "sse"]
FROM_GATEWAY = (502, 503, 504)  # the statuses with which a proxy says that it cannot reach the server


class Rejected(BridgeError):
    """A refusal that a server of another dialect might give, so that the handshake tries the next one."""


class InitializeRefused(Rejected):
    """An error in reply to `initialize`, which may be about what one client said of itself."""


class SessionGone(BridgeError):
    """A request found its upstream session gone, and certainly did not run. It may be sent on another."""

    def __init__(self, server: str, message: str, like: BridgeError | None = None) -> None:
        """`like` gives its reason and challenge, for the client to see if the call is not sent again."""
        reason, challenge = (like.reason, like.reply.challenge) if like else ("interrupted", None)
        super().__init__(server, reason, message, may_have_run=False, challenge=challenge)
        self.is_about_caller = bool(like and like.is_about_caller)


def has_room(message: Message, backlog: int, limit: int, memory: Memory) -> bool:
    """Whether a message may join a backlog. Answers and cancels end work, so they get twice the limit."""
    if ends_work(message):
        return backlog <= 2 * limit
    return backlog <= (limit if memory.unreserved > 0 else SMALL_MESSAGE_BYTES)


def ends_work(message: Message) -> bool:
    return isinstance(message, Response) or message.method == "notifications/cancelled"


class Receiver(Protocol):
    """What a transport reports to, which is its connection."""

    def receive(self, data: bytes | Oversized, via_request: int | None = None) -> bool:
        """Take a line or event, and say whether it was JSON-RPC.

        `via_request` is the request on whose response stream it came.
        """

    def awaits(self, id: int) -> bool:
        """Whether a request still waits for its reply."""

    def held_back(self, seconds: float, via_request: int | None) -> None:
        """For lack of memory, the transport has just spent `seconds` not reading what the server sends.

        That delayed the request `via_request`, or else all of them.
        """

    def fail(self, id: int, cause: BridgeError) -> None:
        """One request will get no reply."""

    def expire(self) -> None:
        """The server no longer knows the session."""

    def close(self, cause: BridgeError) -> None:
        """No request will get a reply."""


class _Closable(Protocol):
    async def aclose(self) -> None: ...


T = TypeVar("T", bound=_Closable)


class TransportContext:
    """What all the transports of one generation share."""

    def __init__(
        self,
        settings: ServerSettings,
        reaper: Reaper,
        memory: Memory,
        descriptors: Descriptors,
        sign_ins: SignInContext,
        taps: Taps,
    ) -> None:
        self.settings = settings
        self.sign_ins = sign_ins
        self.taps = taps
        self.reaper = reaper
        self.memory = memory
        self.descriptors = descriptors
        self.server_log = ServerLog(settings)
        self._shared: dict[object, Any] = {}

    def shared(self, make: Callable[["TransportContext"], T]) -> T:
        """The generation's one instance of something, such as an HTTP client. It is made at first use."""
        if make not in self._shared:
            self._shared[make] = make(self)
        found: T = self._shared[make]
        return found

    async def aclose(self) -> None:
        while self._shared:
            await self._shared.popitem()[1].aclose()


class Transport(ABC):
    """Carries the messages of one upstream session. Its class declares how it differs from the others."""

    name: ClassVar[str]  # as `check` shows it
    # Whether the transport starts the server. If so, the server's state ends with it, no other replica can
    # reach that state, and both eras are tried on one transport, since a start may take many seconds.
    runs_server: ClassVar[bool] = False
    may_stay_silent: ClassVar[bool] = False  # a server can ignore a request without any sign
    carries_headers: ClassVar[bool] = False  # each request has `Mcp-*` headers, which the server checks
    cancels_by_closing: ClassVar[bool] = False  # so nothing more can come of an abandoned request

    # The handshake may set this. It returns False for a line of the server's stderr that is not to be logged.
    stderr_filter: Callable[[str], bool] | None = None
    is_stateless: bool = False  # a legacy HTTP session for which the server has given no id
    pid: int | None = None  # of the server's process, once this transport has started one

    def __init__(self, context: TransportContext, caller: Caller) -> None:
        self._settings = context.settings
        self.caller = caller
        self._account = Account(context.memory, context.settings.name, caller)

    @classmethod
    def why_unusable(cls, settings: ServerSettings) -> str | None:
        """What this machine lacks for reaching the server, as far as is known without trying."""
        return None

    @classmethod
    async def is_reachable(cls, context: TransportContext) -> bool:
        """False if the server is certainly down, as far as that can be told without a request."""
        return True

    @abstractmethod
    async def run(self, receiver: Receiver, *, task_status: trio.TaskStatus[None]) -> None:
        """Serve until cancelled, then leave nothing behind. Raises `BridgeError` if it cannot start."""

    @abstractmethod
    def send(self, message: Message, about: int | None, headers: Mapping[str, str]) -> None:
        """Queue a message. If it cannot be delivered, the request `about` fails."""

    async def begin(self, revision: str, initialized: Message) -> None:
        """End a legacy handshake, so that the server can reach us and has `initialized` before any call."""
        self.send(initialized, None, {})

    def abandon(self, id: int) -> None:  # noqa: B027 (where all replies share a pipe, there is nothing to do)
        """Stop listening for a request's reply."""

    @property
    def has_session(self) -> bool:
        """Whether the server can tell this transport's requests from others', and so keep state for them."""
        return True

    def has_read_all(self) -> bool:
        """Whether the server is known to have read all that was sent, which shows that it has started."""
        return False

    def has_unread(self) -> bool:
        """Whether the server has sent something, or part of something, that the receiver has yet to get.

        A request's own response does not count, since what comes there cannot be taken for another call's.
        """
        return False

    def stderr_tail(self) -> str:
        """The end of the server's stderr, which may explain a failure. It must not reach a client."""
        return ""
