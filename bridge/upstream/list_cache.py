"""Pages of a server's lists, kept while they are fresh."""

from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress

import trio
from msgspec import Raw, Struct, structs

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import SingleFlight
from bridge.core.interface import Call, Outcome
from bridge.protocol.jsonrpc import ProtocolError, Reply
from bridge.protocol.notifications import LIST_CHANGES, Filter
from bridge.protocol.raw_json import as_object, canonical, fields, read, without
from bridge.protocol.revisions import LISTS, TRACE_CONTEXT
from bridge.upstream.context import UpstreamContext
from bridge.upstream.session import UpstreamSession
from bridge.upstream.subscriptions import Subscriber

_OVERHEAD = 1024
_FEED_WAIT = 1  # for a modern server to agree to announce changes; without that, its `ttlMs` alone decides


class _Page(Struct, frozen=True):
    outcome: Outcome
    session: UpstreamSession
    feed: Subscriber | None
    version: int
    asked_at: float
    ttl: float
    size: int


class ListCache:
    def __init__(self, context: UpstreamContext) -> None:
        self._context = context
        self._pages: dict[Hashable, _Page] = {}  # oldest first
        self._size = 0
        self._in_flight: SingleFlight[Outcome] = SingleFlight()
        self._orders: BoundedDict[int, dict[int, int]] = BoundedDict(limits.KNOWN_LIST_ORDERS)

    def drop(self) -> None:
        self._context.list_changes.update(LIST_CHANGES.values())

    def _version(self, call: Call) -> int:
        return self._context.list_changes[call.method.partition("/")[0]]

    def _keys(self, call: Call) -> tuple[Hashable, Hashable]:
        """The caller's own, and the one that all callers share."""
        offers = self._context.offers
        request = call.method, canonical([call.params, without(call.meta, *TRACE_CONTEXT)])
        if not self._context.modern:
            return (request, offers.legacy_key(call.client)), None
        capabilities = canonical(offers.declared_to_modern(call.client))
        return (request, capabilities, call.client.caller), (request, capabilities)

    def applies(self, call: Call) -> bool:
        context = self._context
        if call.method not in LISTS or not context.settings.list_ttl or context.settings.forward_auth:
            return False
        return context.modern or not context.offers.has_own_session(call.client)

    async def serve(self, call: Call, fetch: Callable[[], Awaitable[Outcome]]) -> Outcome:
        keys, version = self._keys(call), self._version(call)
        for page in filter(None, map(self._pages.get, keys)):
            age = trio.current_time() - page.asked_at
            cut_off = page.session.state != "open" or (page.feed and page.feed.cut_off.is_set())
            if page.version == version and age < page.ttl and not cut_off:
                left = fields(ttlMs=int((page.ttl - age) * 1000)) if page.session.modern else {}
                return structs.replace(page.outcome, reply=Reply(page.outcome.reply.body | left), age=age)
        # Until the era is known, a legacy client may turn out to have a session, and so a list, of its own.
        alone = (
            call.client.client_session.nonce
            if call.client.client_session and not self._context.has_opened
            else None
        )
        return await self._in_flight.share((keys[0], version, alone, call.client.caller), fetch)

    async def fill(
        self, session: UpstreamSession, call: Call, run: Callable[[], Awaitable[Outcome]]
    ) -> Outcome:
        """Ask on `session`, and keep the page if nothing changes meanwhile."""
        if session.modern and session.lists_last:
            await self._hear_changes(session)
        version, asked_at = self._version(call), trio.current_time()
        outcome = await run()
        if outcome.reply.failed:
            return outcome
        body, (key, shared) = outcome.reply.body, self._keys(call)
        if session.modern:
            ttl = (read(body, "ttlMs", float) or 0) / 1000
            key = shared if read(body, "cacheScope", str) == "public" else key
            session.lists_last = ttl > 0 or any(page.session is session for page in self._pages.values())
            if not session.lists_last:
                _stop_hearing(session)
        else:
            ttl = self._context.settings.list_ttl
            outcome = structs.replace(outcome, reply=self._in_stable_order(key, call.method, outcome.reply))
        if ttl > 0 and session.modern == self._context.modern:
            size = _OVERHEAD + sum(
                map(
                    len,
                    (*body.values(), *call.params.values(), *call.meta.values(), call.client.capabilities),
                )
            )
            self._keep(key, _Page(outcome, session, session.list_feed, version, asked_at, ttl, size))
        return outcome

    def _keep(self, key: Hashable, page: _Page) -> None:
        if replaced := self._pages.pop(key, None):
            self._size -= replaced.size
        if page.size <= limits.CACHED_LIST_BYTES:
            self._pages[key] = page
            self._size += page.size
        while self._pages:
            key, oldest = next(iter(self._pages.items()))
            if self._size <= limits.CACHED_LIST_BYTES and trio.current_time() < oldest.asked_at + oldest.ttl:
                break
            self._size -= self._pages.pop(key).size

    async def _hear_changes(self, session: UpstreamSession) -> None:
        """A modern server announces changes only to a listener."""
        wanted = Filter(True, True, True).supported_by(session.description)
        if wanted == Filter() or (session.list_feed and not session.list_feed.cut_off.is_set()):
            return
        _stop_hearing(session)
        session.list_feed = feed = Subscriber(wanted, lambda _: None, passive=True)
        try:
            with suppress(ProtocolError), trio.move_on_after(_FEED_WAIT):
                await session.subscriptions.add(feed)
        finally:
            if not feed.joined and session.list_feed is feed:
                _stop_hearing(session)

    def _in_stable_order(self, key: Hashable, method: str, page: Reply) -> Reply:
        """A list that only changes its order would spoil a model's prompt cache. New entries go last."""
        items = (
            read(page.body, LISTS[method], list[Raw]) if method in ("tools/list", "prompts/list") else None
        )
        if not items:
            return page
        names = [hash(read(as_object(item) or {}, "name", str)) for item in items]
        before = self._orders.pop(hash(key), {})
        order = sorted(range(len(items)), key=lambda index: before.get(names[index], len(before)))
        self._orders[hash(key)] = {
            name: rank for rank, name in enumerate(dict.fromkeys(names[i] for i in order))
        }
        return Reply(page.body | fields(**{LISTS[method]: [items[index] for index in order]}))


def _stop_hearing(session: UpstreamSession) -> None:
    if session.list_feed:
        session.list_feed.cut_off.set()
        session.subscriptions.remove(session.list_feed)
        session.list_feed = None
