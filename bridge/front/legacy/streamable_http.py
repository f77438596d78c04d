"""Streamable HTTP for legacy clients (2025-11-25, basic/transports)."""

import base64
import itertools
import re
import secrets
from functools import partial

import trio

from bridge.core.interface import Caller
from bridge.core.memory import Kept
from bridge.front.context import FrontContext
from bridge.front.legacy.event_stream import EventStream
from bridge.front.legacy.session_ids import SessionId, SessionIdSealer
from bridge.front.legacy.session_store import ClientSessionStore, SessionEntry
from bridge.http.exchange import Exchange, HttpError
from bridge.protocol import framing, jsonrpc
from bridge.protocol.jsonrpc import Body, Message, Notification, ProtocolError, Request, Response
from bridge.protocol.raw_json import encode, value_of
from bridge.protocol.revisions import LEGACY, LEGACY_TASK_REQUESTS

SESSION_HEADER = b"mcp-session-id"
_RESUMABLE_FOR = 300  # seconds after a stream's last response
# An event id is its stream's name and its number. A request's stream has the request's id in its name,
# so that the request can still be answered when the stream is no longer known.
_EVENT_ID = re.compile(r"([gp][\w-]+(?:\.([\w-]+))?):([0-9]{1,18})", re.ASCII)


class StreamableHttp:
    """Serves the POST, GET and DELETE requests of one server's client sessions."""

    def __init__(self, context: FrontContext, ids: SessionIdSealer) -> None:
        self._context = context
        self.sessions = ClientSessionStore(context, ids)
        self._finished: Kept[EventStream] = Kept(context.memory)

    async def initialize(self, exchange: Exchange, request: Request, caller: Caller) -> None:
        self._admit(request)
        try:
            reply, token = await self.sessions.initialize(request, caller)
        except ProtocolError as cause:
            await exchange.respond(200, Response(request.id, cause.reply))
        else:
            exchange.extra_headers.append((SESSION_HEADER, token.encode()))
            await exchange.respond(200, Response(request.id, reply))

    def _admit(self, request: object = None) -> None:
        if refusal := self._context.refusal:
            refusal.id = request.id if isinstance(request, Request) else None
            raise HttpError(503, refusal)

    def session_of(self, exchange: Exchange, caller: Caller) -> SessionId:
        """Raises `HttpError` unless the request has the headers of a client session, and a genuine id."""
        if SESSION_HEADER not in exchange.headers:
            raise HttpError(400, "The Mcp-Session-Id header is missing. Send initialize to get one.")
        version = exchange.headers.get(b"mcp-protocol-version")
        if version is not None and version.decode("latin-1") not in LEGACY:
            raise HttpError(400, f"In a session, MCP-Protocol-Version must be one of {', '.join(LEGACY)}.")
        return self.sessions.verify(exchange.headers[SESSION_HEADER].decode("latin-1"), caller)

    def require_live(self, claims: SessionId, caller: Caller) -> None:
        """Raise `HttpError` if the client session has ended."""
        with self.sessions.use(claims, caller):
            pass

    def is_running_here(self, exchange: Exchange, claims: SessionId, body: Body | None) -> bool:
        """Whether a request cancels a call, or resumes a stream, that is in this process."""
        if (entry := self.sessions.find(claims)) is None:
            return False
        session = entry.session
        if isinstance(body, Notification) and session.is_running(value_of(body.params.get("requestId"))):
            return True
        return (resumed := _resumed(exchange)) is not None and resumed[1] in entry.streams

    def has_stream(self, exchange: Exchange, claims: SessionId) -> bool:
        """Whether a GET resumes a stream that is in this process, be it finished or not."""
        resumed = _resumed(exchange)
        is_kept = resumed and self._finished.get((claims.nonce, resumed[1]))
        return bool(is_kept) or self.is_running_here(exchange, claims, None)

    async def delete(self, exchange: Exchange, claims: SessionId, caller: Caller) -> None:
        with self.sessions.use(claims, caller) as entry:
            self.sessions.delete(entry)
        await exchange.finish(200)

    async def post(
        self,
        exchange: Exchange,
        claims: SessionId,
        caller: Caller,
        body: Body,
        messages: list[Message],
        refusals: list[Response],
    ) -> None:
        """Give a POST's messages to its client session, and respond with JSON or an event stream."""
        to_finish = isinstance(body, Response | Notification)
        with self.sessions.use(claims, caller, to_finish) as entry:
            owed = len(refusals) + sum(isinstance(message, Request) for message in messages)
            if starts_calls(messages):
                self._admit(body)
            stream = EventStream(self._context.account(caller), owed=owed)
            stream.takes_messages = exchange.accepts_stream
            for refusal in refusals:
                stream.put(refusal)
            for message in messages:
                entry.session.receive(message, stream, exchange.reservation)
            if not owed:
                await exchange.finish(202)
                return
            try:
                plain = await stream.decide_form()
            except BaseException:
                # A disconnect does not cancel the call. But the client has no event id, so it cannot resume
                # this stream, and the call's questions must go on another.
                stream.takes_messages = False
                raise
            if plain and stream.challenge and owed == 1:
                await exchange.relay(stream.challenge)
                return
            if plain and exchange.accepts_json:
                lines = stream.lines
                payload = b"[%s]" % b",".join(lines) if isinstance(body, list) else lines[0]
                await exchange.send_json(200, payload)
                return
            self._make_resumable(entry, stream, body)
            await self._deliver(exchange, entry, stream, None)

    def _make_resumable(self, entry: SessionEntry, stream: EventStream, body: Body) -> None:
        """Name a POST's stream, so that a GET can find it until a while after it finishes."""

        def move_to_finished() -> None:
            entry.streams.pop(stream.name, None)
            holder = self._context.account(entry.session.client.caller).holder
            key, until = (nonce, stream.name), trio.current_time() + _RESUMABLE_FOR
            self._finished.put(key, stream, holder, stream.size, until, is_copy=False)
            stream.on_finished = None

        nonce, stream.name = entry.claims.nonce, "p" + secrets.token_urlsafe(6)
        if isinstance(body, Request) and len(id := encode(body.id)) <= 128:
            stream.name += "." + base64.urlsafe_b64encode(id).rstrip(b"=").decode()
        entry.streams[stream.name], stream.on_finished = stream, move_to_finished
        if stream.finished:
            move_to_finished()

    async def get(self, exchange: Exchange, claims: SessionId, caller: Caller) -> None:
        """Resume the stream that `Last-Event-ID` names, or else deliver the standalone stream."""
        with self.sessions.use(claims, caller) as entry:
            if not exchange.accepts_stream:
                raise HttpError(406, "A GET needs Accept: text/event-stream.")
            session = entry.session
            named = _resumed(exchange)
            if named and resumes_request(exchange):
                stream = entry.streams.get(named[1]) or self._finished.get((session.nonce, named[1]))
                if stream is None:
                    await exchange.respond_in_stream(self._lost(named[2]))
                else:
                    await self._deliver(exchange, entry, stream, int(named[3]))
                return
            if not session.working or session.standalone.finished:
                self._admit()
            if not session.subscription.running:
                with trio.move_on_after(2):
                    await session.subscription.renew(session.client)
            after = int(named[3]) if named and named[1] == session.standalone.name else None
            await self._deliver(exchange, entry, session.standalone, after)

    def _lost(self, encoded_id: str | None) -> Response:
        """The error response for a request whose stream is gone. Its id comes from the event id."""
        text = "The request's stream is no longer kept, or the bridge has restarted."
        cause = self._context.settings.error("interrupted", text, may_have_run=True)
        try:
            id = value_of(base64.urlsafe_b64decode((encoded_id or "") + "=="))
        except ValueError:
            id = None
        if not jsonrpc.is_id(id):
            raise HttpError(400, cause)
        return Response(id, cause.reply)

    async def _deliver(
        self, exchange: Exchange, entry: SessionEntry, stream: EventStream, after: int | None
    ) -> None:
        reader, position = stream.attach(), stream.position(after)
        try:
            entry.session.send_waiting()
            # Earlier clients take an event with no data for a broken message.
            primes = entry.session.client.revision.priming_events
            opening = framing.event(b"", _event_id(stream, position)) if primes else framing.KEEP_ALIVE
            await exchange.stream(opening)
            await stream.deliver(reader, partial(_write, exchange, stream), position)
        finally:
            stream.detach(reader)
        self._finished.mark_as_copy((entry.claims.nonce, stream.name))
        await exchange.stream(b"", more=False)


def starts_calls(messages: list[Message]) -> bool:
    """Whether any message is new work, which a draining bridge refuses. Polling a task is not."""
    return any(isinstance(each, Request) and each.method not in LEGACY_TASK_REQUESTS for each in messages)


def resumes_request(exchange: Exchange) -> bool:
    """Whether a GET is for the rest of one request's stream, and not for the standalone stream."""
    return (resumed := _resumed(exchange)) is not None and resumed[1].startswith("p")


def _resumed(exchange: Exchange) -> re.Match[str] | None:
    """`Last-Event-ID`, matched as: the stream's name, the encoded request id, and the event's number."""
    return _EVENT_ID.fullmatch(exchange.headers.get(b"last-event-id", b"").decode("latin-1"))


def _event_id(stream: EventStream, number: int) -> bytes:
    return f"{stream.name}:{number}".encode()


async def _write(exchange: Exchange, stream: EventStream, first: int, lines: list[bytes]) -> None:
    events = (
        framing.event_parts(line, _event_id(stream, number)) for number, line in enumerate(lines, first)
    )
    await exchange.stream(*itertools.chain(*events) if lines else [framing.KEEP_ALIVE])
