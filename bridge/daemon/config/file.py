"""The configuration file."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from bridge.core.errors import ConfigError
from bridge.core.settings import ServerSettings, Settings
from bridge.daemon.config.mistake import Mistake
from bridge.daemon.config.servers import server_settings
from bridge.daemon.config.variables import Variables
from bridge.daemon.config.whole import daemon_settings

_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
_PATHS = ("tls_cert", "tls_key", "state_dir", "secret_file", "cwd", "ca_file")


def load(path: Path, overrides: dict[str, Any]) -> Settings:
    """`overrides` take the place of the file's top-level keys. Raises `ConfigError`."""
    try:
        return _settings(_parse(read_text(path)), path.absolute().parent, overrides)
    except ConfigError as mistake:
        raise ConfigError(f"{path}: {mistake}") from None


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except OSError as cause:
        raise ConfigError(f"{cause.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError("this is not UTF-8 text. Save it as UTF-8.") from None


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as cause:
        raise ConfigError(f"this is not valid TOML: {cause}.{_unseen(text, str(cause))}") from None


def _unseen(text: str, error: str) -> str:
    """A curly quote or a no-break space looks right, so it is named."""
    if place := re.search(r"line (\d+), column (\d+)", error):
        found = text.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1]
        if not found.isascii():
            return f" Replace the {unicodedata.name(found, 'character').lower()} there."
    return ""


def _settings(document: dict[str, Any], directory: Path, overrides: dict[str, Any]) -> Settings:
    if document.get("version", 1) != 1:
        raise Mistake("version", "this release reads only format 1. Upgrade mcp-bridge.")
    tables = document.pop("servers", {})
    if not isinstance(tables, dict):
        raise Mistake("servers", "write each server as a table of its own, [servers.NAME].")
    values = _located(Variables(directory).expand(document), directory) | overrides
    if isinstance(auth := values.get("auth"), dict) and isinstance(auth.get("jwt"), dict):
        auth["jwt"] = _located(auth["jwt"], directory)
    if isinstance(values.get("fleet"), dict):
        values["fleet"] = _located(values["fleet"], directory)
    # First alone, since a misspelt [servers] is a likelier mistake than none.
    inherited = {"max_message_bytes": daemon_settings(values, []).max_message_bytes}
    if not tables:
        raise Mistake("servers", 'add a table such as [servers.files], with command = "..." or url = "...".')
    servers = []
    for name, table in tables.items():
        try:
            servers.append(_server(name, table, inherited, directory))
        except Mistake as mistake:
            raise mistake.under("servers", name) from None
    return daemon_settings(values, servers)


def _server(name: str, table: object, inherited: dict[str, Any], directory: Path) -> ServerSettings:
    if not isinstance(table, dict):
        raise Mistake((), "write each server as a table of its own, [servers.NAME].")
    if not _NAME.fullmatch(name):
        raise Mistake((), "a name is part of a URL. Use up to 64 ASCII letters, digits, dots and dashes.")
    variables = Variables(directory)
    values = _located(inherited | variables.expand(table), directory)
    if isinstance(env := values.get("env"), dict):
        values["env"] = {key: _as_text(value) for key, value in env.items()}
    if isinstance(args := values.get("args"), list):
        values["args"] = [_as_text(arg) for arg in args]
    if isinstance(roots := values.get("roots"), list):
        values["roots"] = [_from(directory, root) for root in roots]
    return server_settings(values, name, variables.secrets)


def _as_text(value: object) -> object:
    """`PORT = 8080` and `DEBUG = true` can mean only one thing. `1.10` could mean two."""
    return str(value).lower() if isinstance(value, int) else value


def _located(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    return {key: _from(directory, value) if key in _PATHS else value for key, value in table.items()}


def _from(directory: Path, path: object) -> object:
    if isinstance(path, str) and path:
        return str(Path.home() / path[2:] if path.startswith("~/") else directory / path)
    return path
