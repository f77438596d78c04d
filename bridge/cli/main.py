"""Chooses the subcommand, and turns a `ConfigError` or a failed write into an exit status."""

import argparse
import difflib
import importlib
import os
import re
import shutil
import signal
import sys
import textwrap
from contextlib import suppress
from types import ModuleType
from typing import TextIO

from bridge import __version__
from bridge.cli import terminal
from bridge.cli.output import OutputFailed, discard, guard_stdout
from bridge.config.decode import keys_of
from bridge.core.errors import ConfigError
from bridge.core.settings import ServerSettings, Settings
from bridge.telemetry.log_writer import STDERR

# Each subcommand's module, under bridge.cli
_COMMANDS = {
    "serve": "serve",
    "stdio": "stdio",
    "check": "check",
    "tools": "client.tools",
    "call": "client.call",
    "import": "import_",
    "login": "sign_in.login",
    "logout": "sign_in.logout",
    "diff": "diff",
    "status": "status",
    "report": "report",
    "reload": "control.reload",
    "upgrade": "control.upgrade",
    "restart": "control.restart",
    "tap": "control.tap",
    "demo": "demo",
}
_DESCRIPTION = """Lets MCP clients and servers work together, whichever era of the protocol each one speaks.

Legacy means the revisions with `initialize` and sessions. Modern means 2026-07-28 and later, which have
neither. The bridge translates between the two, so neither side has to change.
"""
_EPILOG = """examples:
  mcp-bridge demo --once    # new here? Start with this
  mcp-bridge serve -- npx -y @modelcontextprotocol/server-memory
  mcp-bridge serve --help    # each command has its own help, with examples
"""
# What a shell reports for a command that SIGPIPE ended. The signal itself stays ignored, since it would also
# end the process when a client or a server closes its end.
_PIPE_CLOSED = 128 + signal.SIGPIPE


def main(argv: list[str] | None = None) -> int:
    for name in "stdin", "stdout", "stderr":
        if getattr(sys, name) is None:  # it was closed at the start, as by `>&-`
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_RDWR), "r" if name == "stdin" else "w"))
    guard_stdout()
    try:
        try:
            exit_status = _run(sys.argv[1:] if argv is None else argv)
        finally:  # also when argparse exits, after --help
            _flush(sys.stderr)
            if not _flush(sys.stdout):
                raise BrokenPipeError
    except* BrokenPipeError:
        exit_status = _PIPE_CLOSED
    except* OutputFailed as group:
        exit_status = os.EX_IOERR  # the other statuses each say something about the server or the arguments
        with suppress(OSError):
            terminal.remark(str(_first_in(group)))
    return exit_status


def _first_in(error: BaseException) -> BaseException:
    return _first_in(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _flush(stream: TextIO) -> bool:
    """Return False if nobody reads the stream."""
    try:
        stream.flush()
    except BrokenPipeError:
        discard(stream.fileno())
        return False
    except OSError:
        pass  # stderr is on a full disk, so there is nowhere to say so
    return True


def import_commands(argv: list[str]) -> dict[str, ModuleType]:
    """The subcommand that `argv` names, or else all. Importing only one lets `stdio` start sooner."""
    names = argv[:1] if argv and argv[0] in _COMMANDS else _COMMANDS
    return {name: importlib.import_module(f"bridge.cli.{_COMMANDS[name]}") for name in names}


def parse(argv: list[str]) -> argparse.Namespace:
    """The arguments, with the subcommand's function as `run`. Exits after --help, or at a mistake."""
    parser = argparse.ArgumentParser(
        prog="mcp-bridge",
        description=_fitted(_DESCRIPTION),
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"mcp-bridge {__version__}")
    commands = parser.add_subparsers(title="commands", dest="subcommand", metavar="COMMAND", required=True)
    modules = import_commands(argv)
    for name, module in modules.items():
        text = module.__doc__ or ""
        subparser = commands.add_parser(
            name,
            help=text.partition("\n")[0],
            description=_fitted(text),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
        )
        subparser.set_defaults(run=module.run)
        module.describe(subparser)
    # Everything after `--` is the server's own, however much it looks like one of our flags.
    split = argv.index("--") if "--" in argv else len(argv)
    arguments, extra = parser.parse_known_args(argv[:split] or ["--help"])
    if arguments.subcommand == "call":
        extra = modules["call"].take_late_words(arguments, extra)
    if extra:
        subparser = commands.choices[arguments.subcommand]
        subparser.error(f"unrecognized argument: {extra[0]}{_hint(extra[0], subparser)}")
    arguments.server_command = argv[split + 1 :]
    return arguments


def _fitted(text: str) -> str:
    """Wrap prose to the width that argparse gives the options. Examples stay whole, so they can be copied."""
    width = max(shutil.get_terminal_size().columns - 2, 40)
    return "\n\n".join(
        each if each.startswith("examples:") else textwrap.fill(each, width, break_on_hyphens=False)
        for each in text.split("\n\n")
    )


def _run(argv: list[str]) -> int:
    arguments = parse(argv)
    try:
        try:
            exit_status: int = arguments.run(arguments)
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
