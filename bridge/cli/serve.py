"""Serve MCP servers over HTTP, to clients of either era.

Give one server as a command or a URL, and clients reach it at http://127.0.0.1:8750/mcp. Or list many in a
file, and clients reach each at /servers/NAME/mcp.

examples:
  mcp-bridge serve -- npx -y @modelcontextprotocol/server-everything stdio
  mcp-bridge serve --roots ~/project -- npx -y @modelcontextprotocol/server-filesystem
  mcp-bridge serve --url http://127.0.0.1:9000/mcp --header "Authorization: Bearer $TOKEN"
  mcp-bridge serve --config bridge.toml

Ctrl-C stops the bridge at once, and SIGTERM lets running calls finish first. SIGHUP makes it read its
configuration again, and SIGUSR2 switches it to the version that is now installed.
"""

import argparse
import signal

import trio

from bridge.cli import options, process
from bridge.cli.preload import preload, with_libraries
from bridge.cli.signals import STOP_SIGNALS
from bridge.core.errors import ConfigError
from bridge.core.json_lines import Disconnected
from bridge.core.settings import DEFAULT_LISTEN, Settings
from bridge.daemon import systemd
from bridge.daemon.lifecycle import Daemon
from bridge.daemon.service import COMMAND_SIGNALS, Service
from bridge.telemetry import logs
from bridge.upgrade.takeover import Takeover


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = "mcp-bridge serve [OPTIONS] (-- COMMAND [ARG...] | --url URL | --config FILE)"
    options.add_config_option(parser)
    add = parser.add_argument_group("clients").add_argument
    add(
        "--listen",
        action="append",
        metavar="ADDRESS",
        help=f"HOST:PORT or unix:PATH; repeatable (default: {DEFAULT_LISTEN})",
    )
    add(
        "--admin-listen",
        metavar="ADDRESS",
        help="where to serve the admin page and the metrics (default: nowhere)",
    )
    for key, text in (
        ("host", "a host name by which clients may reach the bridge, besides localhost; repeatable"),
        ("origin", "the origin of a web page that may call the bridge; repeatable"),
    ):
        add(f"--allowed-{key}", dest=f"allowed_{key}s", action="append", metavar=key.upper(), help=text)
    add(
        "--anonymous",
        action="store_true",
        default=None,
        help="let other machines connect without authentication, if --listen reaches them",
    )
    add(
        "--drain-timeout",
        type=float,
        metavar="S",
        help="seconds for calls to finish after SIGTERM (default: 30)",
    )
    add(
        "--upgrade-timeout",
        type=float,
        metavar="S",
        help="seconds for which the old process may stay after an upgrade (default: 3600)",
    )
    add(
        "--control-socket",
        metavar="PATH",
        help="the socket for the reload, upgrade, restart and tap commands "
        "(default: `control` in $RUNTIME_DIRECTORY or --state-dir)",
    )
    options.add_server_options(parser)
    options.add_process_options(parser)


def run(arguments: argparse.Namespace) -> int:
    takeover = Takeover.if_offered()
    try:
        _run(arguments, takeover)
    except ConfigError as error:
        if not takeover:
            process.turn_away_waiting_clients()
            raise
        takeover.refuse(str(error))  # the old process logs it
        return 2
    except Disconnected:  # the old process has called off the upgrade, or has died
        return 1
    return 0


def _run(arguments: argparse.Namespace, takeover: Takeover | None) -> None:
    if takeover:
        takeover.begin(detach=systemd.is_listening())

    def load() -> Settings:
        return with_libraries(options.settings_from(arguments))

    service = Service(_daemon(arguments, load(), takeover), load, takeover)
    try:
        trio.run(_serve, service)
    except ExceptionGroup as group:
        cause: BaseException = group
        while isinstance(cause, ExceptionGroup) and len(cause.exceptions) == 1:
            [cause] = cause.exceptions
        raise (cause if isinstance(cause, ConfigError | Disconnected) else group) from None


def _daemon(arguments: argparse.Namespace, settings: Settings, takeover: Takeover | None) -> Daemon:
    if not arguments.config:
        options.require_usable(settings)
    logs.configure(settings.log_level)
    preload(settings)
    try:
        if takeover:
            return Daemon(settings, takeover.listeners(), offer=takeover.offer)
        return Daemon(settings, process.bind_listeners(settings))
    except ConfigError as error:
        raise error.in_file(arguments.config) from None


async def _serve(service: Service) -> None:
    numbers = {*STOP_SIGNALS, *COMMAND_SIGNALS}
    for number in numbers:
        # The receiver puts this back at its end, so that a signal cannot spoil an exit that has begun.
        signal.signal(number, signal.SIG_IGN)
    with trio.open_signal_receiver(*numbers) as signals:
        await service.run(signals, on_ready=process.collect_less_often)
