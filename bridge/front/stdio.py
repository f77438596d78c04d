"""Serves one client of either era on a pair of pipes."""

from contextlib import suppress

import trio
from msgspec import Struct, field

from bridge.core.interface import ANONYMOUS
from bridge.front.context import FrontContext
from bridge.front.legacy.channel import ChannelSession
from bridge.front.modern.handler import ModernFront
from bridge.protocol import jsonrpc
from bridge.protocol.envelope import is_modern
from bridge.protocol.framing import LineReader, Oversized
from bridge.protocol.jsonrpc import Id, Notification, ProtocolError, Request, Response
from bridge.protocol.raw_json import fields

_LAST_REQUESTS = 5  # seconds that running requests have to finish after the input ends
_READ_BYTES = 2**16


class _ModernRequest(Struct):
    """A modern request that has not been answered yet."""

    request: Request
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    ended: trio.Event = field(default_factory=trio.Event)
    answered: bool = False


class StdioFront:
    """Reads a client's lines, hands each to the front for its era, and writes what comes back."""

    _nursery: trio.Nursery

    def __init__(self, context: FrontContext, modern: ModernFront) -> None:
        self._settings = context.settings
        self._modern = modern
        self._legacy = ChannelSession(context, ANONYMOUS)
        self._stream = self._legacy.stream
        self._running: dict[Id, _ModernRequest] = {}
        self._reading = trio.CancelScope()

    def stop(self) -> None:
        self._reading.cancel()

    async def run(self, stdin: trio.abc.ReceiveStream, stdout: trio.abc.SendStream) -> None:
        """Return when the client has gone, or after `stop`."""
        async with trio.open_nursery() as outer:
            outer.start_soon(self._write, stdout, outer.cancel_scope)
            async with trio.open_nursery() as self._nursery:
                self._nursery.start_soon(self._serve_legacy)
                with self._reading, self._legacy.inbox:
                    await self._read(stdin)
                self._modern.end_streams()
                self._nursery.cancel_scope.relative_deadline = _LAST_REQUESTS
            self._stream.close()
            outer.cancel_scope.relative_deadline = 2

    async def _serve_legacy(self) -> None:
        await self._legacy.run()
        if session := self._legacy.session:
            session.give_up_asking()
            await session.finish_requests(_LAST_REQUESTS)

    async def _write(self, stdout: trio.abc.SendStream, everything: trio.CancelScope) -> None:
        async def write(_: int, lines: list[bytes]) -> None:
            if lines:
                await stdout.send_all(b"\n".join([*lines, b""]))

        with suppress(trio.BrokenResourceError):
            await self._stream.deliver(self._stream.attach(), write, 0)
        everything.cancel()

    async def write(self, lines: list[bytes]) -> None:
        """Send a modern request's notifications."""
        await self._stream.wait_for_room()
        for line in lines:
            self._stream.add(line, droppable=False)

    async def _read(self, stdin: trio.abc.ReceiveStream) -> None:
        lines, ended = LineReader(self._settings.max_message_bytes), False
        while not ended:
            chunk = bytes(await stdin.receive_some(_READ_BYTES))
            ended = not chunk
            for line in lines.feed(chunk or b"\n"):
                if isinstance(line, Oversized):
                    await self._refuse(line)
                elif line.strip():
                    try:
                        await self._dispatch(line)
                    except ProtocolError as cause:
                        self._stream.put(Response(cause.id, cause.reply))

    async def _refuse(self, line: Oversized) -> None:
        refusal = self._settings.request_too_large().reply
        match jsonrpc.identify(line.head, line.tail):
            case ("response", id):  # fail the question that it answers, which would otherwise wait
                await self._legacy.put(Response(id, refusal))
            case found:
                self._stream.put(Response(found[1] if found else None, refusal))

    async def _dispatch(self, line: bytes) -> None:
        body = jsonrpc.from_client(line)
        if (
            isinstance(body, Notification)
            and (id := jsonrpc.cancelled_among(self._running, body)) is not None
        ):
            self._running[id].scope.cancel()
        elif isinstance(body, Request) and is_modern(body):
            self._running[body.id] = running = _ModernRequest(body)
            self._nursery.start_soon(self._answer, running)
        elif isinstance(body, Notification) and is_modern(body):
            self._nursery.start_soon(self._accept, body)
        else:
            if isinstance(body, Request) and body.method == "initialize":
                await self._interrupt_discovery()
            await self._legacy.put(body)

    async def _interrupt_discovery(self) -> None:
        """End each pending `server/discover`, since its client has given up on it and chosen the legacy era.

        Otherwise it would keep the server that is starting, and `initialize` would have to start another.
        """
        text = "The client sent initialize before server/discover was answered."
        for running in [each for each in self._running.values() if each.request.method == "server/discover"]:
            cancelled_by_client = running.scope.cancel_called  # which then expects no response
            running.scope.cancel()
            await running.ended.wait()
            if not (running.answered or cancelled_by_client):
                refusal = self._settings.error("interrupted", text, may_have_run=False)
                self._stream.put(Response(running.request.id, refusal.reply))

    async def _accept(self, notification: Notification) -> None:
        with suppress(ProtocolError):
            await self._modern.accept(notification, ANONYMOUS)

    async def _answer(self, running: _ModernRequest) -> None:
        request = running.request
        with running.scope:
            response = await self._modern.serve(request, ANONYMOUS, None, self)
            self._stream.put(Response(request.id, response.reply))
            running.answered = True
            if request.method == "subscriptions/listen" and not response.reply.failed:
                # How a server on stdio says that it has ended a subscription (patterns/cancellation).
                self._stream.put(Notification("notifications/cancelled", fields(requestId=request.id)))
        if self._running.get(request.id) is running:
            del self._running[request.id]
        running.ended.set()
