"""Sign in to a server that uses OAuth, in your browser.

examples:
  # for your own use, with stdio, tools and call
  mcp-bridge login --url https://mcp.example.com/mcp
  # for your own calls through a running bridge
  mcp-bridge login --bridge https://bridge.example.com/servers/crm/mcp
  # for everyone who uses the bridge on this machine
  sudo mcp-bridge login --server crm

Over SSH, open the printed URL in a browser on your own machine. After you sign in, the browser lands on a
page that does not load. Paste that page's address into the terminal.
"""

import argparse

from bridge.cli.sign_in import targets
from bridge.oauth.steps import StepResult, TakeStep


def describe(parser: argparse.ArgumentParser) -> None:
    targets.add_options(parser)
    parser.add_argument(
        "--no-browser", action="store_true", help="print the sign-in URL, and open no browser"
    )


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.sign_in import browser

    async def sign_in(take: TakeStep) -> StepResult:
        return await browser.sign_in(take, opens=not arguments.no_browser, reads_paste=True)

    return targets.run(arguments, sign_in)
