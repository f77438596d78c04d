"""A client session that lasts as long as its channel: stdio, or HTTP+SSE."""

import secrets
from contextlib import suppress
from functools import partial

import trio

from bridge.core.interface import Caller
from bridge.core.memory import Reservation
from bridge.front.context import FrontContext
from bridge.front.legacy.event_stream import EventStream
from bridge.front.legacy.session import ClientSession
from bridge.front.legacy.session_ids import InitializeParams
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Body, ProtocolError, Request, Response


class ChannelSession:
    """Takes a channel's messages in order, and makes a `ClientSession` when `initialize` comes."""

    def __init__(self, context: FrontContext, caller: Caller) -> None:
        self.caller = caller
        self._account = context.account(caller)
        self.stream = EventStream(self._account)
        self.session: ClientSession | None = None
        self._context = context
        # Whatever follows `initialize` waits here for it, however slowly the server starts.
        self.inbox, self._received = trio.open_memory_channel[tuple[Body, Reservation | None]](16)

    async def put(self, body: Body, reservation: Reservation | None = None) -> None:
        """Queue what the client sent, and hold its reservation, if it has one, until it is served."""
        try:
            await self.inbox.send((body, reservation and reservation.hold()))
        except BaseException:
            if reservation:
                reservation.release()
            raise

    async def run(self) -> None:
        """Return when `inbox` has been closed and emptied."""
        with self._received:
            try:
                async for body, reservation in self._received:
                    try:
                        await self._dispatch(body, reservation)
                    except ProtocolError as cause:
                        self.stream.put(Response(body.id if isinstance(body, Request) else None, cause.reply))
                    finally:
                        if reservation:
                            reservation.release()
                    del body  # or it would stay in memory until the next message
            finally:
                self._release_unread()

    def _release_unread(self) -> None:
        with suppress(trio.WouldBlock, trio.EndOfChannel):
            while True:
                if reservation := self._received.receive_nowait()[1]:
                    reservation.release()

    def end(self) -> None:
        if self.session:
            self.session.end()

    async def _dispatch(self, body: Body, reservation: Reservation | None) -> None:
        if isinstance(body, Request) and body.method == "initialize" and self.session is None:
            await self._initialize(body)
        elif self.session is None:
            if isinstance(body, Request) and body.method == "ping":
                self.stream.put(Response(body.id, jsonrpc.result()))
            elif isinstance(body, Request | list):
                raise ProtocolError(jsonrpc.INVALID_REQUEST, "Send initialize first.")
        elif isinstance(body, list):
            messages, refusals = jsonrpc.unbatch(body, self.session.client.revision)
            batch = EventStream(
                self._account, owed=len(refusals) + sum(isinstance(each, Request) for each in messages)
            )
            batch.takes_messages = False
            batch.on_finished = partial(self._send_batch, batch)
            for refusal in refusals:
                batch.put(refusal)
            for message in messages:
                self.session.receive(message, batch, reservation)
        else:
            self.session.receive(body, self.stream, reservation)

    def _send_batch(self, batch: EventStream) -> None:
        batch.on_finished = None  # which refers to the batch, and so would keep it in memory
        self.stream.add(b"[%s]" % b",".join(batch.lines), droppable=False)

    async def _initialize(self, request: Request) -> None:
        params = InitializeParams.of(request)
        session = ClientSession(
            self._context, self.caller, params, secrets.token_bytes(12), EventStream(self._account)
        )
        try:
            reply, _ = await session.initialize()
        except BaseException:
            session.end()
            raise
        self.session, session.standalone = session, self.stream
        with trio.move_on_after(2):
            await session.subscription.renew(session.client)
        self.stream.put(Response(request.id, reply))
