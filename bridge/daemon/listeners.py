"""Listening sockets: `HOST:PORT`, `unix:PATH`, or `fd://N` for one that is inherited."""

import socket
import stat
from pathlib import Path
from urllib.parse import urlsplit

import trio

from bridge.core.addresses import is_loopback
from bridge.core.errors import ConfigError

_BACKLOG = 4096


def bind(address: str) -> trio.SocketListener:
    try:
        if address.startswith("unix:"):
            sock = _unix(Path(address.removeprefix("unix:")))
        elif address.startswith("fd://"):
            sock = socket.socket(fileno=int(address.removeprefix("fd://")))
            sock.set_inheritable(False)
        else:
            sock = _tcp(address)
        sock.listen(_BACKLOG)
    except (ValueError, OverflowError):
        raise ConfigError(f"listen: {address!r} is not HOST:PORT, unix:PATH or fd://N.") from None
    except OSError as cause:
        raise ConfigError(f"listen: cannot listen on {address}: {cause.strerror or cause}.") from None
    return trio.SocketListener(trio.socket.from_stdlib_socket(sock))


def _tcp(address: str) -> socket.socket:
    parts = urlsplit(f"//127.0.0.1:{address}" if address.isdecimal() else f"//{address}")
    if not parts.hostname or parts.port is None or parts.path:
        raise ValueError(address)
    found = socket.getaddrinfo(parts.hostname, parts.port, type=socket.SOCK_STREAM)
    family, kind, _, _, at = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    sock = socket.socket(family, kind)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(at)
    return sock


def _unix(path: Path) -> socket.socket:
    if path.exists() and stat.S_ISSOCK(path.stat().st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)):
                path.unlink()  # left by an earlier run
    sock = socket.socket(socket.AF_UNIX)
    sock.bind(str(path))
    return sock


def host_of(listener: trio.SocketListener) -> str | None:
    """The address that it listens on; None for a Unix socket."""
    return None if listener.socket.family == socket.AF_UNIX else str(listener.socket.getsockname()[0])


def is_local(listener: trio.SocketListener) -> bool:
    host = host_of(listener)
    return host is None or is_loopback(host)


def base_url(listener: trio.SocketListener) -> str:
    host = host_of(listener)
    if host is None:
        return f"unix:{listener.socket.getsockname()}:"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://{f'[{host}]' if ':' in host else host}:{listener.socket.getsockname()[1]}"
