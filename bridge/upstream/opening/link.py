"""A connection to a server, from its start until a handshake has made an upstream session of it."""

import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import ClientSessionPeer
from bridge.protocol.capabilities import Profile
from bridge.protocol.jsonrpc import Notification, Request
from bridge.upstream.connection import Connection, PendingRequest
from bridge.upstream.context import UpstreamContext
from bridge.upstream.legacy.question_router import QuestionRouter
from bridge.upstream.transports.base import Transport


class Link:
    """Runs a transport, and takes what the server sends unasked while there is no session yet."""

    questions: QuestionRouter

    def __init__(self, context: UpstreamContext, transport: Transport, nursery: trio.Nursery) -> None:
        self.connection = Connection(
            context.settings, transport, context.connector.context.taps, context.side
        )
        self.connection.handler = self
        self.attempts = 0
        self.was_asked = False
        self.ended = trio.Event()
        self._context = context
        self._nursery = nursery
        self._scope = trio.CancelScope()
        self._client_session: ClientSessionPeer | None = None

    def serve(self, profile: Profile, client_session: ClientSessionPeer | None) -> None:
        """Say whom the session will be for, and so who gets the server's questions and notifications."""
        self._client_session = client_session
        self.questions = QuestionRouter(
            self._context, profile, client_session, self.connection, self._nursery
        )

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        try:
            with self._scope:
                if self.connection.closed:
                    raise self.connection.closed
                await self.connection.transport.run(self.connection, task_status=task_status)
        finally:
            self.ended.set()

    def drop(self) -> None:
        cause = self._context.settings.error("interrupted", "Another attempt is next.", may_have_run=False)
        self.connection.close(cause)
        self._scope.cancel()

    def on_message(self, message: Request | Notification, via_request: int | None) -> None:
        if isinstance(message, Request):
            self.was_asked = True
            self.questions.take(message, None)
        elif message.method == "notifications/cancelled":
            self.questions.on_cancelled(message)
        elif self._client_session:
            self._client_session.notify(message)
        else:
            self._context.server_log.log_message(message)

    def on_settled(self, pending: PendingRequest) -> None:
        """Do nothing: the handshake awaits each of its own requests."""

    def on_held_back(self, seconds: float, via_request: int | None) -> None:
        """Do nothing: `start_timeout` bounds a start, whatever delays it."""

    def on_expired(self) -> None:
        """Do nothing: the next request is refused too, and that is acted on."""

    def on_closed(self, cause: BridgeError) -> None:
        """Do nothing: the handshake's request fails, and it decides what comes next."""
