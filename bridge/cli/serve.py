"""Serve one MCP server over HTTP, at /mcp, to clients of either era.

examples:
  mcp-bridge serve -- npx -y @modelcontextprotocol/server-everything stdio
  mcp-bridge serve --roots ~/project -- npx -y @modelcontextprotocol/server-filesystem
  mcp-bridge serve --url http://127.0.0.1:9000/mcp --header "Authorization: Bearer $TOKEN"
"""

import argparse

import trio

from bridge.cli import options
from bridge.core.settings import DEFAULT_LISTEN, Settings
from bridge.daemon import logs
from bridge.daemon.daemon import STOP_SIGNALS, Daemon


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mcp-bridge serve [OPTIONS] (-- COMMAND [ARG...] | --url URL)"
    add = parser.add_argument_group("clients").add_argument
    add("--listen", action="append", metavar="ADDRESS", help=f"HOST:PORT or unix:PATH ({DEFAULT_LISTEN})")
    add("--allowed-host", action="append", metavar="HOST", help="a Host to accept besides loopback names")
    add("--allowed-origin", action="append", metavar="ORIGIN", help="an Origin to accept besides loopback")
    add("--anonymous", action="store_true", help="allow a listener off loopback without authentication")
    options.add_server_options(parser)
    options.add_process_options(parser)


def run(arguments: argparse.Namespace) -> int:
    logs.configure(arguments.log_level)
    settings = Settings(
        servers=(options.server_from(arguments),),
        listen=tuple(arguments.listen or [DEFAULT_LISTEN]),
        allowed_hosts=tuple(arguments.allowed_host or ()),
        allowed_origins=tuple(arguments.allowed_origin or ()),
        anonymous=arguments.anonymous,
        state_dir=options.state_dir(arguments),
        secret_file=arguments.secret_file,
    )
    trio.run(_serve, settings)
    return 0


async def _serve(settings: Settings) -> None:
    with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
        async with Daemon(settings).serving():
            await anext(signals)
