"""Keeps one listener fed, through the loss of sessions and changes of the server's era."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio

from bridge.core.concurrency import Backoff, log_exceptions
from bridge.core.interface import Client, Sink
from bridge.protocol.jsonrpc import Notification, ProtocolError
from bridge.protocol.notifications import LIST_CHANGES, Filter
from bridge.upstream.context import UpstreamContext
from bridge.upstream.session import UpstreamSession
from bridge.upstream.subscriptions import Subscriber
from bridge.upstream.transports.base import SessionGone

_SETTLED = 30  # seconds that a feed must last for the back-off to start afresh


class Listening:
    def __init__(
        self,
        context: UpstreamContext,
        find: Callable[[], Awaitable[UpstreamSession]],
        client: Client,
        sink: Sink,
    ) -> None:
        self._context = context
        self._find = find
        self._client = client
        self._sink = sink
        self._fed: tuple[UpstreamSession, Subscriber] | None = None

    @asynccontextmanager
    async def to(self, wanted: Filter, nursery: trio.Nursery) -> AsyncIterator[Filter]:
        keeper = trio.CancelScope()
        try:
            try:
                honoured = await self._attach(wanted)
            except SessionGone:
                honoured = await self._attach(wanted)
            # A legacy client was promised nothing, so it gets what a later server can give.
            if not nursery.cancel_scope.cancel_called:
                nursery.start_soon(self._keep, wanted if self._client.client_session else honoured, keeper)
            yield honoured
        finally:
            keeper.cancel()
            self._detach()

    def _needs_no_feed(self, wanted: Filter) -> bool:
        """A legacy client hears its own session, which only its subscriptions need to keep open."""
        own = self._context.offers.has_own_session(self._client)
        return own and not self._context.modern and not wanted.resource_subscriptions

    async def _attach(self, wanted: Filter) -> Filter:
        self._detach()
        if self._needs_no_feed(wanted):
            return wanted
        session = await self._find()
        subscriber = session.subscriber_for(wanted, self._sink)
        self._fed = (session, subscriber)
        await session.subscriptions.add(subscriber)
        return subscriber.wanted

    def _detach(self) -> None:
        if self._fed:
            session, subscriber = self._fed
            session.subscriptions.remove(subscriber)
            session.last_used = trio.current_time()
            self._fed = None

    async def _keep(self, wanted: Filter, scope: trio.CancelScope) -> None:
        backoff = Backoff()
        with log_exceptions("restoring a subscription"), scope:
            while True:
                began = trio.current_time()
                if self._fed:
                    await self._fed[1].cut_off.wait()
                elif self._needs_no_feed(wanted):
                    await self._context.era_changed.wait()
                if trio.current_time() > began + _SETTLED:
                    backoff = Backoff()
                while not await self._try_again(wanted, backoff):
                    pass
                for change in filter(wanted.admits, map(Notification, LIST_CHANGES)):
                    if self._fed and self._fed[0].description.offers(
                        LIST_CHANGES[change.method], "listChanged"
                    ):
                        self._sink(change)  # the lists may have changed in the gap

    async def _try_again(self, wanted: Filter, backoff: Backoff) -> bool:
        with trio.move_on_after(backoff.remaining):
            await self._context.era_changed.wait()
        try:
            await self._attach(wanted)
        except ProtocolError:
            self._detach()
            return False
        finally:
            backoff.fail()  # also after success: a feed that breaks at once must not be remade in a loop
        return True
