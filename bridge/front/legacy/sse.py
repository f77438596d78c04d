"""The HTTP+SSE transport of 2024-11-05. A session lasts as long as its GET."""

from collections.abc import Callable
from urllib.parse import parse_qs, quote

import trio

from bridge.core.interface import Caller, Feature
from bridge.front.context import Host
from bridge.front.legacy.channel import Conversation
from bridge.front.whereabouts import Whereabouts
from bridge.http.exchange import Exchange, HttpError
from bridge.protocol import framing


class SseEndpoint:
    def __init__(self, host: Host, count_use: Callable[[Feature], None]) -> None:
        self._host = host
        self._count_use = count_use
        self._conversations: dict[str, Conversation] = {}

    def sweep(self) -> None:
        for conversation in self._conversations.values():
            if conversation.session:
                self._host.note_presence(conversation.session.client)

    def end_idle_streams(self) -> None:
        for conversation in self._conversations.values():
            if conversation.session and not conversation.session.working:
                conversation.stream.close()

    def stop(self) -> None:
        for conversation in self._conversations.values():
            self._host.nursery.start_soon(_close, conversation)

    async def whereabouts(self, exchange: Exchange) -> Whereabouts:
        if exchange.method != "POST":
            return Whereabouts(endless=True)
        await exchange.read_message(self._host.settings)
        return Whereabouts(self._host.owner_of(_session_id(exchange)), only_there=True, follows_up=True)

    async def serve(self, exchange: Exchange, caller: Caller) -> None:
        id = _session_id(exchange)
        if exchange.method == "GET":
            await self._stream(exchange, caller)
        elif exchange.method == "POST" and id is not None:
            conversation = self._conversations.get(id)
            if conversation is None or conversation.caller != caller:
                raise HttpError(404, "This session has ended, or never existed.")
            body = await exchange.read_message(self._host.settings)
            try:
                await conversation.put(body, exchange.reservation)
            except (trio.BrokenResourceError, trio.ClosedResourceError):
                raise HttpError(404, "This session has ended.") from None
            await exchange.finish(202)
        else:
            # A client that tries Streamable HTTP first takes this as its sign to fall back.
            raise HttpError(405, "This is the HTTP+SSE endpoint. Open it with GET.", [(b"allow", b"GET")])

    async def _stream(self, exchange: Exchange, caller: Caller) -> None:
        if not exchange.accepts_stream:
            raise HttpError(406, "A GET needs Accept: text/event-stream.")
        if refusal := self._host.refusal:
            raise HttpError(503, refusal)
        self._count_use("HTTP+SSE")
        id = self._host.new_id()
        self._conversations[id] = conversation = Conversation(self._host, caller)
        stream = conversation.stream
        reader = stream.attach()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(conversation.run)
                endpoint = b"%s?sessionId=%s" % (quote(exchange.path).encode(), id.encode())
                await exchange.stream(framing.event(endpoint, name=b"endpoint"))
                await stream.deliver(reader, lambda _, lines: exchange.write(lines), 0)
                nursery.cancel_scope.cancel()
        finally:
            del self._conversations[id]
            stream.detach(reader)
            conversation.end()
        await exchange.stream(b"", more=False)


def _session_id(exchange: Exchange) -> str | None:
    return parse_qs(exchange.query.decode("latin-1")).get("sessionId", [None])[0]


async def _close(conversation: Conversation) -> None:
    if conversation.session:
        conversation.session.give_up_asking()
        await conversation.session.finish_requests(1)
    conversation.stream.close()
