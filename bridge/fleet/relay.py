"""Passing another replica's response on to the client, without ever holding much of it.

A small response or event is passed on whole, so that an error can take its place if the owner fails. A large
one is passed on piece by piece, and the next piece is read only when the client has taken the last. It takes
no room under the memory bound: two full replicas that each waited for room to read the other would deadlock.
"""

from collections.abc import Awaitable, Callable

from bridge.core.limits import SMALL_MESSAGE_BYTES
from bridge.front.legacy.streamable_http import SESSION_HEADER
from bridge.http.exchange import Exchange, Send
from bridge.protocol.jsonrpc import HttpResponse

Read = Callable[[], Awaitable[bytes]]  # gives the next piece of a body, or nothing at its end


class Relay:
    """The way back to one request's client. It knows how much of a response has gone out."""

    def __init__(self, exchange: Exchange, send: Send) -> None:
        self.exchange = exchange
        self.is_mid_body = False  # a plain response has begun, so nothing can take its place
        self._is_mid_event = False
        self._send = send

    async def pass_body(self, response: HttpResponse, length: bytes | None, read: Read) -> None:
        """Send a large plain response. It holds the start of its body, and `read` gives the rest."""
        headers = [*self.exchange.extra_headers, *response.headers]
        if length:
            headers.append((b"content-length", length))
        self.is_mid_body = True
        await self._send({"type": "http.response.start", "status": response.status, "headers": headers})
        piece = response.body
        while piece:
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
            piece = await read()
        await self._send({"type": "http.response.body", "body": b""})

    async def pass_events(self, headers: dict[bytes, bytes], read: Read) -> None:
        exchange, pending = self.exchange, b""
        if SESSION_HEADER in headers:
            exchange.extra_headers.append((SESSION_HEADER, headers[SESSION_HEADER]))
        while piece := await read():
            events, end, pending = (pending + piece).rpartition(b"\n\n")
            if end:
                self._is_mid_event = False
                await exchange.stream(events, end)
            if len(pending) > SMALL_MESSAGE_BYTES:
                self._is_mid_event = True
                await exchange.stream(pending[:-1])
                pending = pending[-1:]  # which may be half of the event's end
        await exchange.stream(b"", more=False)

    async def void_partial_event(self) -> None:
        """Let another event follow one that was cut short. Clients ignore an event of an unknown type."""
        if self._is_mid_event:
            await self.exchange.stream(b"\nevent: incomplete\n\n")
