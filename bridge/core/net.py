"""Reads and writes on a non-blocking descriptor, with fewer task switches than Trio's streams make."""

import ipaddress
import os
import resource

import trio

READ_BYTES = 2**16


def limit() -> int:
    """How many this process may have open."""
    soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return soft if soft > 0 else 2**31


async def read(descriptor: int) -> bytes:
    """Waits first, since what is read is usually the reply to what was just written. Empty at the end."""
    while True:
        await trio.lowlevel.wait_readable(descriptor)
        try:
            return os.read(descriptor, READ_BYTES)
        except BlockingIOError:
            continue


def write_at_once(descriptor: int, data: bytes) -> memoryview | None:
    """Returns what there was no room for. An error is left for the stream that writes that."""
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
