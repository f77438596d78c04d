"""Whose sign-in `login` and `logout` change, and how each step gets there."""

import argparse
from collections.abc import Awaitable, Callable
from functools import partial

import msgspec
import trio

from bridge.cli import admin_client, control_client, options, terminal
from bridge.cli.sign_in.own import own_sign_ins
from bridge.config import validate
from bridge.core.errors import ConfigError
from bridge.core.interface import ANONYMOUS
from bridge.core.net import split_socket
from bridge.daemon.control import SHIPPED_PATH, Command
from bridge.oauth.errors import OAuthError
from bridge.oauth.steps import METHOD, ROUTE, SignInStep, StepResult, TakeStep
from bridge.protocol.raw_json import as_object, member, read
from bridge.telemetry import logs

_STEP_TIMEOUT = 180  # seconds. In one step the bridge may make several requests of its own
# The flags that are for only some targets, by their `dest`
_ONLY_FOR = {
    "control_socket": ("server",),
    "ca_file": ("url", "bridge"),
    "headers": ("url", "bridge"),
    **dict.fromkeys(("state_dir", *options.CLIENT_FLAGS), ("url",)),
}


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--url", help="a server's URL, for your own use with stdio, tools and call")
    text = (
        'the URL, at a running bridge, of a server with sign_in = "caller". '
        "$MCP_BRIDGE_TOKEN tells the bridge who you are"
    )
    add("--bridge", metavar="URL", help=text)
    add("--server", metavar="NAME", help='a server with sign_in = "shared", in the bridge on this machine')
    add = parser.add_argument
    add(
        "--control-socket",
        metavar="PATH",
        help=f"with --server: the bridge's socket (default: {SHIPPED_PATH})",
    )
    add("--state-dir", metavar="DIR", help="with --url: where to keep the tokens; give stdio the same")
    add("--ca-file", metavar="FILE", help="certificates to trust, in place of the system's")
    options.add_header_option(parser)
    options.add_client_options(parser)


def run(arguments: argparse.Namespace, act: Callable[[TakeStep], Awaitable[StepResult]]) -> int:
    """Have `act` take its steps, print what became of them, and return the exit status."""
    target = next(name for name in ("url", "bridge", "server") if getattr(arguments, name) is not None)
    for dest, targets in _ONLY_FOR.items():
        if getattr(arguments, dest) is not None and target not in targets:
            flag = options.CLIENT_FLAGS.get(dest, "--" + dest.replace("_", "-").removesuffix("s"))
            raise ConfigError(f"{flag} goes with --{' or --'.join(targets)}.")
    logs.configure("critical")
    take = {"url": _own, "bridge": _at_bridge, "server": _at_daemon}[target](arguments)
    try:
        result = trio.run(act, take)
    except OAuthError as cause:
        terminal.remark(str(cause))
        return 1
    if not result.is_stored and target == "url":
        where = "--state-dir, or $XDG_STATE_HOME (by default ~/.local/state)"
        terminal.progress(f"mcp-bridge: that could not be stored. Check that you can write to {where}.")
        return 1
    print(terminal.plain(result.message))
    if not result.is_stored:
        terminal.progress("The bridge could not store that, so it lasts until it stops. Check its state_dir.")
    return 0


def _own(arguments: argparse.Namespace) -> TakeStep:
    from bridge.oauth.account import UserAccount
    from bridge.oauth.login import take_step

    arguments.sign_in = "shared"
    settings = options.settings_from(arguments, local=True)
    return partial(take_step, UserAccount(settings.servers[0], own_sign_ins(settings.state_dir), ANONYMOUS))


def _at_daemon(arguments: argparse.Namespace) -> TakeStep:
    async def take(step: SignInStep) -> StepResult:
        command = Command("sign-in", server=arguments.server, sign_in=step)
        verdict = await control_client.ask(arguments.control_socket or SHIPPED_PATH, command)
        if isinstance(verdict, str):
            raise OAuthError(verdict)
        if not isinstance(verdict.sign_in, StepResult):
            raise OAuthError(verdict.why or "The bridge gave no reason.")
        return verdict.sign_in

    return take


def _at_bridge(arguments: argparse.Namespace) -> TakeStep:
    from bridge.core.fetch import FetchError, fetch, trusting

    socket, url = split_socket(arguments.bridge)
    validate.url("--bridge", url, ", or unix:SOCKET:/PATH")
    prefix, _, leaf = url.partition("?")[0].removesuffix("/").rpartition("/")
    if leaf not in ("mcp", "sse"):
        raise ConfigError("--bridge: give the URL that a client uses, like https://HOST/servers/NAME/mcp.")
    headers = admin_client.own_authorization() | {
        name.lower(): text for name, text in arguments.headers or ()
    }
    validate.headers("--header", headers)
    validate.ca_file("--ca-file", arguments.ca_file)
    post = partial(
        fetch, "POST", f"{prefix}/{ROUTE}", trusting(arguments.ca_file), socket, seconds=_STEP_TIMEOUT
    )

    async def take(step: SignInStep) -> StepResult:
        request = {"jsonrpc": "2.0", "id": 1, "method": METHOD, "params": msgspec.to_builtins(step)}
        try:
            response = await post(headers=headers, json=request)
            if response.status == 307:  # a proxy has kept its connection to a process that is being replaced
                response = await post(headers=headers, json=request)
        except FetchError as cause:
            raise OAuthError(f"The bridge {cause}.") from None
        body = as_object(response.body) or {}
        if response.is_success and (result := read(body, "result", StepResult)):
            return result
        if response.status == 401:
            has_token = "authorization" in headers
            raise OAuthError(
                "The bridge refused $MCP_BRIDGE_TOKEN." if has_token else "Set $MCP_BRIDGE_TOKEN."
            )
        said = read(member(body, "error"), "message", str)
        raise OAuthError(said or f"That is not a server's URL at a bridge (HTTP {response.status}).")

    return take
