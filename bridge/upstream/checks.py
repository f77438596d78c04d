"""What the bridge asks of a server on its own account, to learn whether it works."""

import copy
import logging
from contextlib import suppress

import structlog
import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import ANONYMOUS, Client
from bridge.protocol.capabilities import profile_of
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.raw_json import raw
from bridge.protocol.revisions import NEWEST_MODERN
from bridge.upstream.context import UpstreamContext
from bridge.upstream.healing import PING_WAIT, answers_ping
from bridge.upstream.opening.handshake import Handshake
from bridge.upstream.pool.start_failures import as_start_failure
from bridge.upstream.pool.supervisor import PoolSupervisor
from bridge.upstream.server_log import ServerLog
from bridge.upstream.session import UpstreamSession
from bridge.upstream.transports.base import FROM_GATEWAY, Rejected, SessionGone

_NOBODY = Client(ANONYMOUS, profile_of({}), NEWEST_MODERN, raw({}))


class ServerChecks:
    """Pings an open session, or else opens a session of its own and closes it again.

    That session belongs to no pool. So it takes no caller's place, and its failure neither lengthens the
    pause that calls must wait out nor is logged.
    """

    def __init__(self, context: UpstreamContext, pools: PoolSupervisor) -> None:
        self._context = context
        self._settings = context.settings
        self._pools = pools
        self._own: tuple[trio.CancelScope, trio.Event] | None = None  # while it has a session of its own
        self._is_in_the_way = False  # a caller's session might not be able to start beside that one
        self._outlived: BridgeError | None = None  # a failure to start, after which a session has replied

    @property
    def start_failure(self) -> BridgeError | None:
        """Why the latest start failed, unless the server has since been seen to work without it.

        A command that locks a file or a port fails every start beside its first, and yet serves every call.
        """
        failure = self._pools.failures.of_server
        return None if failure is self._outlived else failure

    def note_reply(self, session: UpstreamSession) -> None:
        if session.is_open:
            self._outlived = self._pools.failures.of_server

    async def give_way(self) -> None:
        """End a check that could hinder a caller's session, and wait until its process has gone."""
        if self._is_in_the_way:
            await self.abandon()

    async def abandon(self) -> None:
        """End any check that has a session of its own, and wait until its process has gone."""
        if self._own:
            scope, ended = self._own
            scope.cancel()
            await ended.wait()

    def forget_start_failure(self) -> None:
        self._pools.failures.forget_all()

    async def gateway_complains(self) -> bool:
        """Whether a proxy or gateway, which takes connections in the server's stead, cannot reach it.

        OPTIONS is harmless (RFC 9110, 9.2.1), and belongs to no session. Most servers refuse it.
        """
        connector = self._context.connector
        if connector.name_of(connector.dialects[0]) not in ("http", "sse"):
            return False
        from bridge.upstream.transports.http_client import HttpClient  # only a server at a URL needs it

        client = connector.context.shared(HttpClient)
        try:
            with trio.move_on_after(PING_WAIT):
                async with client.exchange("OPTIONS", {}, renews=False) as response:
                    await client.skip_body(response)
                    return response.status_code in FROM_GATEWAY
        except BridgeError as cause:
            return cause.reason == "unreachable"
        return False

    async def works(self) -> bool:
        """True if the server answers, and False if that cannot be told now. Else raises `BridgeError`."""
        pools = self._pools
        session = next((slot.session for slot in pools.slots if slot.session and slot.session.is_open), None)
        if session and (self._context.connector.runs_server or not self.start_failure):
            with suppress(SessionGone):
                return await self._ping(session)
        return self._may_open() and await self._open_and_close()

    async def _ping(self, session: UpstreamSession) -> bool:
        try:
            if answers := await answers_ping(session):
                self.note_reply(session)
            return answers
        except BridgeError as cause:
            if isinstance(cause, Rejected) or cause.is_about_caller:
                return True  # it dislikes pings, or one caller's token
            if cause.reason == "busy" or (session.connection.closed and not isinstance(cause, SessionGone)):
                return False
            raise

    def _may_open(self) -> bool:
        slots, context = self._pools.slots, self._context
        if self._own or self._pools.queued or any(slot.session is None for slot in slots):
            return False  # another start is about to tell
        if self._settings.sessions == "single":
            return not slots and context.may_open(context.offers.legacy_key(_NOBODY))
        return not context.connector.runs_server or len(slots) < self._settings.max_sessions

    async def _open_and_close(self) -> bool:
        pools, scope, ended = self._pools, trio.CancelScope(), trio.Event()
        # Many commands lock a file or a port, and work only as long as one process is all that is needed.
        is_tight = not pools.slots or len(pools.slots) + 1 == self._settings.max_sessions
        if self._settings.sessions == "single" or (self._context.connector.runs_server and is_tight):
            self._is_in_the_way = True
        self._own = scope, ended
        key, failure, works = self._context.offers.legacy_key(_NOBODY), None, False
        handshake = Handshake(_quiet(self._context), key, _NOBODY, pools.choice.home_of(_NOBODY))
        try:
            with scope:
                async with trio.open_nursery() as nursery:
                    try:
                        session = await handshake.run(nursery, lambda _: _NoPool(), self._has_session_in)
                        session.close("The check is over.")
                        works = True
                    except BridgeError as cause:
                        # A check has no caller's token, and to be asked for one is an answer.
                        works, failure = cause.is_about_caller, cause
                    nursery.cancel_scope.cancel()
        finally:
            self._own, self._is_in_the_way = None, False
            ended.set()
        if works:
            self.forget_start_failure()
        elif failure:
            pools.failures.of_server = as_start_failure(self._settings, failure)
            raise pools.failures.of_server
        return works

    def _has_session_in(self, era: str) -> bool:
        return any(slot.session and slot.session.key.era == era for slot in self._pools.slots)


def _quiet(context: UpstreamContext) -> UpstreamContext:
    """A copy that logs nothing. A broken server would write the same traceback at every check."""
    quiet = copy.copy(context)
    quiet.connector = copy.copy(context.connector)
    quiet.connector.context = copy.copy(context.connector.context)
    quiet.server_log = quiet.connector.context.server_log = _NoLog(context.settings)
    quiet.log = structlog.wrap_logger(
        None, wrapper_class=structlog.make_filtering_bound_logger(logging.ERROR)
    )
    return quiet


class _NoLog(ServerLog):
    """Drops all that a server says outside the protocol."""

    def log(self, event: str, text: bytes, **context: object) -> None:
        pass

    def advise_once(self, event: str, advice: str) -> None:
        pass


class _NoPool:
    """The observer of a session that takes no calls."""

    def on_free(self, session: UpstreamSession) -> None:
        pass

    def on_retired(self, session: UpstreamSession) -> None:
        pass

    def on_change(self, change: Notification) -> None:
        pass

    def on_page(self, session: UpstreamSession, page: Reply) -> None:
        pass
