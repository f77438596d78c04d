"""Opening an upstream session, which is also how a server's era and transport are found.

Each dialect that the settings allow is tried in turn, the likeliest first. So a server that has been
upgraded or rolled back is found again by the next session that opens.
"""

from collections.abc import Callable

import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import Client, ClientSessionPeer
from bridge.protocol import jsonrpc
from bridge.protocol.capabilities import ServerDescription, from_discover, from_initialize, offer
from bridge.protocol.envelope import BRIDGE_INFO, own_meta
from bridge.protocol.era_detection import listed_versions
from bridge.protocol.jsonrpc import Notification, Reply, Request
from bridge.protocol.raw_json import fields, raw, read
from bridge.protocol.revisions import (
    LEGACY,
    MODERN,
    MODERN_CODES,
    NEWEST_LEGACY,
    NEWEST_MODERN,
    newest_modern,
)
from bridge.upstream.connection import Connection, PendingRequest
from bridge.upstream.context import UpstreamContext
from bridge.upstream.legacy.question_router import QuestionRouter
from bridge.upstream.legacy.session import DedicatedSession, SharedSession
from bridge.upstream.modern.session import ModernSession
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.session import Observer, Opened, UpstreamSession
from bridge.upstream.transports.base import Dialect, InitializeRefused, Rejected

_PROBE_WAIT = 5  # seconds for `server/discover` on stdio, where some legacy servers never answer it


class _Opening:
    """Takes what a server sends unasked while its connection has no upstream session yet."""

    def __init__(
        self, context: UpstreamContext, questions: QuestionRouter, client_session: ClientSessionPeer | None
    ) -> None:
        self._context = context
        self._questions = questions
        self._client_session = client_session

    def on_message(self, message: Request | Notification, via_request: int | None) -> None:
        if isinstance(message, Request):
            self._questions.take(message, None)
        elif message.method == "notifications/cancelled":
            self._questions.on_cancelled(message)
        elif self._client_session:
            self._client_session.notify(message)
        else:
            self._context.server_log.log_message(message)

    def on_settled(self, pending: PendingRequest) -> None:
        """Do nothing: the handshake awaits each of its own requests."""

    def on_expired(self) -> None:
        """Do nothing: the next request is refused too, and that is acted on."""

    def on_closed(self, cause: BridgeError) -> None:
        """Do nothing: the handshake's request fails, and it decides what comes next."""


class Handshake:
    """Connects to a server, finds a dialect that it speaks, and builds the right kind of upstream session."""

    _nursery: trio.Nursery
    _questions: QuestionRouter  # of the latest connection

    def __init__(self, context: UpstreamContext, key: PoolKey, client: Client) -> None:
        """Prepare to open a session for `client`. `key` is its pool's, if the server proves legacy."""
        self.client_session = client.client_session if key.client_session else None
        self._context = context
        self._settings = context.settings
        self._key = key
        if self.client_session:
            revision, capabilities = client.revision, raw(context.offers.declared(client))
        else:
            revision, capabilities = NEWEST_LEGACY, raw(offer(key.profile))
        info = client.info if self.client_session and client.info else BRIDGE_INFO
        self._initialize_params = fields(
            protocolVersion=revision.name, capabilities=capabilities, clientInfo=info
        )
        self._connection: Connection | None = None
        self._transport_task: tuple[trio.CancelScope, trio.Event] | None = None  # to stop it, and await it
        self._silent_probe: PendingRequest | None = None
        self._aborted: BridgeError | None = None

    async def run(self, nursery: trio.Nursery, pool_for: Callable[[PoolKey], Observer]) -> UpstreamSession:
        """Open the session, whose transport then runs in `nursery`. Raises `BridgeError`."""
        self._nursery = nursery
        with trio.move_on_after(self._settings.start_timeout) as timeout:
            dialect, description = await self._try_each_dialect()
        if timeout.cancelled_caught:
            text = f"The server did not start within start_timeout ({self._settings.start_timeout:g} s)."
            raise self._settings.error("start_failed", text, may_have_run=False)
        context, connection = self._context, self._connection
        assert connection
        if connection.closed:
            raise connection.closed
        context.note_dialect(dialect)
        key = context.pool_key(self._key)
        opened = Opened(context, key, connection, context.with_settings(description), pool_for(key), nursery)
        if dialect == "modern":
            return ModernSession(opened)
        if self.client_session:
            return DedicatedSession(opened, self._questions, self.client_session)
        return SharedSession(opened, self._questions)

    def abort(self, why: str) -> None:
        """Make `run` fail, whether or not it has begun."""
        self._aborted = self._settings.error("interrupted", why, may_have_run=True)
        if self._connection:
            self._connection.close(self._aborted)

    def stderr_tail(self) -> str:
        return self._connection.transport.stderr_tail() if self._connection else ""

    async def _try_each_dialect(self) -> tuple[Dialect, ServerDescription]:
        refusals: dict[Dialect, BridgeError] = {}
        for dialect in sorted(self._context.dialects, key=lambda dialect: dialect != self._context.dialect):
            try:
                return dialect, await (self._probe() if dialect == "modern" else self._legacy(dialect))
            except Rejected as refusal:
                refusals[dialect] = refusal
        if self._silent_probe and self._connection and not self._connection.closed:
            try:  # it may be a modern server that was slow to start
                return "modern", await self._judge(self._connection, await self._silent_probe.reply())
            except Rejected:
                pass
        raise refusals.get("legacy") or refusals.popitem()[1]

    async def _connect(self, dialect: Dialect) -> Connection:
        context, earlier = self._context, self._connection
        if earlier and not earlier.closed and earlier.transport.runs_server:
            return earlier  # one process can be tried in both eras, and another may take long to start
        if earlier and self._transport_task:
            earlier.close(self._settings.error("interrupted", "Another dialect is next.", may_have_run=False))
            self._transport_task[0].cancel()
            await self._transport_task[1].wait()
        transport = context.connector.new_transport(dialect, self._key.caller)
        self._connection = connection = Connection(self._settings, transport, context.tap)
        self._questions = QuestionRouter(
            context, self._key.profile, self.client_session, connection, self._nursery
        )
        connection.handler = _Opening(context, self._questions, self.client_session)
        self._silent_probe = None
        self._transport_task = trio.CancelScope(), trio.Event()
        await self._nursery.start(self._run_transport, connection, *self._transport_task)
        return connection

    async def _run_transport(
        self,
        connection: Connection,
        scope: trio.CancelScope,
        ended: trio.Event,
        task_status: trio.TaskStatus[None],
    ) -> None:
        try:
            with scope:
                if self._aborted:
                    raise self._aborted
                await connection.transport.run(connection, task_status=task_status)
        finally:
            ended.set()

    def _message(self, reply: Reply) -> str:
        return self._settings.redact(read(reply.body, "message", str) or "it lists no modern revision.")[:200]

    def _rejected(self, text: str) -> Rejected:
        return Rejected(self._settings.name, "start_failed", text, may_have_run=False)

    async def _first_reply(self, connection: Connection, pending: PendingRequest) -> Reply:
        connection.takes_stray_errors = pending.id
        try:
            return await pending.reply()
        except BridgeError as cause:
            if cause.reason == "server_exited":
                raise self._rejected(str(cause)) from None  # some servers exit at an unknown method
            raise
        finally:
            connection.takes_stray_errors = None

    async def _probe(self) -> ServerDescription:
        """Try the modern dialect, by sending `server/discover`."""
        connection = await self._connect("modern")
        pending = connection.start("server/discover", fields(_meta=own_meta(NEWEST_MODERN)))
        # Once `initialize` has been refused, or if it may not be sent, there is nothing else to try.
        may_give_up = (
            connection.transport.may_stay_silent
            and self._context.modern
            and "legacy" in self._context.dialects
        )
        with trio.move_on_after(_PROBE_WAIT if may_give_up else self._settings.start_timeout):
            return await self._judge(connection, await self._first_reply(connection, pending))
        self._silent_probe = pending
        raise self._rejected("The server did not answer server/discover.")

    async def _judge(self, connection: Connection, reply: Reply) -> ServerDescription:
        """Read the reply to `server/discover`. Raises `Rejected` if another dialect is worth trying."""
        if reply.failed and (revision := newest_modern(listed_versions(reply))):
            reply = await connection.request("server/discover", fields(_meta=own_meta(revision)))
        versions = listed_versions(reply)
        if not reply.failed and (revision := newest_modern(versions)):
            return from_discover(revision, reply.body, self._settings.name)
        if versions and not set(versions) & {*MODERN, *LEGACY}:
            text = f"The server speaks only {', '.join(versions)[:200]}, which the bridge does not."
            raise self._settings.error("start_failed", text, may_have_run=False)
        text = f"The server refused server/discover: {self._message(reply)}"
        if reply.code in (jsonrpc.HEADER_MISMATCH, jsonrpc.MISSING_CAPABILITY):
            raise self._settings.error("start_failed", text, may_have_run=False)
        raise self._rejected(text)

    async def _legacy(self, dialect: Dialect) -> ServerDescription:
        earlier = self._connection
        connection = await self._connect(dialect)
        try:
            return await self._initialize(connection)
        except BridgeError:
            if connection is not earlier or not connection.closed:
                raise
        # The earlier `server/discover` made the process exit after a delay, so a new one is started.
        return await self._initialize(await self._connect(dialect))

    async def _initialize(self, connection: Connection) -> ServerDescription:
        pending = connection.start("initialize", self._initialize_params)
        # A stray error may be the late reply to a probe.
        reply = await (pending.reply() if self._silent_probe else self._first_reply(connection, pending))
        if reply.failed:
            wrong_era = reply.code in (jsonrpc.METHOD_NOT_FOUND, *MODERN_CODES)
            text = f"The server refused initialize: {self._message(reply)}"
            kind = Rejected if wrong_era else InitializeRefused
            raise kind(self._settings.name, "start_failed", text, may_have_run=False)
        if (name := read(reply.body, "protocolVersion", str) or "") not in LEGACY:
            raise self._rejected(f"The server answered initialize with revision {name[:40]!r}.")
        await connection.begin(name, Notification("notifications/initialized"))
        return from_initialize(LEGACY[name], reply.body, self._settings.name)
