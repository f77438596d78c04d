"""The daemon's side of `login` and `logout`: a caller's at a route, and the operator's at the control socket.

A caller's browser never comes here. It goes back to the caller's own `login` command, which brings the code
under that caller's credentials. So a link that is passed to someone else signs nobody in.
"""

import shlex
from contextlib import suppress

import msgspec
import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import ANONYMOUS, Caller
from bridge.core.json_lines import Disconnected
from bridge.core.memory import Account
from bridge.core.settings import ServerSettings
from bridge.daemon.context import DaemonContext
from bridge.daemon.control import SHIPPED_PATH, Command, send_command
from bridge.http.exchange import Exchange, HttpError
from bridge.oauth.errors import OAuthError
from bridge.oauth.steps import METHOD, NO_SIGN_IN, SignInStep, StepResult
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Request, Response
from bridge.protocol.raw_json import encode
from bridge.routing.generation import Generation
from bridge.routing.server import Server
from bridge.upgrade.link import Topic
from bridge.upgrade.predecessors import Predecessor

RETIRE_ACCOUNT = "retire-account"

_NEXT = ".next"
_PREDECESSOR_WAIT = 3  # seconds


def advice(
    daemon: DaemonContext, control_socket: str | None, settings: ServerSettings, caller: Caller
) -> str:
    """A sentence that ends in the command with which to sign in."""
    if settings.sign_in == "caller":
        if caller == ANONYMOUS:
            return "An anonymous caller cannot sign in. Authenticate to the bridge."
        command = [
            "mcp-bridge",
            "login",
            "--bridge",
            f"{daemon.policy.callers_url}/servers/{settings.name}/mcp",
        ]
        return f"With your token for the bridge in $MCP_BRIDGE_TOKEN, run: {shlex.join(command)}"
    server = daemon.servers.named.get(settings.name)
    is_next = server and server.rollout.next and server.rollout.next.settings is settings
    command = ["mcp-bridge", "login", "--server", settings.name + (_NEXT if is_next else "")]
    if control_socket is None:
        return f"The bridge's operator must give it a state_dir, and run: {shlex.join(command)}"
    command += [] if control_socket == SHIPPED_PATH else ["--control-socket", control_socket]
    return f"The bridge's operator must run: {shlex.join(command)}"


def warn_of_missing(daemon: DaemonContext) -> None:
    """Log each shared account that has no sign-in. Its server's health does not show that."""
    for server in daemon.servers.named.values():
        for side in server.rollout.sides:
            if side.accounts and side.settings.sign_in == "shared":
                account = side.accounts.of(ANONYMOUS)
                try:
                    account.check_signed_in()
                except BridgeError as cause:
                    account.log.warning("the server has no sign-in", advice=str(cause))


async def for_operator(daemon: DaemonContext, name: str, step: SignInStep) -> StepResult:
    """Take a step for the account that all callers share. Raises `OAuthError`."""
    named = daemon.servers.named
    if name in named:
        side = named[name].rollout.current
    elif (server := named.get(name.removesuffix(_NEXT))) and server.rollout.next:
        side = server.rollout.next
    else:
        raise OAuthError(f"The bridge has no such server. It has {', '.join(named)}.")
    if side.settings.sign_in == "caller":
        raise OAuthError("Each caller of this server signs in for itself, with --bridge URL.")
    if side.settings.sign_in is None:
        raise OAuthError('This server has no sign-in. Give it sign_in = "shared", and reload.')
    return await _take(daemon, side, ANONYMOUS, step)


async def serve_caller(daemon: DaemonContext, exchange: Exchange, server: Server, caller: Caller) -> None:
    """Answer a request to a server's `sign-in` route, from a caller who may use that server."""
    if exchange.method != "POST":
        raise HttpError(405, "Use mcp-bridge login --bridge.", [(b"allow", b"POST")])
    if not (sides := [side for side in server.rollout.sides if side.settings.sign_in == "caller"]):
        raise HttpError(400, 'Callers do not sign in to this server: it lacks sign_in = "caller".')
    if caller == ANONYMOUS:
        raise HttpError(403, "An anonymous caller cannot sign in. Set $MCP_BRIDGE_TOKEN.")
    exchange.account = Account(server.fronts.memory, server.name, caller)
    try:
        request = await exchange.read_message(server.fronts.settings)
        if not isinstance(request, Request) or request.method != METHOD:
            raise HttpError(400, f"This route takes only {METHOD} requests.")
        step = msgspec.json.decode(encode(request.params), type=SignInStep)
        own = server.rollout.side_of_caller(caller)
        sides.sort(key=lambda side: side is own)
        results = [
            await _take(daemon, side, caller, step)
            for side in (sides if step.step == "logout" else sides[-1:])
        ]
        result = min(reversed(results), key=lambda each: each.message == NO_SIGN_IN)
        await exchange.respond(200, Response(request.id, jsonrpc.result(**msgspec.to_builtins(result))))
    except (msgspec.DecodeError, UnicodeDecodeError):
        raise HttpError(400, "This release of the bridge does not know that step of a sign-in.") from None
    except OAuthError as cause:
        raise HttpError(400, str(cause)) from None
    finally:
        exchange.release()


async def _take(daemon: DaemonContext, side: Generation, caller: Caller, step: SignInStep) -> StepResult:
    from bridge.oauth.login import take_step  # imported here, since other commands use this package too

    assert side.accounts
    account = side.accounts.of(caller)
    earlier = account.sign_in
    retire = Command(RETIRE_ACCOUNT, server=side.settings.name, account=account.key, caller=caller.name)
    if step.step == "logout":  # it takes the token to end a session at the server
        await retire_account(daemon, retire)
    try:
        result = await take_step(account, step)
    except OAuthError as cause:
        account.log.warning("a sign-in failed", why=side.settings.redact(str(cause)))
        raise
    if step.step != "begin":
        for each in _users_of_account(daemon, retire):
            each.upstream.drop_lists()
            each.upstream.checks.forget_start_failure()
    # Nothing tells the bridge who has signed in. One who replaces a sign-in that works may be someone else.
    if step.step == "logout" or (step.step == "finish" and earlier and not earlier.needs_renewal):
        await retire_account(daemon, retire)
    return result


def _users_of_account(daemon: DaemonContext, command: Command) -> list[Generation]:
    """Generations with one URL share an account, as the sides of a rollout may."""
    server, caller = daemon.servers.named.get(command.server), Caller(command.caller)
    generations = server.generations if server else []
    return [each for each in generations if each.accounts and each.accounts.of(caller).key == command.account]


async def retire_account(daemon: DaemonContext, command: Command) -> None:
    """End an account's sessions here and in the predecessors. Whoever signs in next must not inherit them."""

    async def ask(predecessor: Predecessor) -> None:
        with trio.move_on_after(_PREDECESSOR_WAIT), suppress(OSError, Disconnected):
            await send_command(command, await predecessor.link.connect(Topic.COMMAND))

    async with trio.open_nursery() as nursery:
        for generation in _users_of_account(daemon, command):
            upstream = generation.upstream
            everyone = {each.caller.name for each in upstream.stats().sessions}
            upstream.forget_credentials({command.caller} if command.caller else everyone)
            upstream.drop_lists()
            nursery.start_soon(upstream.close_outdated)
        for predecessor in daemon.predecessors.living.values():
            if predecessor.holdings(command.server).has_sessions:
                nursery.start_soon(ask, predecessor)
