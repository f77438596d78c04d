"""Serve MCP servers over HTTP to clients of either era: one at /mcp, or many from a file.

examples:
  mcp-bridge serve -- npx -y @modelcontextprotocol/server-everything stdio
  mcp-bridge serve --roots ~/project -- npx -y @modelcontextprotocol/server-filesystem
  mcp-bridge serve --url http://127.0.0.1:9000/mcp --header "Authorization: Bearer $TOKEN"
  mcp-bridge serve --config bridge.toml

SIGHUP reloads the file, SIGTERM lets the calls in flight finish, and Ctrl-C stops at once.
"""

import argparse
from functools import partial

import trio

from bridge.cli import options, process
from bridge.cli.preload import preload
from bridge.core.errors import ConfigError
from bridge.core.settings import DEFAULT_LISTEN
from bridge.daemon.lifecycle import Daemon
from bridge.daemon.signals import SIGNALS, Service
from bridge.telemetry import logs


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mcp-bridge serve [OPTIONS] (-- COMMAND [ARG...] | --url URL | --config FILE)"
    options.add_config_option(parser)
    add = parser.add_argument_group("clients").add_argument
    add("--listen", action="append", metavar="ADDRESS", help=f"HOST:PORT or unix:PATH ({DEFAULT_LISTEN})")
    add("--admin-listen", metavar="ADDRESS", help="where to serve the admin page and the metrics (off)")
    for key, text in (
        ("host", "a Host to accept besides loopback names"),
        ("origin", "a web page's Origin to accept"),
    ):
        add(f"--allowed-{key}", dest=f"allowed_{key}s", action="append", metavar=key.upper(), help=text)
    add(
        "--anonymous",
        action="store_true",
        default=None,
        help="allow a listener off loopback without authentication",
    )
    add("--drain-timeout", type=float, metavar="S", help="seconds for calls to finish after SIGTERM (30)")
    options.add_server_options(parser)
    options.add_process_options(parser)


def run(arguments: argparse.Namespace) -> int:
    load = partial(options.settings_from, arguments)
    settings = load()
    if not arguments.config:
        options.require_usable(settings)
    logs.configure(settings.log_level)
    preload(settings)
    try:
        daemon = Daemon(settings, process.bind_listeners(settings))
    except ConfigError as error:
        raise error.in_file(arguments.config) from None
    trio.run(_serve, Service(daemon, load))
    return 0


async def _serve(service: Service) -> None:
    with trio.open_signal_receiver(*SIGNALS) as signals:
        await service.run(signals, on_ready=process.collect_less_often)
