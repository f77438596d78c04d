"""Prints the messages on both sides of the bridge, for the demo."""

import json
import os
import shutil
import sys
import textwrap
from typing import Any

from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Message

_CLIENT_SIDE, _SERVER_SIDE, _BOLD = "36", "33", "1"


class Transcript:
    def __init__(self) -> None:
        self.showing = True
        self._colours = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        self._width = max(60, min(shutil.get_terminal_size().columns, 110))

    def _paint(self, colour: str, text: str) -> str:
        return f"\x1b[{colour}m{text}\x1b[0m" if self._colours else text

    def say(self, text: str) -> None:
        print("\n" + self._paint(_BOLD, textwrap.fill(text, self._width)) + "\n", flush=True)

    def show(self, colour: str, arrow: str, message: dict[str, Any]) -> None:
        text = json.dumps({key: value for key, value in message.items() if key != "jsonrpc"})
        if state := message.get("result", message.get("params", {})).get("requestState"):
            text = text.replace(state, state[:12] + "...")
        text = text.replace("io.modelcontextprotocol/", ".../")
        margin = len(arrow) + 2
        lines = textwrap.wrap(text, self._width - margin, break_on_hyphens=False)
        print(self._paint(colour, arrow) + "  " + ("\n" + " " * margin).join(lines), flush=True)

    def client_side(self, message: dict[str, Any], sent: bool) -> None:
        self.show(_CLIENT_SIDE, f"client {'->' if sent else '<-'} bridge          ", message)

    def server_side(self, message: Message, sent: bool) -> None:
        if self.showing:
            arrow = f"          bridge {'->' if sent else '<-'} server"
            self.show(_SERVER_SIDE, arrow, json.loads(jsonrpc.dump(message)))
