"""One session with a legacy server, from its handshake to its end."""

from typing import Literal, Protocol

import trio

from bridge.core.errors import BridgeError
from bridge.core.tasks import Bell
from bridge.protocol import jsonrpc
from bridge.protocol.changes import LIST_CHANGES, RESOURCE_UPDATED, TOOLS_CHANGED
from bridge.protocol.fields import Fields, fields, read, value_of
from bridge.protocol.identity import Identity
from bridge.protocol.jsonrpc import Notification, Reply, Request
from bridge.protocol.profile import Profile
from bridge.protocol.questions import ANSWERS
from bridge.protocol.revisions import LOG_LEVELS
from bridge.upstream import handshake
from bridge.upstream.catalog import Catalog
from bridge.upstream.connection import Connection, Pending
from bridge.upstream.context import ServerContext
from bridge.upstream.lease import Lease
from bridge.upstream.leases import Leases
from bridge.upstream.questions import Questions

# Seconds that a cancelled call may keep its lease. Then a sticky session is used again, since its state
# matters most, and any other is closed, since the server may yet ask.
_CANCEL_GRACE = 2
_STICKY_CANCEL_GRACE = 10
_MAX_CANCELLED = 256
_EXPIRY_GRACE = 2  # for requests already on their way to be refused, and so be safe to send again

# A retiring session takes no new calls, and closes when those that it has are over.
State = Literal["starting", "open", "retiring", "closed"]


class Observer(Protocol):
    def on_free(self) -> None:
        """A session may now take a call that it could not before."""

    def on_retired(self, session: "Session") -> None: ...

    def on_change(self, change: Notification) -> None: ...


class Session:
    identity: Identity
    _questions: Questions

    def __init__(self, server: ServerContext, profile: Profile, observer: Observer) -> None:
        self.state: State = "starting"
        self.askable = bool(profile.abilities & server.relayed)
        self.leases = Leases()
        self.connection = Connection(server.settings, server.new_transport(), self, server.tap)
        self.catalog = Catalog(self.connection)
        self.last_used = trio.current_time()
        self.has_served = False
        self.has_listeners = False
        self.completions: dict[str, trio.Event] = {}  # URL elicitations that a call waits on, by id
        self._server = server
        self._settings = server.settings
        self._profile = profile
        self._observer = observer
        self._log_level: str | None = None
        self._expires_at: float | None = None
        self._review = Bell()

    # What the pool asks

    @property
    def leasing(self) -> bool:
        return self.askable and self._server.interactive

    @property
    def available(self) -> bool:
        """Whether an askable call may be placed here."""
        if self.state != "open" or len(self._questions):
            return False
        return not (self.leasing and (self.leases.asking or self.leases.cancelled))

    @property
    def stalled(self) -> bool:
        """Whether it is held by a parked or cancelled call, and so will not be free soon."""
        return bool(len(self._questions) or (self.leasing and self.leases.cancelled)) or (
            self.leasing and self.parked_at is not None
        )

    @property
    def parked_at(self) -> float | None:
        return min((x.parked_at for x in self.leases.live.values() if x.parked_at is not None), default=None)

    # Its life

    async def open(self, nursery: trio.Nursery) -> None:
        """Start the transport in `nursery` and shake hands. Raises `BridgeError`."""
        self._questions = Questions(self._server, self._profile, self.connection, nursery, self._roots_given)
        with trio.move_on_after(self._settings.start_timeout) as timeout:
            await nursery.start(self.connection.transport.run, self.connection)
            self.identity = await handshake.initialize(self.connection, self._settings, self._profile)
            self._questions.session_began()
            if self._profile.roots:
                await handshake.let_roots_settle(self.connection, self._questions.roots_asked)
        if timeout.cancelled_caught:
            text = f"The server did not start within start_timeout ({self._settings.start_timeout:g} s)."
            raise self._settings.error("start_failed", "not_run", text)
        if self.connection.closed:
            raise self.connection.closed
        self.state = "open"
        self.last_used = trio.current_time()

    async def keep(self) -> None:
        """Return when the session has closed."""
        while self.state != "closed":
            with trio.move_on_at(self._apply_deadlines()):
                if self.connection.closed is None:
                    await self._review.wait()

    def _apply_deadlines(self) -> float:
        """Do what is due, and return when to look again."""
        now, settings = trio.current_time(), self._settings
        if self.leases.live or self.has_listeners:
            self.last_used = now
        deadlines = [self.last_used + settings.idle_timeout]
        for lease in list(self.leases.cancelled.values()):
            assert lease.ended_at is not None
            sticky = settings.sessions == "sticky"
            grace = _STICKY_CANCEL_GRACE if sticky else _CANCEL_GRACE
            due = lease.ended_at + (grace if self.leasing else settings.call_timeout)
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

    def review(self) -> None:
        self._review.ring()

    def retire(self) -> None:
        if self.state == "open":
            self.state = "retiring"
            self._observer.on_retired(self)
            self.review()

    def close(self, why: str) -> None:
        if self.state != "starting":
            self._questions.close()
        self.connection.close(self._settings.error("interrupted", "unknown", why))

    def _roots_given(self) -> None:
        if self._settings.sessions == "pooled":
            self.retire()  # or the next client would get this one's directories

    # Calls

    async def request(self, lease: Lease, method: str, params: Fields) -> Reply:
        lease.pending = self.connection.start(method, params)
        if "task" in params:
            lease.creation = lease.pending
        lease.sent_at = lease.sent_at or trio.current_time()
        reply = await lease.pending.reply()
        self.has_served = True
        return reply

    async def lower_log_level(self, level: str) -> None:
        """Have the server send at least this much. Each call's own level is applied by its front."""
        current = self._log_level
        if self.identity.offers("logging") and (
            not current or level in LOG_LEVELS[: LOG_LEVELS.index(current)]
        ):
            with trio.move_on_after(5):
                await self.connection.try_request("logging/setLevel", fields(level=level))
            self._log_level = min(level, self._log_level or level, key=LOG_LEVELS.index)

    def release(self, lease: Lease) -> None:
        lease.peer = None
        lease.ended_at = self.last_used = trio.current_time()
        self.leases.remove(lease)
        if lease.pending and not self.connection.closed and (lease.running or _was_lost(lease.pending)):
            self._cancel(lease, lease.pending)
        self._questions.close(lease)  # after the cancel, so that the tool does not go on with this answer
        if self.state != "open":
            self.review()

    def _cancel(self, lease: Lease, pending: Pending) -> None:
        if lease.task_id is None:
            self.connection.cancel(pending)
        else:
            self._cancel_task(lease.task_id)
        if not lease.may_ask:
            self.connection.forget(pending)
            return
        # A server may go on after a cancel, and ask later.
        self.leases.cancelled[pending.id] = lease
        if len(self.leases.cancelled) > _MAX_CANCELLED:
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
        self._observer.on_free()

    # What the connection reports

    def on_settled(self, pending: Pending) -> None:
        if lease := self.leases.cancelled.get(pending.id):
            if lease.running and lease.task_id is not None:
                self._cancel_task(lease.task_id)  # it was created after all
            elif not _was_lost(pending):
                self._forget(lease)

    def on_expired(self) -> None:
        if self._expires_at is None:
            self._server.log.info("the server lost a session")
            self._expires_at = trio.current_time() + _EXPIRY_GRACE
            self.retire()

    def on_closed(self, cause: BridgeError) -> None:
        was, self.state = self.state, "closed"
        if was != "starting" and cause.reason == "server_exited":
            last_words = self.connection.transport.last_words()
            self._server.log.warning("the server exited", why=str(cause), stderr=last_words)
        if was == "open":
            self._observer.on_retired(self)
        self.review()

    def on_message(self, message: Request | Notification, carrier: int | None) -> None:
        if isinstance(message, Notification):
            self._on_notification(message, carrier)
        elif message.method in ANSWERS:
            owner = self.leases.owner(message.params, carrier)
            self._questions.take(message, owner if owner and owner.may_ask else None)
        elif message.method == "ping":
            self.connection.respond(message.id, jsonrpc.result())
        else:
            self.connection.respond(message.id, jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "Method not found"))

    def _on_notification(self, message: Notification, carrier: int | None) -> None:
        method, params = message.method, message.params
        if method in LIST_CHANGES or method == RESOURCE_UPDATED:
            if method == TOOLS_CHANGED:
                self.catalog.invalidate()
            self._observer.on_change(message)
        elif method == "notifications/cancelled":
            if jsonrpc.is_id(id := value_of(params.get("requestId"))):
                self._questions.withdraw(id)
        elif method == "notifications/elicitation/complete":
            if (elicitation := read(params, "elicitationId", str)) in self.completions:
                self.completions[elicitation].set()
        elif method == "notifications/progress":
            lease = self.leases.live.get(read(params, "progressToken", int) or 0)
            if lease and lease.peer and lease.running:
                lease.peer.notify(message)
        elif method != "notifications/tasks/status":
            lease = self.leases.owner(params, carrier)
            if lease and lease.peer:
                lease.peer.notify(message)
            elif lease is None and method == "notifications/message":
                level = (read(params, "level", str) or "")[:20]
                self._server.chatter.log("server log", bytes(params.get("data", b"")), severity=level)


def _was_lost(pending: Pending) -> bool:
    """Whether a request failed on its way, so that the server may be working on it still."""
    cause = pending.outcome
    return isinstance(cause, BridgeError) and cause.outcome == "unknown" and cause.reason != "too_large"
