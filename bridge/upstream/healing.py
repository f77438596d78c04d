"""Replacing an upstream session whose server has hung.

Theory of operation
-------------------

A Python server answers no ping while a synchronous tool runs, so silence alone proves nothing. A session is
replaced only when a call has reached `call_timeout`, and a ping then goes unanswered too. A reply to any
call clears the suspicion, and time in which the bridge was not reading does not count.

A server that handles one request at a time comes to the ping only after the calls that were given up, and
after the answer to any question that it has open. So a ping's wait begins to count only when the server
has replied to nothing for `call_timeout`, and has been owed no answer for as long. If it replies to anything
else meanwhile, or is owed an answer, it is pinged again.

Most clients cancel long before `call_timeout`, so that no call may ever time out. Many healthy servers never
answer a cancelled call, so the server is pinged soon after the cancel. If that ping goes unanswered for a
whole `call_timeout`, whatever call holds the server up has had its time too, and the last ping follows.
"""

import trio

from bridge.core.concurrency import log_exceptions
from bridge.core.errors import BridgeError
from bridge.protocol.envelope import own_meta
from bridge.protocol.raw_json import fields
from bridge.upstream.context import UpstreamContext
from bridge.upstream.session import UpstreamSession
from bridge.upstream.transports.base import SessionGone

PING_WAIT = 5  # seconds
_HUNG = (
    "The server had stopped answering: a call reached call_timeout, and a ping then went unanswered. "
    "Its session was replaced."
)


async def answers_ping(session: UpstreamSession, seconds: float = PING_WAIT) -> bool:
    """Whether the server replies in time, even with an error. Raises `BridgeError` if the transport fails.

    The ping takes no lease, so it does not keep an idle session open.
    """
    connection, server = session.connection, session.description
    deadline = trio.current_time() + seconds - connection.unread_for
    if server.era == "modern":
        pending = connection.start("server/discover", fields(_meta=own_meta(server.revision)))
    else:
        pending = connection.start("ping", {})
    try:
        while pending.outcome is None and trio.current_time() < deadline + connection.unread_for:
            with trio.move_on_at(deadline + connection.unread_for):
                await pending.settled.wait()
    finally:
        connection.forget(pending)
    if isinstance(pending.outcome, BridgeError) and not pending.answered:
        raise pending.outcome
    return pending.outcome is not None


async def _ignores_ping(session: UpstreamSession, seconds: float) -> bool:
    try:
        return not await answers_ping(session, seconds)
    except BridgeError as cause:
        if cause.reason != "busy" or not session.connection.transport.runs_server:
            return False
    await trio.sleep(seconds)  # a process that has left its input unread for so long cannot even be sent one
    return True


class _Suspicion:
    """The doubt about one session, from a call's timeout or cancel until it is cleared or proved."""

    def __init__(self, call_timeout: float) -> None:
        self.call_timeout = call_timeout  # as it was at first, whatever a reload has made of it
        self.scope = trio.CancelScope()  # cancelled by any reply
        self.early = trio.CancelScope()  # cancelled once a call has reached `call_timeout`
        self.judged = trio.Event()  # set when a ping's wait is over

    def patience(self, session: UpstreamSession) -> float:
        """The seconds until the server has been silent for `call_timeout`, or 0 if it has."""
        return max(self.call_timeout - session.silent_for, 0)


class Healer:
    """Finds out whether the sessions on which calls go unanswered have hung, and replaces those that have."""

    def __init__(self, context: UpstreamContext, nursery: trio.Nursery) -> None:
        self._context = context
        self._nursery = nursery
        self._suspicions: dict[UpstreamSession, _Suspicion] = {}

    def note_reply(self, session: UpstreamSession) -> None:
        if suspicion := self._suspicions.pop(session, None):
            suspicion.scope.cancel()

    def note_cancel(self, session: UpstreamSession) -> None:
        """A call has been given up without a reply."""
        if session not in self._suspicions:
            self._suspicions[session] = suspicion = _Suspicion(self._context.settings.call_timeout)
            self._nursery.start_soon(self._decide, session, suspicion)

    def note_timeout(self, session: UpstreamSession) -> None:
        self.note_cancel(session)
        self._suspicions[session].early.cancel()

    async def hold_back(self, session: UpstreamSession) -> None:
        """Keep a call off a session whose verdict is near. Raises `SessionGone` if it is replaced.

        The call has then certainly not run, and can go to the next session.
        """
        suspicion = self._suspicions.get(session)
        if suspicion and suspicion.early.cancel_called and suspicion.patience(session) <= PING_WAIT:
            await suspicion.judged.wait()
            if not session.is_open:
                raise SessionGone(self._context.settings.name, _HUNG)

    async def _decide(self, session: UpstreamSession, suspicion: _Suspicion) -> None:
        with log_exceptions("checking a silent session"), suspicion.scope:
            if await self._has_hung(session, suspicion) and not suspicion.scope.cancel_called:
                self._replace(session)
        if self._suspicions.get(session) is suspicion:
            del self._suspicions[session]
        suspicion.judged.set()

    async def _has_hung(self, session: UpstreamSession, suspicion: _Suspicion) -> bool:
        with suspicion.early:
            await trio.sleep(PING_WAIT)  # a busy server is cleared by a reply, and needs no ping
            if not await _ignores_ping(session, suspicion.call_timeout):
                return False
        suspicion.early.cancel()
        while True:
            pinged_at = session.connection.reading_time
            if not await _ignores_ping(session, suspicion.patience(session) + PING_WAIT):
                return False
            if session.silent_for >= session.connection.reading_time - pinged_at:
                return True
            suspicion.judged.set()
            suspicion.judged = trio.Event()

    def _replace(self, session: UpstreamSession) -> None:
        if session.connection.closed:
            return
        context, transport = self._context, session.connection.transport
        context.failure_counts["restart"] += 1
        context.failure_counts["hung_session"] += 1
        caller = session.key.caller.name or None
        context.log.warning("replaced a session that had hung", caller=caller, stderr=transport.stderr_tail())
        if transport.runs_server or (transport.has_session and session.description.era == "legacy"):
            session.close(_HUNG, "hung")
        else:
            session.retire("hung")  # its requests stand alone, and others may be with a backend that works
