"""Admits each HTTP request, and chooses what serves it.

MCP routes are bare ASGI, which takes half the time of a Quart route.
"""

import importlib
import math
import time
from collections.abc import Awaitable
from functools import partial
from typing import TYPE_CHECKING

import trio

from bridge.auth.authenticator import Admission
from bridge.auth.resource_metadata import WELL_KNOWN
from bridge.core import limits
from bridge.core.concurrency import WaitGroup
from bridge.core.interface import Caller
from bridge.core.limits import Budget, OverBudget
from bridge.daemon.context import DaemonContext
from bridge.fleet import forwarded_header
from bridge.front.endpoint import ClassifiedRequest, RequestKind
from bridge.http.exchange import RETRY_SOON, App, Exchange, HttpError, Receive, Scope, Send
from bridge.routing.server import Server

if TYPE_CHECKING:
    from bridge.fleet.router import Router


class Application:
    """The ASGI applications of the main and admin listeners. They admit a request and hand it on."""

    def __init__(self, daemon: DaemonContext, router: "Router | None") -> None:
        self._daemon = daemon
        self._router = router
        self._stream_budget = Budget()
        self.requests = WaitGroup()  # counts the requests that end by themselves, which a drain waits for
        self._apps: dict[str, App] = {}
        self._streams: dict[trio.CancelScope, tuple[Exchange, Server, Admission]] = {}

    async def main(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        exchange.path = path = self._daemon.route_of(exchange.path)
        exchange.public_path = self._daemon.policy.public_path
        forwarded = forwarded_header.HEADER in exchange.headers
        if forwarded:  # the forwarder looks for this, to know that it has reached a bridge
            exchange.extra_headers.append((forwarded_header.HEADER, b"1"))
        try:
            # Health checks come with any Host. Neither they nor the metadata reveal anything worth guarding.
            if path.endswith(("/healthz", "/readyz")) or path.startswith(WELL_KNOWN):
                await self._serve_quart("daemon.health", {**scope, "path": path}, receive, send)
            elif not forwarded and self._daemon.policy.guard.check(exchange):
                await exchange.finish(204)
            elif server := self._daemon.server_at(path):
                await self._serve(exchange, server, send)
            else:
                raise self._not_found()
        except HttpError as error:
            self._daemon.metrics.refusals.labels(error.status).inc()
            await exchange.refuse(error)

    def _not_found(self) -> HttpError:
        servers = self._daemon.servers
        where = self._daemon.policy.public_path + ("/mcp" if "" in servers.by_prefix else "/servers/NAME/mcp")
        text = f"There is nothing at this path. MCP is served at {where}."
        if any(server.fronts.settings.forward_auth for server in servers.named.values()):
            text += " Under forward_auth, a proxy must send the server's own sign-in routes straight to it."
        return HttpError(404, text)

    async def admin(self, is_local: bool, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, policy = Exchange(scope, receive, send), self._daemon.policy
        try:
            policy.guard.check_host(exchange, allow_addresses=not is_local)
            if not is_local or policy.settings.admin_allow is not None:
                await policy.authenticator.admit_operator(exchange, policy.settings.admin_allow)
        except HttpError as error:
            await exchange.refuse(error)
        else:
            await self._serve_quart("admin.app", scope, receive, send)

    async def _serve_quart(self, module: str, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request with the Quart application of `module`, which is imported at its first use."""
        if module not in self._apps:
            # Importing Quart would double the time to start, so it waits until one of its routes is wanted.
            pages = await trio.to_thread.run_sync(importlib.import_module, f"bridge.{module}")
            self._apps.setdefault(module, pages.app_for(self._daemon))
        # Quart fails on a Host that it cannot read, and needs none.
        headers = [(b"host", b"localhost"), *(pair for pair in scope["headers"] if pair[0] != b"host")]
        host = dict(scope["headers"]).get(b"host", b"")
        await self._apps[module]({**scope, "headers": headers, "bridge.host": host}, receive, send)

    async def _admit(self, exchange: Exchange, server: Server) -> Admission:
        resource = self._daemon.resource(server, exchange.path, exchange.headers.get(b"host", b""))
        return await self._daemon.policy.authenticator.admit(exchange, server.fronts.settings, resource)

    async def _serve(self, exchange: Exchange, server: Server, send: Send) -> None:
        hop = None
        # A replica's word takes the place of the Host and Origin checks, which that replica has made.
        if (header := exchange.headers.get(forwarded_header.HEADER)) is not None:
            hop = forwarded_header.verify(server.fronts.sealer, header)
            exchange.forwarded, exchange.peer = True, hop.peer
        admission = await self._admit(exchange, server)
        if hop and hop.caller != admission.caller.name:
            raise HttpError(403, "The replicas disagree on who the caller is. Give them the same [auth].")
        try:
            with self.requests:
                request = await server.endpoint.classify(exchange, admission.caller)
                if not request.is_endless and request.kind is not RequestKind.SESSION_RESUME:
                    return await self._route(request, server, send)
            await self._serve_stream(request, server, admission, send)
        finally:
            exchange.release()

    def _route(self, request: ClassifiedRequest, server: Server, send: Send) -> Awaitable[None]:
        locally = partial(server.endpoint.serve, request)
        return self._router.serve(request, server, send, locally) if self._router else locally()

    async def _serve_stream(
        self, request: ClassifiedRequest, server: Server, admission: Admission, send: Send
    ) -> None:
        exchange = request.exchange
        # A stream has no end of its own, so it ends when its caller's token expires. An HTTP+SSE stream does
        # not, since that would end its client session too, and its client can renew the token for each POST.
        left = math.inf if request.kind is RequestKind.SSE_GET else admission.until - time.time()
        self._take_stream(server, admission.caller)
        with trio.move_on_after(max(left, 0)) as scope:
            self._streams[scope] = exchange, server, admission
            self._end_if_forbidden(scope)  # a reload may have come while its body was arriving
            try:
                await self._route(request, server, send)
            finally:
                del self._streams[scope]
                self._stream_budget.give_back(admission.caller)
        if scope.cancelled_caught:
            if not exchange.streaming:
                await self._admit(exchange, server)
            await exchange.stream(b"", more=False)

    def _take_stream(self, server: Server, caller: Caller) -> None:
        most = int(self._daemon.policy.max_connections * limits.STREAM_SHARE)
        try:
            self._stream_budget.take(caller, most)
        except OverBudget as full:
            text = f"{most} streams are open, the most that max_connections allows."
            if full.is_share:
                text = "This caller has half of the streams that max_connections allows."
            cause = server.fronts.settings.error("busy", text, may_have_run=False)
            raise HttpError(503, cause, [RETRY_SOON]) from None

    def end_forbidden_streams(self) -> None:
        """End the streams whose token, or whose caller's access, a reload has withdrawn."""
        for scope in self._streams:
            self._end_if_forbidden(scope)

    def _end_if_forbidden(self, stream: trio.CancelScope) -> None:
        exchange, server, admission = self._streams[stream]
        if not self._daemon.policy.authenticator.still_admits(exchange, server.fronts.settings, admission):
            stream.cancel()
