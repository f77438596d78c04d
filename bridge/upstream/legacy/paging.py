"""Finding the true end of a legacy server's list.

Some servers end a list with `nextCursor: ""`, or with the cursor that they were sent, and many legacy clients
stop there. A modern client must follow every cursor (server/utilities/pagination), and would never finish.
But an empty cursor is also a valid one, so the only way to tell is to ask for the page that it leads to.
"""

from contextlib import suppress

import trio

from bridge.core import limits
from bridge.core.errors import BridgeError
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import Fields, fields, raw, read, size_of, without
from bridge.protocol.revisions import LISTS
from bridge.upstream.connection import Connection

_TIMEOUT = 10
_BAD_CURSOR = (400, 422, 500)  # the HTTP statuses with which servers refuse a cursor, or fail to decode it


async def with_true_end(connection: Connection, method: str, params: Fields, page: Reply) -> Reply:
    """A page that was asked for with `params`, without its `nextCursor` if that leads to nothing new."""
    sent = read(params, "cursor", str)
    if page.failed or _cursor(page) is None or _cursor(page) not in ("", sent):
        return page
    # If no answer comes the cursor stays, since a list must not be cut short on a guess.
    with suppress(BridgeError), trio.move_on_after(_TIMEOUT):
        if _cursor(page) != sent:
            return page if await _empty_cursor_leads_on(connection, method, params, page) else _ended(page)
        # A cursor that repeats may stand for a position that the server keeps. Then each page is given only
        # once, and none can be cached by its cursor, so they are joined.
        for _ in range(limits.CATALOG_PAGES):
            following = await _page_at(connection, method, params)
            if not _names(method, following) - _names(method, page):
                return _ended(page)
            entries = _entries(method, page) + _entries(method, following)
            page = Reply(following.body | {LISTS[method]: raw(entries)})
            if _cursor(page) != sent or size_of(page.body) > limits.CACHED_LIST_BYTES:
                break
    return page


async def _empty_cursor_leads_on(connection: Connection, method: str, params: Fields, page: Reply) -> bool:
    known = _names(method, page)
    if read(params, "cursor", str) is not None:
        # Most servers take an empty cursor for none, and start again.
        first = await connection.request(method, without(params, "cursor"))
        if _cursor(first) == "":
            return False  # the client has already been where it leads
        known |= _names(method, first)
    return bool(_names(method, await _page_at(connection, method, params | fields(cursor=""))) - known)


async def _page_at(connection: Connection, method: str, params: Fields) -> Reply:
    try:
        return await connection.request(method, params)
    except BridgeError as cause:
        if cause.reason == "upstream_error" and cause.http_status in _BAD_CURSOR:
            return cause.reply
        raise


def _cursor(page: Reply) -> str | None:
    return read(page.body, "nextCursor", str)


def _ended(page: Reply) -> Reply:
    return Reply(without(page.body, "nextCursor"))


def _entries(method: str, page: Reply) -> list[Fields]:
    return [] if page.failed else read(page.body, LISTS[method], list[Fields]) or []


def _names(method: str, page: Reply) -> set[tuple[str | None, ...]]:
    """What identifies each entry of a page. The rest of an entry may differ from one listing to the next."""
    keys = ("name", "uri", "uriTemplate")
    return {tuple(read(entry, key, str) for key in keys) for entry in _entries(method, page)}
