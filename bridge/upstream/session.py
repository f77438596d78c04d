"""One session with a server, from its handshake to its end.

A modern server has no sessions. For one, this is just a process or a URL that is known to answer.
"""

import secrets
from collections.abc import Mapping
from functools import partial
from typing import Literal, Protocol

import trio

from bridge.core import limits
from bridge.core.concurrency import Wakeup
from bridge.core.errors import BridgeError
from bridge.core.interface import Client, ClientSessionPeer, SessionInfo
from bridge.protocol.capabilities import ServerDescription, offer
from bridge.protocol.jsonrpc import Notification, Reply, Request
from bridge.protocol.raw_json import Fields, fields, raw
from bridge.protocol.revisions import LEGACY, is_logged
from bridge.upstream import inbox
from bridge.upstream.connection import Connection, PendingRequest
from bridge.upstream.context import UpstreamContext
from bridge.upstream.handshake import BRIDGE_INFO, Handshake
from bridge.upstream.legacy.question_router import QuestionRouter
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.lease import Lease, LeaseTable
from bridge.upstream.subscriptions import LegacySubscriptions, ModernSubscriptions, Subscriber, Subscriptions
from bridge.upstream.tool_catalog import ToolCatalog
from bridge.upstream.transports.base import Dialect

# Seconds that a cancelled call may keep its lease. Then a sticky session is used again, since its state
# matters most, and any other is closed, since the server may yet ask.
_CANCEL_GRACE = 2
_STICKY_CANCEL_GRACE = 10
_EXPIRY_GRACE = 2  # for requests already on their way to be refused, and so be safe to send again

# A retiring session takes no new calls, and closes when those that it has are over.
State = Literal["starting", "open", "retiring", "closed"]


class Observer(Protocol):
    def on_free(self) -> None:
        """A session may now take a call that it could not before."""

    def on_retired(self, session: "UpstreamSession") -> None: ...

    def on_change(self, change: Notification) -> None: ...

    def on_page(self, session: "UpstreamSession", page: Reply) -> None: ...


class UpstreamSession:
    # These exist from the first attempt to connect.
    connection: Connection
    questions: QuestionRouter
    catalog: ToolCatalog
    subscriptions: Subscriptions
    description: ServerDescription
    opened_at: float

    def __init__(self, context: UpstreamContext, key: PoolKey, client: Client, observer: Observer) -> None:
        """`key` is the session's if the server turns out to be legacy. `client` is the one it is for."""
        self.key = key
        self.nonce = secrets.token_bytes(4)
        self.observer = observer
        self.state: State = "starting"
        self.client_session: ClientSessionPeer | None = client.client_session if key.client_session else None
        self.askable = bool(key.profile.abilities & context.offers.relayed)
        self.leases = LeaseTable()
        self.last_used = trio.current_time()
        self.has_served = False
        self.kept_until = 0.0
        self.lists_last = True  # as far as is known, a modern server's are worth caching
        self.list_feed: Subscriber | None = None
        self.log_level: str | None = None
        self.completions: dict[str, trio.Event] = {}  # URL elicitations that a call waits on, by id
        self._context = context
        self._settings = context.settings
        if self.client_session:
            revision, capabilities = client.revision, raw(context.offers.declared(client))
        else:
            revision, capabilities = LEGACY[0], raw(offer(key.profile))
        info = client.info if self.client_session and client.info else BRIDGE_INFO
        self._initialize_params = fields(protocolVersion=revision, capabilities=capabilities, clientInfo=info)
        self._awaits_roots = bool(
            key.profile.roots or (self.client_session and context.offers.asks_upfront(client))
        )
        self._settling = trio.Lock()
        self._transport_task: tuple[trio.CancelScope, trio.Event] | None = (
            None  # the task that runs the transport
        )
        self._stopped: BridgeError | None = None
        self._expires_at: float | None = None
        self._review = Wakeup()

    @property
    def modern(self) -> bool:
        return self.key.modern

    @property
    def info(self) -> SessionInfo:
        return SessionInfo(self.key.caller, self.client_session)

    # What the pool asks

    @property
    def leasing(self) -> bool:
        return self.askable and self._context.interactive

    @property
    def available(self) -> bool:
        """Whether an askable call may be placed here."""
        if self.state != "open" or len(self.questions):
            return False
        return not (self.leasing and (self.leases.asking or self.leases.cancelled))

    @property
    def stalled(self) -> bool:
        """Whether it is held by a parked or cancelled call, and so will not be free soon."""
        return bool(len(self.questions) or (self.leasing and self.leases.cancelled)) or (
            self.leasing and self.parked_at is not None
        )

    @property
    def parked_at(self) -> float | None:
        return min((x.parked_at for x in self.leases.live.values() if x.parked_at is not None), default=None)

    # Its life

    async def open(self, nursery: trio.Nursery) -> Dialect:
        """Start a transport in `nursery` and shake hands. Raises `BridgeError`."""
        with trio.move_on_after(self._settings.start_timeout) as timeout:
            handshake = Handshake(self._context, partial(self._dial, nursery), self._initialize_params)
            dialect, description = await handshake.run()
            self.description = self._context.with_settings(description)
        if timeout.cancelled_caught:
            text = f"The server did not start within start_timeout ({self._settings.start_timeout:g} s)."
            raise self._settings.error("start_failed", text, may_have_run=False)
        if self.connection.closed:
            raise self.connection.closed
        if dialect == "modern":
            self.key, self.client_session, self.askable = self.key.as_modern(), None, False
            self.subscriptions = ModernSubscriptions(self._settings, self.connection, nursery)
        elif self.client_session:
            self.client_session.on_upstream_opened(self.description)
        self.questions.session_began()
        self.state = "open"
        self.opened_at = self.last_used = trio.current_time()
        return dialect

    async def _dial(self, nursery: trio.Nursery, dialect: Dialect) -> Connection:
        context = self._context
        if self._transport_task:
            self.connection.close(
                self._settings.error("interrupted", "Another dialect is next.", may_have_run=False)
            )
            self._transport_task[0].cancel()
            await self._transport_task[1].wait()
        self.connection = connection = Connection(
            self._settings, context.connector.new_transport(dialect, self.key.caller), self, context.tap
        )
        self.questions = QuestionRouter(
            context, self.key.profile, self.client_session, connection, nursery, self._roots_given
        )
        self.catalog = ToolCatalog(connection, context)
        self.subscriptions = LegacySubscriptions(self._settings, connection, nursery)
        self._transport_task = scope, ended = trio.CancelScope(), trio.Event()

        async def carry(task_status: trio.TaskStatus[None]) -> None:
            try:
                with scope:
                    if self._stopped:
                        raise self._stopped
                    await connection.transport.run(connection, task_status=task_status)
            finally:
                ended.set()

        await nursery.start(carry)
        return connection

    async def let_roots_settle(self) -> None:
        """Hold the first calls until a server that asks for roots as it starts has had time to apply them.

        The protocol has no signal for that. The pings make the waits count from when the server got there.
        """
        if self._awaits_roots:
            async with self._settling:
                if self._awaits_roots:
                    with trio.move_on_after(5):
                        await self.connection.try_request("ping", {})
                        with trio.move_on_after(0.5):
                            await self.questions.roots_asked.wait()
                        if self.questions.roots_asked.is_set():
                            await self.questions.roots_answered.wait()
                            await self.connection.try_request("ping", {})
                            await trio.sleep(0.1)
                    self._awaits_roots = False

    async def keep(self) -> None:
        """Return when the session has closed."""
        while self.state != "closed":
            with trio.move_on_at(self._apply_deadlines()):
                if self.connection.closed is None:
                    await self._review.wait()

    def _apply_deadlines(self) -> float:
        """Do what is due, and return when to look again."""
        now, settings = trio.current_time(), self._settings
        if self.leases.live or self.subscriptions.in_use:
            self.last_used = now
        deadlines = [max(self.last_used + settings.idle_timeout, self.kept_until)]
        for lease in list(self.leases.cancelled.values()):
            assert lease.ended_at is not None
            sticky = settings.keeps_state
            grace = _STICKY_CANCEL_GRACE if sticky else _CANCEL_GRACE
            due = lease.ended_at + (grace if self.leasing or self.modern else settings.call_timeout)
            if now < due:
                deadlines.append(due)
            elif self.leasing and not sticky:
                self.retire()
            else:
                self._forget(lease)
        if self._expires_at is not None:
            deadlines.append(self._expires_at)
            if now >= self._expires_at:
                self.close("The server lost the session.")
        if now >= deadlines[0] or (self.state == "retiring" and not self.leases.live):
            self.close("The session was closed.")
        return min(deadlines)

    def stderr_tail(self) -> str:
        return self.connection.transport.stderr_tail() if self._transport_task else ""

    def review(self) -> None:
        self._review.wake()

    def retire(self) -> None:
        if self.state == "open":
            self.state = "retiring"
            self.observer.on_retired(self)
            self.subscriptions.close()
            if self.client_session:
                self.client_session.on_upstream_closed(self.description)
            self.review()

    def close(self, why: str) -> None:
        self._stopped = self._settings.error("interrupted", why, may_have_run=True)
        if self._transport_task:
            if self.state != "starting":
                self.questions.close()
            self.connection.close(self._stopped)

    def _roots_given(self) -> None:
        if self._settings.sessions == "pooled" and not self.client_session:
            self.retire()  # or the next client would get this one's directories

    # Calls

    def send(
        self, lease: Lease, method: str, params: Fields, headers: Mapping[str, str] = {}
    ) -> PendingRequest:
        lease.pending = self.connection.start(method, params, headers)
        lease.sent_at = lease.sent_at or trio.current_time()
        return lease.pending

    async def reply_to(self, pending: PendingRequest) -> Reply:
        reply = await pending.reply()
        self.has_served = True
        return reply

    async def request(
        self, lease: Lease, method: str, params: Fields, headers: Mapping[str, str] = {}
    ) -> Reply:
        return await self.reply_to(self.send(lease, method, params, headers))

    def keep_for(self, seconds: float | None) -> None:
        """It holds a task that no call is waiting on."""
        self.kept_until = max(self.kept_until, trio.current_time() + (seconds or 0))

    def note_page(self, page: Reply) -> None:
        if self.state == "open":
            self.observer.on_page(self, page)

    async def lower_log_level(self, level: str) -> None:
        """Have the server send at least this much. Each call's own level is applied on the way back."""
        if self.description.offers("logging") and not is_logged(level, self.log_level):
            with trio.move_on_after(5):
                await self.connection.try_request("logging/setLevel", fields(level=level))
            if not is_logged(level, self.log_level):
                self.log_level = level

    def release(self, lease: Lease) -> None:
        lease.peer = None
        lease.ended_at = self.last_used = trio.current_time()
        self.leases.remove(lease)
        if lease.pending and not self.connection.closed and (lease.running or _was_lost(lease.pending)):
            self._cancel(lease, lease.pending)
        if not self.client_session:  # whose questions may outlive the call that they seemed to be from
            self.questions.close(lease)  # after the cancel, so that the tool does not go on with this answer
        if self.state != "open":
            self.review()
        self.observer.on_free()

    def _cancel(self, lease: Lease, pending: PendingRequest) -> None:
        if lease.task_id is None:
            self.connection.cancel(pending)
        else:
            self._cancel_task(lease.task_id)
        if not (lease.may_ask or lease.is_unknown) or self.connection.transport.cancels_by_closing:
            self.connection.forget(pending)
            return
        # A server may go on after a cancel, and ask later.
        self.leases.cancelled[pending.id] = lease
        if len(self.leases.cancelled) > limits.CANCELLED_LEASES:
            # The second oldest stands in for the oldest: with its reply ignored, it stays to its deadline.
            oldest, second, *_ = self.leases.cancelled.values()
            self._forget(oldest)
            assert second.pending
            self.connection.forget(second.pending)
        self.review()

    def _cancel_task(self, task_id: str) -> None:
        if not self.connection.closed:
            self.connection.start("tasks/cancel", fields(taskId=task_id))

    def _forget(self, lease: Lease) -> None:
        assert lease.pending
        self.connection.forget(lease.pending)
        del self.leases.cancelled[lease.pending.id]
        self.observer.on_free()

    # What the connection reports

    def on_settled(self, pending: PendingRequest) -> None:
        if isinstance(self.subscriptions, ModernSubscriptions):
            self.subscriptions.on_ended(pending.id)
        if lease := self.leases.cancelled.get(pending.id):
            if lease.running and lease.task_id is not None:
                self._cancel_task(lease.task_id)  # it was created after all
            elif not _was_lost(pending):
                self._forget(lease)

    def on_expired(self) -> None:
        if self.modern:
            self.retire()  # its requests stand alone, so those that are running go on
        elif self._expires_at is None:
            self._context.log.info("the server lost a session")
            self._context.failure_counts["restart"] += 1
            self._expires_at = trio.current_time() + _EXPIRY_GRACE
            self.retire()

    def on_closed(self, cause: BridgeError) -> None:
        if self.state == "starting":
            return  # the handshake decides what comes next
        self.retire()
        self.state = "closed"
        if cause.reason == "server_exited":
            self._context.failure_counts["restart"] += 1
            self._context.log.warning("the server exited", why=str(cause), stderr=self.stderr_tail())
        self.review()

    def on_message(self, message: Request | Notification, via_request: int | None) -> None:
        if isinstance(message, Request):
            inbox.take_request(self, message, via_request)
        else:
            inbox.take_notification(self, message, via_request, self._context)


def _was_lost(pending: PendingRequest) -> bool:
    """Whether a request failed on its way, so that the server may be working on it still."""
    cause = pending.outcome
    return isinstance(cause, BridgeError) and cause.may_have_run and not pending.answered
