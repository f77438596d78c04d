"""The sign-ins of the user who runs a command. They belong to a URL, whichever command made them."""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from bridge.cli.options import CLIENT_FLAGS
from bridge.config.validate_credentials import check_credentials
from bridge.core.errors import ConfigError
from bridge.core.interface import Caller
from bridge.core.settings import ServerSettings
from bridge.oauth.context import SignInContext, store_in

_PUBLIC_KEYS = ("client_id", "metadata_url", "issuer", "redirect_uri")  # of `sign_in_client`


def state_home() -> Path | None:
    """The bridge's place in the user's state directory, as the XDG Base Directory Specification finds it."""
    if (given := Path(os.environ.get("XDG_STATE_HOME", ""))).is_absolute():
        return given / "mcp-bridge"
    home = os.environ.get("HOME", os.path.expanduser("~"))  # noqa: PTH111 (which never raises)
    is_usable = Path(home).is_absolute() and os.path.isdir(home)  # noqa: PTH112 (which never raises)
    return Path(home, ".local", "state", "mcp-bridge") if is_usable else None


def own_sign_ins(state_dir: str | None) -> SignInContext:
    def advice(server: ServerSettings, caller: Caller) -> str:
        """The message may reach a model, so the command leaves out whatever could be a secret."""
        url, _, query = (server.url or "").partition("?")
        command = ["mcp-bridge", "login", "--url", url]
        client = server.sign_in_client
        flags = {"--state-dir": state_dir, "--ca-file": server.ca_file}
        flags = {flag: path and str(Path(path).absolute()) for flag, path in flags.items()}
        if client:
            flags |= {CLIENT_FLAGS[key]: getattr(client, key) for key in _PUBLIC_KEYS}
        command += [part for flag, value in flags.items() if value for part in (flag, value)]
        command += [part for scope in (client and client.scopes) or () for part in ("--scope", scope)]
        hidden = {"--header": server.headers, "--client-secret": client and client.client_secret}
        lacking = [name for name, value in (hidden | {"query in the URL": query}).items() if value]
        start = f"With the same {' and '.join(lacking)}, run" if lacking else "Run"
        return f"{start}: {shlex.join(command)}"

    return SignInContext(store_in(state_dir or state_home()), advice)


def with_own_sign_in(server: ServerSettings) -> ServerSettings:
    """Let a server use the user's sign-in, if its URL allows that and it has no other credentials."""
    if server.url and not server.sign_in:
        with suppress(ConfigError):
            check_credentials(signing_in := structs.replace(server, sign_in="shared"))
            return signing_in
    return server
