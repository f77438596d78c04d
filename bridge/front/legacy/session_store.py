"""The legacy sessions of one server over Streamable HTTP. An idle one is only its token."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import trio

from bridge.core import limits
from bridge.core.interface import Caller
from bridge.front.context import FrontContext
from bridge.front.legacy.event_stream import EventStream
from bridge.front.legacy.session import ClientSession, InitializeParams
from bridge.front.legacy.session_ids import SessionId, SessionIdSealer
from bridge.http.exchange import HttpError
from bridge.protocol.jsonrpc import Reply, Request

SESSION_GONE = "This session has ended, or never existed. Send initialize for a new one."
_WATCH_AFTER_GET = 60  # seconds of changes collected for a client that may reconnect


class SessionEntry:
    """A session's soft state."""

    def __init__(self, claims: SessionId, session: ClientSession) -> None:
        self.claims = claims
        self.session = session
        self.streams: dict[str, EventStream] = {}  # unfinished ones that can be resumed
        self.users = 0
        self.last_used = trio.current_time()

    @property
    def busy(self) -> bool:
        return bool(self.users) or self.session.working

    @property
    def worth_keeping(self) -> bool:
        session = self.session
        upstream = session.has_upstream or session.has_cancelled
        return (
            self.busy
            or upstream
            or bool(session.tasks.ids)
            or session.subscription.running
            or session.log_level is not None
        )


def new_standalone() -> EventStream:
    return EventStream("g" + secrets.token_urlsafe(6))


class ClientSessionStore:
    def __init__(self, context: FrontContext, ids: SessionIdSealer) -> None:
        self._context = context
        self._ids = ids
        self._entries: dict[bytes, SessionEntry] = {}  # least recently used first
        self._stopping = False

    async def initialize(self, request: Request, caller: Caller) -> tuple[Reply, str]:
        """The result, and the session's id. Raises `ProtocolError`."""
        initialize_params, nonce = InitializeParams.of(request), secrets.token_bytes(12)
        session = ClientSession(self._context, caller, initialize_params, nonce, new_standalone())
        try:
            reply, server = await session.initialize()
        except BaseException:
            session.end()
            raise
        agreed = InitializeParams(
            session.client.revision.name, initialize_params.capabilities, initialize_params.info
        )
        claims, token = self._ids.issue(nonce, caller, agreed, server.stateful)
        if session.has_upstream:
            self._add(claims, session)
        return reply, token

    def verify(self, token: str, caller: Caller) -> SessionId:
        """What a session id says. Raises `HttpError` unless it was issued to this caller for this server."""
        if (claims := self._ids.verify(token, caller)) is None:
            raise HttpError(404, f"{SESSION_GONE} Its id {self._context.sealer.why_unopened(token)}")
        return claims

    def find(self, claims: SessionId) -> SessionEntry | None:
        return self._entries.get(claims.nonce)

    @contextmanager
    def use(self, claims: SessionId, caller: Caller, to_finish: bool = False) -> Iterator[SessionEntry]:
        """`to_finish` is for what starts nothing, and so is still taken when a session's state is gone."""
        entry = self.find(claims)
        if entry:
            self._entries[entry.claims.nonce] = self._entries.pop(entry.claims.nonce)
        elif not self._ids.has_ended(claims):
            entry = self._add(
                claims,
                ClientSession(
                    self._context, caller, claims.initialize_params, claims.nonce, new_standalone()
                ),
            )
            entry.session.advance("hear")
        if entry is None or (entry.session.ended and not to_finish):
            raise HttpError(404, SESSION_GONE)
        self._context.note_presence(entry.session.client)
        entry.users += 1
        try:
            yield entry
        finally:
            entry.users -= 1
            entry.last_used = trio.current_time()
            if not entry.worth_keeping:
                self._entries.pop(entry.claims.nonce, None)

    def _add(self, claims: SessionId, session: ClientSession) -> SessionEntry:
        if len(self._entries) >= limits.LIVE_CLIENT_SESSIONS:
            spare = next((entry for entry in self._entries.values() if not entry.busy), None)
            if spare is None:
                raise HttpError(
                    503,
                    self._context.settings.error("busy", "Too many sessions are active.", may_have_run=False),
                )
            self._drop(spare)
        self._entries[claims.nonce] = entry = SessionEntry(claims, session)
        session.on_state_lost = partial(self._lose, entry)
        return entry

    def delete(self, entry: SessionEntry) -> None:
        self._ids.end(entry.claims)
        self._drop(entry)

    def _lose(self, entry: SessionEntry) -> None:
        """A sticky session's state is gone, which its client must learn. Its calls end by themselves."""
        if not (self._stopping and entry.claims.stateful):  # such an id ends with this process anyway
            self._ids.end(entry.claims)

    def _drop(self, entry: SessionEntry) -> None:
        self._entries.pop(entry.claims.nonce, None)
        entry.session.end()

    def sweep(self) -> None:
        now = trio.current_time()
        for entry in self._entries.values():
            if entry.users:
                self._context.note_presence(entry.session.client)
        for entry in [entry for entry in self._entries.values() if not entry.busy]:
            if now > entry.last_used + _WATCH_AFTER_GET and not entry.session.subscription.uris:
                entry.session.subscription.stop()
            if (
                now > max(entry.last_used + entry.session.idle_timeout, entry.session.kept_until)
                or not entry.worth_keeping
            ):
                self._drop(entry)

    def end_idle_streams(self) -> None:
        """A session with a call running may need its GET stream for a question."""
        for entry in self._entries.values():
            if not entry.session.working:
                entry.session.standalone.close()

    def stop(self) -> None:
        self._stopping = True
        for entry in self._entries.values():
            entry.session.give_up_asking()
            entry.session.standalone.close()
