"""Which tools the sides of a rollout mark as read-only, as far as the mirror needs to know."""

from collections.abc import Hashable
from functools import partial
from typing import NamedTuple

import trio

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.concurrency import SingleFlight
from bridge.core.interface import SILENT, Call, Client
from bridge.protocol.jsonrpc import INTERNAL_ERROR, ProtocolError
from bridge.protocol.raw_json import Fields, fields, member, read
from bridge.routing.generation import Generation

_LEAST_TTL = 1  # seconds


class _Listing(NamedTuple):
    names: frozenset[str]
    changes: int  # how often the server's list had changed by then
    until: float


class ReadOnlyTools:
    """Lists a side's tools for a caller, and remembers for `list_ttl` those with `readOnlyHint`."""

    def __init__(self) -> None:
        self._known: BoundedDict[Hashable, _Listing] = BoundedDict(limits.KNOWN_READ_ONLY_LISTS)
        self._listing: SingleFlight[frozenset[str]] = SingleFlight()

    def last_known(self, side: Generation, client: Client) -> frozenset[str]:
        """The names from the latest listing, however old that is."""
        known = self._known.get(_key(side, client))
        return known.names if known else frozenset()

    async def of(self, side: Generation, client: Client) -> frozenset[str]:
        """Raises `ProtocolError`."""
        known = self._known.get(key := _key(side, client))
        if (
            known
            and known.changes == side.context.list_changes["tools"]
            and trio.current_time() < known.until
        ):
            return known.names
        return await self._listing.share(key, partial(self._list, side, client))

    async def _list(self, side: Generation, client: Client) -> frozenset[str]:
        changes, names, cursors = side.context.list_changes["tools"], set[str](), list[str]()
        while len(cursors) < limits.CATALOG_PAGES and len(names) < limits.CATALOG_TOOLS:
            call = Call(client, "tools/list", fields(cursor=cursors[-1]) if cursors else {})
            if (reply := (await side.upstream.call(call, SILENT)).reply).failed:
                if cursors[-1:] == [""]:
                    break  # some servers end a list with an empty cursor, and refuse it
                raise ProtocolError(INTERNAL_ERROR, "The server did not list its tools.")
            page = reply.body
            for tool in read(page, "tools", list[Fields]) or ():
                if read(member(tool, "annotations"), "readOnlyHint", bool):
                    names.add(read(tool, "name", str) or "")
            if (cursor := read(page, "nextCursor", str)) is None or cursor in cursors:
                break
            cursors.append(cursor)
        until = trio.current_time() + max(side.settings.list_ttl, _LEAST_TTL)
        self._known[_key(side, client)] = listing = _Listing(frozenset(names), changes, until)
        return listing.names


def _key(side: Generation, client: Client) -> Hashable:
    return side.origin.generation, hash(client.caller)
