"""List a server's tools, with their arguments.

examples:
  mcp-bridge tools -- npx -y @modelcontextprotocol/server-memory
  mcp-bridge tools --url http://127.0.0.1:8750/servers/files/mcp
  mcp-bridge tools --config bridge.toml --server files --json

The exit status is 0 if the server gave its list, 1 if it did not, and 2 for a mistake in the command.
"""

import argparse
from functools import partial

from bridge.cli.client import listing, target, visit


def describe(parser: argparse.ArgumentParser) -> None:
    parser.usage = f"mcp-bridge tools [--json] {target.USAGE}"
    text = 'print {"tools": [...]}, with the server\'s own definitions'
    parser.add_argument("--json", action="store_true", help=text)
    target.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return visit.run(arguments, partial(listing.show_tools, arguments.json))
