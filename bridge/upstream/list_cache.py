"""Pages of a server's lists, kept while they are fresh."""

from collections.abc import Awaitable, Callable, Hashable

import trio
from msgspec import Raw, Struct, structs

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import SingleFlight
from bridge.core.interface import Call, Outcome
from bridge.core.memory import Account, Kept
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.notifications import LIST_CHANGES
from bridge.protocol.raw_json import as_object, canonical, fields, read, size_of, without
from bridge.protocol.revisions import LISTS, TRACE_CONTEXT
from bridge.upstream.context import UpstreamContext
from bridge.upstream.pool.era_choice import EraChoice
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import CacheTerms, UpstreamSession


class _Page(Struct, frozen=True):
    """One cached page of a list, with all that decides whether it is still fresh."""

    outcome: Outcome
    session: UpstreamSession
    terms: CacheTerms
    version: int
    asked_at: float
    size: int


class ListCache:
    """Serves a generation's lists until they expire or change, or their upstream session ends."""

    def __init__(self, context: UpstreamContext, choice: EraChoice) -> None:
        self._context = context
        self._choice = choice
        self._memory = context.connector.context.memory
        self._pages: Kept[_Page] = Kept(self._memory)
        self._in_flight: SingleFlight[Outcome] = SingleFlight()
        self._orders: BoundedDict[int, dict[int, int]] = BoundedDict(limits.KNOWN_LIST_ORDERS)

    def drop(self) -> None:
        self._context.list_changes.update(LIST_CHANGES.values())

    def _version(self, call: Call) -> int:
        """How often the list that `call` asks for has changed. A page of an earlier version is stale."""
        return self._context.list_changes[call.method.partition("/")[0]]

    def _keys(self, call: Call) -> tuple[Hashable, Hashable]:
        """The key of a private page, and that of a public one."""
        request = call.method, canonical([call.params, without(call.meta, *TRACE_CONTEXT)])
        private, public = self._context.list_audiences(call.client, self._choice.home_of(call.client))
        return (request, private), (request, public)

    def applies(self, call: Call) -> bool:
        settings = self._context.settings
        if call.method not in LISTS or not settings.list_ttl or settings.forward_auth:
            return False
        return not self._choice.is_dedicated(call.client)

    async def serve(self, call: Call, fetch: Callable[[], Awaitable[Outcome]]) -> Outcome:
        keys = self._keys(call)
        size = max((page.size for page in map(self._pages.get, keys) if page), default=0)
        await Account(self._memory, self._context.settings.name, call.client.caller).wait_to_copy(size)
        version = self._version(call)
        for page in filter(None, map(self._pages.get, keys)):
            age, terms = trio.current_time() - page.asked_at, page.terms
            void = not page.session.is_open or (terms.void is not None and terms.void.is_set())
            if page.version == version and age < terms.ttl and not void:
                reply = page.session.from_cache(page.outcome.reply, terms.ttl - age)
                return structs.replace(page.outcome, reply=reply, age=age)
        # Until the era is known, a legacy client may yet get its own upstream session, and so its own list.
        client_session = None if self._context.eras.has_opened else call.client.client_session
        alone = client_session.nonce if client_session else None
        return await self._in_flight.share((keys[0], version, alone, call.client.caller), fetch)

    async def fill(self, session: UpstreamSession, lease: Lease, call: Call) -> Outcome:
        """Fetch a page on `session`, and cache it. It is served only if the list did not change meanwhile."""
        await session.prepare_to_cache()
        version, asked_at = self._version(call), trio.current_time()
        outcome = await session.run(lease, call)
        if outcome.reply.failed:
            return outcome
        terms, (private, public) = session.cache_terms(outcome.reply), self._keys(call)
        key = public if terms.public else private
        if terms.keep_order:
            outcome = structs.replace(outcome, reply=self._in_stable_order(key, call.method, outcome.reply))
        if terms.ttl > 0 and session.description.era == self._choice.home_of(call.client):
            size = sum(map(size_of, (outcome.reply.body, call.params, call.meta)))
            size += len(call.client.capabilities)
            if size <= limits.CACHED_LIST_BYTES:
                page = _Page(outcome, session, terms, version, asked_at, size)
                holder = f"lists {self._context.settings.name}"
                self._pages.put(key, page, holder, size, asked_at + terms.ttl, is_copy=True)
        return outcome

    def _in_stable_order(self, key: Hashable, method: str, page: Reply) -> Reply:
        """Put a page in its earlier order, with new entries last.

        A list that only changes its order would spoil a model's prompt cache.
        """
        if method not in ("tools/list", "prompts/list"):
            return page
        if not (items := read(page.body, LISTS[method], list[Raw])):
            return page
        names = [hash(read(as_object(item) or {}, "name", str)) for item in items]
        before = self._orders.pop(hash(key), {})
        order = sorted(range(len(items)), key=lambda index: before.get(names[index], len(before)))
        self._orders[hash(key)] = {
            name: rank for rank, name in enumerate(dict.fromkeys(names[i] for i in order))
        }
        return Reply(page.body | fields(**{LISTS[method]: [items[index] for index in order]}))
