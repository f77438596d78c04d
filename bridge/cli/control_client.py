"""Giving a command to a running bridge, through its control socket."""

import argparse
import json
from collections.abc import Callable
from contextlib import ExitStack

import msgspec
import trio

from bridge.cli import terminal
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.daemon.control import SHIPPED_PATH, Command, CommandVerdict
from bridge.telemetry import logs

_TIMEOUT = 180  # seconds, which is enough for an upgrade that must wait for another to fail


def add_options(parser: argparse.ArgumentParser) -> None:
    text = f"the bridge's control socket, usually `control` in its --state-dir (default: {SHIPPED_PATH})"
    parser.add_argument("--control-socket", default=SHIPPED_PATH, metavar="PATH", help=text)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(
    name: str, arguments: argparse.Namespace, summary: Callable[[CommandVerdict], str], server: str = ""
) -> int:
    """Give a command, print what became of it, and return the exit status."""
    verdict = trio.run(ask, arguments.control_socket, Command(name, server=server))
    if isinstance(verdict, str):
        printed, complaint = {"ok": False, "why": verdict}, verdict
    else:
        outcome = "fell short" if verdict.restarted else "was refused"
        printed, complaint = msgspec.to_builtins(verdict), f"the {name} {outcome}: {verdict.why}"
    if arguments.json:
        print(json.dumps(printed, indent=2))
    if isinstance(verdict, str) or not verdict.ok:
        terminal.remark(complaint)
        return 1
    if not arguments.json:
        # As a unit's ExecReload, an unmarked line would be logged as an error.
        print(logs.with_priority(terminal.plain(summary(verdict)), "info", 1), flush=True)
    if verdict.need_restart:
        keys = ", ".join(verdict.need_restart)
        warning = terminal.plain(f"mcp-bridge: these keys take effect only at a restart: {keys}")
        terminal.progress(logs.with_priority(warning, "warning", 2))
    return 0


async def ask(path: str, command: Command) -> CommandVerdict | str:
    """The bridge's verdict, or else why there is none."""
    if isinstance(answer := await begin(path, command, _TIMEOUT), str):
        return answer
    verdict, lines = answer
    with lines:
        return verdict


async def begin(path: str, command: Command, seconds: float) -> tuple[CommandVerdict, JsonLines] | str:
    """Like `ask`, but also return the connection, for what follows the verdict. The caller closes it."""
    try:
        with trio.fail_after(seconds), ExitStack() as on_failure:
            lines = on_failure.enter_context(JsonLines(await trio.open_unix_socket(path)))
            await lines.send(command)
            verdict = await lines.receive(CommandVerdict)
            on_failure.pop_all()
            return verdict, lines
    except PermissionError:
        return f"{path} is open only to the bridge's own user, and to root."
    except OSError as cause:
        advice = "Is the bridge running, and is that its control socket? Name another with --control-socket."
        return f"cannot reach {path}: {cause.strerror or cause}. {advice}"
    except Disconnected:
        return f"{path} closed without a verdict. See the bridge's log."
    except trio.TooSlowError:
        return f"{path} gave no verdict within {seconds:g} s. See the bridge's log."
