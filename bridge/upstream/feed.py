"""The listeners of one pool, and the resource subscriptions that they share."""

from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio
from msgspec import structs

from bridge.core.errors import BridgeError
from bridge.core.interface import Sink
from bridge.core.tasks import Bell, contained
from bridge.protocol.changes import LIST_CHANGES, Filter
from bridge.protocol.fields import fields
from bridge.protocol.jsonrpc import Notification
from bridge.upstream.backoff import Backoff
from bridge.upstream.session import Session

_TIMEOUT = 10  # for a subscribe or unsubscribe
_SETTLED = 30  # seconds that a home must last for the back-off to start afresh

FindSession = Callable[[], Awaitable[Session]]


class Feed:
    """List changes come from any session of the pool. Resources are subscribed to on one, its *home*."""

    def __init__(self) -> None:
        self._listeners: dict[Sink, Filter] = {}
        self._wanted: Counter[str] = Counter()
        self._subscribed: set[str] = set()
        self._home: Session | None = None
        self._homeless = False  # listeners had a home, and lost it
        self._syncing = trio.Lock()
        self._stale = Bell()
        self._keeper: trio.CancelScope | None = None

    def publish(self, change: Notification) -> None:
        for sink, wanted in self._listeners.items():
            if wanted.admits(change):
                sink(change)

    def lost(self, session: Session) -> None:
        if session is self._home:
            session.has_listeners = False
            self._home, self._subscribed, self._homeless = None, set(), bool(self._listeners)
            self._stale.ring()

    def stop(self) -> None:
        if self._keeper:
            self._keeper.cancel()

    @asynccontextmanager
    async def listen(
        self, wanted: Filter, sink: Sink, find: FindSession, nursery: trio.Nursery
    ) -> AsyncIterator[Filter]:
        home = self._home or await find()
        honoured = wanted.supported_by(home.identity)
        uris = honoured.resource_subscriptions
        self._listeners[sink] = honoured
        self._wanted.update(uris)
        try:
            if self._keeper is None:
                self._keeper = trio.CancelScope()
                nursery.start_soon(self._keep, self._keeper, find)
            await self._sync(find)
            taken = tuple(uri for uri in uris if uri in self._subscribed)
            self._wanted -= Counter(set(uris) - set(taken))
            uris = taken
            self._listeners[sink] = honoured = structs.replace(honoured, resource_subscriptions=uris)
            yield honoured
        finally:
            del self._listeners[sink]
            self._wanted -= Counter(uris)
            if self._home is None and not self._listeners:
                self.stop()  # it may be waiting for a session that nobody needs now
                self._keeper = None
            self._stale.ring()

    async def _keep(self, scope: trio.CancelScope, find: FindSession) -> None:
        """Unsubscribe after listeners have left, and move to a new home after a loss."""
        backoff, moved_at = Backoff(), 0.0
        with contained("restoring subscriptions"), scope:
            while self._listeners or self._home:
                await self._stale.wait()
                if self._home is None and self._listeners:
                    if trio.current_time() > moved_at + _SETTLED:
                        backoff.reset()
                    await trio.sleep(backoff.remaining)
                    backoff.fail()  # a server that dies soon after each start must not be started in a loop
                    moved_at = trio.current_time()
                try:
                    await self._sync(find)
                except BridgeError:
                    await trio.sleep(backoff.fail())
                    self._stale.ring()
        if self._keeper is scope:
            self._keeper = None

    async def _sync(self, find: FindSession) -> None:
        async with self._syncing:
            while self._home is None and self._listeners:
                if (session := await find()).state == "open":
                    self._home, session.has_listeners = session, True
            if (home := self._home) is None:
                return
            subscribed = self._subscribed
            for uri in subscribed - self._wanted.keys():
                subscribed.remove(uri)
                with trio.move_on_after(_TIMEOUT):
                    await home.connection.try_request("resources/unsubscribe", fields(uri=uri))
            for uri in self._wanted.keys() - subscribed:
                with trio.move_on_after(_TIMEOUT):
                    if await home.connection.try_request("resources/subscribe", fields(uri=uri)):
                        subscribed.add(uri)
            if self._homeless:
                self._homeless = False
                for method in LIST_CHANGES:  # the new session may list other things
                    self.publish(Notification(method))
            if not self._listeners and not subscribed:
                self.lost(home)
