"""Chooses the subcommand, and turns a `ConfigError` or a closed pipe into an exit status."""

import argparse
import difflib
import os
import re
import signal
import sys
from typing import TextIO

from bridge import __version__
from bridge.cli import check, demo, diff, import_, report, serve, status, stdio, terminal
from bridge.cli.client import call, tools
from bridge.cli.control import reload, restart, tap, upgrade
from bridge.cli.sign_in import login, logout
from bridge.config.decode import keys_of
from bridge.core.errors import ConfigError
from bridge.core.settings import ServerSettings, Settings
from bridge.telemetry.log_writer import STDERR

_COMMANDS = {
    "serve": serve,
    "stdio": stdio,
    "check": check,
    "tools": tools,
    "call": call,
    "import": import_,
    "login": login,
    "logout": logout,
    "diff": diff,
    "status": status,
    "report": report,
    "reload": reload,
    "upgrade": upgrade,
    "restart": restart,
    "tap": tap,
    "demo": demo,
}
# What a shell reports for a command that SIGPIPE ended. The signal itself stays ignored, since it would also
# end the process when a client or a server closes its end.
_PIPE_CLOSED = 128 + signal.SIGPIPE


def main(argv: list[str] | None = None) -> int:
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:  # it was closed at the start, as by `>&-`
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
    try:
        try:
            exit_status = _run(sys.argv[1:] if argv is None else argv)
        finally:  # also when argparse exits, after --help
            _flush(sys.stderr)
            if not _flush(sys.stdout):
                raise BrokenPipeError
    except* BrokenPipeError:
        exit_status = _PIPE_CLOSED
    return exit_status


def _flush(stream: TextIO) -> bool:
    """Return False if nobody reads the stream. The rest is discarded, or Python would complain at exit."""
    try:
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return False
    except OSError:
        pass  # such as a full disk, which Python reports at exit
    return True


def _run(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="mcp-bridge",
        description="Lets MCP clients and servers of different protocol eras work together, unchanged.",
        epilog="New here? Try: mcp-bridge demo",
    )
    parser.add_argument("--version", action="version", version=f"mcp-bridge {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name, module in _COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        subparser = commands.add_parser(
            name,
            help=summary,
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        module.describe(subparser)
    # Everything after `--` is the server's own, however much it looks like one of our flags.
    split = argv.index("--") if "--" in argv else len(argv)
    arguments, extra = parser.parse_known_args(argv[:split] or ["--help"])
    if arguments.subcommand == "call":
        extra = call.take_late_words(arguments, extra)
    if extra:
        subparser = commands.choices[arguments.subcommand]
        subparser.error(f"unrecognized argument: {extra[0]}{_hint(extra[0], subparser)}")
    arguments.server_command = argv[split + 1 :]
    try:
        try:
            exit_status: int = _COMMANDS[arguments.subcommand].run(arguments)
        finally:
            STDERR.flush()
    except ConfigError as error:
        print(terminal.plain(f"mcp-bridge: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BaseExceptionGroup as group:
        if group.subgroup(KeyboardInterrupt) is None:
            raise
        return 130
    return exit_status


def _hint(argument: str, parser: argparse.ArgumentParser) -> str:
    """Advice to add to the error for an unrecognized argument, or an empty string."""
    flags = re.findall(r"^  (--[a-z-]+)", parser.format_help(), re.MULTILINE)
    if not argument.startswith("-"):
        if argument.endswith((".toml", ".json")) and "--config" in flags:
            return " (put --config before a file)"
        return " (put -- before the server's command)" if "--url" in flags else ""
    flag = argument.partition("=")[0]
    key = flag.lstrip("-").replace("-", "_")
    if "--config" in flags and key in keys_of(Settings) | keys_of(ServerSettings):
        return " (this key goes in the file that --config names)"
    nearest = difflib.get_close_matches("--listen" if flag == "--port" else flag, flags, 1, 0.7)
    return f" (the nearest is {nearest[0]})" if nearest else ""
