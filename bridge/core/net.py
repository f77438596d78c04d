"""Addresses, and reads and writes on non-blocking descriptors with fewer task switches than Trio's."""

import ipaddress
import os
import re
import resource
from urllib.parse import urlsplit

import trio

READ_BYTES = 2**16


def descriptor_limit() -> int:
    """How many descriptors this process may have open."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else 2**31


async def read(descriptor: int) -> bytes:
    """Read some bytes, or b"" at the end.

    It waits before it tries, since what is read is usually the reply to what was just written.
    """
    while True:
        await trio.lowlevel.wait_readable(descriptor)
        try:
            return os.read(descriptor, READ_BYTES)
        except BlockingIOError:
            continue


def write_at_once(descriptor: int, data: bytes) -> memoryview | None:
    """Write without waiting, and return what did not fit.

    After an error all the data is returned, so that the stream which writes it later reports the error.
    """
    try:
        written = os.write(descriptor, data)
    except OSError:
        written = 0
    return memoryview(data)[written:] if written < len(data) else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower().removesuffix(".") == "localhost"


def is_confidential(scheme: str, host: str | None) -> bool:
    """Whether nobody on the way to a URL can read or change its traffic."""
    return scheme == "https" or is_loopback(host or "")


def split_socket(url: str) -> tuple[str | None, str]:
    """The socket of a `unix:SOCKET:/PATH`, and the URL to ask for there. Any other URL is left as it is."""
    found = re.match(r"unix:([^:]+):(?=/)", url)
    return (found[1], f"http://localhost{url[found.end() :]}") if found else (None, url)


def is_loopback_redirect(url: str) -> bool:
    """Whether `url` is one at which a command can listen for its user's browser (RFC 8252, 7.3)."""
    found = re.fullmatch(
        r"http://(127\.0\.0\.1|localhost|\[::1\]):([0-9]{1,5})(/[\w.~/-]{0,200})?", url, re.ASCII
    )
    return bool(found and 0 < int(found[2]) < 2**16)


def host_and_port(address: str) -> tuple[str, int] | None:
    try:
        parts = urlsplit(f"//127.0.0.1:{address}" if address.isdecimal() else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        return None
    return (host, port) if host and port is not None and not parts.path else None


def is_address(address: str) -> bool:
    return bool(re.fullmatch(r"unix:[^\0]+|fd://[0-9]{1,6}", address) or host_and_port(address))


def seems_local(address: str | None) -> bool:
    """Whether only this machine can reach an address, as far as can be told without binding it."""
    found = host_and_port(address) if address and not address.startswith("unix:") else None
    return found is None or is_loopback(found[0])
