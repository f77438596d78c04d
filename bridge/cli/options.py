"""The flags that stand for configuration keys, and the settings that they give."""

import argparse
import os
from pathlib import Path
from typing import Any

from msgspec import structs

from bridge.config.decode import keys_of
from bridge.config.load import load
from bridge.config.validate import daemon_settings
from bridge.config.validate_server import server_settings
from bridge.core.errors import ConfigError
from bridge.core.settings import MAX_MEMORY_BYTES, ServerSettings, Settings
from bridge.protocol.revisions import LEGACY
from bridge.routing.registry import why_unusable
from bridge.telemetry import logs

_DEFAULTS = ServerSettings()
_TIMES = {
    "start_timeout": "for the server to start and answer its first request",
    "queue_timeout": "for a call to get a session",
    "call_timeout": "for a call to run, not counting waits for the client",
    "answer_timeout": "for a client to answer a question",
    "idle_timeout": "before an unused session is closed",
    "list_ttl": "for which clients may cache a list",
}
_BOOLEANS = {"true": True, "false": False}
_CLIENT_SECRET = "MCP_BRIDGE_CLIENT_SECRET"
# The flag for each key of `sign_in_client` that has one
CLIENT_FLAGS = {
    "client_id": "--client-id",
    "client_secret": "--client-secret",
    "metadata_url": "--client-metadata-url",
    "issuer": "--issuer",
    "redirect_uri": "--redirect-uri",
    "scopes": "--scope",
}


# Neither of these two parsers repeats the text that it refuses, which may be a secret.
def _header(text: str) -> tuple[str, str]:
    name, found, value = text.partition(":")
    if not found:
        raise argparse.ArgumentTypeError("write it as 'NAME: VALUE'")
    return name.strip(), value.strip()


def _variable(text: str) -> tuple[str, str]:
    name, found, value = text.partition("=")
    if not name or not (found or name in os.environ):
        raise argparse.ArgumentTypeError("write it as NAME=VALUE, or name a variable that is set")
    return name, value if found else os.environ[name]


def add_header_option(parser: "argparse._ActionsContainer") -> None:
    text = "a header to send to the URL, such as its credentials; repeatable"
    parser.add_argument(
        "--header", dest="headers", action="append", type=_header, metavar="'K: V'", help=text
    )


def add_client_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("signing in to --url, if its issuer needs more than the defaults")

    def add(key: str, metavar: str, text: str, action: str = "store") -> None:
        group.add_argument(CLIENT_FLAGS[key], dest=key, metavar=metavar, help=text, action=action)

    add("client_id", "ID", "a client that you have registered with the issuer")
    add("client_secret", "SECRET", f"its secret, which is safer in ${_CLIENT_SECRET}")
    add("metadata_url", "URL", "a client metadata document that you host")
    add("issuer", "URL", "the only issuer to accept")
    add("redirect_uri", "URL", "the client's registered redirect (http://127.0.0.1:ANY/callback)")
    add("scopes", "SCOPE", "a scope to ask for, in place of the server's; repeatable", "append")


def add_reach_options(group: "argparse._ActionsContainer", era_help: str, env_help: str) -> None:
    """The flags that say where a server is, and how to speak to it."""
    add = group.add_argument
    add("--url", help="the server's URL, in place of a command")
    add_header_option(group)
    add("--era", choices=("auto", "client", "legacy", "modern"), help=era_help)
    add("--revision", choices=tuple(LEGACY), help="the newest legacy revision to offer the server")
    add(
        "--transport",
        choices=("auto", "http", "sse"),
        help="for --url: Streamable HTTP, or the older HTTP+SSE",
    )
    add("--ca-file", metavar="FILE", help="certificates to trust for --url, in place of the system's")
    add("--env", action="append", type=_variable, metavar="K[=V]", help=env_help)
    add("--cwd", metavar="DIR", help="the command's working directory")


def add_time_option(group: "argparse._ActionsContainer", key: str) -> None:
    text = f"seconds {_TIMES[key]} ({getattr(_DEFAULTS, key)})"
    group.add_argument("--" + key.replace("_", "-"), type=float, metavar="S", help=text)


def add_server_options(parser: argparse.ArgumentParser) -> None:
    add = (group := parser.add_argument_group("the server")).add_argument
    add_reach_options(
        group,
        "auto (the default) asks the server; client uses each client's own era where the server has it",
        "a variable for the command, which inherits only PATH, HOME and the like; "
        "without a value, the bridge's own is passed on; repeatable",
    )
    add(
        "--forward-auth",
        action="store_true",
        default=None,
        help="pass each client's Authorization to --url, and its 401s back: only for a bridge that takes "
        "over a protected server's public URL",
    )
    add(
        "--sign-in",
        choices=("shared",),
        help="have serve use the account that `login --server default` gives",
    )
    add_client_options(parser)

    add = parser.add_argument_group("sessions").add_argument
    add(
        "--sessions",
        choices=("pooled", "sticky", "handles", "single"),
        help="pooled: open more as needed; sticky: one per caller, for state between calls; "
        "handles: one per handle, which the model asks for; "
        "single: one in all, for a server that cannot run twice",
    )
    add(
        "--lease",
        choices=("call", "turn"),
        help="turn lets other calls use a session while one waits for an answer; see the manual (call)",
    )
    add(
        "--interactive",
        choices=("auto", *_BOOLEANS),
        help="whether the server asks questions; auto (the default) finds out, false refuses them",
    )
    add(
        "--roots",
        action="append",
        metavar="MODE|DIR",
        help="who answers roots/list: none, client, upfront (the client, asked before the call), "
        "or the bridge with these directories (repeatable)",
    )
    add("--max-sessions", type=int, metavar="N", help="the most sessions at once (32; 256 for --url)")
    add("--max-concurrent-calls", type=int, metavar="N", help="the most calls at once on one session")
    add("--isolate-callers", choices=tuple(_BOOLEANS), help="false lets callers share sessions (true)")

    add = (group := parser.add_argument_group("limits")).add_argument
    for key in _TIMES:
        add_time_option(group, key)
    add("--max-message-bytes", type=int, metavar="N", help=f"either way ({_DEFAULTS.max_message_bytes})")


def add_process_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the bridge").add_argument
    add("--state-dir", metavar="DIR", help="where to keep what outlasts a restart ($STATE_DIRECTORY)")
    add("--secret-file", metavar="FILE", help="secrets that seal tokens, one a line (made in --state-dir)")
    add("--max-memory-bytes", type=int, metavar="N", help=f"for all messages together ({MAX_MEMORY_BYTES})")
    add("--log-level", choices=logs.LEVELS, help="the least that is logged (info)")


def add_config_option(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--config",
        type=Path,
        metavar="FILE",
        help="a TOML file that lists the servers, or a client's JSON file",
    )


def settings_from(arguments: argparse.Namespace, local: bool = False) -> Settings:
    """The settings that the flags and `--config` give. Raises `ConfigError`.

    Each call reads the files again. `local` gives the defaults of `mcp-bridge stdio`.
    """
    flags = {key: value for key, value in vars(arguments).items() if value is not None}
    overrides = {key: flags[key] for key in keys_of(Settings).keys() & flags.keys()}
    server = server_table(arguments)
    if "config" not in flags:
        if flags.get("anonymous"):
            overrides["auth"] = {"anonymous": True}
        settings = daemon_settings(overrides, [lone_server(server, local)])
    elif misplaced := sorted(server.keys() - overrides.keys() | flags.keys() & {"anonymous"}):
        raise ConfigError(f"{misplaced[-1]}: with --config, this goes in the file.")
    else:
        settings = load(flags["config"], overrides, local)
    # systemd joins several directories with colons.
    state_dir = settings.state_dir or os.environ.get("STATE_DIRECTORY", "").partition(":")[0] or None
    return structs.replace(settings, state_dir=state_dir)


def server_table(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keys of a server that the flags set, as a `[servers.NAME]` table would have them."""
    flags = {key: value for key, value in vars(arguments).items() if value is not None}
    server = {key: flags[key] for key in keys_of(ServerSettings).keys() & flags.keys()}
    if client := {key: flags[key] for key in CLIENT_FLAGS.keys() & flags.keys()}:
        if "client_id" in client and os.environ.get(_CLIENT_SECRET):
            client.setdefault("client_secret", os.environ[_CLIENT_SECRET])
        server |= {"sign_in_client": client, "sign_in": "shared"}
    if arguments.server_command:
        server["command"], *server["args"] = arguments.server_command
    for key in server.keys() & {"env", "headers"}:
        server[key] = dict(server[key])
    for key in server.keys() & {"interactive", "isolate_callers"}:
        server[key] = _BOOLEANS.get(server[key], server[key])
    if server.get("roots") in (["none"], ["client"], ["upfront"]):
        [server["roots"]] = server["roots"]
    return server


def lone_server(table: dict[str, Any], local: bool) -> ServerSettings:
    """The server that the flags alone give. Raises `ConfigError`."""
    if ("command" in table) == ("url" in table):
        raise ConfigError("Give the server either as a command (after --) or as --url URL.")
    return server_settings(table, local=local)


def require_usable(settings: Settings) -> None:
    """Raise `ConfigError` if the only server cannot work, since there is no reason to run without it."""
    if why := why_unusable(settings.servers[0]):
        raise ConfigError(why)
