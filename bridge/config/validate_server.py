"""One server's settings: defaults that depend on other keys, and checks across keys."""

import os
import re
from collections.abc import Iterable
from typing import Any

from msgspec import structs

from bridge.config import validate
from bridge.config.decode import decode
from bridge.config.validate_credentials import check_credentials
from bridge.core.errors import ConfigError
from bridge.core.net import split_socket
from bridge.core.settings import ServerSettings, Share
from bridge.protocol.headers import is_header_name
from bridge.protocol.revisions import LEGACY

_COMMAND_KEYS = ("args", "env_file", "env", "cwd")
_URL_KEYS = ("headers", "ca_file", "oauth", "forward_auth", "sign_in", "sign_in_client")
_URL_MAX_SESSIONS = 256
_AS_LONG_AS_THE_CLIENT = 365 * 86400  # seconds. With no bridge, a server is not stopped for being idle
_OWN_HEADERS = ("content-length", "transfer-encoding", "mcp-session-id", "mcp-protocol-version")
is_secret_name = re.compile("key|token|secret|pass|credential|auth|cookie", re.IGNORECASE).search
_MIN_SECRET = 8  # anything shorter would be found in ordinary words


def server_settings(
    values: dict[str, Any], name: str = "default", secrets: Iterable[str] = (), local: bool = False
) -> ServerSettings:
    """Decode and check one server's table.

    `local` means that the bridge serves only the client that launched it, which could as well have launched
    the server. That changes some defaults.
    """
    if local:
        values = {"sessions": "sticky"} | values
    if local and values["sessions"] in ("sticky", "single"):
        values = {"idle_timeout": _AS_LONG_AS_THE_CLIENT} | values
    if (local or "url" in values) and values.get("sessions") != "single":
        values = {"roots": "client"} | values
    if "url" in values:
        values = {"max_sessions": _URL_MAX_SESSIONS} | values
    server = decode(values, ServerSettings)
    if ("command" in values) == ("url" in values):
        raise ConfigError("give the server either a command or a url.")
    remote = server.url is not None
    for key in _COMMAND_KEYS if remote else _URL_KEYS:
        if getattr(server, key):
            text = f"this is only for a server given by {'command' if remote else 'url'}."
            raise ConfigError(text, key=key)
    if server.transport != "auto" and not remote:
        raise ConfigError("this is only for a server given by url.", key="transport")
    if server.transport == "sse" and server.era == "modern":
        raise ConfigError('a modern server does not speak "sse".', key="transport")
    _check_revision(server)
    _check_roots(server)
    _check_additions(server)
    _check_callers(server)
    if server.url is None:
        _check_command(server)
    else:
        _check_remote(server, server.url)
    server = _with_filters_apart(server)
    check_credentials(server)
    return structs.replace(server, name=name, secrets=_secrets(server, secrets))


def check_share(share: Share) -> None:
    """Check the keys that only a `next` table has."""
    if not isinstance(share.mirror, bool) and any("*" in name for name in share.mirror):
        raise ConfigError("name each tool in full, since it will run twice. Or give true.", key="mirror")
    if any({"", "$"} & set(path.split(".")) for path in share.mirror_ignore):
        text = 'write each path with dots between its parts, like "structuredContent.time".'
        raise ConfigError(text, key="mirror_ignore")
    if share.max_error_percent == 100:
        raise ConfigError(
            "no side can have more errors than that. Give less than 100.", key="max_error_percent"
        )


def with_variables(server: ServerSettings, variables: dict[str, str]) -> ServerSettings:
    """A command's settings with more variables, whose secrets are then kept out of the log too."""
    usable = {name: value for name, value in variables.items() if name and _is_text(name + value)}
    server = structs.replace(server, env=usable | server.env)
    return structs.replace(server, secrets=_secrets(server, server.secrets))


def _is_text(value: str) -> bool:
    """False if Python has put surrogates for bytes that are not UTF-8. Settings must be encodable."""
    return re.search("[\ud800-\udfff]", value) is None


def _secrets(server: ServerSettings, filled_in: Iterable[str]) -> tuple[str, ...]:
    found = [value for name, value in (server.env | server.headers).items() if is_secret_name(name)]
    found += [value for own in server.per_caller.values() for value in (own.env | own.headers).values()]
    found += [
        *filled_in,
        *(each.client_secret or "" for each in (server.oauth, server.sign_in_client) if each),
    ]
    # Each word counts too: a key of many lines is logged line by line, and a server may leave out "Bearer".
    parts = {part for secret in found for part in (secret, *secret.split())}
    return tuple(sorted((part for part in parts if len(part) >= _MIN_SECRET), key=lambda p: (-len(p), p)))


def _check_revision(server: ServerSettings) -> None:
    if server.revision is None:
        return
    if server.revision not in LEGACY:
        raise ConfigError(f"give a legacy revision: {', '.join(LEGACY)}.", key="revision")
    if server.era == "modern":
        raise ConfigError('this is offered in initialize, which era = "modern" never sends.', key="revision")


def _check_roots(server: ServerSettings) -> None:
    if server.sessions == "single" and server.roots in ("client", "upfront"):
        raise ConfigError(
            'with sessions = "single", one client\'s roots would apply to all. Give directories or "none".',
            key="roots",
        )


def _check_additions(server: ServerSettings) -> None:
    names = server.handle_names.as_tuple()
    if not all(re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII) for name in names) or names.open == names.close:
        text = "give different names of ASCII letters, digits, dots and dashes."
        raise ConfigError(text, key="handle_names")
    for tool, headers in server.header_params.items():
        distinct = {header.lower() for header in headers.values()}
        if not all(map(is_header_name, headers.values())) or len(distinct) < len(headers):
            text = 'give each argument a header of its own, like region = "Region".'
            raise ConfigError(text, key=("header_params", tool))


def missing_root(server: ServerSettings) -> str | None:
    if isinstance(server.roots, tuple) and server.url is None:
        for root in server.roots:
            if not os.path.isdir(root):  # noqa: PTH112 (which never raises)
                return f"roots: {root!r} is not a directory that can be reached, nor none, client or upfront."
    return None


def _check_command(server: ServerSettings) -> None:
    if not server.command:
        raise ConfigError("name the program to run.", key="command")
    for key, values in ("command", [server.command]), ("args", server.args), ("cwd", [server.cwd or ""]):
        _check_no_nul(key, values)
    _check_env(server.env)


def _check_env(env: dict[str, str]) -> None:
    if any(not name or "=" in name for name in env):
        raise ConfigError("a variable's name cannot be empty or hold =.", key="env")
    _check_no_nul("env", [*env, *env.values()])


def _check_no_nul(key: str, values: Iterable[str]) -> None:
    if any("\0" in value for value in values):
        raise ConfigError("remove the NUL character, which no process can be given.", key=key)


def _check_callers(server: ServerSettings) -> None:
    for name, own in server.per_caller.items():
        try:
            if not name:
                raise ConfigError("name the caller. Anonymous callers have the server's own settings.")
            if own.env and server.url is not None:
                raise ConfigError("this is only for a server given by command.", key="env")
            if own.headers and server.url is None:
                raise ConfigError("this is only for a server given by url.", key="headers")
            _check_env(own.env)
            validate.headers("headers", own.headers, _OWN_HEADERS)
        except ConfigError as error:
            raise error.under("per_caller", name) from None


def _with_filters_apart(server: ServerSettings) -> ServerSettings:
    """Take the filters out of `per_caller`, so that what is left says only how the server is reached."""
    entries = server.per_caller.items()
    return structs.replace(
        server,
        caller_tools={name: own.tools for name, own in entries if own.tools},
        per_caller={
            name: structs.replace(own, tools=None)
            for name, own in entries
            if own.env or own.headers or not own.tools
        },
    )


def _check_remote(server: ServerSettings, url: str) -> None:
    if "@" in url.partition("//")[2].partition("/")[0]:
        raise ConfigError("put credentials in an Authorization header, not in the URL.", key="url")
    validate.url("url", split_socket(url)[1], ", or unix:SOCKET:/PATH")
    validate.headers("headers", server.headers, _OWN_HEADERS)
    validate.ca_file("ca_file", server.ca_file)
