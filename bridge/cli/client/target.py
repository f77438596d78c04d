"""The server that `tools` and `call` are for: a command, a URL, or one server of a file."""

import argparse
import os
import re
from pathlib import Path
from typing import Any

from msgspec import structs

from bridge.cli import options, terminal
from bridge.cli.client.own_server import as_users_own
from bridge.config.client_files.convert import ClientFile
from bridge.config.load import read_document, settings_in
from bridge.config.variables import NAME, literal
from bridge.core.errors import ConfigError, spelt
from bridge.core.settings import ServerSettings

USAGE = "(-- COMMAND [ARG...] | --url URL | --config FILE --server NAME)"
_NEXT = ".next"
# These concern a daemon's callers. Here there are none, and the file's [auth] is not read.
_FOR_CALLERS = ("allow", "per_caller", "forward_auth", "callers")
# These say which server it is, so beside --config no flag may change them.
_ONLY_IN_FILE = ("command", "url", "cwd", "ca_file", "sign_in_client")
_MIN_SECRET = 8  # a shorter value, such as 1 or true, is likely to be that of other variables too


def add_options(parser: argparse.ArgumentParser) -> None:
    text = "also show the server's stderr and debug messages, and the bridge's own log"
    parser.add_argument("-v", "--verbose", action="store_true", help=text)
    add = (group := parser.add_argument_group("the server")).add_argument
    options.add_config_option(group)
    add("--server", metavar="NAME", help="one server of that file, or NAME.next for its replacement")
    options.add_reach_options(
        group,
        "the era to speak. By default a command is tried in the legacy era first, and a URL in the modern",
        "an environment variable for the command, besides those that it inherits; repeatable",
    )
    text = "a directory to offer if the server asks for roots, or `none`; repeatable (default: ask you)"
    add("--roots", action="append", metavar="DIR", help=text)
    options.add_time_option(group, "start_timeout")
    options.add_time_option(group, "call_timeout")
    options.add_size_option(group)
    add("--state-dir", metavar="DIR", help="where your sign-ins are, if login was given one")
    options.add_client_options(parser)


def server_from(arguments: argparse.Namespace) -> ServerSettings:
    """The settings for one visit to the server that the flags name. Raises `ConfigError`."""
    flags = options.server_table(arguments)
    if arguments.config:
        server = _from_file(arguments.config, arguments.server, flags)
    elif arguments.server is not None:
        raise ConfigError("--server goes with --config FILE. For a running bridge, give the server's --url.")
    elif flags.keys() & {"command", "url"}:
        server = as_users_own(options.lone_server(flags, local=True), set())
    else:
        raise ConfigError("Name the server: -- COMMAND [ARG...], --url URL, or --config FILE --server NAME.")
    # A call cannot be sent twice, so it should start in the era in which most tools work. For the official
    # SDKs on stdio that is the legacy one (docs/calling.md), which is what "client" means for this client.
    prefers_legacy = server.command and server.era == "auto" and "era" not in flags
    return structs.replace(
        server,
        era="client" if prefers_legacy else server.era,
        sessions="sticky",
        max_sessions=1 if server.sessions == "single" else server.max_sessions,
        list_ttl=0,
        header_params={},  # which would be written into the tools' definitions
    )


def _from_file(path: Path, name: str | None, flags: dict[str, Any]) -> ServerSettings:
    """One server of a file. The others are not checked, so a mistake or an unset variable there is no bar."""
    if misplaced := [key for key in _ONLY_IN_FILE if key in flags]:
        raise ConfigError(f"{misplaced[0]}: with --config, this goes in the file.")
    try:
        document, is_clients = read_document(path)
        if is_clients:
            top, (name, table), is_next = {}, _clients_entry(ClientFile(path, document), name), False
        else:
            top = {key: document[key] for key in document.keys() & {"version", "max_message_bytes"}}
            name, table, is_next = _own_entry(document, name)
        if "max_message_bytes" in flags:  # which `next` cannot set
            table["max_message_bytes"] = flags.pop("max_message_bytes")
        _apply(flags, table["next"] if is_next else table)
        [server] = settings_in(top | {"servers": {name: table}}, path.absolute().parent, {}, True).servers
        return as_users_own(server.sides[-1], _spoken_for(document))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: its tables are nested too deeply.") from None


def _own_entry(document: dict[str, Any], name: str | None) -> tuple[str, dict[str, Any], bool]:
    """A server's name and table, and whether it is the next side that is wanted."""
    tables = document.get("servers")
    tables = {k: v for k, v in tables.items() if isinstance(v, dict)} if isinstance(tables, dict) else {}
    rollouts = [each + _NEXT for each, table in tables.items() if isinstance(table.get("next"), dict)]
    if name not in tables and isinstance(groups := document.get("groups"), dict) and name in groups:
        raise ConfigError(f"{name} is a group. Name one of its servers, or its --url at a running bridge.")
    name = _chosen(name, [*tables, *rollouts])
    is_next = name not in tables
    table = _for_one_user(tables[name := name.removesuffix(_NEXT) if is_next else name])
    following = table.pop("next", None)
    return name, table | {"next": _for_one_user(following)} if is_next else table, is_next


def _clients_entry(file: ClientFile, name: str | None) -> tuple[str, dict[str, Any]]:
    if name in file.dropped:
        raise ConfigError(f"{spelt(file.key_of(name))}: {file.dropped[name]}")
    slugs = {own: slug for slug, own in file.names.items()}
    if name in file.entries and name not in slugs:
        raise ConfigError(f"{spelt(file.key_of(name))}: It is disabled.")
    slug = name if name in file.tables else slugs[_chosen(name, list(slugs))]
    key = spelt(file.key_of(file.names[slug]))
    for note in file.notes:
        if note.startswith((f"{key}:", f"{key}.")):
            terminal.progress(terminal.plain(note))
    return slug, file.tables[slug]


def _chosen(name: str | None, names: list[str]) -> str:
    if name is None and len(names) == 1:
        return names[0]
    if name in names:
        return name
    problem = "say which server, with --server NAME." if name is None else f"there is no server {name!r}."
    raise ConfigError(f"{problem} It has {', '.join(names) or 'none'}.")


def _for_one_user(table: dict[str, Any]) -> dict[str, Any]:
    table = {key: value for key, value in table.items() if key not in _FOR_CALLERS}
    return table | {"sign_in": "shared"} if table.get("sign_in") == "caller" else table


def _apply(flags: dict[str, Any], table: dict[str, Any]) -> None:
    """Let flags take the place of a table's keys, or add to them. `${...}` in a flag stays as it is."""
    for key, value in flags.items():
        if isinstance(value, dict) and isinstance(own := table.get(key, {}), dict):
            value = own | {name: literal(text) for name, text in value.items()}
        elif isinstance(value, list):  # of roots, which in a file would be relative to it
            value = [literal(str(Path(each).absolute())) for each in value]
        table[key] = value


def _spoken_for(document: dict[str, Any]) -> set[str]:
    """The values of the variables that a file names. A server gets those only if its own table says so."""
    values = (os.environ.get(name, "") for name in set(re.findall(NAME, str(document), re.ASCII)))
    return {value for value in values if len(value) >= _MIN_SECRET}
