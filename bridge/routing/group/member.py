"""One member of a group, and where its requests are served."""

from typing import Protocol

from bridge.core.errors import BridgeError
from bridge.core.interface import Caller, Client, Origin, Upstream
from bridge.core.settings import MEMBER_SEPARATOR, FrontSettings
from bridge.front.modern.outbox import Stream
from bridge.front.modern.response import ModernResponse
from bridge.protocol.headers import Headers
from bridge.protocol.jsonrpc import Request
from bridge.protocol.raw_json import size_of
from bridge.routing.group.ways import ByFront, ByMiddleware, Way
from bridge.routing.server import Server

_TOKEN_KEYS = frozenset({"requestState", "taskId", "notifications"})  # the last may hold task ids


class Placement(Protocol):
    """What a group needs of the daemon, where a replica or a predecessor may hold a member's state."""

    @property
    def is_retiring(self) -> bool:
        """Whether this process has handed over to a successor, or is doing so."""

    def may_be_elsewhere(self, server: Server, has_token: bool) -> bool:
        """Whether a request may be for another process to serve. A token can name any."""

    async def serve(
        self, server: Server, request: Request, caller: Caller, headers: Headers | None, stream: Stream
    ) -> ModernResponse:
        """Serve a modern request wherever it would be served if it had come to the server's own URL."""


class Member:
    """A server, as a group reaches it."""

    def __init__(self, server: Server, placement: Placement | None) -> None:
        self.server = server
        self.name = server.name
        self.prefix = server.name + MEMBER_SEPARATOR
        self.by_front = ByFront(server, self.serve)
        self._by_middleware = ByMiddleware(server)
        self._placement = placement

    @property
    def settings(self) -> FrontSettings:
        return self.server.fronts.settings

    @property
    def upstream(self) -> Upstream:
        return self.server.fronts.upstream

    @property
    def _may_be_elsewhere(self) -> bool:
        return bool(self._placement and self._placement.may_be_elsewhere(self.server, has_token=False))

    @property
    def may_be_starting_elsewhere(self) -> bool:
        """Whether it has no session here, and may have one in another process, out of sight."""
        return self._may_be_elsewhere and not self.upstream.stats().sessions

    @property
    def starting_since(self) -> float | None:
        """Since when the oldest of its sessions that are starting has been, if any is."""
        times = (each.starting_since for each in self.upstream.stats().sessions)
        return min((each for each in times if each is not None), default=None)

    @property
    def has_failed_to_start(self) -> bool:
        rollout = self.server.rollout
        sides = [*rollout.serving, rollout.current] if rollout.falls_back else rollout.serving
        return all(side.upstream.start_failure for side in sides)

    def abandon(self, origin: Origin) -> None:
        """Release what is kept for a round of questions, whichever way that came."""
        self.upstream.abandon(origin)
        self.by_front.abandon(origin)

    def access_withdrawn(self) -> BridgeError:
        text = "This caller was taken out of the server's allow while the call was under way."
        return self.settings.error("interrupted", text, may_have_run=True)

    def awaits_sign_in(self, client: Client, reason: str | None) -> bool:
        """Whether a request that failed for `reason` needs a sign-in. To repeat it could open a browser."""
        accounts = self.server.rollout.side_of(client).accounts
        is_refused = reason in ("sign_in_required", "upstream_auth")
        return bool(is_refused and accounts and not accounts.of(client.caller).tokens)

    async def serve(
        self, request: Request, caller: Caller, headers: Headers | None, stream: Stream
    ) -> ModernResponse:
        """Have the member's own front answer a modern request, here or in the process that has its state."""
        server, placement, params = self.server, self._placement, request.params
        if size_of(params) > self.settings.max_message_bytes:
            return ModernResponse.refusal(self.settings.request_too_large())
        if placement:
            has_token = bool(self.settings.handles) or not _TOKEN_KEYS.isdisjoint(params)
            if placement.may_be_elsewhere(server, has_token):
                return await placement.serve(server, request, caller, headers, stream)
        return await server.modern.serve(request, caller, headers, stream)

    async def way_for(self, client: Client) -> Way:
        """Only a modern request can be sent to another process, so a legacy client's may be made into one.

        That is never done for a client that has an upstream session of its own, which is always here.
        """
        server, placement = self.server, self._placement
        if client.era == "modern":
            return self.by_front
        if not (placement and self._may_be_elsewhere) or self.settings.handles:
            return self._by_middleware
        if placement.is_retiring and server.fronts.draining and "sticky" not in server.modes:
            return self.by_front  # it no longer runs here, and nothing of the client's is lost by that
        if not server.has_single and server.rollout.side_of(client).context.eras.reached_in("legacy") is None:
            await self._by_middleware.describe(client)  # its era decides whether the client shares a session
        return self.by_front if server.legacy_clients_share else self._by_middleware
