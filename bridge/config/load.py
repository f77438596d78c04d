"""Reads the configuration file, whether it is the bridge's own TOML or an MCP client's, into `Settings`."""

import io
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from msgspec import structs

from bridge.config.client_files.convert import ClientFile
from bridge.config.client_files.syntax import is_json, is_yaml, parse_json
from bridge.config.decode import decode, keys_of
from bridge.config.validate import daemon_settings
from bridge.config.validate_groups import check_name
from bridge.config.validate_server import check_share, server_settings
from bridge.config.variables import Variables, require_set
from bridge.core.errors import ConfigError
from bridge.core.settings import RolloutSettings, ServerSettings, Settings, Share, short_digest

_PATHS = ("tls_cert", "tls_key", "state_dir", "control_socket", "secret_file", "cwd", "ca_file", "env_file")
# `next` inherits its server's keys, except these, which say what the server is and how it is reached.
_NOT_INHERITED = (
    "command",
    "args",
    "env",
    "env_file",
    "cwd",
    "url",
    "headers",
    "ca_file",
    "oauth",
    "sign_in",
    "sign_in_client",
    "per_caller",
    "era",
    "revision",
    "transport",
)
# `next` cannot set these, because both sides share one front.
_COMMON = (
    "allow",
    "forward_auth",
    "handle_names",
    "isolate_callers",
    "answer_timeout",
    "max_message_bytes",
    "tools",
    "next",
)


def load(path: Path, overrides: dict[str, Any], local: bool = False) -> Settings:
    """Read and check a file. Raises `ConfigError`.

    `overrides` take the place of its top-level keys. `local` gives the defaults of `mcp-bridge stdio`.
    """
    try:
        (document, is_clients), directory = read_document(path), path.absolute().parent
        if not is_clients:
            return settings_in(document, directory, overrides, local)
        source = ClientFile(path, document)
        if not local:  # with one client, each server is used as that client would use it
            source.advise_session_settings()
        if not source.tables:
            raise ConfigError(" ".join(["it has no server that can be carried over.", *source.notes]))
        settings = settings_in({"servers": source.tables}, directory, overrides, local)
        return structs.replace(settings, notes=tuple(source.notes), dropped=source.dropped)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    except RecursionError:
        raise ConfigError(f"{path}: its tables are nested too deeply.") from None


def read_document(path: Path) -> tuple[dict[str, Any], bool]:
    """A file's contents, and whether it is a client's file. Raises `ConfigError`."""
    text = _read_text(path)
    if is_json(path, text):
        return parse_json(text), True
    document = _parse(path, text)
    # It is Codex's only if it has none of our keys, so that a misspelt [servers] never turns [auth] off.
    return document, "mcp_servers" in document and keys_of(Settings).keys().isdisjoint(document)


def _read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as cause:
        raise ConfigError(f"{cause.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError("this is not UTF-8 text. Save it as UTF-8.") from None


def _parse(path: Path, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as cause:
        if is_yaml(path, text):
            raise ConfigError(
                "this is YAML, as in Continue's config.yaml, and the bridge reads only TOML and JSON. Write "
                "each of its mcpServers as a [servers.NAME] table, with the same command, args, env or url."
            ) from None
        raise ConfigError(f"this is not valid TOML: {cause}.{_unseen(text, str(cause))}") from None


def _unseen(text: str, error: str) -> str:
    """Name the character at a syntax error if it is not ASCII, since a curly quote can look right."""
    if place := re.search(r"line (\d+), column (\d+)", error):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():
            return f" Replace the {unicodedata.name(found, 'character').lower()} there."
    return ""


def settings_in(
    document: dict[str, Any], directory: Path, overrides: dict[str, Any], local: bool
) -> Settings:
    version = document.get("version", 1)
    if isinstance(version, str):
        raise ConfigError("write a number, without quotation marks.", key="version")
    if version != 1:
        raise ConfigError("this release reads only format 1. Upgrade mcp-bridge.", key="version")
    require_set(document)
    tables = document.pop("servers", {})
    if not isinstance(tables, dict):
        raise ConfigError("write each server as a table of its own, [servers.NAME].", key="servers")
    values = _located(Variables(directory).expand(document), directory) | overrides
    if isinstance(auth := values.get("auth"), dict) and isinstance(auth.get("jwt"), dict):
        auth["jwt"] = _located(auth["jwt"], directory, "auth", "jwt")
    if isinstance(values.get("fleet"), dict):
        values["fleet"] = _located(values["fleet"], directory, "fleet")
    # The top level is checked first, since a misspelt [servers] is likelier than a missing one.
    inherited = {"max_message_bytes": daemon_settings(values, []).max_message_bytes}
    if not tables:
        text = 'add a table such as [servers.files], with command = "..." or url = "...".'
        raise ConfigError(text, key="servers")
    servers = []
    for name, table in tables.items():
        try:
            servers.append(_server(name, table, inherited, directory, local))
        except ConfigError as error:
            raise error.under("servers", name) from None
    return daemon_settings(values, servers)


def _server(
    name: str, table: object, inherited: dict[str, Any], directory: Path, local: bool
) -> ServerSettings:
    if not isinstance(table, dict):
        raise ConfigError("write each server as a table of its own, [servers.NAME].")
    check_name(name)
    own = {key: value for key, value in table.items() if key != "next"}
    server = _side(name, inherited | own, directory, local)
    if "next" not in table:
        return server
    try:
        rollout = _rollout(server, table["next"], inherited | own, directory, local)
    except ConfigError as error:
        raise error.under("next") from None
    return structs.replace(server, next=rollout)


def _rollout(
    current: ServerSettings, table: object, parent: dict[str, Any], directory: Path, local: bool
) -> RolloutSettings:
    if not isinstance(table, dict):
        raise ConfigError("this must be a table.")
    if misplaced := [key for key in _COMMON if key in table]:
        raise ConfigError("both sides have the same. Put it in the server's own table.", key=misplaced[0])
    shares = {key: table.pop(key) for key in keys_of(Share).keys() & table.keys()}
    share = decode(Variables(directory).expand(shares), Share)
    inherited = {key: value for key, value in parent.items() if key not in _NOT_INHERITED}
    server = _side(current.name, inherited | table, directory, local)
    for caller in server.caller_tools:
        text = "both sides have the same. Put it in the server's own per_caller."
        raise ConfigError(text, key=("per_caller", caller, "tools"))
    if (server.sessions == "handles") != (current.sessions == "handles"):
        text = "handles change the tools that clients see, so both sides or neither must have them."
        raise ConfigError(text, key="sessions")
    check_share(share)
    # Only what is written counts, so that a release with more keys comes to the same digest. The mirror's
    # keys do not: it goes on after a rollback, and to tune it must not send calls to next again.
    written = {key: value for key, value in (shares | table).items() if not key.startswith("mirror")}
    digest = short_digest([Variables(directory).expand(written), server.env])
    return RolloutSettings(**structs.asdict(share), server=server, digest=digest)


def _side(name: str, table: dict[str, Any], directory: Path, local: bool) -> ServerSettings:
    variables = Variables(directory)
    values = _located(variables.expand(table), directory)
    if isinstance(env_file := values.get("env_file"), str) and isinstance(values.get("env", {}), dict):
        values["env"] = _read_env_file(Path(env_file)) | values.get("env", {})
    callers = values.get("per_caller")
    for holder in values, *(callers.values() if isinstance(callers, dict) else ()):
        if isinstance(holder, dict) and isinstance(env := holder.get("env"), dict):
            holder["env"] = {key: _as_text(value) for key, value in env.items()}
    if isinstance(args := values.get("args"), list):
        values["args"] = [_as_text(arg) for arg in args]
    if isinstance(roots := values.get("roots"), list):
        values["roots"] = [_resolved(directory, root) for root in roots]
    return server_settings(values, name, variables.secrets, local)


def _read_env_file(path: Path) -> dict[str, str]:
    from dotenv.parser import parse_stream  # imported here, since most bridges have no such file

    try:
        lines = list(parse_stream(io.StringIO(_read_text(path))))
    except ConfigError as cause:
        raise ConfigError(f"{path}: {cause}", key="env_file") from None
    if broken := [line for line in lines if line.error or (line.key and line.value is None)]:
        raise ConfigError(f"{path}: write line {broken[0].original.line} as NAME=VALUE.", key="env_file")
    return {line.key: line.value or "" for line in lines if line.key}


def _as_text(value: object) -> object:
    """Spell an integer or a boolean as text.

    A float is left to be refused, since `1.10` would become "1.1".
    """
    return str(value).lower() if isinstance(value, int) else value


def _located(table: dict[str, Any], directory: Path, *under: str) -> dict[str, Any]:
    """`table`, with each relative path in it resolved against `directory`."""
    for key in _PATHS:
        if isinstance(path := table.get(key), str) and "\0" in path:
            raise ConfigError("remove the NUL character, which no path can hold.", key=(*under, key))
    return {key: _resolved(directory, value) if key in _PATHS else value for key, value in table.items()}


def _resolved(directory: Path, path: object) -> object:
    if isinstance(path, str) and path:
        return str(Path.home() / path[2:] if path.startswith("~/") else directory / path)
    return path
