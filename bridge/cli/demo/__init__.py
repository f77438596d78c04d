"""Watch a tool call cross the bridge, in both directions.

Starts two small servers, one legacy and one modern, each behind a real bridge. A client of the other era
then calls a tool that asks a question, and you see what is sent on both sides. Afterwards the legacy
server stays available, so that you can try a client of your own.

examples:
  mcp-bridge demo --once
  mcp-bridge demo --once --wire    # every message, as JSON
"""

import argparse
import sys
from pathlib import Path
from typing import Literal

import httpx2
import trio

from bridge.cli import process
from bridge.cli.demo.acts import TO_LEGACY, TO_MODERN, Act
from bridge.cli.demo.story import Passage, Storyteller, revision_of
from bridge.cli.signals import STOP_SIGNALS
from bridge.config.validate import daemon_settings
from bridge.core.errors import ConfigError
from bridge.core.settings import DEFAULT_LISTEN, ServerSettings
from bridge.core.taps import SeenMessage
from bridge.daemon.lifecycle import Daemon
from bridge.telemetry import logs

_ANY_PORT = "127.0.0.1:0"


def describe(parser: argparse.ArgumentParser) -> None:
    text = f"the HOST:PORT to serve on (default: {DEFAULT_LISTEN}, or any free port with --once)"
    parser.add_argument("--listen", metavar="ADDRESS", help=text)
    parser.add_argument("--once", action="store_true", help="exit after the two calls")
    parser.add_argument("--wire", action="store_true", help="show every message as JSON, not just its gist")


def run(arguments: argparse.Namespace) -> int:
    logs.configure("warning")
    listen = arguments.listen or (_ANY_PORT if arguments.once else DEFAULT_LISTEN)
    if listen.startswith("unix:"):
        raise ConfigError("listen: the demo needs HOST:PORT.")
    return trio.run(_demo, listen, arguments.once, Storyteller(arguments.wire))


def _bridge(era: Literal["legacy", "modern"], listen: str) -> Daemon:
    script = str(Path(__file__).with_name("server.py"))
    server = ServerSettings(command=sys.executable, args=("-I", script, era), era=era)
    settings = daemon_settings({"listen": listen}, [server])
    return Daemon(settings, process.bind_listeners(settings))


async def _demo(listen: str, once: bool, teller: Storyteller) -> int:
    with trio.open_signal_receiver(*STOP_SIGNALS) as signals:
        legacy, modern = _bridge("legacy", listen), _bridge("modern", _ANY_PORT)
        async with legacy.serving():
            teller.say(
                "MCP has two eras, legacy and modern. Watch two real calls cross from one to the other."
            )
            async with modern.serving():
                if not (await _play(TO_LEGACY, legacy, teller) and await _play(TO_MODERN, modern, teller)):
                    return 1
            teller.say("")
            teller.say("Neither side was changed. To bridge a server of yours: mcp-bridge serve -- COMMAND")
            if not once:
                teller.say(f"The legacy server is still at {legacy.urls[0]} for any client. Ctrl-C stops.")
                await anext(signals)
    return 0


async def _play(act: Act, daemon: Daemon, teller: Storyteller) -> bool:
    """Make the act's call, and tell what the bridge saw of it. Returns whether the call worked."""
    seen: list[SeenMessage] = []
    daemon.taps.append(seen.append)
    async with httpx2.AsyncClient(trust_env=False, timeout=None) as http:
        await act.client(http, daemon.urls[0])
    daemon.taps.remove(seen.append)
    passages = [Passage.of(each) for each in seen if each.text]
    title = act.title.format(client=revision_of("client", passages), server=revision_of("server", passages))
    teller.tell(title, act.narration, passages)
    return passages[-1].kind == "result"
