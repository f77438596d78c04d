"""Sign in to a protected server, in the browser.

Over SSH, open the printed URL on your own machine. Its browser ends on a page that cannot be reached: paste
that page's address here.

examples:
  mcp-bridge login --url https://mcp.example.com/mcp          for your own `stdio --url`
  mcp-bridge login --bridge https://bridge.example.com/servers/crm/mcp
  sudo mcp-bridge login --server crm                          for all the callers of the running bridge
"""

import argparse

from bridge.cli.sign_in import targets
from bridge.oauth.steps import StepResult, TakeStep


def describe(parser: argparse.ArgumentParser) -> None:
    targets.add_options(parser)
    parser.add_argument("--no-browser", action="store_true", help="only print the URL")


def run(arguments: argparse.Namespace) -> int:
    from bridge.cli.sign_in import browser

    async def sign_in(take: TakeStep) -> StepResult:
        return await browser.sign_in(take, opens=not arguments.no_browser, reads_paste=True)

    return targets.run(arguments, sign_in)
