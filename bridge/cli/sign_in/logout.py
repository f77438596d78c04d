"""Sign out of a server.

Deletes the tokens that `login` stored, and asks the authorization server to revoke them if it can. Name the
server in the same way as you did for `login`.

examples:
  mcp-bridge logout --url https://mcp.example.com/mcp
  sudo mcp-bridge logout --server crm
"""

import argparse

from bridge.cli.sign_in import targets
from bridge.oauth.steps import SignInStep


def describe(parser: argparse.ArgumentParser) -> None:
    targets.add_options(parser)


def run(arguments: argparse.Namespace) -> int:
    return targets.run(arguments, lambda take: take(SignInStep("logout")))
