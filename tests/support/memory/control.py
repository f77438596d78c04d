"""Gives commands to a bridge in memory, as through its control socket."""

import json
from contextlib import asynccontextmanager

import trio

from bridge.cli.control.tap_lines import TapLines
from bridge.core.json_lines import JsonLines
from bridge.daemon.control import Command, CommandVerdict, send_command
from bridge.daemon.tapping import TapEvent
from tests.support.waiting import eventually


async def _connect(daemon):
    await eventually(lambda: daemon.events("serving"))
    return daemon.control()


async def restart(daemon, name="default"):
    return await send_command(Command("restart", server=name), await _connect(daemon))


class TapReader:
    """Reads only when it is asked to. `records` are what `--json` would print, and `text` the other form."""

    def __init__(self, lines, verdict):
        self.verdict, self.records, self.text, self.lost = verdict, [], "", 0
        self._lines, self._printer = lines, TapLines()

    async def read(self):
        """Return the records that have come since the last time."""
        before = len(self.records)
        while True:
            with trio.move_on_after(2) as silence:
                event = await self._lines.receive(TapEvent)
            if silence.cancelled_caught:
                return self.records[before:]
            self.lost += event.lost
            for record in self._printer.records(event.message) if event.message else ():
                self.records.append(json.loads(record.as_json()))
                self.text += record.as_text(200) + "\n"


@asynccontextmanager
async def tap(daemon, name=""):
    with JsonLines(await _connect(daemon)) as lines:
        await lines.send(Command("tap", server=name))
        yield TapReader(lines, await lines.receive(CommandVerdict))
