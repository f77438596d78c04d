"""Watch the messages that pass through a running bridge.

You see both sides: between clients and the bridge, and between the bridge and servers. Credentials are
masked, but arguments and results are not, so treat the output as you would your users' data. No call ever
waits for a tap. If the tap falls behind, it skips messages and says how many. It continues after an upgrade.

examples:
  sudo mcp-bridge tap
  mcp-bridge tap files --control-socket state/control
  mcp-bridge tap files --json | jq 'select(.kind == "error")'

It runs until Ctrl-C, or until the bridge stops. The exit status is 1 if there is no such server or group,
the bridge cannot be reached, or the connection to it is lost.
"""

import argparse
import select
import shutil
import signal
import sys
from contextlib import suppress

import trio

from bridge.admin.humanize import plural
from bridge.cli import control_client
from bridge.cli.control.tap_lines import TapLines
from bridge.cli.terminal import remark
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.daemon.control import Command
from bridge.daemon.tapping import Ending, TapEvent

_ATTACH_TIMEOUT = 10  # seconds
_WIDTH = 400  # of a line, unless a terminal shows it


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", nargs="?", default="", metavar="NAME", help="the server or group to watch (default: all)"
    )
    control_client.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` has it ignored
    return trio.run(_run, arguments)


async def _run(arguments: argparse.Namespace) -> int:
    async with trio.open_nursery() as nursery:
        nursery.start_soon(_end_with_stdout)
        exit_status = await _tap(arguments.control_socket, arguments.name, arguments.json)
        nursery.cancel_scope.cancel()
    return exit_status


async def _end_with_stdout() -> None:
    """In `tap | head`, end when `head` does, and not only at the next message."""
    (poll := select.poll()).register(sys.stdout, 0)
    while not any(events & select.POLLERR for _, events in poll.poll(0)):  # noqa: ASYNC110 (no other way)
        await trio.sleep(0.2)
    raise BrokenPipeError


async def _tap(path: str, name: str, as_json: bool) -> int:
    printer, pid = TapLines(), None
    while True:
        answer = await control_client.begin(path, Command("tap", server=name), _ATTACH_TIMEOUT)
        if isinstance(answer, str):
            remark(f"the tap has lost the bridge: {answer}" if pid else answer)
            return 1
        verdict, lines = answer
        with lines:
            if not verdict.ok:
                remark(f"the tap was refused: {verdict.why}")
                return 1
            where = f"{name or 'all servers'} (pid {verdict.pid}, {verdict.version})"
            if pid:
                remark(f"attached to {where}, which has taken over. Messages in between are not shown.")
            else:
                remark(f"attached to {where}. Ctrl-C ends the tap.")
            pid = verdict.pid
            ending = await _print_events(lines, printer, as_json)
        if ending == "stopped":
            remark("the bridge has stopped.")
            return 0
        if ending == "upgraded":
            remark("the bridge was upgraded.")
        else:
            await trio.sleep(0.2)  # a reader that lags is cut off at an upgrade, before it hears of that


async def _print_events(lines: JsonLines, printer: TapLines, as_json: bool) -> Ending | None:
    with suppress(Disconnected):
        while not (event := await lines.receive(TapEvent)).ending:
            width = shutil.get_terminal_size().columns if sys.stdout.isatty() else _WIDTH
            for record in printer.records(event.message) if event.message else ():
                print(record.as_json() if as_json else record.as_text(width), flush=True)
            if event.lost:
                remark(
                    f"lost {plural(event.lost, 'message')}, which came faster than the tap could take them."
                )
                if as_json:
                    print(f'{{"lost":{event.lost}}}', flush=True)
            if event.notice:
                remark(event.notice)
        return event.ending
    return None
