"""Ports and HTTP exchanges in memory. Every request of a test, or of a bridge, comes here."""

import itertools
import math
import socket

import h11
import httpx2
import trio
import trio.testing

from tests.support.memory.runtime import TrioCondition

_BUFFER = 2**18  # bytes of a response that may lie unread before its server must wait


class MemoryExchange(httpx2.AsyncByteStream):
    """One request and its response. The client reads it as the response's stream."""

    def __init__(self, head, body):
        self.head, self.body = head, body
        self.response = None
        self.is_complete = self.is_broken = self.is_abandoned = False
        self.changed = TrioCondition()
        self._unread = bytearray()

    # The server's side

    def begin(self, status, headers):
        head = h11.Response(status_code=status, headers=headers)  # h11 refuses what HTTP cannot carry
        self.response = httpx2.Response(status, headers=list(head.headers), stream=self)
        self.changed.notify()

    def write(self, data):
        if self.head.method != b"HEAD":
            self._unread += data
            self.changed.notify()

    async def until_writable(self):
        await self.changed.until(lambda: len(self._unread) < _BUFFER)

    def end(self):
        self.is_complete = True
        self.changed.notify()

    def break_off(self):
        self.is_broken = not self.is_complete
        self.changed.notify()

    # The client's side

    async def until_response(self):
        try:
            await self.changed.until(lambda: self.response or self.is_broken)
        except trio.Cancelled:
            await self.aclose()
            raise
        if not self.response:
            raise httpx2.RemoteProtocolError("Server disconnected without sending a response.")
        return self.response

    def __aiter__(self):
        return self

    async def __anext__(self):
        await self.changed.until(lambda: self._unread or self.is_complete or self.is_broken)
        if data := bytes(self._unread):
            self._unread.clear()
            self.changed.notify()
            return data
        if self.is_broken:
            raise httpx2.RemoteProtocolError("The connection closed before the response was complete.")
        raise StopAsyncIteration

    @property
    def is_read(self):
        return self.is_complete and not self._unread

    def abandon(self):
        self.is_abandoned = True
        self.changed.notify()

    async def aclose(self):
        self.abandon()


class Port:
    """A listening socket. Requests wait in its backlog until `serve` runs."""

    family = socket.AF_INET

    def __init__(self, host, number):
        self.host, self.number, self.is_open = host, number, True
        self._backlog, self._accepted = trio.open_memory_channel(math.inf)
        self._serving, self._changed = set(), TrioCondition()

    def getsockname(self):
        return self.host, self.number

    def accept(self, exchange):
        self._serving.add(exchange)
        self._backlog.send_nowait(exchange)

    async def serve(self, handle):
        """Run `handle(exchange)` for each request, until the port is closed and all have been served."""

        async def serve_one(exchange):
            try:
                await handle(exchange)
            finally:
                exchange.break_off()
                self._serving.remove(exchange)
                self._changed.notify()

        async with trio.open_nursery() as nursery:
            async for exchange in self._accepted:
                nursery.start_soon(serve_one, exchange)

    def close(self):
        """Refuse new requests. Those that have been accepted go on."""
        self.is_open = False
        self._backlog.close()

    def reset(self):
        """Close the port and every connection to it, as the end of its process does."""
        self.close()
        for exchange in self._serving:
            exchange.break_off()

    async def until_idle(self):
        await self._changed.until(lambda: not self._serving)


class Network:
    def __init__(self):
        self._ports, self._numbers = {}, itertools.count(40_000)
        self.names = {}  # host names and their made-up addresses. Each of them reaches every port

    def listen(self, host="127.0.0.1", number=0):
        number = number or next(self._numbers)
        assert not self._find("127.0.0.1", number), f"port {number} is in use"
        self._ports[number] = Port(host, number)
        return self._ports[number]

    def _find(self, host, number):
        port = self._ports.get(number)
        return (
            port if port and port.is_open and host in ("127.0.0.1", "localhost", "::1", *self.names) else None
        )

    async def look_up(self, host, port, flags=0):
        """Stands in for `trio.socket.getaddrinfo`, and asks no name server."""
        await trio.lowlevel.checkpoint()
        return socket.getaddrinfo(self.names.get(host, host), port, flags=flags | socket.AI_NUMERICHOST)

    async def request(self, request):
        """Stands in for `httpx2.AsyncHTTPTransport.handle_async_request`."""
        body = await request.aread()
        try:
            head = h11.Request(
                method=request.method, target=request.url.raw_path, headers=request.headers.raw
            )
        except h11.LocalProtocolError as cause:
            raise httpx2.LocalProtocolError(str(cause)) from None
        await trio.lowlevel.checkpoint()
        if not (port := self._find(request.url.host, request.url.port)):
            raise httpx2.ConnectError("All connection attempts failed")
        port.accept(exchange := MemoryExchange(head, body))
        return await exchange.until_response()

    async def connect(self, host, number):
        """Stands in for `trio.open_tcp_stream`."""
        await trio.lowlevel.checkpoint()
        if not (port := self._find(host, number)):
            raise OSError(f"all attempts to connect to {host}:{number} failed")
        return _Connection(port)


class _Connection(trio.abc.Stream):
    """A client's end of a connection to a port. It turns bytes into exchanges, and responses into bytes."""

    def __init__(self, port):
        self.socket = self
        self._port, self._parser = port, h11.Connection(h11.SERVER)
        self._head, self._body, self._exchange = None, bytearray(), None

    async def send_all(self, data):
        await trio.lowlevel.checkpoint()
        if not self._port.is_open:
            raise trio.BrokenResourceError
        if self._parser.our_state is h11.DONE:
            self._parser.start_next_cycle()
        self._parser.receive_data(data)
        while (event := self._parser.next_event()) is not h11.NEED_DATA:
            if isinstance(event, h11.Request):
                self._head = event
            elif isinstance(event, h11.Data):
                self._body += event.data
            else:
                self._exchange, self._body = MemoryExchange(self._head, bytes(self._body)), bytearray()
                self._port.accept(self._exchange)

    async def receive_some(self, max_bytes=None):
        send, exchange = self._parser.send, self._exchange
        try:
            if exchange is None:
                return b""
            if self._parser.our_state is h11.SEND_RESPONSE:
                response = await exchange.until_response()
                data = send(h11.Response(status_code=response.status_code, headers=response.headers.raw))
            else:
                data = send(h11.Data(piece)) if (piece := await anext(exchange, b"")) else b""
            if exchange.is_read:
                data += send(h11.EndOfMessage())
                self._exchange = None
        except (httpx2.RemoteProtocolError, h11.LocalProtocolError):  # the server has stopped short
            return b""
        return data

    async def wait_send_all_might_not_block(self):
        await trio.lowlevel.checkpoint()

    async def aclose(self):
        self.close()

    # As a socket

    def is_readable(self):
        return not self._port.is_open or self._exchange is not None

    def setsockopt(self, *_):
        pass

    def close(self):
        if self._exchange:
            self._exchange.abandon()
