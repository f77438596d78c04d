"""Turn a client's JSON file of servers into the bridge's TOML, on stdout. Variables stay variables.

What is not carried over is named on stderr, with the entries that point that client at the bridge.
Each URL without an Authorization header is asked, with no headers, whether it wants a sign-in.

example:
  mcp-bridge import ~/.cursor/mcp.json > bridge.toml
"""

import argparse
import json
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import tomli_w
import trio

from bridge.cli import terminal
from bridge.config.client_files import CLIENT_KEYS, ClientFile
from bridge.config.decode import decode
from bridge.config.load import read_text
from bridge.core.errors import ConfigError
from bridge.core.settings import DEFAULT_LISTEN, ServerSettings
from bridge.oauth.errors import OAuthError

_ASKING_TIME = 5  # seconds for all the servers together


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        type=Path,
        metavar="FILE",
        help="of Claude, VS Code, Cursor, Windsurf, Gemini CLI, Cline or Roo",
    )
    parser.add_argument("--offline", action="store_true", help="reach no server")


def run(arguments: argparse.Namespace) -> int:
    try:
        source = ClientFile(arguments.file, read_text(arguments.file))
        for note in source.notes:
            terminal.progress(terminal.plain(note))
        if not source.tables:
            raise ConfigError("it has no server that can be carried over.")
        for name, table in source.tables.items():
            try:
                decode(table, ServerSettings)
            except ConfigError as error:
                raise error.under(source.top, source.names[name]) from None
        text = tomli_w.dumps({"version": 1, "servers": source.tables}).encode()
    except UnicodeEncodeError:
        raise ConfigError(f"{arguments.file}: a string holds half a surrogate pair. Remove it.") from None
    except ConfigError as error:
        raise ConfigError(f"{arguments.file}: {error}") from None
    sys.stdout.buffer.write(text)
    sys.stdout.flush()
    if not arguments.offline:
        trio.run(_note_sign_ins, source)
    entries = {source.names[name]: _entry(source, name) for name in source.tables}
    terminal.progress(
        f"\nTo point the client at the bridge, give it:\n{json.dumps({source.top: entries}, indent=2)}"
    )
    return 0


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


def _entry(source: ClientFile, name: str) -> dict[str, Any]:
    """The entry that points a client at one server on the bridge, in that client's own dialect."""
    url, original = f"http://{DEFAULT_LISTEN}/servers/{name}/mcp", source.entries[source.names[name]]
    kept = {key: original[key] for key in CLIENT_KEYS if key in original}
    if str(kept.get("timeout")).isdecimal():
        kept["timeout"] = int(kept["timeout"])
    place = "/".join(source.path.parts[-2:]).lower()
    types = {str(entry.get("type")) for entry in source.entries.values() if isinstance(entry, dict)}
    if source.path.name == "claude_desktop_config.json":  # in which a server can only be a command
        return {"command": shutil.which(sys.argv[0]) or "mcp-bridge", "args": ["stdio", "--url", url]} | kept
    if source.is_gemini:
        return {"httpUrl": url} | kept
    if "serverUrl" in source.keys or "windsurf" in place:
        return {"serverUrl": url} | kept
    if "streamable-http" in types or ".roo" in place or "alwaysAllow" in source.keys:
        return {"type": "streamable-http", "url": url} | kept
    if "streamableHttp" in types or "cline" in place or "autoApprove" in source.keys:
        return {"type": "streamableHttp", "url": url} | kept
    return ({"url": url} if ".cursor" in place else {"type": "http", "url": url}) | kept
