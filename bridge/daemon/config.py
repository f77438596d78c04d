"""Settings from what an operator wrote: defaults that depend on other keys, and checks across keys."""

import re
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec

from bridge.core.errors import ConfigError
from bridge.core.settings import ServerSettings
from bridge.protocol.headers import is_header_name
from bridge.upstream.process import why_unlaunchable

_URL_MAX_SESSIONS = 256
_OWN_HEADERS = ("content-length", "transfer-encoding", "mcp-session-id", "mcp-protocol-version")


def server_settings(values: dict[str, Any], local: bool = False) -> ServerSettings:
    """`local` is for the one client that launched the bridge, and could have launched the server."""
    if ("command" in values) == ("url" in values):
        raise ConfigError("Give the server either as a command (after --) or as --url URL.")
    if local:
        values = {"sessions": "sticky"} | values
    if (local or "url" in values) and values.get("sessions") != "single":
        values = {"roots": "client"} | values
    if "url" in values:
        values = {"max_sessions": _URL_MAX_SESSIONS} | values
    try:
        server = msgspec.convert(values, ServerSettings)
    except msgspec.ValidationError as cause:
        problem, _, key = str(cause).partition(" - at `$.")
        raise ConfigError(f"{key.rstrip('`')}: {problem}.") from None
    for key in ("args", "env", "cwd") if server.url else ("headers", "ca_file"):
        if getattr(server, key):
            raise ConfigError(
                f"{key}: this is only for a server given by {'command' if server.url else 'url'}."
            )
    if server.transport != "auto" and not server.url:
        raise ConfigError("transport: this is only for a server given by url.")
    if server.transport == "sse" and server.era == "modern":
        raise ConfigError('transport: a modern server does not speak "sse".')
    _check_roots(server)
    if server.url is not None:
        _check_remote(server, server.url)
    elif why := why_unlaunchable(server):
        raise ConfigError(why)
    return server


def _check_roots(server: ServerSettings) -> None:
    if server.sessions == "single" and server.roots in ("client", "upfront"):
        raise ConfigError(
            'roots: with sessions = "single", one client\'s roots would apply to all. '
            'Give directories or "none".'
        )
    if isinstance(server.roots, tuple) and server.url is None:
        for root in server.roots:
            if not Path(root).is_dir():
                raise ConfigError(f"roots: {root!r} is not a directory, nor none, client or upfront.")


def _check_remote(server: ServerSettings, url: str) -> None:
    try:
        parts = urlsplit(re.sub(r"^unix:[^:]+:(?=/)", "http://localhost", url))
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if not valid:
        raise ConfigError(
            "url: this must look like http://HOST:PORT/PATH, https://HOST/PATH or unix:SOCKET:/PATH."
        )
    if parts.username is not None:
        raise ConfigError("url: put credentials in an Authorization header (--header), not in the URL.")
    for name, value in server.headers.items():
        if not is_header_name(name) or name.lower() in _OWN_HEADERS:
            raise ConfigError("headers: a name is not a valid header name, or is one that the bridge sets.")
        if not re.fullmatch(r"[\x20-\x7e]*", value) or value != value.strip():
            raise ConfigError(f"headers: the value of {name} must be one line of ASCII.")
    if server.ca_file:
        try:
            ssl.create_default_context(cafile=server.ca_file)
        except OSError as cause:
            raise ConfigError(f"ca_file: cannot load {server.ca_file}: {cause.strerror}.") from None
