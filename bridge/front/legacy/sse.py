"""The HTTP+SSE transport of 2024-11-05. A client session lasts as long as its GET."""

from collections.abc import Callable
from urllib.parse import parse_qs, quote

import trio

from bridge.core.interface import Caller, Feature
from bridge.front.context import FrontContext
from bridge.front.legacy.channel import ChannelSession
from bridge.http.exchange import Exchange, HttpError
from bridge.protocol import framing
from bridge.protocol.jsonrpc import Body


class SseEndpoint:
    """Opens a channel for each GET, and feeds it the POSTs that name its `sessionId`."""

    def __init__(self, context: FrontContext, count_use: Callable[[Feature], None]) -> None:
        self._context = context
        self._count_use = count_use
        self._channels: dict[str, ChannelSession] = {}
        self._streams: dict[Exchange, str] = {}  # the id that each GET was given

    @property
    def channels(self) -> list[ChannelSession]:
        return list(self._channels.values())

    def sweep(self) -> None:
        for channel in self._channels.values():
            if channel.session:
                self._context.note_presence(channel.session.client)

    def end_idle_streams(self) -> None:
        for channel in self._channels.values():
            if channel.session and not channel.session.working:
                channel.stream.close()

    def stop(self) -> None:
        for channel in self._channels.values():
            self._context.nursery.start_soon(_close, channel)

    def find(self, exchange: Exchange) -> tuple[str, ChannelSession] | None:
        """The client session that a GET has opened or a POST names, and its id."""
        id = self._streams.get(exchange) or (session_id(exchange) if exchange.query else None)
        return (id, self._channels[id]) if id in self._channels else None

    def channel_of(self, exchange: Exchange, caller: Caller) -> ChannelSession:
        """The client session that a POST names. Raises `HttpError`."""
        channel = self._channels.get(session_id(exchange) or "")
        if channel is None or channel.caller != caller:
            raise HttpError(404, "This session has ended, or never existed.")
        return channel

    async def post(self, exchange: Exchange, caller: Caller, body: Body) -> None:
        try:
            await self.channel_of(exchange, caller).put(body, exchange.reservation)
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            raise HttpError(404, "This session has ended.") from None
        await exchange.finish(202)

    async def stream(self, exchange: Exchange, caller: Caller) -> None:
        if not exchange.accepts_stream:
            raise HttpError(406, "A GET needs Accept: text/event-stream.")
        if refusal := self._context.refusal:
            raise HttpError(503, refusal)
        self._count_use("HTTP+SSE")
        self._streams[exchange] = id = self._context.new_id()
        self._channels[id] = channel = ChannelSession(self._context, caller)
        stream = channel.stream
        reader = stream.attach()
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(channel.run)
                endpoint = f"{exchange.public_path}{quote(exchange.path)}?sessionId={id}".encode()
                await exchange.stream(framing.event(endpoint, name=b"endpoint"))
                await stream.deliver(reader, lambda _, lines: exchange.write(lines), 0)
                nursery.cancel_scope.cancel()
        finally:
            del self._channels[id], self._streams[exchange]
            stream.detach(reader)
            channel.end()
        await exchange.stream(b"", more=False)


def session_id(exchange: Exchange) -> str | None:
    return parse_qs(exchange.query.decode("latin-1")).get("sessionId", [None])[0]


async def _close(channel: ChannelSession) -> None:
    if channel.session:
        channel.session.give_up_asking()
        await channel.session.finish_requests(1)
    channel.stream.close()
