"""The Host and Origin checks, which keep web pages from reaching the bridge by DNS rebinding."""

import functools
from collections.abc import Iterable
from urllib.parse import urlsplit

from bridge.core.addresses import is_loopback
from bridge.front.exchange import HttpError
from bridge.protocol.headers import Headers


def _hostname(url: str) -> str:
    """The host of a bare origin; empty if `url` is anything else."""
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 (it raises if the port is not a number)
    except ValueError:
        return ""
    bare = parts.scheme in ("http", "https") and url == f"{parts.scheme}://{parts.netloc}" and "@" not in url
    return parts.hostname or "" if bare else ""


class Guard:
    def __init__(self, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._origins = {origin.lower().removesuffix("/") for origin in origins}
        self._allows_host = functools.lru_cache(maxsize=64)(self._check_host)

    def _check_host(self, header: bytes) -> bool:
        host = header.decode("latin-1").lower()
        name = _hostname(f"http://{host}")
        return is_loopback(name) or not self._hosts.isdisjoint({host, name, "*"})

    def check(self, headers: Headers) -> None:
        if not self._allows_host(headers.get(b"host", b"")):
            raise HttpError(403, "This Host is not allowed. Add it to allowed_hosts (--allowed-host).")
        if b"origin" in headers:
            origin = headers[b"origin"].decode("latin-1").lower()
            if origin not in self._origins and not is_loopback(_hostname(origin)):
                raise HttpError(
                    403, "This Origin is not allowed. Add it to allowed_origins (--allowed-origin)."
                )
