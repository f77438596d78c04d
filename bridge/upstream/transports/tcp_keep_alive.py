"""TCP keep-alive for connections to servers.

A stream may rightly be silent for hours, so it has no timeout. Only keep-alive notices, within a minute,
that a firewall or a dead host has dropped it.
"""

import socket
from contextlib import suppress
from typing import Any

import trio

# macOS has another name for the idle time.
_TIMES = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}
_OPTIONS = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)] + [
    (socket.IPPROTO_TCP, getattr(socket, name), value)
    for name, value in _TIMES.items()
    if hasattr(socket, name)
]


def turn_on(connection: trio.socket.SocketType) -> None:
    with suppress(OSError):  # it has been reset already, which the request will find
        for option in _OPTIONS:
            connection.setsockopt(*option)


async def on_trace(event: str, info: dict[str, Any]) -> None:
    """A `trace` hook for httpx2, whose `socket_options` do not reach a connection to a SOCKS proxy."""
    if event.endswith(".connect_tcp.complete"):
        turn_on(info["return_value"].get_extra_info("socket"))
