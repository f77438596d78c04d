"""What the bridge must know of a session's tools before it calls one."""

import trio
from msgspec import Struct

from bridge.protocol.fields import Fields, fields, member, read
from bridge.protocol.headers import Mirrors, mirrors_of
from bridge.protocol.jsonrpc import Reply
from bridge.upstream.connection import Connection

_TIMEOUT = 10
_MAX_PAGES = 100


class Traits(Struct, frozen=True):
    needs_task: bool = False
    mirrors: Mirrors = {}


PLAIN = Traits()


class Catalog:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._special: dict[str, Traits] = {}  # tools that are not plain
        self._changes = 1
        self._listed_after = 0
        self._listing = trio.Lock()

    def invalidate(self) -> None:
        self._changes += 1

    def learn(self, page: Reply) -> None:
        """Take in a page of `tools/list`, the bridge's own or a client's."""
        tools = bytes(page.body.get("tools", b""))
        if not self._special and b"x-mcp-header" not in tools and b"taskSupport" not in tools:
            return
        for tool in read(page.body, "tools", list[Fields]) or []:
            name = read(tool, "name", str) or ""
            try:
                mirrors = mirrors_of(tool)
            except ValueError:
                mirrors = {}  # clients drop such a tool themselves
            traits = Traits(read(member(tool, "execution"), "taskSupport", str) == "required", mirrors)
            if traits == PLAIN:
                self._special.pop(name, None)
            else:
                self._special[name] = traits

    async def traits(self, name: str) -> Traits:
        if self._listed_after != self._changes:
            async with self._listing:
                changes = self._changes
                if self._listed_after != changes:
                    # A server that cannot list its tools may still be able to run them.
                    with trio.move_on_after(_TIMEOUT):
                        await self._list()
                    self._listed_after = changes
        return self._special.get(name, PLAIN)

    async def _list(self) -> None:
        params: Fields = {}
        for _ in range(_MAX_PAGES):
            page = await self._connection.try_request("tools/list", params)
            if page is None:
                return
            if not params:
                self._special.clear()
            self.learn(page)
            if (cursor := read(page.body, "nextCursor", str)) is None:
                return
            params = fields(cursor=cursor)
