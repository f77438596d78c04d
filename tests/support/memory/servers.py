"""What answers an exchange in memory: an ASGI application, or a puppet."""

from http.client import HTTPMessage
from urllib.parse import unquote

import trio

from tests.support.memory.runtime import TrioRuntime
from tests.support.puppet.over_http import HttpEndpoint, HttpRequest

_CHUNK = 2**16


async def serve_asgi(app, exchange):
    """Run the application for one request. As on a socket, it is cancelled if its client goes away."""
    head, body = exchange.head, exchange.body
    path, _, query = head.target.partition(b"?")
    chunks = [body[start : start + _CHUNK] for start in range(0, len(body) or 1, _CHUNK)]
    scope = {
        "type": "http",
        "asgi": {"version": "3.0", "spec_version": "2.1"},
        "http_version": "1.1",
        "method": head.method.decode(),
        "scheme": "http",
        "path": unquote(path.decode()),
        "raw_path": path,
        "query_string": query,
        "root_path": "",
        "headers": list(head.headers),
        "client": ("127.0.0.1", 50_000),
        "server": None,
        "extensions": {},
    }

    async def receive():
        await exchange.changed.until(lambda: chunks or exchange.is_complete)
        if not chunks:
            return {"type": "http.disconnect"}
        return {"type": "http.request", "body": chunks.pop(0), "more_body": bool(chunks)}

    async def send(event):
        if event["type"] == "http.response.start":
            exchange.begin(event["status"], list(event["headers"]))
            return
        exchange.write(event.get("body", b""))
        if event.get("more_body"):
            await exchange.until_writable()
        else:
            exchange.end()

    async def watch():
        await exchange.changed.until(lambda: exchange.is_abandoned and not exchange.is_complete)
        nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(watch)
        await app(scope, receive, send)
        nursery.cancel_scope.cancel()


class MemoryRequest(HttpRequest):
    def __init__(self, exchange):
        self._exchange, head = exchange, exchange.head
        self.command, self.path, self.body = (
            head.method.decode(),
            head.target.decode(),
            exchange.body.decode(),
        )
        self.headers = HTTPMessage()
        for name, value in head.headers:
            self.headers[name.decode()] = value.decode("latin-1")

    def begin(self, status, headers):
        self._exchange.begin(status, list(headers.items()))

    def write(self, text):
        if self._exchange.is_abandoned:
            raise BrokenPipeError
        self._exchange.write(text.encode())

    async def disconnected(self):
        await self._exchange.changed.until(lambda: self._exchange.is_abandoned)


class MemoryHttpPuppet(HttpEndpoint):
    """The counterpart of `HttpPuppet`, on a port of the machine's network."""

    def __init__(self, machine, home, options, port=0):
        self._port = machine.network.listen(number=port)
        super().__init__(TrioRuntime(machine.nursery), home, options, self._port.number)
        self.runtime.spawn(self._port.serve, self._handle)

    async def _handle(self, exchange):
        await self.serve(MemoryRequest(exchange))
        if exchange.response:
            exchange.end()

    def close(self):
        self._port.close()
        self.end_streams()
