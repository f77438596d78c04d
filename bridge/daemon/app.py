"""Admits each HTTP request, and chooses what serves it.

MCP routes are bare ASGI, which takes half the time of a Quart route.
"""

import math
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial

import trio

from bridge.auth.authenticator import Admission
from bridge.auth.resource_metadata import WELL_KNOWN
from bridge.core import limits
from bridge.core.concurrency import TimedWaitGroup
from bridge.core.errors import BridgeError
from bridge.core.interface import Caller
from bridge.core.limits import Budget, OverBudget
from bridge.daemon import sign_in
from bridge.daemon.context import DaemonContext
from bridge.fleet import forwarded_header
from bridge.fleet.router import Router, Serve
from bridge.front.endpoint import ClassifiedRequest, RequestKind
from bridge.http.exchange import RETRY_SOON, Exchange, HttpError, Receive, Scope, Send
from bridge.oauth import steps
from bridge.routing.mount import Mount
from bridge.routing.server import Server
from bridge.upgrade.router import UpgradeRouter, local_hop_of, redirect_to_main


class Application:
    """The ASGI applications of the listeners and of the links. They admit a request and hand it on."""

    def __init__(self, daemon: DaemonContext, fleet: Router | None, upgrades: UpgradeRouter) -> None:
        # Imported here, since other commands use this package too, and Quart takes a tenth of a second.
        from bridge.admin import app as admin
        from bridge.daemon import health

        self._daemon = daemon
        self._fleet = fleet
        self._upgrades = upgrades
        self._stream_budget = Budget()
        self.requests = (
            TimedWaitGroup()
        )  # counts the requests that end by themselves, which a drain waits for
        self._health = cache(partial(health.app_for, daemon))
        self._admin = cache(partial(admin.app_for, daemon))
        self._streams: dict[trio.CancelScope, tuple[ClassifiedRequest, Mount, Admission]] = {}

    @property
    def has_requests(self) -> bool:
        return bool(self.requests.count or self._streams)

    async def main(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        exchange.path = path = self._daemon.route_of(exchange.path)
        exchange.public_path = self._daemon.policy.public_path
        header = exchange.headers.get(forwarded_header.HEADER)
        if header is not None:  # the forwarder looks for this, to know that it has reached a bridge
            exchange.extra_headers.append((forwarded_header.HEADER, b"1"))
        admission = server = None
        try:
            # Health checks come with any Host. Neither they nor the metadata reveal anything worth guarding.
            if path.endswith(("/healthz", "/readyz")) or path.startswith(WELL_KNOWN):
                await _serve_quart(self._health(), {**scope, "path": path}, receive, send)
            elif header is None and self._daemon.policy.guard.check(exchange):
                await exchange.finish(204)
            elif server := self._daemon.server_at(path):
                admit = self._admit if header is None else partial(self._admit_forwarded, header)
                admission = await admit(exchange, server)
                await self._serve(exchange, server, admission, send)
            elif header is None and isinstance(
                signed_in_to := self._daemon.server_at(path, (steps.ROUTE,)), Server
            ):
                await self._serve_sign_in(exchange, signed_in_to)
            else:
                raise self._not_found()
        except HttpError as error:
            if self._upgrades.retirement and not admission:  # the main process's configuration may let it in
                await redirect_to_main(exchange)
            else:
                await self._refuse(exchange, error, server)

    async def linked(self, from_successor: bool, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request that another process of this bridge has forwarded.

        The main process decides who may come in. So a predecessor takes its word, and it takes no
        predecessor's.
        """
        exchange = Exchange(scope, receive, send)
        exchange.extra_headers.append((forwarded_header.HEADER, b"1"))
        if (hop := local_hop_of(exchange)) is None:
            return await exchange.finish(204)
        exchange.peer, exchange.forwarded, exchange.public_path = hop.peer, hop.forwarded, hop.public_path
        exchange.from_successor, exchange.from_group = from_successor, hop.from_group
        server = self._daemon.servers.mounts.get(hop.server)
        try:
            if server is None:
                text = "This process does not have that server."
                raise HttpError(503, BridgeError(hop.server, "draining", text, may_have_run=False))
            if from_successor:
                header = server.fronts.settings.forward_auth and exchange.headers.get(b"authorization")
                admission = Admission(Caller(hop.caller, header.decode("latin-1") if header else None))
            elif hop.from_group:
                admission = self._admit_from_group(hop.caller, server)
            else:
                if not hop.forwarded:
                    self._daemon.policy.guard.check(exchange)
                    del exchange.extra_headers[1:]  # the predecessor adds those for CORS
                admission = await self._admit(exchange, server)
            await self._serve(exchange, server, admission, send)
        except HttpError as error:
            await self._refuse(exchange, error, server)

    async def _serve_sign_in(self, exchange: Exchange, server: Server) -> None:
        if self._upgrades.retirement:
            await redirect_to_main(exchange)
            return
        exchange.path = exchange.path.removesuffix("/").removesuffix(steps.ROUTE) + "mcp"  # a JWT's audience
        with self.requests:
            caller = (await self._admit(exchange, server)).caller
            await sign_in.serve_caller(self._daemon, exchange, server, caller)

    async def _refuse(self, exchange: Exchange, error: HttpError, server: Mount | None) -> None:
        if server:
            server.endpoint.tap.watch(exchange)
        self._daemon.metrics.refusals.labels(error.status).inc()
        await exchange.refuse(error)

    def _not_found(self) -> HttpError:
        servers = self._daemon.servers
        where = self._daemon.policy.public_path + ("/mcp" if "" in servers.by_prefix else "/servers/NAME/mcp")
        if servers.groups:
            where += f" and {self._daemon.policy.public_path}/groups/NAME/mcp"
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
            await _serve_quart(self._admin(), scope, receive, send)

    async def _admit(self, exchange: Exchange, server: Mount) -> Admission:
        resource = self._daemon.resource(server, exchange.path, exchange.headers.get(b"host", b""))
        return await self._daemon.policy.authenticator.admit(exchange, server.fronts.settings, resource)

    def _admit_from_group(self, caller_name: str, server: Mount) -> Admission:
        return self._daemon.policy.authenticator.admit_from_group(caller_name, server.fronts.settings)

    async def _admit_forwarded(self, header: bytes, exchange: Exchange, server: Mount) -> Admission:
        """A replica's word takes the place of the Host and Origin checks, which that replica has made."""
        hop = forwarded_header.verify(server.fronts.sealer, header)
        exchange.forwarded, exchange.peer, exchange.from_group = True, hop.peer, hop.from_group
        if hop.from_group:
            return self._admit_from_group(hop.caller, server)
        admission = await self._admit(exchange, server)
        if hop.caller != admission.caller.name:
            raise HttpError(403, "The replicas disagree on who the caller is. Give them the same [auth].")
        return admission

    async def _serve(self, exchange: Exchange, server: Mount, admission: Admission, send: Send) -> None:
        try:
            with self.requests:
                request = await server.endpoint.classify(exchange, admission.caller)
                if not request.is_endless and request.kind is not RequestKind.SESSION_RESUME:
                    return await self.route(request, server, send)
            await self._serve_stream(request, server, admission, send)
        finally:
            exchange.release()

    def route(self, request: ClassifiedRequest, server: Mount, send: Send) -> Awaitable[None]:
        """Serve a request in the predecessor or at the replica that holds its state, or else here."""
        onward: Serve = partial(self._upgrades.serve_here, request, server, send)
        if self._fleet:
            onward = partial(self._fleet.serve, request, server, send, onward)
        return self._upgrades.route(request, server, send, onward)

    async def _serve_stream(
        self, request: ClassifiedRequest, server: Mount, admission: Admission, send: Send
    ) -> None:
        exchange = request.exchange
        # A stream has no end of its own, so it ends when its caller's token expires. An HTTP+SSE stream does
        # not, since that would end its client session too, and its client can renew the token for each POST.
        left = math.inf if request.kind is RequestKind.SSE_GET else admission.until - time.time()
        self._take_stream(server, admission.caller)
        with trio.move_on_after(max(left, 0)) as scope:
            self._streams[scope] = request, server, admission
            self._end_if_forbidden(scope)  # a reload may have come while its body was arriving
            try:
                await self.route(request, server, send)
            finally:
                del self._streams[scope]
                self._stream_budget.give_back(admission.caller)
        if scope.cancelled_caught:
            if not exchange.streaming:
                await self._admit(exchange, server)
            await exchange.stream(b"", more=False)

    def _take_stream(self, server: Mount, caller: Caller) -> None:
        most = int(self._daemon.policy.max_connections * limits.STREAM_SHARE)
        try:
            self._stream_budget.take(caller, most)
        except OverBudget as full:
            text = f"{most} streams are open, the most that max_connections allows."
            if full.is_share:
                text = "This caller has half of the streams that max_connections allows."
            cause = server.fronts.settings.error("busy", text, may_have_run=False)
            raise HttpError(503, cause, [RETRY_SOON]) from None

    def end_streams(self, chosen: Callable[[ClassifiedRequest, Mount], bool]) -> None:
        for scope, (request, server, _) in self._streams.items():
            if chosen(request, server):
                scope.cancel()

    def end_forbidden_streams(self) -> None:
        """End the streams whose token, or whose caller's access, a reload has withdrawn."""
        for scope in self._streams:
            self._end_if_forbidden(scope)

    def _end_if_forbidden(self, stream: trio.CancelScope) -> None:
        request, server, admission = self._streams[stream]
        exchange, authenticator = request.exchange, self._daemon.policy.authenticator
        if not (
            exchange.from_successor or authenticator.still_admits(exchange, server.fronts.settings, admission)
        ):
            stream.cancel()


async def _serve_quart(
    app: Callable[..., Awaitable[None]], scope: Scope, receive: Receive, send: Send
) -> None:
    # Quart fails on a Host that it cannot read, and needs none.
    headers = [(b"host", b"localhost"), *(pair for pair in scope["headers"] if pair[0] != b"host")]
    host = dict(scope["headers"]).get(b"host", b"")
    await app({**scope, "headers": headers, "bridge.host": host}, receive, send)
