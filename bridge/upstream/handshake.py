"""The opening of a legacy session."""

import trio

from bridge import __version__
from bridge.core.settings import ServerSettings
from bridge.protocol.fields import fields, read
from bridge.protocol.identity import Identity, from_initialize
from bridge.protocol.jsonrpc import Notification
from bridge.protocol.profile import Profile, offer
from bridge.protocol.revisions import LEGACY
from bridge.upstream.connection import Connection


async def initialize(connection: Connection, settings: ServerSettings, profile: Profile) -> Identity:
    client = {"name": "mcp-bridge", "version": __version__}
    params = fields(protocolVersion=LEGACY[0], capabilities=offer(profile), clientInfo=client)
    reply = await connection.request("initialize", params)
    if reply.failed:
        said = (read(reply.body, "message", str) or "")[:200]
        raise settings.error("start_failed", "not_run", f"The server refused initialize: {said}")
    identity = from_initialize(reply.body, settings.name)
    if identity.revision not in LEGACY:
        text = f"The server answered initialize with {identity.revision[:40]!r}, which is no legacy revision."
        raise settings.error("start_failed", "not_run", text)
    await connection.begin(identity.revision, Notification("notifications/initialized"))
    return identity


async def let_roots_settle(connection: Connection, asked: trio.Event) -> None:
    """Hold the first call until a server that asks for roots as it starts has had time to apply them.

    The protocol has no signal for that. The pings make the waits count from when the server got there.
    """
    with trio.move_on_after(2):
        await connection.try_request("ping", {})
    with trio.move_on_after(0.5):
        await asked.wait()
    if asked.is_set():
        with trio.move_on_after(2):
            await connection.try_request("ping", {})
        await trio.sleep(0.1)
