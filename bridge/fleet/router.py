"""Which replica serves a request."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING

import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import ANONYMOUS, Caller
from bridge.core.settings import ServerSettings
from bridge.core.tokens import Node
from bridge.fleet import forwarded_header
from bridge.fleet.forwarder import Broken, Forwarder, Unreached
from bridge.fleet.locks import Claim, DirectoryError, claim_to
from bridge.front.legacy.session_ids import LIFETIME, SessionId
from bridge.front.legacy.session_store import SESSION_GONE
from bridge.front.modern.listen import closing
from bridge.front.whereabouts import Whereabouts
from bridge.http.exchange import Exchange, HttpError
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Response
from bridge.routing.server import Server
from bridge.telemetry.metrics import Metrics

if TYPE_CHECKING:
    from bridge.fleet.directory import Directory

_WAIT = 0.1  # between looks at a claim whose holder is stopping or gone


class Router:
    def __init__(self, forwarder: Forwarder, directory: "Directory | None", metrics: Metrics) -> None:
        self.forwarder = forwarder
        self.directory = directory
        self.metrics = metrics
        self.streams: set[trio.CancelScope] = set()  # forwarded ones that have no end of their own

    def end_streams(self) -> None:
        for scope in self.streams:
            scope.cancel()

    async def serve(
        self, exchange: Exchange, server: Server, caller: Caller, locally: Callable[[], Awaitable[None]]
    ) -> None:
        where = await server.whereabouts(exchange, caller)
        await _Journey(self, exchange, server, caller, where, locally).make()


class _Journey:
    """One request's."""

    def __init__(
        self,
        router: Router,
        exchange: Exchange,
        server: Server,
        caller: Caller,
        where: Whereabouts,
        locally: Callable[[], Awaitable[None]],
    ) -> None:
        self._router = router
        self._directory = router.directory
        self._exchange = exchange
        self._server = server
        self._host = server.host
        self._caller = caller
        self._where = where
        self._locally = locally

    async def make(self) -> None:
        where, settings = self._where, self._host.settings
        modes = {side.settings.sessions: side.settings for side in self._server.switch.sides}
        if (refusal := self._host.refusal) and not where.follows_up:
            if where.endless and where.session and where.session.home.address == self._host.node.address:
                return await self._locally()  # a call that is still running here may need this stream
            raise self._refusal(refusal)
        if where.owner and await self._forward(where.owner):
            return None
        if where.owner and where.only_there:
            return await self._locally()  # which serves it, or says that its owner is gone
        if where.session and self._directory:
            self._locally = partial(self._unless_ended, self._directory, where.session, self._locally)
        if self._directory and "single" in modes:
            return await self._by_claim(self._directory, claim_to(self._server, None), modes["single"])
        if self._directory and "sticky" in modes and not (where.session and where.session.stateful):
            # Also a legacy client, since it shares its caller's process if the server is modern.
            caller = self._caller if settings.isolate_callers else ANONYMOUS
            return await self._by_claim(self._directory, claim_to(self._server, caller), modes["sticky"])
        return await (self._to_session(where.session) if where.session else self._locally())

    async def _to_session(self, session: SessionId) -> None:
        """Its home, if that answers. Otherwise one replica takes over, or with no directory any."""
        if session.home.address in ("", self._host.node.address) or self._exchange.forwarded:
            return await self._locally()
        if await self._forward(session.home):
            return None
        if self._directory and not session.stateful:
            claim = Claim(self._host.settings.longest_idle_timeout, lambda: False, lambda: None)
            with suppress(DirectoryError):
                holder = await self._directory.claim(
                    session.nonce.hex(), claim, not self._host.draining, optional=True
                )
                if isinstance(holder, Claim):
                    return await self._under(holder)
                if holder and await self._forward(holder):
                    return None
        return await self._locally()

    async def _unless_ended(
        self, directory: "Directory", session: SessionId, serve: Callable[[], Awaitable[None]]
    ) -> None:
        """Only its own caller could use a deleted id, so no request fails for want of the directory."""
        with suppress(DirectoryError):
            if session.home != self._host.node and await directory.has_ended(session.nonce):
                raise HttpError(404, SESSION_GONE)
            if self._exchange.method == "DELETE":
                await directory.end_session(session.nonce, session.issued + LIFETIME - time.time())
        await serve()

    async def _by_claim(
        self, directory: "Directory", wanted: tuple[str, Claim], settings: ServerSettings
    ) -> None:
        deadline = trio.current_time() + settings.queue_timeout
        while True:
            try:
                holder = await directory.claim(*wanted, take=not self._host.draining)
            except DirectoryError as cause:
                text = f"{cause} It alone knows where this server's session is."
                raise self._refusal(settings.error("directory", "not_run", text)) from None
            if isinstance(holder, Claim):
                return await self._under(holder)
            if holder and await self._forward(holder):
                return None
            if self._exchange.forwarded or self._host.draining:
                raise self._refusal(
                    settings.error("draining", "not_run", "This replica does not hold the session.")
                )
            if trio.current_time() > deadline:
                text = "The replica that holds the session is stopping, or cannot be reached."
                raise self._refusal(settings.error("busy", "not_run", text))
            await trio.sleep(_WAIT)

    async def _under(self, claim: Claim) -> None:
        with claim.use(self._where.endless) as scope:
            await self._locally()
        if scope.cancelled_caught:
            await self._conclude(gracefully=True)

    def _refusal(self, cause: BridgeError) -> HttpError:
        cause.id = self._where.requests[0].id if self._where.requests else None
        return HttpError(503, cause)

    async def _forward(self, node: Node) -> bool:
        """Returns whether the request has been answered. If not, nothing has run."""
        exchange, host, where, router = self._exchange, self._host, self._where, self._router
        if exchange.forwarded or node.address in ("", host.node.address):
            return False
        outcome = "ok"
        with trio.CancelScope() as scope, nullcontext() if where.endless else host.work:
            if where.endless:
                router.streams.add(scope)
            try:
                await router.forwarder.forward(
                    exchange, node.address, forwarded_header.seal(host.sealer, exchange, self._caller)
                )
            except Unreached:
                outcome = "unreached"
            except Broken:
                outcome = "broken"
            finally:
                router.streams.discard(scope)
                router.metrics.forwards.labels(self._server.name, outcome).inc()
        if outcome == "unreached" or (outcome == "broken" and not where.requests and not exchange.streaming):
            return False
        if outcome == "broken" or scope.cancelled_caught:
            await self._conclude(gracefully=scope.cancelled_caught)
        return True

    async def _conclude(self, gracefully: bool) -> None:
        """End a response that its owner did not."""
        exchange, requests = self._exchange, self._where.requests
        text = "The replica that had the call stopped answering. It was not run again."
        lost = self._host.settings.error("interrupted", "unknown", text).reply
        responses = [Response(each.id, closing(each.id) if gracefully else lost) for each in requests]
        if len(responses) == 1:
            await exchange.respond(200, responses[0])
        elif exchange.streaming or not responses:  # some of a batch may have been answered already
            await exchange.stream(b"", more=False)
        else:
            await exchange.send_json(200, b"[%s]" % b",".join(map(jsonrpc.dump, responses)))
