"""A modern URL keeps no sessions, so its callers need no handshake each, and no place in `max_sessions`.

Each caller still has a `ModernSession`, which keeps its credentials and cookies apart from the others'. That
opens without a request, with a description *borrowed* from the latest handshake. Under `forward_auth`
the server may offer each token something else, so the session gets its own before that could matter.
"""

from collections import OrderedDict

import trio
from msgspec import structs

from bridge.protocol.capabilities import ServerDescription
from bridge.upstream.context import UpstreamContext
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.lease import Purpose
from bridge.upstream.session import UpstreamSession

SESSIONLESS_CALLERS = 2048  # for a generation; beyond that, only those with a call or a listener are kept
_BORROW_FOR = 60.0  # seconds after which one caller makes a handshake again, in case the server has changed
_LOOKS = 8  # sessions that one newcomer looks at, to find those that can be closed


class Sessionless:
    """The sessions that one generation has with a modern URL, and what a new one may borrow."""

    def __init__(self, context: UpstreamContext) -> None:
        self._context = context
        self._settings = context.settings
        self._sessions: OrderedDict[UpstreamSession, None] = OrderedDict()  # the first is closed first
        self._asked_at = 0.0

    def covers(self, key: PoolKey) -> bool:
        is_modern_url = key.modern and not self._context.connector.runs_server
        return is_modern_url and not key.handle and self._settings.sessions != "single"

    def needs_no_place(self, key: PoolKey) -> bool:
        """Whether a session that is yet to open is all but certain to be one of these."""
        return self.covers(key) and self._context.sessionless_server is not None

    def borrow(self, key: PoolKey, purpose: Purpose) -> ServerDescription | None:
        """The description with which a session may open at once, or None if it needs a handshake."""
        settings, server = self._settings, self._context.sessionless_server
        # A session that callers share keeps only the cookies that its handshake is given.
        if server is None or not self.covers(key) or not settings.isolate_callers:
            return None
        if settings.has_own_credentials(key.caller.name):  # the server may offer this caller something else
            return None
        # A listener may cause no request, and with `forward_auth` only the server can judge its token.
        if purpose is Purpose.SUBSCRIBE and settings.forward_auth:
            return None
        if trio.current_time() >= self._asked_at + _BORROW_FOR:
            self._asked_at = trio.current_time()
            return None
        return structs.replace(server, extra={})  # its instructions may have been for one caller

    def add(self, session: UpstreamSession, is_borrowed: bool) -> None:
        if not is_borrowed:
            self._context.sessionless_server, self._asked_at = session.description, trio.current_time()
        self._make_room()
        self._sessions[session] = None
        # Until the server has served it, it goes first, so that made-up tokens push no real caller out.
        self._sessions.move_to_end(session, last=False)

    def note_use(self, session: UpstreamSession) -> None:
        if session.has_served and session in self._sessions:
            self._sessions.move_to_end(session)

    def remove(self, session: UpstreamSession) -> None:
        if session in self._sessions:
            del self._sessions[session]
            if not self._sessions:
                self._context.sessionless_server = None  # nothing would show that the server had changed

    def _make_room(self) -> None:
        for _ in range(_LOOKS):
            if len(self._sessions) < SESSIONLESS_CALLERS:
                return
            session = next(iter(self._sessions))
            if session.leases.live or session.subscriptions.in_use:
                self._sessions.move_to_end(session)
            else:
                del self._sessions[session]
                session.close("The session was closed.", "reclaimed")
