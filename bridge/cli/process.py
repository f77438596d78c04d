"""Changes to the whole process. Only the command makes them, never the packages beneath it."""

import gc
import itertools
import os
import resource
import socket
import time
from contextlib import suppress

from bridge.core.settings import Settings
from bridge.daemon import systemd
from bridge.daemon.control import bind_control_socket
from bridge.http.connection import CHUNK, LINGER
from bridge.http.exchange import raw_refusal
from bridge.http.listeners import Listeners, accept_waiting

_DESCRIPTORS = 65536


def bind_listeners(settings: Settings) -> Listeners:
    """Take the sockets that systemd passed on, or else bind those of the settings. Raises `ConfigError`."""
    _raise_descriptor_limit()
    listeners = Listeners.bind(settings, *systemd.inherited_sockets())
    return listeners._replace(control=bind_control_socket(settings))


def turn_away_waiting_clients() -> None:
    """Answer the connections in systemd's sockets, for a bridge that cannot start.

    Otherwise they would hang, and systemd would start the bridge for them again and again.
    """
    refusal = raw_refusal(
        503, "start_failed", "The bridge cannot start, because of its configuration. See its log."
    )
    waiting = []
    for address in itertools.chain(*systemd.inherited_sockets()):
        with suppress(OSError), socket.socket(fileno=os.dup(int(address.removeprefix("fd://")))) as sock:
            waiting += accept_waiting(sock)
    for connection in waiting:
        with suppress(OSError):
            connection.send(refusal)
            connection.shutdown(socket.SHUT_WR)
    # To close a connection with its request unread would reset it, and destroy the answer.
    deadline = time.monotonic() + LINGER
    for connection in waiting:
        with connection, suppress(OSError):
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            while connection.recv(CHUNK) and time.monotonic() < deadline:
                pass


def _raise_descriptor_limit() -> None:
    """Each stream and session needs descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def collect_less_often() -> None:
    """Tune the garbage collector.

    By default every few calls set off a collection, and now and then one that scans all that was imported.
    """
    gc.freeze()
    gc.set_threshold(10_000, 10, 10)
