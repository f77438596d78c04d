"""The control socket, through which an operator changes or taps the running daemon.

A connection carries one `Command` and its `CommandVerdict`, each as a line of JSON. After the verdict on
a tap come that tap's events.
"""

import errno
import os
import socket
import struct
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

import structlog
import trio
from msgspec import UNSET, Struct, UnsetType

from bridge import __version__
from bridge.core.concurrency import log_exceptions
from bridge.core.errors import ConfigError
from bridge.core.json_lines import Disconnected, JsonLines
from bridge.core.settings import Settings
from bridge.http.listeners import Listener, bind_unix
from bridge.oauth.steps import SignInStep, StepResult

SHIPPED_PATH = "/run/mcp-bridge/control"
VERSION = 1
_DYNAMIC_USERS = range(61184, 65520)  # systemd.exec(5), DynamicUser=
_COMMAND_BYTES = 2**16
_COMMAND_TIMEOUT = 10  # seconds for a command to arrive


class Command(Struct):
    """What the operator wants. The command and the daemon may be of different releases."""

    command: str
    version: int = VERSION
    server: str = ""  # for the commands that concern one
    sign_in: SignInStep | None = None
    # For "retire-account", which the main process sends to a predecessor: the account's key, and its caller
    account: str = ""
    caller: str = ""


class Restarted(Struct):
    """What the restart of a server has ended."""

    sessions: int = 0
    interrupted: int = 0  # calls


class CommandVerdict(Struct):
    """What became of a command."""

    ok: bool
    pid: int  # of the main process: after an upgrade, the new one
    version: str  # its release
    why: str | None = None  # the reason for a refusal
    # The servers that a reload has changed
    added: list[str] = []
    changed: list[str] = []
    removed: list[str] = []
    need_restart: list[str] = []  # the keys whose new values have not taken effect
    sign_in: StepResult | UnsetType = UNSET
    restarted: Restarted | UnsetType = UNSET


Answer = Callable[[Command, JsonLines], Awaitable[None]]  # carries a command out, and sends the verdict


def acceptance() -> CommandVerdict:
    return CommandVerdict(True, os.getpid(), __version__)


def refusal(why: str) -> CommandVerdict:
    return CommandVerdict(False, os.getpid(), __version__, why)


def default_path(state_dir: str | None) -> str | None:
    # systemd joins several directories with colons.
    directory = os.environ.get("RUNTIME_DIRECTORY", "").partition(":")[0] or state_dir
    return str(Path(directory, "control").absolute()) if directory else None


def bind_control_socket(settings: Settings) -> Listener | None:
    """Raises `ConfigError` only for a path that the operator gave."""
    if (path := settings.control_socket or default_path(settings.state_dir)) is None:
        return None
    try:
        if not settings.control_socket:
            Path(path).parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        sock = bind_unix(Path(path))
        Path(path).chmod(0o600)  # nobody can connect before it listens
        sock.listen()
    except OSError as cause:
        why = (
            "another bridge has it, or it is no socket"
            if cause.errno == errno.EADDRINUSE
            else cause.strerror or cause
        )
        if settings.control_socket:
            raise ConfigError(f"cannot listen on {path}: {why}.", key="control_socket") from None
        advice = "set control_socket to use reload, upgrade, restart and tap"
        structlog.get_logger().warning("there is no control socket", path=path, why=str(why), advice=advice)
        return None
    return Listener(sock, inherited=False)


def remove_control_socket(listener: Listener) -> None:
    with suppress(OSError), listener.socket:
        Path(listener.socket.getsockname()).unlink()


def _is_operator(stream: trio.SocketStream) -> bool:
    """A dynamic user's only other processes are the bridge's own children. So there, only root is let in."""
    if os.geteuid() not in _DYNAMIC_USERS or sys.platform != "linux":
        return True
    _, user, _ = struct.unpack("iII", stream.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return bool(user == 0)


async def serve_commands(listener: Listener, answer: Answer, nursery: trio.Nursery) -> None:
    """Accept connections until cancelled. Each is served in `nursery`, and so gets its verdict."""

    async def forbid(_: Command, lines: JsonLines) -> None:
        await lines.send(refusal("Only root may use this control socket."))

    async def handle(stream: trio.SocketStream) -> None:
        with log_exceptions("a command"):
            await answer_command(answer if _is_operator(stream) else forbid, stream)

    await trio.serve_listeners(handle, [listener.borrow()], handler_nursery=nursery)


async def answer_command(answer: Answer, stream: trio.SocketStream) -> None:
    with JsonLines(stream, _COMMAND_BYTES) as lines, suppress(Disconnected, trio.TooSlowError):
        with trio.fail_after(_COMMAND_TIMEOUT):
            command = await lines.receive(Command)
        await answer(command, lines)


async def send_command(command: Command, stream: trio.SocketStream) -> CommandVerdict:
    """Raises `Disconnected`."""
    with JsonLines(stream) as lines:
        await lines.send(command)
        return await lines.receive(CommandVerdict)
