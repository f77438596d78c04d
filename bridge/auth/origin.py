"""The Host and Origin checks, which keep web pages from reaching the bridge by DNS rebinding, and CORS."""

import functools
import ipaddress
import re
from collections.abc import Iterable

from bridge.core.net import is_loopback
from bridge.http.exchange import Exchange, HttpError

_EXPOSED = b"Mcp-Session-Id, WWW-Authenticate, Retry-After"
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_ORIGIN = re.compile(r"https?://(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+))(?::\d{0,5})?", re.ASCII)


def _hostname(url: str) -> str:
    """The host of a bare origin; empty if `url` is anything else."""
    found = _ORIGIN.fullmatch(url)
    return (found[1] or found[2]).lower() if found else ""


def _canonical(origin: str) -> str:
    """An origin as a browser sends it: in lower case, with no default port or final slash (RFC 6454, 6.2)."""
    scheme, separator, host = origin.lower().partition("://")
    return scheme + separator + host.removesuffix("/").removesuffix(_DEFAULT_PORTS.get(scheme, ""))


class OriginGuard:
    """Refuses a request whose `Host` or `Origin` is not allowed, and adds CORS headers to others."""

    def __init__(self, hosts: Iterable[str], origins: Iterable[str], own_origins: Iterable[str]) -> None:
        self._own_origins = set(map(_canonical, own_origins))
        self._hosts = {host.lower() for host in hosts}
        self._origins = set(map(_canonical, origins))
        self._allows_host = functools.lru_cache(maxsize=64)(self._is_allowed)

    def _is_allowed(self, header: bytes) -> bool:
        host = header.decode("latin-1").lower()
        name = _hostname(f"http://{host}")
        return is_loopback(name) or not self._hosts.isdisjoint({host, name, "*"})

    def check_host(self, exchange: Exchange, allow_addresses: bool = False) -> None:
        """Raise `HttpError` unless the `Host` header is allowed.

        `allow_addresses` lets in any bare IP address, which cannot have been rebound, and which is what a
        metrics scraper sends.
        """
        host = exchange.headers.get(b"host", b"")
        if not self._allows_host(host) and not (allow_addresses and _is_address(host)):
            raise HttpError(403, "This Host is not allowed. Add it to allowed_hosts (--allowed-host).")

    def check(self, exchange: Exchange) -> bool:
        """Check both headers, and return whether the request is a preflight, which needs nothing more."""
        self.check_host(exchange)
        if (header := exchange.headers.get(b"origin")) is None:
            return False
        origin = _canonical(header.decode("latin-1"))
        if origin not in self._origins:
            if origin in self._own_origins or is_loopback(_hostname(origin)):
                return False
            if origin == "null":
                raise HttpError(403, "Any web page can send Origin: null, so allowed_origins cannot list it.")
            raise HttpError(403, "This Origin is not allowed. Add it to allowed_origins (--allowed-origin).")
        allowed = {b"allow-origin": header, b"expose-headers": _EXPOSED}
        preflight = exchange.method == "OPTIONS"
        if preflight:
            # The wanted headers are echoed, since each tool names its own `Mcp-Param-*` headers.
            wanted = exchange.headers.get(b"access-control-request-headers", b"")
            allowed |= {b"allow-methods": b"GET, POST, DELETE", b"allow-headers": wanted, b"max-age": b"600"}
        exchange.extra_headers += [(b"access-control-" + name, value) for name, value in allowed.items()]
        exchange.extra_headers.append((b"vary", b"Origin"))
        return preflight


def _is_address(host: bytes) -> bool:
    try:
        ipaddress.ip_address(_hostname(f"http://{host.decode('latin-1')}"))
    except ValueError:
        return False
    return True
