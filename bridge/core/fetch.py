"""Small JSON documents from other services, such as an authorization server."""

import functools
import ssl
from typing import Any, NamedTuple, TypeVar

import httpx2
import msgspec
import socksio
import trio

from bridge.core import limits
from bridge.core.proxies import UnusableProxy, proxy_for

T = TypeVar("T")

_TIMEOUT = 10
_system_trust = functools.cache(httpx2.create_ssl_context)  # each context takes a megabyte


class FetchError(Exception):
    """A fetch failed. The message completes a sentence about the service, and quotes nothing that it sent."""


class Fetched(NamedTuple):
    """A whole response."""

    status: int
    headers: httpx2.Headers
    body: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300


def trusting(ca_file: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file) if ca_file else _system_trust()


def issuer_metadata_urls(origin: str, path: str) -> list[str]:
    """Where an issuer's metadata may be, in the order of authorization/authorization-server-discovery."""
    oauth, openid = ".well-known/oauth-authorization-server", ".well-known/openid-configuration"
    places = f"{origin}/{oauth}{path}", f"{origin}/{openid}{path}", f"{origin}{path}/{openid}"
    return list(dict.fromkeys(places))


async def fetch(
    method: str,
    url: str,
    tls: ssl.SSLContext,
    socket: str | None = None,
    limit: int = limits.FETCHED_DOCUMENT_BYTES,
    seconds: float = _TIMEOUT,
    **options: Any,
) -> Fetched:
    """The response, whatever its status. With a `limit` of 0, its body is left unread."""
    body = b""
    try:
        proxy = None if socket else proxy_for(url)
        link = httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy.url if proxy else None, uds=socket)
        with trio.fail_after(seconds):
            async with (
                httpx2.AsyncClient(transport=link, trust_env=False, timeout=None) as client,
                client.stream(method, url, **options) as response,
            ):
                if limit:
                    async for chunk in response.aiter_bytes():
                        if len(body := body + chunk) > limit:
                            raise FetchError(f"sent over {limit} bytes")
    except UnusableProxy as cause:
        raise FetchError(f"could not be reached ({str(cause).removesuffix('.')})") from None
    except (
        httpx2.RequestError,
        httpx2.InvalidURL,
        socksio.SOCKSError,
        ssl.SSLError,
        trio.TooSlowError,
    ) as cause:
        raise FetchError(f"could not be reached ({type(cause).__name__})") from None
    return Fetched(response.status_code, response.headers, body)


async def fetch_json(
    method: str,
    url: str,
    kind: type[T],
    tls: ssl.SSLContext,
    socket: str | None = None,
    limit: int = limits.FETCHED_DOCUMENT_BYTES,
    **options: Any,
) -> T:
    response = await fetch(method, url, tls, socket, limit, **options)
    if not response.is_success:
        raise FetchError(f"answered HTTP {response.status}")
    try:
        return msgspec.json.decode(response.body, type=kind, strict=False)
    except (ValueError, RecursionError):
        raise FetchError("sent something other than the JSON expected") from None
