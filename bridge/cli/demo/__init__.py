"""Watch a call cross the bridge, in each direction.

Starts a small server of each era behind a real bridge, calls a tool that asks a question as a client of
the other era, and prints the messages on both sides. Then it keeps serving the legacy one, so that you
can try a client of your own.
"""

import argparse
import json
import os
import shutil
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import trio

from bridge.cli import process
from bridge.config.validate import daemon_settings
from bridge.core.errors import ConfigError
from bridge.core.settings import DEFAULT_LISTEN, ServerSettings
from bridge.core.taps import SeenMessage
from bridge.daemon.lifecycle import Daemon
from bridge.daemon.service import SIGNALS
from bridge.protocol.framing import EventReader
from bridge.protocol.revisions import CLIENT_CAPABILITIES, NEWEST_MODERN, PROTOCOL_VERSION
from bridge.telemetry import logs

if TYPE_CHECKING:
    import httpx2

_CLIENT_SIDE, _SERVER_SIDE, _BOLD = "36", "33", "1"  # ANSI codes: cyan, yellow and bold
_ANY_PORT = "127.0.0.1:0"
_ANSWER = {"action": "accept", "content": {"name": "world"}}


class Transcript:
    """Prints the demo's narration, and the messages on each side of the bridge."""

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

    def server_side(self, seen: SeenMessage) -> None:
        if self.showing and seen.wire.party == "server":
            arrow = f"          bridge {'->' if seen.is_sent else '<-'} server"
            # This runs inside the bridge, which would log it as a bug. The client's next line ends the demo.
            with suppress(BrokenPipeError):
                self.show(_SERVER_SIDE, arrow, json.loads(seen.text))


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--listen", metavar="ADDRESS", help=f"HOST:PORT ({DEFAULT_LISTEN}; any port with --once)"
    )
    parser.add_argument("--once", action="store_true", help="exit after the calls")


def run(arguments: argparse.Namespace) -> int:
    logs.configure("warning")
    listen = arguments.listen or (_ANY_PORT if arguments.once else DEFAULT_LISTEN)
    if listen.startswith("unix:"):
        raise ConfigError("listen: the demo needs HOST:PORT.")
    return trio.run(_demo, listen, arguments.once)


def _bridge(era: Literal["legacy", "modern"], listen: str, transcript: Transcript) -> Daemon:
    script = str(Path(__file__).with_name("server.py"))
    server = ServerSettings(command=sys.executable, args=("-I", script, era), era=era)
    settings = daemon_settings({"listen": listen}, [server])
    daemon = Daemon(settings, process.bind_listeners(settings))
    daemon.taps.append(transcript.server_side)
    return daemon


async def _demo(listen: str, once: bool) -> int:
    import httpx2  # here, so that the other commands start without it

    transcript = Transcript()
    with trio.open_signal_receiver(*SIGNALS) as signals:
        legacy, modern = _bridge("legacy", listen, transcript), _bridge("modern", _ANY_PORT, transcript)
        async with legacy.serving():
            async with modern.serving(), httpx2.AsyncClient(trust_env=False, timeout=None) as http:
                worked = await _as_modern_client(http, legacy.urls[0], transcript)
                worked = worked and await _as_legacy_client(http, modern.urls[0], transcript)
                transcript.showing = False
            if worked and not once:
                transcript.say(
                    f"The legacy server is still at {legacy.urls[0]} for any client. Ctrl-C stops."
                )
                await anext(signals)
    return 0 if worked else 1


async def _as_modern_client(http: "httpx2.AsyncClient", url: str, transcript: Transcript) -> bool:
    async def call(id: int, **retry: object) -> dict[str, Any]:
        meta = {PROTOCOL_VERSION: NEWEST_MODERN.name, CLIENT_CAPABILITIES: {"elicitation": {}}}
        params = {"name": "greet", **retry, "_meta": meta}
        request = {"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params}
        headers = {
            "MCP-Protocol-Version": NEWEST_MODERN.name,
            "Mcp-Method": "tools/call",
            "Mcp-Name": "greet",
        }
        transcript.client_side(request, sent=True)
        headers["Accept"] = "application/json"
        response = (await http.post(url, json=request, headers=headers)).json()
        transcript.client_side(response, sent=False)
        return dict(response.get("result", {}))

    transcript.say(
        f"1. A stateless client ({NEWEST_MODERN.name}) calls a tool of a legacy server. The bridge "
        "shakes hands for it. The server asks a question, which the bridge returns as input_required."
    )
    asked = await call(1)
    if "inputRequests" not in asked:
        return False
    transcript.say(
        "2. The tool is still running, parked. The client repeats the call with its answer and the "
        "requestState. The bridge passes on the answer alone, so the tool runs once."
    )
    answers = dict.fromkeys(asked["inputRequests"], _ANSWER)
    return "content" in await call(2, inputResponses=answers, requestState=asked["requestState"])


async def _as_legacy_client(http: "httpx2.AsyncClient", url: str, transcript: Transcript) -> bool:
    session: dict[str, str] = {}

    def request(**message: object) -> "httpx2.Request":
        transcript.client_side(message, sent=True)
        return http.build_request("POST", url, json={"jsonrpc": "2.0", **message}, headers=session)

    transcript.say(
        "3. The reverse: a legacy client initialises, and the bridge asks a modern server who it is."
    )
    client = {"name": "demo", "version": "1.0"}
    params = {"protocolVersion": "2025-06-18", "capabilities": {"elicitation": {}}, "clientInfo": client}
    response = await http.send(request(id=1, method="initialize", params=params))
    transcript.client_side(response.json(), sent=False)
    session["Mcp-Session-Id"] = response.headers.get("Mcp-Session-Id", "")
    await http.send(request(method="notifications/initialized"))

    transcript.say("4. The server's input_required becomes a real request, and the answer becomes a retry.")
    response = await http.send(request(id=2, method="tools/call", params={"name": "greet"}), stream=True)
    reader, message = EventReader(2**20), {}
    async for chunk in response.aiter_bytes():
        for event in reader.feed(chunk):
            assert isinstance(event.data, bytes)
            transcript.client_side(message := json.loads(event.data), sent=False)
            if "method" in message:
                await http.send(request(id=message["id"], result=_ANSWER))
    return "result" in message
