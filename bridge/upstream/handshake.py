"""Opening a session, which is also how a server's era and transport are found.

Each dialect that the settings allow is tried in turn, the likeliest first. So a server that has been
upgraded or rolled back is found again by the next session that opens.
"""

from collections.abc import Awaitable, Callable

import trio

from bridge import __version__
from bridge.core.errors import BridgeError
from bridge.protocol import jsonrpc
from bridge.protocol.capabilities import ServerDescription, from_discover, from_initialize
from bridge.protocol.era_detection import listed_versions
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.raw_json import Fields, fields, raw, read
from bridge.protocol.revisions import (
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    LEGACY,
    MODERN,
    MODERN_CODES,
    PROTOCOL_VERSION,
)
from bridge.upstream.connection import Connection, PendingRequest
from bridge.upstream.context import UpstreamContext
from bridge.upstream.transports.base import Dialect, InitializeRefused, Rejected

BRIDGE_INFO = raw({"name": "mcp-bridge", "version": __version__})
# The `_meta` of a modern request that the bridge makes for no client in particular.
OWN_META = fields(**{PROTOCOL_VERSION: MODERN, CLIENT_CAPABILITIES: {}, CLIENT_INFO: BRIDGE_INFO})
_PROBE_WAIT = 5  # on stdio, where some legacy servers never answer

Dial = Callable[[Dialect], Awaitable[Connection]]


class Handshake:
    def __init__(self, context: UpstreamContext, dial: Dial, initialize: Fields) -> None:
        """`dial` ends the session's connection, if it has one, and makes another."""
        self._context = context
        self._settings = context.settings
        self._dial = dial
        self._initialize_params = initialize
        self._connection: Connection | None = None
        self._silent_probe: PendingRequest | None = None

    async def run(self) -> tuple[Dialect, ServerDescription]:
        refusals: dict[Dialect, BridgeError] = {}
        for dialect in sorted(self._context.dialects, key=lambda dialect: dialect != self._context.dialect):
            try:
                return dialect, await (self._probe() if dialect == "modern" else self._legacy(dialect))
            except Rejected as refusal:
                refusals[dialect] = refusal
        if self._silent_probe and self._connection and not self._connection.closed:
            try:  # it may be a modern server that was slow to start
                return "modern", await self._judge(self._connection, await self._silent_probe.reply())
            except Rejected:
                pass
        raise refusals.get("legacy") or refusals.popitem()[1]

    async def _connect(self, dialect: Dialect) -> Connection:
        # One process can hear both openings, and starting another may take many seconds.
        if self._connection is None or self._connection.closed or not self._connection.transport.runs_server:
            self._connection, self._silent_probe = await self._dial(dialect), None
        return self._connection

    def _message(self, reply: Reply) -> str:
        return self._settings.redact(read(reply.body, "message", str) or "it lists no modern revision.")[:200]

    def _rejected(self, text: str) -> Rejected:
        return Rejected(self._settings.name, "start_failed", text, may_have_run=False)

    async def _first_reply(self, connection: Connection, pending: PendingRequest) -> Reply:
        connection.takes_stray_errors = pending.id
        try:
            return await pending.reply()
        except BridgeError as cause:
            if cause.reason == "server_exited":
                raise self._rejected(str(cause)) from None  # as some do at a method they do not know
            raise
        finally:
            connection.takes_stray_errors = None

    async def _probe(self) -> ServerDescription:
        connection = await self._connect("modern")
        pending = connection.start("server/discover", fields(_meta=OWN_META))
        # Once `initialize` has been refused, or if it may not be sent, there is nothing else to try.
        may_give_up = (
            connection.transport.may_stay_silent
            and self._context.modern
            and "legacy" in self._context.dialects
        )
        with trio.move_on_after(_PROBE_WAIT if may_give_up else self._settings.start_timeout):
            return await self._judge(connection, await self._first_reply(connection, pending))
        self._silent_probe = pending
        raise self._rejected("The server did not answer server/discover.")

    async def _judge(self, connection: Connection, reply: Reply) -> ServerDescription:
        if reply.failed and MODERN in listed_versions(reply):
            reply = await connection.request("server/discover", fields(_meta=OWN_META))
        versions = listed_versions(reply)
        if MODERN in versions and not reply.failed:
            return from_discover(reply.body, self._settings.name)
        if versions and not set(versions) & {MODERN, *LEGACY}:
            text = f"The server speaks only {', '.join(versions)[:200]}, which the bridge does not."
            raise self._settings.error("start_failed", text, may_have_run=False)
        text = f"The server refused server/discover: {self._message(reply)}"
        if reply.code in (jsonrpc.HEADER_MISMATCH, jsonrpc.MISSING_CAPABILITY):
            raise self._settings.error("start_failed", text, may_have_run=False)
        raise self._rejected(text)

    async def _legacy(self, dialect: Dialect) -> ServerDescription:
        earlier = self._connection
        connection = await self._connect(dialect)
        try:
            return await self._initialize(connection)
        except BridgeError:
            if connection is not earlier or not connection.closed:
                raise
        # The probe killed it, only not at once.
        return await self._initialize(await self._connect(dialect))

    async def _initialize(self, connection: Connection) -> ServerDescription:
        pending = connection.start("initialize", self._initialize_params)
        # A stray error may be the late reply to a probe.
        reply = await (pending.reply() if self._silent_probe else self._first_reply(connection, pending))
        if reply.failed:
            wrong_era = reply.code in (jsonrpc.METHOD_NOT_FOUND, *MODERN_CODES)
            text = f"The server refused initialize: {self._message(reply)}"
            raise (Rejected if wrong_era else InitializeRefused)(
                self._settings.name, "start_failed", text, may_have_run=False
            )
        description = from_initialize(reply.body, self._settings.name)
        if description.revision not in LEGACY:
            raise self._rejected(
                f"The server answered initialize with revision {description.revision[:40]!r}."
            )
        await connection.begin(description.revision, Notification("notifications/initialized"))
        return description
