"""The upstream session with a modern server."""

from contextlib import suppress

import trio
from msgspec import structs

from bridge.core.interface import Call, Client, Origin, Outcome
from bridge.protocol import jsonrpc
from bridge.protocol.envelope import own_meta
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply, Request
from bridge.protocol.notifications import TOOLS_CHANGED, Filter
from bridge.protocol.raw_json import fields, member, read, value_of, with_meta
from bridge.protocol.revisions import SESSION_REQUESTS
from bridge.upstream.connection import PendingRequest
from bridge.upstream.modern.call import ModernCall, request_meta
from bridge.upstream.multiplexer import Multiplexer
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import CacheTerms, Opened, UpstreamSession
from bridge.upstream.subscriptions import ModernSubscriptions, Subscriber

_WATCH_WAIT = 1  # for the server to agree to announce changes; without that, its `ttlMs` alone decides


class ModernSession(UpstreamSession):
    """A process or URL that is known to speak the modern era. Its requests stand alone, side by side."""

    subscriptions: ModernSubscriptions

    def __init__(self, opened: Opened) -> None:
        self._own_meta = meta = own_meta(opened.description.revision)
        super().__init__(
            opened, ModernSubscriptions(opened.context.settings, opened.connection, opened.nursery, meta)
        )
        self._multiplexer = Multiplexer(opened, self.leases)
        self._list_watcher: Subscriber | None = None  # hears of changes, for the list cache
        self._lists_last = True  # as far as is known, the server's lists are worth caching
        self._lists_fresh_until = 0.0

    async def run(self, lease: Lease, call: Call) -> Outcome:
        if call.method.startswith("tasks/"):
            if call.client.era == "legacy":
                return self._multiplexer.no_such_task(call)
            self._check_process(call)
        if call.method in SESSION_REQUESTS:
            return self._multiplexer.acknowledge(call)
        outcome = await ModernCall(self._context, self, lease, call).run()
        return structs.replace(outcome, origin=Origin(session=self.nonce))

    def _check_process(self, call: Call) -> None:
        """Where callers share a process, a new one may give an old task's id to another caller's task."""
        settings = self._settings
        shared = settings.sessions == "single" or not settings.isolate_callers
        if (
            shared
            and self.connection.transport.runs_server
            and call.origin
            and call.origin.session != self.nonce
        ):
            text = "The process that ran this task has ended. It was not run again."
            raise settings.error("interrupted", text, may_have_run=True).with_code(jsonrpc.INVALID_PARAMS)

    async def ping(self) -> None:
        await self.connection.try_request("server/discover", fields(_meta=self._own_meta))

    def tell(self, client: Client, notification: Notification) -> None:
        meta = member(notification.params, "_meta") | request_meta(self._context, self.description, client)
        self.connection.send(Notification(notification.method, with_meta(notification.params, meta)))

    def _cancel_wait(self) -> float:
        return self._cancel_grace

    # What the connection reports

    def on_message(self, message: Request | Notification, via_request: int | None) -> None:
        if isinstance(message, Request):
            self.connection.refuse(message)  # a modern server asks in its results
        elif message.method == "notifications/cancelled":
            if jsonrpc.is_id(id := value_of(message.params.get("requestId"))):
                self.subscriptions.on_ended(id)
        elif message.method == "notifications/subscriptions/acknowledged":
            self.subscriptions.on_acknowledged(message, via_request)
        else:
            if message.method == TOOLS_CHANGED:
                self.catalog.invalidate()
            self._multiplexer.route(message, via_request)

    def on_settled(self, pending: PendingRequest) -> None:
        self.subscriptions.on_ended(pending.id)
        super().on_settled(pending)

    def on_expired(self) -> None:
        self.retire()  # its requests stand alone, so those that are running go on

    # For the list cache

    async def prepare_to_cache(self) -> None:
        """A modern server announces changes only to a subscriber."""
        wanted = Filter(True, True, True).supported_by(self.description)
        watching = self._list_watcher and not self._list_watcher.cut_off.is_set()
        if watching or not self._lists_last or wanted == Filter():
            return
        self._stop_watching()
        self._list_watcher = watcher = Subscriber(wanted, lambda _: None, passive=True)
        try:
            with suppress(ProtocolError), trio.move_on_after(_WATCH_WAIT):
                await self.subscriptions.add(watcher)
        finally:
            if not watcher.joined and self._list_watcher is watcher:
                self._stop_watching()

    def cache_terms(self, page: Reply) -> CacheTerms:
        ttl, now = (read(page.body, "ttlMs", float) or 0) / 1000, trio.current_time()
        self._lists_fresh_until = max(self._lists_fresh_until, now + ttl)
        self._lists_last = now < self._lists_fresh_until
        if not self._lists_last:
            self._stop_watching()
        public = read(page.body, "cacheScope", str) == "public"
        return CacheTerms(ttl, public, void=self._list_watcher.cut_off if self._list_watcher else None)

    def from_cache(self, page: Reply, seconds_left: float) -> Reply:
        return Reply(page.body | fields(ttlMs=int(seconds_left * 1000)))

    def _stop_watching(self) -> None:
        if self._list_watcher:
            self._list_watcher.cut_off.set()
            self.subscriptions.remove(self._list_watcher)
            self._list_watcher = None
