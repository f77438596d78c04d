"""Requests to the places that a server's metadata names.

Whoever runs a server chooses those places, and the bridge reaches them from inside the operator's network. So
each must be HTTPS, unless both it and the server are on loopback. And a public server may not name a private
address. A name that resolves to something else a moment later gains nothing, for lack of a certificate.
"""

import ipaddress
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import httpx2
import trio

from bridge import __version__
from bridge.core.fetch import Fetched, FetchError, fetch, trusting
from bridge.core.net import is_confidential, is_loopback
from bridge.core.proxies import UnusableProxy, proxy_for
from bridge.core.settings import ServerSettings
from bridge.oauth.errors import OAuthError, quoted

_HEADERS = {"user-agent": f"mcp-bridge/{__version__}", "accept": "application/json"}
_MAX_REDIRECTS = 3
_KEEPS_METHOD = (307, 308)
_LOOKUP_TIMEOUT = 10  # seconds

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def parsed(url: str, what: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, ValueError):
        found = httpx2.URL(str(httpx2.URL(url)))  # the first leaves a default port after "HTTPS:"
        has_port = found.port is None or 0 < found.port < 2**16
        if found.scheme in ("http", "https") and found.host and has_port and not found.userinfo:
            return found
    raise OAuthError(f"{what} is not an HTTPS URL.")


def origin_of(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"


def resource_of(url: str) -> str:
    """A server's canonical URI: without the query, which may hold a key, and with no slash for a path."""
    found = parsed(url, "The server's url")
    return origin_of(found) + ("" if found.path == "/" else found.raw_path.decode().partition("?")[0])


class OAuthFetcher:
    """Makes the OAuth requests for one server."""

    def __init__(self, settings: ServerSettings, headers: Mapping[str, str]) -> None:
        """`headers` go only to the server's own origin, where a gateway may want them."""
        self._settings = settings
        self._headers = {name.lower(): value for name, value in headers.items()}
        configured = settings.oauth or settings.sign_in_client
        self._issuer = configured and configured.issuer

    @cached_property
    def server(self) -> httpx2.URL:
        return parsed(self._settings.url or "", "The server's url")

    def check_scheme(self, url: str, what: str) -> httpx2.URL:
        """`what` begins a sentence about the URL."""
        target = parsed(url, what)
        if not is_confidential(target.scheme, target.host):
            raise OAuthError(f"{what} is plain HTTP off loopback, {self.shown(target)}. OAuth needs HTTPS.")
        return target

    async def check(self, url: str, what: str) -> httpx2.URL:
        """Raise unless the bridge, or the user's browser, may be sent to `url`."""
        target = self.check_scheme(url, what)
        if origin_of(target) == origin_of(self.server) or self._is_configured(target):
            return target
        inner = [each for each in await _addresses(target) if not each.is_global]
        if any(each.is_link_local or each.is_unspecified for each in inner):
            raise OAuthError(f"{what} is a link-local or unspecified address, {self.shown(target)}.")
        if inner and not is_loopback(self.server.host):
            own = await _addresses(self.server)
            if target.scheme != "https" or not own or any(each.is_global for each in own):
                raise OAuthError(
                    f"{what} is a private address, {self.shown(target)}, and the server is not at one. "
                    "If that issuer is your own, name it in the issuer setting."
                )
        return target

    def _is_configured(self, target: httpx2.URL) -> bool:
        return bool(self._issuer and origin_of(parsed(self._issuer, "The issuer")) == origin_of(target))

    def shown(self, url: httpx2.URL) -> str:
        return quoted(self._settings.redact(str(url.copy_with(query=None, fragment=None))))

    async def request(
        self, method: str, url: str, what: str, headers: Mapping[str, str] = {}, **options: Any
    ) -> Fetched:
        """Make a request, and return the response whatever its status. A POST never leaves its origin."""
        for _ in range(_MAX_REDIRECTS + 1):
            target = await self.check(url, what)
            own = self._headers if origin_of(target) == origin_of(self.server) else {}
            try:
                sent = _HEADERS | own | {name.lower(): value for name, value in headers.items()}
                response = await fetch(method, str(target), self._tls, headers=sent, **options)
            except FetchError as cause:
                raise OAuthError(f"{what}, {self.shown(target)}, {cause}.") from None
            if not (300 <= response.status < 400 and "location" in response.headers):
                break
            try:
                moved = target.join(response.headers["location"])
            except (httpx2.InvalidURL, ValueError):
                break
            if method != "GET" and (
                response.status not in _KEEPS_METHOD or origin_of(moved) != origin_of(target)
            ):
                break
            url = str(moved)
        return response

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """An issuer is often a public one, even if the server's certificate is from `ca_file`."""
        try:
            if not self._settings.ca_file:
                return trusting(None)
            context = ssl.create_default_context()
            context.load_verify_locations(self._settings.ca_file)
        except OSError as cause:
            raise OAuthError(f"Could not load ca_file or $SSL_CERT_FILE: {cause.strerror}.") from None
        return context


async def _addresses(url: httpx2.URL) -> list[_Address]:
    """Where a URL's host is, as far as this machine can tell. Behind a proxy, only the proxy knows a name."""
    host, flags = url.raw_host.decode(), 0
    if is_loopback(host) or host.removesuffix(".").endswith(".localhost"):
        return [ipaddress.IPv4Address("127.0.0.1")]
    with suppress(UnusableProxy):
        flags = trio.socket.AI_NUMERICHOST if proxy_for(str(url)) else 0
    with suppress(OSError, ValueError), trio.move_on_after(_LOOKUP_TIMEOUT):
        found = [
            ipaddress.ip_address(each[4][0]) for each in await trio.socket.getaddrinfo(host, 0, flags=flags)
        ]
        return [getattr(each, "ipv4_mapped", None) or each for each in found]
    return []
