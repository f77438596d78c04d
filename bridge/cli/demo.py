"""Watch a call cross the bridge.

Starts a small legacy server behind a real bridge, makes one call that asks a question, and prints the
messages on both sides. Then it keeps serving, so that you can try a client of your own.
"""

import argparse
import json
import os
import shutil
import sys
import textwrap
from pathlib import Path
from typing import Any

import trio

from bridge.core.errors import ConfigError
from bridge.core.settings import DEFAULT_LISTEN, ServerSettings, Settings
from bridge.daemon import logs
from bridge.daemon.daemon import STOP_SIGNALS, Daemon
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Message
from bridge.protocol.revisions import CLIENT_CAPABILITIES, MODERN, PROTOCOL_VERSION

_CLIENT_SIDE, _SERVER_SIDE, _BOLD = "36", "33", "1"


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen", metavar="ADDRESS", help=f"HOST:PORT ({DEFAULT_LISTEN}; any port with --once)"
    )
    parser.add_argument("--once", action="store_true", help="exit after the call")


def run(arguments: argparse.Namespace) -> int:
    logs.configure("warning")
    listen = arguments.listen or ("127.0.0.1:0" if arguments.once else DEFAULT_LISTEN)
    if listen.startswith("unix:"):
        raise ConfigError("listen: the demo needs HOST:PORT.")
    script = str(Path(__file__).with_name("demo_server.py"))
    server = ServerSettings(command=sys.executable, args=("-I", script))
    return trio.run(_demo, Settings(servers=(server,), listen=(listen,)), arguments.once)


class _Transcript:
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
        margin = len(arrow) + 2
        lines = textwrap.wrap(text, self._width - margin, break_on_hyphens=False)
        print(self._paint(colour, arrow) + "  " + ("\n" + " " * margin).join(lines), flush=True)

    def client_side(self, message: dict[str, Any], sent: bool) -> None:
        self.show(_CLIENT_SIDE, f"client {'->' if sent else '<-'} bridge          ", message)

    def server_side(self, message: Message, sent: bool) -> None:
        if self.showing:
            arrow = f"          bridge {'->' if sent else '<-'} server"
            self.show(_SERVER_SIDE, arrow, json.loads(jsonrpc.dump(message)))


async def _demo(settings: Settings, once: bool) -> int:
    transcript = _Transcript()
    with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
        daemon = Daemon(settings, transcript.server_side)
        async with daemon.serving():
            worked = await _play(daemon.urls[0], transcript)
            transcript.showing = False
            if worked and not once:
                transcript.say(f"Still serving at {daemon.urls[0]} for a client of your own. Ctrl-C stops.")
                await anext(signals)
    return 0 if worked else 1


async def _play(url: str, transcript: _Transcript) -> bool:
    import httpx2

    async def call(id: int, **retry: object) -> dict[str, Any]:
        meta = {PROTOCOL_VERSION: MODERN, CLIENT_CAPABILITIES: {"elicitation": {}}}
        params = {"name": "greet", **retry, "_meta": meta}
        request = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
        headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "greet"}
        transcript.client_side(request, sent=True)
        response = (
            await http.post(url, json=request, headers=headers | {"Accept": "application/json"})
        ).json()
        transcript.client_side(response, sent=False)
        return dict(response.get("result", {}))

    async with httpx2.AsyncClient(trust_env=False, timeout=None) as http:
        transcript.say(
            f"1. A stateless client ({MODERN}) calls a tool of a legacy server. The bridge shakes hands for "
            "it. The server asks a question, which the bridge returns as input_required."
        )
        asked = await call(1)
        if "inputRequests" not in asked:
            return False
        transcript.say(
            "2. The tool is still running, parked. The client repeats the call with its answer and the "
            "requestState. The bridge passes on the answer alone, so the tool runs once."
        )
        answers = {key: {"action": "accept", "content": {"name": "world"}} for key in asked["inputRequests"]}
        return "content" in await call(2, inputResponses=answers, requestState=asked["requestState"])
