"""The proxy that the environment names for a URL.

The variables have no standard. This reads every form that curl or httpx2 reads, and where they differ on
`NO_PROXY`, a host that either would reach directly is reached directly.
"""

import ipaddress
import os
import re
import urllib.request
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

import httpx2

from bridge.core.net import is_loopback

_PORTS = {"http": 80, "https": 443}
_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h")


class Proxy(NamedTuple):
    """A proxy's URL, which may hold a password, and the variable that gave it."""

    url: str
    variable: str


class UnusableProxy(Exception):
    """A proxy variable cannot be used. The message names it, and never quotes its value."""


def proxy_for(url: str) -> Proxy | None:
    """The proxy through which to reach `url`, or None to go directly. Raises `UnusableProxy`."""
    target, proxies = _split(url), urllib.request.getproxies()
    if target is None or target.scheme not in _PORTS or not target.hostname or is_loopback(target.hostname):
        return None
    kind = next((kind for kind in (target.scheme, "all") if proxies.get(kind, "").strip()), None)
    exemptions = re.findall(r"[^,\s]+", proxies.get("no", ""))
    if kind is None or any(_exempts(entry, target) for entry in exemptions):
        return None
    if urllib.request.proxy_bypass(target.hostname):  # on macOS, the system's settings have a list too
        return None
    variable = f"{kind}_proxy"
    return _checked(proxies[kind].strip(), variable if variable in os.environ else variable.upper())


def proxy_mistake(*urls: str) -> str | None:
    """What is wrong with the proxy variable that applies to one of these URLs, if anything is."""
    try:
        for url in urls:
            proxy_for(url)
    except UnusableProxy as cause:
        return str(cause)
    return None


def _split(url: str) -> SplitResult | None:
    try:
        parts = urlsplit(url)
        httpx2.URL(url)  # which refuses more, such as an IPv4 address that is out of range
        return None if parts.port == 0 else parts
    except (ValueError, httpx2.InvalidURL):
        return None


def _checked(value: str, variable: str) -> Proxy:
    url = value if "://" in value else f"http://{value}"
    parts = _split(url)
    # An "@" after the host is part of a password, and then what looks like the host is the user's name.
    has_host = parts and re.fullmatch(r"[\w.:-]+", parts.hostname or "", re.ASCII)
    if not (parts and has_host and url.isprintable()) or "@" in parts.path + parts.query + parts.fragment:
        advice = "Write it like http://proxy.example:3128, and percent-encode any password."
        raise UnusableProxy(f"${variable} is not a proxy's address. {advice}")
    if parts.scheme not in _PROXY_SCHEMES:
        raise UnusableProxy(f"${variable} must begin with http://, https://, socks5:// or socks5h://.")
    return Proxy(url, variable)


def _exempts(entry: str, target: SplitResult) -> bool:
    """Whether one entry of `NO_PROXY` covers a URL. An entry that makes no sense covers nothing."""
    scheme, _, pattern = entry.lower().rpartition("://")
    if with_port := re.fullmatch(r"(\[.*\]|[^:]*):([0-9]{1,5})/?", pattern):
        pattern = with_port[1]
        if int(with_port[2]) != (target.port or _PORTS[target.scheme]):
            return False
    if scheme not in ("", "all", target.scheme):
        return False
    host, pattern = (target.hostname or "").removesuffix("."), re.sub(r"[][]|[./]$", "", pattern)
    if pattern == "*":
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        if pattern.startswith("*."):
            return host.endswith(pattern[1:])
        return f".{host}".endswith(f".{pattern.removeprefix('.')}")
    try:
        return address in ipaddress.ip_network(pattern, strict=False)
    except ValueError:
        return False
