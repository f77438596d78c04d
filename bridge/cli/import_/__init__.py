"""Convert a client's list of servers into a bridge.toml.

Reads the MCP configuration of a client such as Claude Desktop, Cursor or VS Code, and prints the same servers
as a configuration for the bridge. References to environment variables are kept, not filled in.

On stderr, it lists what it could not convert, and the entries to paste into the client so that it uses the
bridge. To find out which servers need a sign-in, it contacts each URL that has no Authorization header. It
sends none of the file's headers.

examples:
  mcp-bridge import ~/.cursor/mcp.json > bridge.toml
  mcp-bridge import --address https://mcp.example.com --token-env MCP_BRIDGE_TOKEN --group team .mcp.json
"""

import argparse
import re
import sys
from contextlib import suppress
from pathlib import Path

import tomli_w
import trio
from msgspec import structs

from bridge.cli import terminal
from bridge.cli.import_.entries import instructions
from bridge.config.client_files.convert import ClientFile
from bridge.config.client_files.formats import FORMATS
from bridge.config.decode import decode
from bridge.config.load import read_document
from bridge.config.validate import daemon_settings
from bridge.config.variables import NAME
from bridge.core.errors import ConfigError
from bridge.core.settings import DEFAULT_LISTEN, ServerSettings
from bridge.oauth.errors import OAuthError

_ASKING_TIME = 5  # seconds for all the servers together


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", type=Path, metavar="FILE", help="the configuration file of a client that --client lists"
    )
    parser.add_argument("--offline", action="store_true", help="do not contact any server")
    text = "also serve all the servers as one group, and print one entry for it"
    parser.add_argument("--group", metavar="NAME", help=text)
    entries = parser.add_argument_group("the entries for the client")
    text = "where clients reach the bridge (default: %(default)s)"
    entries.add_argument("--address", metavar="URL", default=f"http://{DEFAULT_LISTEN}", help=text)
    text = "have the client send the token in this environment variable"
    entries.add_argument("--token-env", metavar="NAME", help=text)
    text = f"the client to write them for (default: that of FILE): {', '.join(FORMATS)}"
    entries.add_argument("--client", choices=FORMATS, metavar="CLIENT", help=text)


def run(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    try:
        source = ClientFile(arguments.file, read_document(arguments.file)[0])
        comments = source.add_session_settings()
        for note in source.notes:
            terminal.progress(terminal.plain(note))
        text = _toml(source, comments, arguments.group).encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{arguments.file}: a string holds half a surrogate pair. Remove it.") from None
    except ConfigError as error:
        raise ConfigError(f"{arguments.file}: {error}") from None
    sys.stdout.buffer.write(text)
    sys.stdout.flush()
    if not arguments.offline:
        trio.run(_note_sign_ins, source)
    client, root = arguments.client or source.client, arguments.address.rstrip("/")
    terminal.progress(instructions(source, client, root, arguments.group, arguments.token_env))
    return 0


def _check_flags(arguments: argparse.Namespace) -> None:
    try:
        daemon_settings({"public_url": arguments.address}, [])
    except ConfigError as error:
        raise ConfigError(f"--address: {error.fix}") from None
    if arguments.token_env is not None and not re.fullmatch(NAME, arguments.token_env, re.ASCII):
        raise ConfigError("--token-env: give the name of a variable, like MCP_BRIDGE_TOKEN, and not a token.")


def _toml(source: ClientFile, comments: dict[str, str], group: str | None) -> str:
    """The configuration, once it has passed the checks that need no variable to be set."""
    if not source.tables:
        raise ConfigError("it has no server that can be carried over.")
    parts, servers = ["version = 1\n"], []
    for name, table in source.tables.items():
        try:
            servers.append(structs.replace(decode(table, ServerSettings), name=name))
        except ConfigError as error:
            raise error.under(*source.key_of(source.names[name])) from None
        comment = f"# {comments[name]}\n" if name in comments else ""
        parts.append(comment + tomli_w.dumps({"servers": {name: table}}))
    if group is not None:
        groups = {"groups": {group: {"servers": list(source.tables)}}}
        daemon_settings(groups, servers)
        parts.append(tomli_w.dumps(groups))
    return "\n".join(parts)


async def _note_sign_ins(source: ClientFile) -> None:
    """Name the servers that want a sign-in. Whose account that should be is for the operator to choose."""
    from bridge.cli.sign_in.detection import issuer_of  # it needs an HTTP client

    async def ask(name: str, url: str) -> None:
        with suppress(OAuthError):  # `check` explains a server that fails
            if await issuer_of(ServerSettings(url=url)):
                advice = 'Add sign_in = "caller" for each caller\'s own account, or "shared" for one in all.'
                terminal.progress(f"servers.{name}: it wants a sign-in. {advice}")

    with trio.move_on_after(_ASKING_TIME):
        async with trio.open_nursery() as nursery:
            for name, table in source.tables.items():
                has_token = "authorization" in map(str.lower, table.get("headers", ()))
                if "url" in table and "${" not in table["url"] and not has_token:
                    nursery.start_soon(ask, name, table["url"])
