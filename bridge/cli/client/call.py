"""Call one tool of a server, and print its result.

Write each argument as KEY=VALUE, and the value is converted to the type in the tool's schema. Repeat a KEY to
make an array, and write KEY.INNER=VALUE to fill in an object. To send JSON exactly as you wrote it, use
KEY:=JSON, or give all the arguments as one JSON object.

The result goes to stdout, and everything else to stderr. If the server asks a question, answer it at the
terminal, or pipe in one line for each field.

examples:
  mcp-bridge call get-sum a=2 b=3 -- npx -y @modelcontextprotocol/server-everything
  mcp-bridge call search query=tea tags=green tags=loose --url https://mcp.example.com/mcp
  mcp-bridge call search '{"query": "tea"}' --json --config bridge.toml --server shop
  echo yes | mcp-bridge call close_ticket id=7 -- python server.py

The exit status is 0 for a result, 1 for an error of the tool or the server, 2 for a mistake in the
command, in which case nothing was called, and 130 after Ctrl-C, which cancels the call.
"""

import argparse
from functools import partial

from bridge.cli.client import target, visit
from bridge.cli.client.arguments import parse
from bridge.cli.client.tool_call import call_tool
from bridge.core.errors import ConfigError


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"mcp-bridge call TOOL [KEY=VALUE... | JSON] [--json] {target.USAGE}"
    parser.add_argument("tool", metavar="TOOL", help="the tool's name, as `mcp-bridge tools` shows it")
    parser.add_argument("words", nargs="*", default=[], metavar="KEY=VALUE", help="the tool's arguments")
    parser.add_argument("--json", action="store_true", help='print the whole result, or {"error": ...}')
    target.add_options(parser)


def take_late_words(arguments: argparse.Namespace, extra: list[str]) -> list[str]:
    """Take the words that follow a flag, which argparse leaves over. Returns the unknown flags."""
    arguments.words = [*arguments.words, *(word for word in extra if not word.startswith("-"))]
    return [word for word in extra if word.startswith("-")]


def run(arguments: argparse.Namespace) -> int:
    if "=" in arguments.tool or arguments.tool.startswith("{") or not arguments.tool.isprintable():
        raise ConfigError("Give the tool's name first, and then its arguments.")
    return visit.run(arguments, partial(call_tool, arguments, parse(arguments.words)))
