"""The subscribers that one upstream session feeds, and the subscriptions that they share at the server."""

from abc import ABC, abstractmethod
from contextlib import suppress

import trio
from msgspec import structs

from bridge.core.concurrency import Backoff
from bridge.core.errors import BridgeError
from bridge.core.interface import Sink
from bridge.core.settings import ServerSettings
from bridge.protocol import to_legacy
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply
from bridge.protocol.notifications import Filter, union
from bridge.protocol.raw_json import Fields, fields, member, read
from bridge.protocol.revisions import SUBSCRIPTION_ID
from bridge.upstream.connection import Connection, PendingRequest

_TIMEOUT = 10


class Subscriber:
    """One receiver of change notifications. `cut_off` is set when its upstream session will send no more."""

    def __init__(self, wanted: Filter, sink: Sink, passive: bool = False) -> None:
        self.passive = passive  # it is the bridge's own, and so does not keep a session open
        self.wanted = wanted
        self.sink = sink
        self.cut_off = trio.Event()
        # Until it has joined, its filter is left out of others' requests, which a refusal of it would fail.
        self.joined = False


class Subscriptions(ABC):
    """Keeps a server subscribed to just what one upstream session's subscribers want between them."""

    def __init__(self, settings: ServerSettings, connection: Connection, nursery: trio.Nursery) -> None:
        self.subscribers: set[Subscriber] = set()
        self._settings = settings
        self._connection = connection
        self._nursery = nursery
        self._syncing = trio.Lock()
        self._trim_due = False
        self._closed = False

    @abstractmethod
    async def _subscribe(self, wanted: Filter) -> Filter:
        """Have the server send just these changes, and return those that it will."""

    @property
    def in_use(self) -> bool:
        return any(not subscriber.passive for subscriber in self.subscribers)

    def _wants(self) -> list[Filter]:
        return [each.wanted for each in self.subscribers if each.joined]

    async def add(self, subscriber: Subscriber) -> None:
        """Add a subscriber, and narrow its filter to what it will get. Call `remove` even if this fails."""
        self.subscribers.add(subscriber)
        await self._join(subscriber)
        if self._closed:
            subscriber.cut_off.set()

    async def _join(self, subscriber: Subscriber) -> None:
        async with self._syncing:
            granted = await self._subscribe(union([subscriber.wanted, *self._wants()]))
            subscriber.joined = True
        subscriber.wanted = subscriber.wanted.within(granted)

    def remove(self, subscriber: Subscriber) -> None:
        self.subscribers.discard(subscriber)
        if not self._closed and not self._trim_due:
            self._trim_due = True
            self._nursery.start_soon(self._trim)

    async def _trim(self) -> None:
        async with self._syncing:
            self._trim_due = False
            with suppress(ProtocolError):
                await self._subscribe(union(self._wants()))

    def publish(self, change: Notification) -> None:
        for subscriber in self.subscribers:
            if subscriber.wanted.admits(change):
                subscriber.sink(change)

    def cut_off(self) -> None:
        for subscriber in self.subscribers:
            subscriber.cut_off.set()

    def close(self) -> None:
        self._closed = True
        self.cut_off()


class LegacySubscriptions(Subscriptions):
    """Subscribes to each resource of a legacy server once. Changes to its lists come unasked."""

    def __init__(self, settings: ServerSettings, connection: Connection, nursery: trio.Nursery) -> None:
        super().__init__(settings, connection, nursery)
        self.uris: set[str] = set()

    async def _join(self, subscriber: Subscriber) -> None:
        if subscriber.wanted.resource_subscriptions:
            await super()._join(subscriber)
        subscriber.joined = True

    def unsubscribed(self, uri: str) -> None:
        """Note that the client of a dedicated session has sent `resources/unsubscribe` itself."""
        self.uris.discard(uri)
        for subscriber in self.subscribers:
            rest = tuple(each for each in subscriber.wanted.resource_subscriptions if each != uri)
            subscriber.wanted = structs.replace(subscriber.wanted, resource_subscriptions=rest)

    async def _subscribe(self, wanted: Filter) -> Filter:
        # Others wait meanwhile, so each loop ends at the first request that the server ignores.
        for uri in self.uris.difference(wanted.resource_subscriptions):
            self.uris.discard(uri)
            with trio.move_on_after(_TIMEOUT) as wait:
                await self._connection.try_request("resources/unsubscribe", fields(uri=uri))
            if wait.cancelled_caught:
                break
        for uri in set(wanted.resource_subscriptions) - self.uris:
            self.uris.add(uri)  # first, so that it is undone if we are cancelled
            accepted = None
            with trio.move_on_after(_TIMEOUT) as wait:
                accepted = await self._connection.try_request("resources/subscribe", fields(uri=uri))
            if accepted is None:
                self.uris.discard(uri)
            if wait.cancelled_caught:
                break
        return structs.replace(wanted, resource_subscriptions=tuple(self.uris))


class ModernSubscriptions(Subscriptions):
    """Keeps one `subscriptions/listen` stream, and replaces it when the subscribers want something else."""

    def __init__(
        self, settings: ServerSettings, connection: Connection, nursery: trio.Nursery, meta: Fields
    ) -> None:
        super().__init__(settings, connection, nursery)
        self._meta = meta
        self._stream: PendingRequest | None = None
        self._asked = self._granted = Filter()
        self._opening: tuple[PendingRequest, trio.CancelScope] | None = None
        self._acknowledged: Filter | None = None
        self._refusal: ProtocolError | None = None
        self._refused = Filter()
        self._backoff = Backoff()

    async def _subscribe(self, wanted: Filter) -> Filter:
        if wanted != self._asked:
            stream, granted = await self._open(wanted) if wanted != Filter() else (None, wanted)
            # The old stream is closed last, so that no change falls between the two.
            old, self._stream, self._asked, self._granted = self._stream, stream, wanted, granted
            self._end(old)
        return self._granted

    async def _open(self, wanted: Filter) -> tuple[PendingRequest, Filter]:
        if self._refusal and self._backoff.remaining and wanted == self._refused:
            raise self._refusal.with_traceback(None)
        stream = self._connection.start(
            "subscriptions/listen", fields(notifications=wanted, _meta=self._meta)
        )
        self._acknowledged = None
        try:
            with trio.move_on_after(_TIMEOUT) as wait:
                self._opening = (stream, wait)
                await stream.settled.wait()
        except BaseException:
            self._end(stream)
            raise
        finally:
            self._opening = None
        if self._acknowledged is not None and stream.outcome is None:
            self._backoff.reset()
            return stream, self._acknowledged
        self._end(stream)
        if isinstance(stream.outcome, BridgeError):
            self._refusal = stream.outcome
        else:
            said = read(stream.outcome.body, "message", str) if isinstance(stream.outcome, Reply) else None
            text = f"The server refused subscriptions/listen: {(said or 'no acknowledgement came.')[:200]}"
            self._refusal = self._settings.error("upstream_error", text, may_have_run=False)
        self._refused = wanted
        self._backoff.fail()
        raise self._refusal

    def _end(self, stream: PendingRequest | None) -> None:
        if stream and stream.outcome is None:
            self._connection.cancel(stream)
            self._connection.forget(stream)

    def on_acknowledged(self, message: Notification, via_request: int | None) -> None:
        id = via_request or read(member(message.params, "_meta"), SUBSCRIPTION_ID, int)
        if self._opening and self._opening[0].id == id:
            self._acknowledged = read(message.params, "notifications", Filter) or Filter()
            self._opening[1].cancel()

    def on_ended(self, id: object) -> None:
        """The server has answered or cancelled a request. If that was the stream, cut the subscribers off."""
        if self._stream and self._stream.id == id:
            self._connection.forget(self._stream)
            self._stream, self._asked, self._granted = None, Filter(), Filter()
            self.cut_off()

    def publish(self, change: Notification) -> None:
        super().publish(to_legacy.untagged(change))
