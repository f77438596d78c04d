"""Listening sockets: `HOST:PORT`, `unix:PATH`, or `fd://N` for one that is inherited."""

import ctypes
import socket
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import trio

from bridge.core.errors import ConfigError
from bridge.core.net import host_and_port, is_loopback
from bridge.core.settings import Settings

_BACKLOG = 4096
_SO_ATTACH_FILTER = 26  # socket(7)
# A classic BPF program: load the TCP flags; if SYN is set, drop the packet; else keep it whole.
_DROP_SYN = ((0x30, 0, 0, 13), (0x45, 0, 1, 0x02), (0x06, 0, 0, 0), (0x06, 0, 0, 0xFFFFFFFF))


class Listener(NamedTuple):
    """A listening socket, which the bridge either bound or inherited."""

    socket: socket.socket
    inherited: bool

    def borrow(self) -> trio.SocketListener:
        """A Trio listener on a duplicate of the socket, so that closing it leaves the socket listening."""
        return trio.SocketListener(trio.socket.from_stdlib_socket(self.socket.dup()))

    def close(self, takes_waiting: bool = True) -> list[trio.SocketStream]:
        """Close the socket, and return the connections that were waiting, which closing would reset.

        They are left for the next process on an inherited socket, or unless it `takes_waiting`.
        """
        with self.socket:
            waiting = []
            if takes_waiting and not self.inherited:
                _ignore_new_connections(self.socket)
                waiting = accept_waiting(self.socket)
        return [trio.SocketStream(trio.socket.from_stdlib_socket(each)) for each in waiting]


def _ignore_new_connections(sock: socket.socket) -> None:
    """Keep a connection from being made between the last accept and the close, which would reset it.

    A load balancer cannot send a request elsewhere after a reset. A client whose SYN is dropped sends it
    again a second later, and is refused. This affects every process that has the socket.
    """
    if sys.platform == "linux" and sock.family != socket.AF_UNIX:
        program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in _DROP_SYN))
        with suppress(OSError):
            described = struct.pack("HP", len(_DROP_SYN), ctypes.addressof(program))
            sock.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)


def accept_waiting(sock: socket.socket) -> list[socket.socket]:
    waiting: list[socket.socket] = []
    sock.setblocking(False)
    with suppress(OSError):
        while len(waiting) < _BACKLOG:
            waiting.append(sock.accept()[0])
    return waiting


class Listeners(NamedTuple):
    """All the sockets of a daemon: for MCP clients, for the admin pages, and for commands."""

    main: list[Listener]
    admin: list[Listener]
    control: Listener | None = None

    @classmethod
    def bind(cls, settings: Settings, main: list[str], admin: list[str]) -> "Listeners":
        """Bind the settings' addresses. Inherited sockets, in `main` or `admin`, take their place."""
        configured = [settings.admin_listen] if settings.admin_listen else []
        return cls(
            [_bind("listen", address) for address in main or settings.listen],
            [_bind("admin_listen", address) for address in admin or configured],
        )


def _bind(key: str, address: str) -> Listener:
    try:
        if address.startswith("unix:"):
            sock = bind_unix(Path(address.removeprefix("unix:")))
        elif address.startswith("fd://"):
            sock = socket.socket(fileno=int(address.removeprefix("fd://")))
            sock.set_inheritable(False)
        else:
            sock = _tcp(address)
        sock.listen(_BACKLOG)
    except (OSError, UnicodeError) as cause:
        why = getattr(cause, "strerror", None) or cause
        text = f"cannot listen on {address}: {why}. Free it, or give another address."
        raise ConfigError(text, key=key) from None
    return Listener(sock, inherited=address.startswith("fd://"))


def _tcp(address: str) -> socket.socket:
    place = host_and_port(address)
    assert place
    found = socket.getaddrinfo(*place, type=socket.SOCK_STREAM)
    family, kind, _, _, at = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    sock = socket.socket(family, kind)
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    sock.bind(at)
    return sock


def bind_unix(path: Path) -> socket.socket:
    """Raises `OSError`. The socket does not listen yet."""
    if path.exists() and stat.S_ISSOCK(path.stat().st_mode):
        with socket.socket(socket.AF_UNIX) as probe:
            if probe.connect_ex(str(path)):
                path.unlink()  # left by an earlier run
    sock = socket.socket(socket.AF_UNIX)
    sock.bind(str(path))
    return sock


def host_of(listener: Listener) -> str | None:
    """The IP address that a listener is bound to, or None for a Unix socket."""
    return None if listener.socket.family == socket.AF_UNIX else str(listener.socket.getsockname()[0])


def is_local(listener: Listener) -> bool:
    host = host_of(listener)
    return host is None or is_loopback(host)


def base_url(listener: Listener, tls: bool) -> str:
    host = host_of(listener)
    if host is None:
        return f"unix:{listener.socket.getsockname()}:"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    host = f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{host}:{listener.socket.getsockname()[1]}"
