"""Which part serves a request. MCP routes are bare ASGI, which takes half the time of a Quart route."""

from collections.abc import Callable, Mapping
from typing import Any

import trio

from bridge.core.interface import ANONYMOUS
from bridge.daemon.guard import Guard
from bridge.daemon.server import Server
from bridge.front.exchange import Exchange, HttpError, Receive, Scope, Send


class Routes:
    def __init__(self, servers: Mapping[str, Server], guard: Guard, is_ready: Callable[[], bool]) -> None:
        self._guard = guard
        self._named = servers
        self._is_ready = is_ready
        self._pages: Any = None
        self._servers = {f"/servers/{name}": server for name, server in servers.items()}
        if len(servers) == 1:
            [self._servers[""]] = servers.values()

    def _load_pages(self) -> object:
        # Importing Quart would double the time to start, so it waits until one of its routes is wanted.
        from bridge.daemon.health import health_app

        return health_app(self._named, self._is_ready)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path: str = scope["path"]
        if path.endswith(("/healthz", "/readyz")):
            # Probes come with any Host, and learn nothing worth guarding.
            headers = [(b"host", b"localhost")]
            self._pages = self._pages or await trio.to_thread.run_sync(self._load_pages)
            await self._pages({**scope, "headers": headers}, receive, send)
            return
        exchange = Exchange(scope, receive, send)
        try:
            self._guard.check(exchange.headers)
            prefix, _, leaf = path.removesuffix("/").rpartition("/")
            server = self._servers.get(prefix)
            if server is None or leaf not in ("mcp", "sse"):
                where = "/mcp" if "" in self._servers else "/servers/NAME/mcp"
                raise HttpError(404, f"There is nothing at this path. MCP is served at {where}.")
            await (server.endpoint if leaf == "mcp" else server.sse).serve(exchange, ANONYMOUS)
        except HttpError as error:
            await exchange.refuse(error)
