"""What the bridge must know of an upstream session's tools before it calls one."""

from contextlib import suppress

import trio
from msgspec import Struct

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.protocol import tasks
from bridge.protocol.headers import ParamHeaders, annotated, param_headers_of
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import Fields, TooManyValues, fields, read
from bridge.protocol.revisions import Era
from bridge.protocol.to_legacy import wraps_output
from bridge.upstream.connection import Connection
from bridge.upstream.context import UpstreamContext

_TIMEOUT = 10
_LONGEST_PAUSE = 600
_TRAIT_KEYS = (b"x-mcp-header", b"taskSupport", b"outputSchema")  # a page with none of these is not decoded


class ToolTraits(Struct, frozen=True):
    """The parts of a tool's definition that change how the bridge calls it, or translates its result."""

    task_support: str | None = None
    wraps_output: bool = False
    annotations: ParamHeaders = {}


PLAIN = ToolTraits()


class ToolCatalog:
    """The traits of one upstream session's tools. It lists the tools at first need, and after a change."""

    def __init__(self, connection: Connection, context: UpstreamContext, era: Era) -> None:
        self._era = era
        self._context = context
        self._connection = connection
        # Only the tools whose traits differ from `PLAIN` are stored.
        self._special: BoundedDict[str, ToolTraits] = BoundedDict(limits.CATALOG_TOOLS)
        self._changes = 1
        self._listed_after = 0
        self._listing = trio.Lock()
        self._pause = 0.0  # after a listing that failed
        self._paused_until = 0.0

    def invalidate(self) -> None:
        self._changes += 1
        self._paused_until = 0.0

    def annotate(self, page: Reply) -> Reply:
        """A page of a legacy server's `tools/list`, with `header_params` applied."""
        wanted = self._context.settings.header_params
        tools = read(page.body, "tools", list[Fields]) if wanted else None
        for index, tool in enumerate(tools or ()):
            if tools and (name := read(tool, "name", str)) in wanted:
                try:
                    tools[index] = annotated(tool, wanted[name])
                except ValueError as why:
                    self._context.warn_once(f"ignored header_params.{name}", str(why))
        return Reply(page.body | fields(tools=tools)) if tools else page

    def learn(self, page: Reply) -> dict[str, str]:
        """Take in a page of `tools/list`. Returns the tools with invalid annotations, and why."""
        tools = bytes(page.body.get("tools", b""))
        invalid: dict[str, str] = {}
        if not self._special and not any(word in tools for word in _TRAIT_KEYS):
            return invalid
        for tool in read(page.body, "tools", list[Fields]) or []:
            name = read(tool, "name", str) or ""
            try:
                annotations = param_headers_of(tool)
            except ValueError as why:
                annotations, invalid[name] = {}, str(why)
            support = tasks.support_of(tool)
            self._special.pop(name, None)
            traits = ToolTraits(None if support == "forbidden" else support, wraps_output(tool), annotations)
            if traits != PLAIN:
                self._special[name] = traits
        return invalid

    async def traits(self, name: str, list_params: Fields) -> ToolTraits:
        if self._listed_after != self._changes:
            async with self._listing:
                changes = self._changes
                if self._listed_after != changes and trio.current_time() >= self._paused_until:
                    # A server that cannot list its tools may still be able to run them.
                    with trio.move_on_after(_TIMEOUT), suppress(TooManyValues):
                        if await self._list(list_params):
                            self._listed_after, self._pause = changes, 0
                    if self._listed_after != changes:
                        self._paused_until = trio.current_time() + self._pause
                        self._pause = min(max(4 * self._pause, _TIMEOUT), _LONGEST_PAUSE)
        return self._special.get(name, PLAIN)

    async def _list(self, params: Fields) -> bool:
        followed: list[str] = []
        for _ in range(limits.CATALOG_PAGES):
            page = await self._connection.try_request("tools/list", params)
            if page is None:
                return followed[-1:] == [""]  # some servers end a list with an empty cursor, and refuse it
            self.learn(page if self._era == "modern" else self.annotate(page))
            if (cursor := read(page.body, "nextCursor", str)) is None or cursor in followed:
                break
            followed.append(cursor)
            params = params | fields(cursor=cursor)
        return True
