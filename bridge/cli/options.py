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
    "start_timeout": "that the server has to start and answer its first request",
    "queue_timeout": "that a call may wait for a free session",
    "call_timeout": "that a call may run, not counting waits for the client",
    "answer_timeout": "that a client has to answer a server's question",
    "idle_timeout": "before an unused session is closed",
    "list_ttl": "for which clients may cache a list, such as that of the tools",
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
    group = parser.add_argument_group("signing in to --url with OAuth (most servers need none of these)")

    def add(key: str, metavar: str, text: str, action: str = "store") -> None:
        group.add_argument(CLIENT_FLAGS[key], dest=key, metavar=metavar, help=text, action=action)

    add("client_id", "ID", "the id of a client that you have registered with the authorization server")
    add("client_secret", "SECRET", f"that client's secret; it is safer to set ${_CLIENT_SECRET}")
    add("metadata_url", "URL", "a client metadata document that you host")
    add("issuer", "URL", "accept only this authorization server")
    add("redirect_uri", "URL", "the client's registered redirect (default: http://127.0.0.1:ANY/callback)")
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
    text = f"seconds {_TIMES[key]} (default: {getattr(_DEFAULTS, key)})"
    group.add_argument("--" + key.replace("_", "-"), type=float, metavar="S", help=text)


def add_size_option(group: "argparse._ActionsContainer") -> None:
    text = f"the largest message, in either direction (default: {_DEFAULTS.max_message_bytes})"
    group.add_argument("--max-message-bytes", type=int, metavar="N", help=text)


def add_server_options(parser: argparse.ArgumentParser) -> None:
    add = (group := parser.add_argument_group("the server")).add_argument
    add_reach_options(
        group,
        "the era to speak to the server. auto (the default) finds out which it has; "
        "client uses each client's own era, if the server has both",
        "an environment variable for the command; K alone passes on the bridge's own value; repeatable. "
        "Except under stdio, the command inherits only PATH, HOME and the like",
    )
    add(
        "--forward-auth",
        action="store_true",
        default=None,
        help="pass each client's Authorization header to --url, and the server's 401s back. Use it only if "
        "the bridge takes over a protected server's public URL",
    )
    add(
        "--sign-in",
        choices=("shared",),
        help="make all calls to --url with one account, which `mcp-bridge login --server default` signs in",
    )
    add_client_options(parser)

    add = parser.add_argument_group(
        "sessions with the server (for a command, each is a process)"
    ).add_argument
    add(
        "--sessions",
        choices=("pooled", "sticky", "handles", "single"),
        help="pooled opens as many as the calls need; sticky keeps one for each caller, for a server that "
        "remembers things between calls; handles lets the model open and close them with tools; "
        "single keeps just one, for a server that cannot run twice",
    )
    add(
        "--lease",
        choices=("call", "turn"),
        help="call (the default) keeps a session for a call that waits for the client's answer; turn lets "
        "other calls use it meanwhile, which is not safe with every server: see the manual",
    )
    add(
        "--interactive",
        choices=("auto", *_BOOLEANS),
        help="whether the server asks its clients questions, such as elicitations; auto (the default) "
        "finds out, and false refuses them",
    )
    add(
        "--roots",
        action="append",
        metavar="MODE|DIR",
        help="what to do when the server asks for roots: offer this directory (repeatable), offer `none`, "
        "ask the `client`, or ask the client `upfront`, before the call",
    )
    add(
        "--max-sessions", type=int, metavar="N", help="the most sessions at once (default: 32; 256 for --url)"
    )
    add("--max-concurrent-calls", type=int, metavar="N", help="the most calls at once on one session")
    add(
        "--isolate-callers",
        choices=tuple(_BOOLEANS),
        help="false lets different callers share a session (default: true)",
    )

    group = parser.add_argument_group("limits")
    for key in _TIMES:
        add_time_option(group, key)
    add_size_option(group)


def add_process_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the bridge").add_argument
    add("--state-dir", metavar="DIR", help="where to keep state across restarts (default: $STATE_DIRECTORY)")
    add(
        "--secret-file",
        metavar="FILE",
        help="secrets, one a line, that encrypt session ids and requestState (default: made in --state-dir)",
    )
    add(
        "--max-memory-bytes",
        type=int,
        metavar="N",
        help=f"the most memory for all messages together (default: {MAX_MEMORY_BYTES})",
    )
    add("--log-level", choices=logs.LEVELS, help="how much to log on stderr (default: info)")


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
