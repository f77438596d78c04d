"""Stand in for a server, for a client of either era that launches its servers.

Put this in front of the server's command in the client's configuration, or give it a URL, such as that
of a running `mcp-bridge serve`. Here --sessions defaults to sticky and --roots to client, and the command
inherits the whole environment. If a URL wants a sign-in, the browser opens once.

examples:
  mcp-bridge stdio -- npx -y @modelcontextprotocol/server-memory
  mcp-bridge stdio --url http://127.0.0.1:8750/mcp
"""

import argparse
import hashlib
import os
from collections.abc import AsyncIterator
from pathlib import Path

import trio

from bridge.cli import options
from bridge.cli.sign_in.own import own_sign_ins, state_home, with_own_sign_in
from bridge.config.validate_server import with_variables
from bridge.core.errors import ConfigError
from bridge.core.interface import ANONYMOUS, Upstream
from bridge.core.memory import Memory
from bridge.core.settings import ServerSettings
from bridge.core.state_dir import load_secrets
from bridge.core.tokens import Sealer
from bridge.daemon.service import SIGNALS
from bridge.front.stdio import StdioFront
from bridge.routing.process_context import ProcessContext
from bridge.routing.server import Server
from bridge.telemetry import logs
from bridge.telemetry.recorder import Telemetry
from bridge.upstream.child_environment import withheld_variables
from bridge.upstream.transports.reaper import Reaper

_STOPPING = "The bridge is shutting down."


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mcp-bridge stdio [OPTIONS] (-- COMMAND [ARG...] | --url URL)"
    options.add_server_options(parser)
    options.add_process_options(parser)


def run(arguments: argparse.Namespace) -> int:
    settings = options.settings_from(arguments, local=True)
    options.require_usable(settings)
    [server] = settings.servers
    if server.forward_auth:
        raise ConfigError("forward_auth: a client on stdio has no token to pass on. Use --header.")
    if server.command:
        # The client chose this environment for the server, and there is no other server to hide it from.
        server = with_variables(server, withheld_variables(server))
    server = with_own_sign_in(server)
    logs.configure(settings.log_level)
    sealer, reaper = Sealer(load_secrets(settings.secret_file, settings.state_dir)), Reaper()
    memory = Memory(settings.max_memory_bytes)
    process = ProcessContext(
        settings.state_dir,
        sealer,
        reaper,
        memory=memory,
        sign_ins=own_sign_ins(settings.state_dir),
        findings_dir=_findings_dir(server),
    )
    try:
        trio.run(_serve, server, process, os.dup(0), os.dup(1))
    finally:
        reaper.close()
    return 0


def _findings_dir(server: ServerSettings) -> str | None:
    """A place under the user's state directory.

    A client launches the bridge afresh each time, so without this every launch would probe the server again.
    """
    if (home := state_home()) is None or server.command is None:
        return str(home) if home else None
    # One command, such as `python server.py` or `npm start`, is another server in each project.
    try:
        project = Path(server.cwd or "").resolve()
    except OSError:  # the working directory has been deleted
        return None
    return str(home / "projects" / hashlib.sha256(bytes(project)).hexdigest()[:16])


def _server(settings: ServerSettings, process: ProcessContext, nursery: trio.Nursery) -> Server:
    if not settings.sign_in:
        return Server(settings, process, Telemetry())
    from bridge.cli.sign_in.on_demand import SignInOnDemand  # it needs an HTTP client

    def sign_in_on_demand(inner: Upstream) -> Upstream:
        accounts = server.rollout.current.accounts
        assert accounts
        return SignInOnDemand(inner, accounts.of(ANONYMOUS), nursery)

    server = Server(settings, process, Telemetry(), [sign_in_on_demand])
    return server


async def _serve(settings: ServerSettings, process: ProcessContext, input_fd: int, output_fd: int) -> None:
    async def stop_at_signal(signals: AsyncIterator[int]) -> None:
        await anext(signals)
        front.stop()
        await server.rollout.stop(_STOPPING)

    with trio.open_signal_receiver(*SIGNALS) as signals:
        async with (
            trio.lowlevel.FdStream(input_fd) as stdin,
            trio.lowlevel.FdStream(output_fd) as stdout,
            trio.open_nursery() as nursery,
        ):
            await nursery.start((server := _server(settings, process, nursery)).run)
            front = StdioFront(server.fronts, server.modern)
            nursery.start_soon(stop_at_signal, signals)
            await front.run(stdin, stdout)
            await server.stop(_STOPPING)
            nursery.cancel_scope.cancel()
