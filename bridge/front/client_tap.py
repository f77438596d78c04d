"""Shows the taps what passes between one endpoint and its clients, and says who each client is."""

import hashlib
from collections.abc import Callable

from msgspec import Raw

from bridge.core.interface import client_name
from bridge.core.taps import Wire
from bridge.front.context import FrontContext
from bridge.front.legacy.session_ids import SessionId
from bridge.front.legacy.sse import SseEndpoint
from bridge.http.exchange import Exchange
from bridge.protocol.jsonrpc import Body, Notification, Request
from bridge.protocol.raw_json import member
from bridge.protocol.revisions import CLIENT_INFO

# Gives the body and the client session of a request that is being served.
Lookup = Callable[[Exchange], tuple[Body | None, SessionId | None]]


class ClientTap:
    """Shows the requests that this process serves or refuses, and not those that it forwards."""

    def __init__(self, context: FrontContext, sse: SseEndpoint, lookup: Lookup) -> None:
        self._context = context
        self._sse = sse
        self._lookup = lookup

    def watch(self, exchange: Exchange) -> None:
        """Show a request's body now, and its response whenever there is a tap."""
        # What a group asks of a member has been shown at the group's own URL.
        if exchange.show is None and not exchange.from_group:
            exchange.taps, exchange.show = self._context.taps, self._show
            if exchange.taps and exchange.body:
                exchange.taps.show(self._wire_of(exchange), False, exchange.body)

    def _show(self, exchange: Exchange, data: bytes, status: int) -> None:
        exchange.taps.show(self._wire_of(exchange), True, data, status=status if status >= 400 else None)

    def _wire_of(self, exchange: Exchange) -> Wire:
        body, claims = self._lookup(exchange)
        info: Raw | bytes | None = None
        session = None
        if isinstance(body, Request | Notification):
            info = member(body.params, "_meta").get(CLIENT_INFO) or body.params.get("clientInfo")
        if claims:
            info, session = claims.initialize_params.info, claims.nonce
        elif found := self._sse.find(exchange):
            token, channel = found
            info, session = channel.session.client.info if channel.session else info, token.encode()
        return Wire(
            "client",
            self._context.settings.name,
            exchange.account.caller.name[:128] if exchange.account else "",
            client_name(info),
            session=hashlib.sha256(session).hexdigest()[:6] if session else None,
            request=0 if session else hash(exchange),
        )
