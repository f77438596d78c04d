"""The legacy sessions of one server over Streamable HTTP. An idle one is only its token."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import trio

from bridge.core import limits
from bridge.core.interface import Caller
from bridge.front.context import Host
from bridge.front.legacy.event_stream import EventStream
from bridge.front.legacy.session import Greeting, LegacySession
from bridge.front.legacy.session_ids import SessionId, SessionIds
from bridge.http.exchange import HttpError
from bridge.protocol.jsonrpc import Reply, Request

SESSION_GONE = "This session has ended, or never existed. Send initialize for a new one."
_WATCH_AFTER_GET = 60  # seconds of changes collected for a client that may reconnect


class Held:
    """A session's soft state."""

    def __init__(self, claims: SessionId, session: LegacySession) -> None:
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
            or session.watch.running
            or session.log_level is not None
        )


def new_standalone() -> EventStream:
    return EventStream("g" + secrets.token_urlsafe(6))


class LegacySessions:
    def __init__(self, host: Host, ids: SessionIds) -> None:
        self._host = host
        self._ids = ids
        self._held: dict[bytes, Held] = {}  # least recently used first
        self._stopping = False

    async def initialize(self, request: Request, caller: Caller) -> tuple[Reply, str]:
        """The result, and the session's id. Raises `ProtocolError`."""
        greeting, nonce = Greeting.of(request), secrets.token_bytes(12)
        session = LegacySession(self._host, caller, greeting, nonce, new_standalone())
        try:
            reply, server = await session.initialize()
        except BaseException:
            session.end()
            raise
        agreed = Greeting(session.client.revision, greeting.capabilities, greeting.info)
        claims, token = self._ids.issue(nonce, caller, agreed, server.stateful)
        if session.has_upstream:
            self._hold(claims, session)
        return reply, token

    def find(self, token: bytes, caller: Caller) -> tuple[SessionId | None, Held | None]:
        claims = self._ids.verify(token.decode("latin-1"), caller)
        return claims, self._held.get(claims.nonce) if claims else None

    @contextmanager
    def use(self, token: bytes, caller: Caller, to_finish: bool = False) -> Iterator[Held]:
        """`to_finish` is for what starts nothing, and so is still taken when a session's state is gone."""
        claims, held = self.find(token, caller)
        if held:
            self._held[held.claims.nonce] = self._held.pop(held.claims.nonce)
        elif claims and not self._ids.has_ended(claims):
            held = self._hold(
                claims, LegacySession(self._host, caller, claims.greeting, claims.nonce, new_standalone())
            )
            held.session.ready = True
        if held is None or (held.session.ended and not to_finish):
            doubt = "" if claims else f" Its id {self._host.sealer.why_unopened(token.decode('latin-1'))}"
            raise HttpError(404, SESSION_GONE + doubt)
        self._host.note_presence(held.session.client)
        held.users += 1
        try:
            yield held
        finally:
            held.users -= 1
            held.last_used = trio.current_time()
            if not held.worth_keeping:
                self._held.pop(held.claims.nonce, None)

    def _hold(self, claims: SessionId, session: LegacySession) -> Held:
        if len(self._held) >= limits.LIVE_CLIENT_SESSIONS:
            spare = next((held for held in self._held.values() if not held.busy), None)
            if spare is None:
                raise HttpError(
                    503, self._host.settings.error("busy", "not_run", "Too many sessions are active.")
                )
            self._drop(spare)
        self._held[claims.nonce] = held = Held(claims, session)
        session.on_state_lost = partial(self._lose, held)
        return held

    def delete(self, held: Held) -> None:
        self._ids.end(held.claims)
        self._drop(held)

    def _lose(self, held: Held) -> None:
        """A sticky session's state is gone, which its client must learn. Its calls end by themselves."""
        if not (self._stopping and held.claims.stateful):  # such an id ends with this process anyway
            self._ids.end(held.claims)
        held.session.ended = True
        held.session.watch.stop()
        held.session.standalone.close()

    def _drop(self, held: Held) -> None:
        self._held.pop(held.claims.nonce, None)
        held.session.end()

    def sweep(self) -> None:
        now = trio.current_time()
        for held in self._held.values():
            if held.users:
                self._host.note_presence(held.session.client)
        for held in [held for held in self._held.values() if not held.busy]:
            if now > held.last_used + _WATCH_AFTER_GET and not held.session.watch.uris:
                held.session.watch.stop()
            if (
                now > max(held.last_used + held.session.idle_timeout, held.session.kept_until)
                or not held.worth_keeping
            ):
                self._drop(held)

    def end_idle_streams(self) -> None:
        """A session with a call running may need its GET stream for a question."""
        for held in self._held.values():
            if not held.session.working:
                held.session.standalone.close()

    def stop(self) -> None:
        self._stopping = True
        for held in self._held.values():
            held.session.give_up_asking()
            held.session.standalone.close()
