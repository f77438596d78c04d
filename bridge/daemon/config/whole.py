"""The settings of the whole daemon: checks across tables."""

import ipaddress
import re
from importlib.util import find_spec
from typing import Any

from msgspec import structs

from bridge.core.settings import Auth, Fleet, ServerSettings, Settings
from bridge.daemon import listeners
from bridge.daemon.config import checks, tables
from bridge.daemon.config.mistake import Key, Mistake, spelt
from bridge.protocol.headers import is_header_name


def daemon_settings(values: dict[str, Any], servers: list[ServerSettings]) -> Settings:
    if isinstance(values.get("listen"), str | int):
        values = values | {"listen": [str(values["listen"])]}
    settings = structs.replace(tables.decode(values, Settings), servers=tuple(servers))
    for key, addresses in ("listen", settings.listen), ("admin_listen", [settings.admin_listen]):
        if not all(listeners.is_address(address) for address in addresses if address is not None):
            raise Mistake(key, "this must be HOST:PORT, unix:PATH or fd://N.")
    if settings.public_url is not None:
        parts = checks.url("public_url", settings.public_url)
        if not re.fullmatch(r"[\w.~%:/\[\]-]+", settings.public_url, re.ASCII) or parts.path.endswith("/mcp"):
            raise Mistake("public_url", "give the URL of the bridge's root, like https://mcp.example.com.")
    for origin in settings.allowed_origins:
        checks.origin("allowed_origins", origin)
    if any("/" in host for host in settings.allowed_hosts):
        raise Mistake("allowed_hosts", "give host names, like mcp.example.com, not URLs.")
    if bool(settings.tls_cert) != bool(settings.tls_key):
        raise Mistake("tls_key" if settings.tls_cert else "tls_cert", "add this key: TLS needs both files.")
    if settings.tracing:
        checks.url("tracing.endpoint", settings.tracing.endpoint)
        checks.headers("tracing.headers", settings.tracing.headers)
        _need_extra("tracing", "otel", "opentelemetry.sdk", "opentelemetry.exporter.otlp.proto.http")
    if settings.fleet:
        _check_fleet(settings, settings.fleet)
    _check_auth(settings.auth)
    _check_access(settings)
    return settings


def _need_extra(key: str, extra: str, *modules: str) -> None:
    try:
        found = all(map(find_spec, modules))
    except ModuleNotFoundError:
        found = False
    if not found:
        raise Mistake(
            key, f"this needs the {extra} extra. In a clone of mcp-bridge: pip install '.[{extra}]'"
        )


def _check_fleet(settings: Settings, fleet: Fleet) -> None:
    if not re.fullmatch(r"unix:[^\0]+", fleet.advertise):
        checks.origin("fleet.advertise", fleet.advertise)
        if checks.url("fleet.advertise", fleet.advertise).hostname in ("0.0.0.0", "::"):
            raise Mistake("fleet.advertise", "give an address at which the others reach this very replica.")
    checks.ca_file("fleet.ca_file", fleet.ca_file)
    if not settings.secret_file:
        text = "add this key. Replicas need the same secret, such as `openssl rand -hex 32` prints."
        raise Mistake("secret_file", text)
    if settings.auth.jwt and not (settings.public_url or settings.auth.jwt.audience):
        raise Mistake("public_url", "add this key, so that every replica expects the same audience.")
    if fleet.directory is not None:
        if not fleet.directory.startswith("unix:///"):
            as_http = (
                re.sub(r"^redis(s?)://", r"http\1://", fleet.directory)
                if fleet.directory[:5] == "redis"
                else ""
            )
            try:
                checks.url("fleet.directory", as_http)
            except Mistake:
                raise Mistake(
                    "fleet.directory", "give redis://HOST:PORT, rediss://HOST:PORT or unix:///PATH."
                ) from None
        _need_extra("fleet.directory", "directory", "coredis")


def _check_auth(auth: Auth) -> None:
    owners: dict[str, str] = {}
    for caller, token in auth.tokens.items():
        key = ("auth", "tokens", caller)
        if not caller or not re.fullmatch(r"[\x21-\x7e]+", token):
            raise Mistake(
                key, "give a name and a token of ASCII with no spaces, as `openssl rand -hex 32` prints."
            )
        if owners.setdefault(token, caller) != caller:
            raise Mistake(key, f"{spelt((owners[token],))} has the same token. Give each caller its own.")
    if auth.jwt:
        if auth.jwt.jwks_url is None:
            checks.safe_url("auth.jwt.issuer", auth.jwt.issuer)
        else:
            checks.safe_url("auth.jwt.jwks_url", auth.jwt.jwks_url)
        checks.scopes("auth.jwt.scopes", auth.jwt.scopes)
        checks.ca_file("auth.jwt.ca_file", auth.jwt.ca_file)
    if auth.header:
        if not is_header_name(auth.header.name):
            raise Mistake("auth.header.name", "give a header's name, like X-Forwarded-User.")
        try:
            for proxy in set(auth.header.trusted_proxies) - {"unix"}:
                ipaddress.ip_network(proxy)
        except ValueError:
            text = 'give IP addresses, networks like "10.0.0.0/8", or "unix" for a Unix socket.'
            raise Mistake("auth.header.trusted_proxies", text) from None


def caller_lists(settings: Settings) -> dict[Key, tuple[str, ...]]:
    """Each key that is set and names callers."""
    lists: dict[Key, tuple[str, ...] | None] = {("admin_allow",): settings.admin_allow}
    for server in settings.servers:
        lists["servers", server.name, "allow"] = server.allow
        if server.next and server.next.callers:
            lists["servers", server.name, "next", "callers"] = server.next.callers
    return {key: callers for key, callers in lists.items() if callers is not None}


def _check_access(settings: Settings) -> None:
    auth = settings.auth
    for server in settings.servers:
        if server.forward_auth and auth.identifies:
            text = "the server then authenticates, so [auth] cannot stand beside it. Remove one of them."
            raise Mistake(("servers", server.name, "forward_auth"), text)
    if not auth.identifies and (key := next(iter(caller_lists(settings)), None)):
        raise Mistake(key, "no caller has a name. Add tokens, jwt or header under [auth].")
