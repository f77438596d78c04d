"""Run as a stdio server, for a client that launches its own servers.

In the client's configuration, put `mcp-bridge stdio --` in front of the server's command. The client and
the server can then be of different eras. The server inherits the whole environment, --sessions defaults to
sticky, and --roots defaults to client.

With --url, the client gets a remote server. If that needs a sign-in, your browser opens the first time.

With --config, the client gets all the file's servers as one, and each tool is named SERVER__TOOL.

examples:
  mcp-bridge stdio -- npx -y @modelcontextprotocol/server-memory
  mcp-bridge stdio --url https://mcp.example.com/mcp
  mcp-bridge stdio --config servers.json
"""

import argparse
import os
from collections.abc import AsyncIterator
from pathlib import Path

import structlog
import trio
from msgspec import structs

from bridge.cli import options
from bridge.cli.client.own_server import as_users_own, findings_dir, signing_in
from bridge.cli.output import OutputFailed
from bridge.cli.sign_in.own import own_sign_ins
from bridge.cli.signals import STOP_SIGNALS
from bridge.config.validate_groups import ALL, members_of
from bridge.core.errors import ConfigError
from bridge.core.interface import Upstream
from bridge.core.memory import Memory
from bridge.core.settings import ServerSettings, Settings
from bridge.core.state_dir import load_secrets
from bridge.core.tokens import Sealer
from bridge.front.stdio import StdioFront
from bridge.routing.group.group import Group
from bridge.routing.mount import Mount
from bridge.routing.process_context import ProcessContext
from bridge.routing.server import Server
from bridge.telemetry import logs
from bridge.telemetry.recorder import Telemetry
from bridge.upstream.transports.reaper import Reaper

_STOPPING = "The bridge is shutting down."


class _ToClient(trio.abc.SendStream):
    """Stdout. The front takes any broken stream for a client that has gone, which a full disk is not."""

    def __init__(self, stream: trio.abc.SendStream) -> None:
        self._stream = stream

    async def send_all(self, data: bytes | bytearray | memoryview) -> None:
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError as error:
            if isinstance(cause := error.__cause__, OSError) and not isinstance(cause, ConnectionError):
                raise OutputFailed(cause) from None
            raise

    async def wait_send_all_might_not_block(self) -> None:
        await self._stream.wait_send_all_might_not_block()

    async def aclose(self) -> None:
        await self._stream.aclose()


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "mcp-bridge stdio [OPTIONS] (-- COMMAND [ARG...] | --url URL | --config FILE [--group NAME])"
    )
    options.add_config_option(parser)
    parser.add_argument("--group", metavar="NAME", help="with --config: serve only the servers of this group")
    options.add_server_options(parser)
    options.add_process_options(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments, local=True)
    group = arguments.group or ("mcp-bridge" if arguments.config else None)
    servers = _from_file(settings, arguments) if arguments.config else [_from_flags(settings, arguments)]
    # A variable that the file gives to one server, or has as a token, is not for the others to see.
    spoken_for = {secret for each in settings.servers for side in each.sides for secret in side.secrets}
    spoken_for = spoken_for | set(settings.auth.tokens.values()) if arguments.config else set()
    servers = [as_users_own(each, spoken_for) for each in servers]
    logs.configure(settings.log_level)
    for note in settings.notes:
        structlog.get_logger().warning("read a client's file", note=note)
    sealer, reaper = Sealer(load_secrets(settings.secret_file, settings.state_dir)), Reaper()
    memory = Memory(settings.max_memory_bytes)
    process = ProcessContext(
        settings.state_dir, sealer, reaper, memory=memory, sign_ins=own_sign_ins(settings.state_dir)
    )
    try:
        trio.run(_serve, servers, group, process, os.dup(0), os.dup(1))
    finally:
        reaper.close()
    return 0


def _from_flags(settings: Settings, arguments: argparse.Namespace) -> ServerSettings:
    if arguments.group:
        raise ConfigError("--group names a group of the file that --config gives.")
    options.require_usable(settings)
    if settings.servers[0].forward_auth:
        raise ConfigError("forward_auth: a client on stdio has no token to pass on. Use --header.")
    return settings.servers[0]


def _from_file(settings: Settings, arguments: argparse.Namespace) -> list[ServerSettings]:
    path, name = arguments.config, arguments.group
    if name is not None and name not in settings.groups:
        known = f"It has {', '.join(settings.groups)}." if settings.groups else "Leave out --group."
        raise ConfigError(f"{path}: it has no group named {name!r}. {known}")
    servers = {each.name: each for each in settings.servers if not _serves_file(each, path)}
    if not servers.keys() & (settings.groups[name].servers if name else servers):
        raise ConfigError(f"{path}: the only server to serve is this very command. Name the real ones.")
    try:
        members = settings.groups[name].servers if name else members_of([ALL], list(servers.values()))
    except ConfigError as error:
        raise error.in_file(path) from None
    return [servers[each] for each in members if each in servers]


def _serves_file(server: ServerSettings, path: Path) -> bool:
    """Whether an entry runs `stdio` on the very file that it is in, and so would start itself for ever."""
    named = (Path(server.cwd or "", each.removeprefix("--config=")) for each in server.args)
    return "stdio" in server.args and os.path.realpath(path) in map(os.path.realpath, named)


def _server(
    settings: ServerSettings, process: ProcessContext, telemetry: Telemetry, nursery: trio.Nursery
) -> Server:
    def sign_in_on_demand(inner: Upstream) -> Upstream:
        return signing_in(inner, server.rollout.current, nursery)

    process = structs.replace(process, findings_dir=findings_dir(settings))
    server = Server(settings, process, telemetry, [sign_in_on_demand])
    return server


async def _serve(
    settings: list[ServerSettings], group: str | None, process: ProcessContext, input_fd: int, output_fd: int
) -> None:
    """Serve the servers as the `group`, or else the only one as it is."""

    async def stop_at_signal(signals: AsyncIterator[int]) -> None:
        await anext(signals)
        front.stop()
        for server in servers:
            nursery.start_soon(server.rollout.stop, _STOPPING)

    with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
        async with (
            trio.lowlevel.FdStream(input_fd) as stdin,
            trio.lowlevel.FdStream(output_fd) as stdout,
            trio.open_nursery() as nursery,
        ):
            telemetry = Telemetry()
            servers = [_server(each, process, telemetry, nursery) for each in settings]
            mounts: list[Mount] = [*servers, *([Group(group, servers, process)] if group else [])]
            for mount in mounts:
                await nursery.start(mount.run)
            front = StdioFront(mounts[-1].fronts, mounts[-1].modern)
            nursery.start_soon(stop_at_signal, signals)
            await front.run(stdin, _ToClient(stdout))
            async with trio.open_nursery() as stopping:
                for mount in mounts:
                    stopping.start_soon(mount.stop, _STOPPING)
            nursery.cancel_scope.cancel()
