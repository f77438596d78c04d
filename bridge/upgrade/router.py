"""Which process of one bridge serves a request: the main one, or a predecessor."""

import base64
from collections.abc import Awaitable
from urllib.parse import quote

import msgspec
import trio

from bridge.core.succession import Succession
from bridge.fleet.attempt import Attempts, Delivery
from bridge.fleet.forwarder import Forwarder
from bridge.fleet.router import Serve
from bridge.front.endpoint import ClassifiedRequest, RequestKind
from bridge.front.legacy.session_store import SESSION_GONE
from bridge.http.client_connection import ClientConnection
from bridge.http.exchange import Exchange, HttpError, Send
from bridge.routing.mount import Mount
from bridge.upgrade.formats import LocalHop
from bridge.upgrade.link import ProcessLink, Topic
from bridge.upgrade.predecessors import Predecessor, Predecessors
from bridge.upgrade.retirement import Retirement

_HEADER = b"mcp-bridge-local-hop"
_WAIT = 0.02  # seconds between looks at a predecessor that is letting go of a server


def local_hop_of(exchange: Exchange) -> LocalHop | None:
    """Read the header of a request that came over a link. A probe has none."""
    header = exchange.headers.pop(_HEADER, None)
    return msgspec.json.decode(base64.b64decode(header), type=LocalHop) if header else None


async def redirect_to_main(exchange: Exchange) -> None:
    """Have a predecessor's client send its request again. This closes its connection, like any response."""
    same_url = b"./" + quote(exchange.path.rpartition("/")[2]).encode()
    exchange.extra_headers.append(
        (b"location", same_url + (b"?" + exchange.query if exchange.query else b""))
    )
    await exchange.finish(307)


class UpgradeRouter:
    """In the main process, forwards what a predecessor holds. In a predecessor, forwards all else."""

    def __init__(self, succession: Succession, predecessors: Predecessors) -> None:
        self.retirement: Retirement | None = None  # once this process is a predecessor
        self._succession = succession
        self._predecessors = predecessors
        self._links: dict[str, ProcessLink] = {}  # by the address that the forwarder knows them by
        self._forwarder = Forwarder(self._connect)

    async def _connect(self, address: str) -> ClientConnection:
        stream = await self._links[address].connect(Topic.HTTP)
        return ClientConnection(stream)

    def route(self, request: ClassifiedRequest, server: Mount, send: Send, onward: Serve) -> Awaitable[None]:
        """Forward a request, or leave it to `onward`, which ends in `serve_here` or at another replica."""
        if self._succession.is_main and not self._predecessors.living:
            return onward()
        return self._route(request, server, send, onward)

    def serve_here(self, request: ClassifiedRequest, server: Mount, send: Send) -> Awaitable[None]:
        """Serve a request in this process, unless that has handed over since the request was routed."""
        if self._succession.is_main:
            return server.endpoint.serve(request)
        return self._route(request, server, send, lambda: server.endpoint.serve(request))

    async def _route(self, request: ClassifiedRequest, server: Mount, send: Send, onward: Serve) -> None:
        attempts = Attempts(request, server.fronts.settings, send, "process")
        deadline = trio.current_time() + server.fronts.settings.queue_timeout
        while True:
            await self._succession.decided()
            if self.retirement:
                return await self._as_predecessor(self.retirement, request, server, attempts, onward)
            if server.fronts.draining and not request.affinity.follows_up:
                return await onward()  # which refuses it
            must_wait = False
            for predecessor in [
                each for each in self._predecessors.living.values() if _may_hold(each, request, server)
            ]:
                delivery = await self._forward(predecessor.link, request, server, attempts)
                if delivery == "answered":
                    return None
                if delivery == "declined" and not request.affinity.follows_up:
                    await self._predecessors.refresh()  # for what it has noted of the client
                # If it has died, its children and its client sessions are being seen to.
                must_wait |= delivery == "unreached"
            if not self._succession.is_main:
                continue
            if not must_wait and not self._would_run_twice(request, server):
                return await onward()
            if trio.current_time() > deadline:
                raise attempts.refusal("busy", "The process from before an upgrade still has this server.")
            await trio.sleep(_WAIT)

    def _would_run_twice(self, request: ClassifiedRequest, server: Mount) -> bool:
        """Whether a request might start a `single` server that a predecessor has not stopped yet."""
        needs_no_session = request.kind in (RequestKind.SESSION_RESUME, RequestKind.SESSION_DELETE)
        if needs_no_session or (request.affinity.owner and request.affinity.only_there):
            return False
        held = [each.holdings(server.name) for each in self._predecessors.living.values()]
        return any(each.has_sessions and (each.is_single or server.has_single) for each in held)

    async def _as_predecessor(
        self,
        retirement: Retirement,
        request: ClassifiedRequest,
        server: Mount,
        attempts: Attempts,
        onward: Serve,
    ) -> None:
        exchange, session, hold = request.exchange, request.session, retirement.holds[server.name]
        # Such a request came on a connection that was open at the handover, or from a group.
        if not exchange.from_successor:
            self._forwarder.close_idle()  # an idle connection may lead to an earlier main process
            if request.kind is RequestKind.SSE_GET:  # its client session would end with this process
                await redirect_to_main(exchange)
            elif (
                retirement.is_over
                or await self._forward(retirement.link, request, server, attempts) != "answered"
            ):
                raise attempts.refusal("draining", "The bridge is shutting down.")
        elif hold.admits(request):
            await onward()
        else:
            hold.note_declined(request)
            if session and server.revoked.covers(session.nonce, session.issued):
                raise HttpError(404, SESSION_GONE)  # the main process may not know of that yet
            await exchange.refuse(attempts.refusal("draining", "This process does not hold that."))

    async def _forward(
        self, link: ProcessLink, request: ClassifiedRequest, server: Mount, attempts: Attempts
    ) -> Delivery:
        exchange, address = request.exchange, str(id(link))
        self._links[address] = link
        hop = LocalHop(
            server.name,
            request.caller.name,
            exchange.peer,
            exchange.forwarded,
            exchange.public_path,
            exchange.from_group,
        )
        return await attempts.forward(
            self._forwarder, address, {_HEADER: base64.b64encode(msgspec.json.encode(hop))}
        )


def _may_hold(predecessor: Predecessor, request: ClassifiedRequest, server: Mount) -> bool:
    if predecessor.record.snapshot.ending:
        return False
    if request.kind is RequestKind.SESSION_RESUME:  # its id does not say where its stream is
        return request.affinity.owner is None
    return predecessor.holdings(server.name).covers(request, predecessor.record.run)
