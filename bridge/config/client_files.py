"""The JSON files in which MCP clients list their servers, read as the bridge's own tables."""

import json
import re
import shlex
import unicodedata
from pathlib import Path
from typing import Any

from bridge.core.errors import ConfigError, spelt

_TYPES = ("type", "transport", "transportType")
_URLS = ("httpUrl", "serverUrl", "url")
_KNOWN_TYPES = ("", "stdio", "local", "http", "streamablehttp", "sse", "remote")
_ALLOW_LISTS = ("includeTools", "allowedTools", "enabledTools", "tools")
# These keys go on working in the client, if they are kept on its entry for the bridge.
TOOL_FILTERS = (*_ALLOW_LISTS, "excludeTools", "disabledTools")
CLIENT_KEYS = (*TOOL_FILTERS, "autoApprove", "alwaysAllow", "trust", "timeout", "description")
_ADVICE = {
    **dict.fromkeys(
        TOOL_FILTERS,
        "It restricts the server's tools, and the bridge offers them ALL. Keep it in the client.",
    ),
    **dict.fromkeys(("sandbox", "sandboxEnabled"), "It confines the server, and the bridge does NOT."),
    **dict.fromkeys(
        ("oauth", "auth"),
        'It wants a sign-in. Set sign_in = "caller" or "shared", and any client in sign_in_client.',
    ),
    "timeout": "Clients differ on its unit. Set call_timeout, in seconds, if 600 will not do.",
    "mcp": "If it allows or excludes servers, the bridge does NOT.",
    "projects": "Servers that are listed under it are left out.",
}
_GEMINI_KEYS = {"httpUrl", "includeTools", "excludeTools", "trust"}
_PLACEHOLDER = re.compile(r"\$\{([^}]*)\}|\$([A-Za-z_]\w*)", re.ASCII)
# In any client's file, a value like this is meant as a variable, and must not be sent as a credential.
_BARE_CREDENTIAL = re.compile(r"(\w+ )?\$[A-Z_][A-Z0-9_]*", re.ASCII)


def is_json(path: Path, text: str) -> bool:
    return path.suffix.lower() in (".json", ".jsonc", ".json5") or text.lstrip().startswith(("{", "//", "/*"))


class _LeftOut(Exception):
    """An entry cannot be carried over. The message says why."""


class ClientFile:
    """A client's JSON file, converted to `[servers.NAME]` tables, with notes on what could not be kept."""

    def __init__(self, path: Path, text: str) -> None:
        """Raises `ConfigError`."""
        self.path = path.absolute()
        self.tables: dict[str, dict[str, Any]] = {}
        self.names: dict[str, str] = {}  # each table's name in the file
        self.notes: list[str] = []  # what is not carried over as it was
        self.top, self.entries = self._entries(_parse(text))
        self.keys = {key for entry in self.entries.values() if isinstance(entry, dict) for key in entry}
        self.is_gemini = self.path.parent.name == ".gemini" or bool(self.keys & _GEMINI_KEYS)
        folder = self.path.parent
        in_project = folder.name in (".vscode", ".cursor", ".roo", ".gemini") and folder.parent != Path.home()
        self._workspace = folder.parent if in_project else None
        for name, entry in self.entries.items():
            self._where = spelt((self.top, name))
            try:
                table = self._table(entry)
            except _LeftOut as why:
                self._leave(self._where, str(why))
            else:
                slug = self._slug(name)
                self.tables[slug], self.names[slug] = table, name

    def _entries(self, document: dict[str, Any]) -> tuple[str, dict[str, Any]]:
        nested = document.get("mcp")
        if isinstance(nested, dict) and "servers" in nested:  # VS Code's settings.json
            document = {key: value for key, value in document.items() if key != "mcp"} | nested
        top = "mcpServers" if "mcpServers" in document else "servers"
        if not isinstance(entries := document.get(top), dict):
            text = 'it has no "mcpServers" or "servers" object, in which clients list their servers.'
            raise ConfigError(text)
        for key, value in document.items():
            if key not in (top, "$schema") and value:
                self._leave(spelt((key,)), _ADVICE.get(key, ""))
        return top, entries

    def _leave(self, what: str, advice: str = "") -> None:
        self.notes.append(f"{what}: not carried over. {advice}".strip())

    def _slug(self, name: str) -> str:
        ascii = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        slug = base = re.sub(r"[^\w.-]+", "-", ascii).strip(".-")[:60] or "server"
        taken = self.tables.keys() | (self.entries.keys() - {name})
        for number in range(2, len(taken) + 2):
            slug = f"{base}-{number}" if slug in taken else slug
        if slug != name:
            self.notes.append(f"{self._where}: named {slug}, since a name is part of a URL.")
        return slug

    def _table(self, entry: object) -> dict[str, Any]:
        if not isinstance(entry, dict):
            raise _LeftOut("It is not an object.")
        rest = {key: value for key, value in entry.items() if value is not None}
        if rest.pop("disabled", False) in (True, "true") or rest.pop("enabled", True) in (False, "false"):
            raise _LeftOut("It is disabled.")
        declared = next((rest.pop(key) for key in _TYPES if isinstance(rest.get(key), str)), "")
        if (kind := re.sub("[-_]", "", declared.lower())) not in _KNOWN_TYPES:
            raise _LeftOut(f"The bridge does not speak {declared[:40]!r}.")
        url_key = next((key for key in _URLS if rest.get(key)), None)
        if rest.get("command") and (kind == "stdio" or not url_key):
            table = self._command(rest)
        elif url_key:
            table = {"url": self._text(rest.pop(url_key)), "headers": self._texts(rest, "headers")}
            table["transport"] = "sse" if kind == "sse" else None
        else:
            raise _LeftOut("It has no command and no URL.")
        for key, value in rest.items():
            matters = value != ["*"] if key in _ALLOW_LISTS else value  # an empty allow list allows nothing
            if matters:
                self._leave(f"{self._where}.{spelt((key,))}", _ADVICE.get(key, ""))
        return {key: value for key, value in table.items() if value}

    def _command(self, rest: dict[str, Any]) -> dict[str, Any]:
        command, args = rest.pop("command"), rest.pop("args", [])
        if isinstance(command, list) and not args:
            command, *args = command
        elif isinstance(command, str) and not args and re.match(r"[\w.-]+ ", command):  # a name, not a path
            try:
                command, *args = shlex.split(command) or [command]
            except ValueError as cause:
                raise ConfigError(f"{self._where}.command: {cause}. Put its arguments in args.") from None
            self.notes.append(f"{self._where}.command: split into a command and its arguments.")
        if command in ("cmd", "cmd.exe") and isinstance(args, list) and args[:1] == ["/c"] and args[1:]:
            _, command, *args = args
            self._leave(f"{self._where}: cmd /c", "Only Windows needs it.")
        env = rest.get("env")
        own = [name for name in env if name.isidentifier()] if isinstance(env, dict) else []
        return {
            "command": self._text(command),
            "args": [self._argument(arg, own) for arg in args] if isinstance(args, list) else args,
            "cwd": self._path(rest.pop("cwd", "." if self._workspace else None)),
            "env_file": self._path(rest.pop("envFile", None)),
            "env": self._texts(rest, "env"),
        }

    def _argument(self, value: object, own: list[str]) -> object:
        """Convert an argument. A `${NAME}` from the entry's own `env` is left for the command to fill in.

        mcp-remote, for one, expects that.
        """
        text = self._text(value)
        for name in own:
            if isinstance(value, str) and isinstance(text, str) and f"${{{name}}}" in value:
                text = text.replace(f"${{{name}}}", f"$${{{name}}}")
        return text

    def _path(self, value: object) -> object:
        text = self._text(value)
        if isinstance(text, str) and text and not text.startswith(("$", "~")):
            return str((self._workspace or self.path.parent) / text)
        return text

    def _texts(self, rest: dict[str, Any], key: str) -> object:
        values = rest.pop(key, None)
        if not isinstance(values, dict):
            return values
        for name in [name for name, value in values.items() if value is None]:
            self._leave(f"{self._where}.{spelt((key, name))}", "It is null.")
        return {
            name: self._text(value, credential=True) for name, value in values.items() if value is not None
        }

    def _text(self, value: object, credential: bool = False) -> object:
        if isinstance(value, bool):
            return str(value).lower()
        if not isinstance(value, str):
            return value
        bare = self.is_gemini or (credential and _BARE_CREDENTIAL.fullmatch(value))
        return _PLACEHOLDER.sub(
            lambda found: (
                self._variable(found[1]) if found[2] is None else f"${{{found[2]}}}" if bare else found[0]
            ),
            value,
        )

    def _variable(self, inside: str) -> str:
        """What a client's `${inside}` becomes in the bridge's own syntax."""
        fixed = {"userHome": "${HOME}", "pathSeparator": "/", "/": "/"}
        if self._workspace:
            fixed |= {
                "workspaceFolder": str(self._workspace),
                "workspaceFolderBasename": self._workspace.name,
            }
        if inside in fixed:
            return fixed[inside]
        own = inside.removeprefix("env:")
        same_syntax = re.fullmatch(r"[A-Za-z_]\w*(:-.*)?|file:.+", own, re.ASCII)
        if same_syntax and not inside.startswith("workspaceFolder"):
            return f"${{{own}}}"
        words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", inside, flags=re.ASCII).strip("_").upper()
        name = words if words[:1].isalpha() else f"VALUE_{words}"
        self.notes.append(
            f"{self._where}: only the client can fill in ${{{inside}}}. Set the variable {name}."
        )
        return f"${{{name}}}"


def _parse(text: str) -> dict[str, Any]:
    import json5  # imported here, since most bridges read TOML

    try:
        # Numbers stay as they were written, since each is an argument or a variable's value.
        document = json5.loads(
            text, parse_float=str, parse_int=lambda digits, *_, **__: digits, allow_duplicate_keys=False
        )
        document = json.loads(json.dumps(document))  # json5 leaves an escaped emoji as its two halves
    except (ValueError, RecursionError) as cause:
        raise ConfigError(f"this is not valid JSON: {str(cause).replace('<string>:', 'line ')}.") from None
    return document if isinstance(document, dict) else {}
