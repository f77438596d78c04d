"""What systemd hands a service, and wants to hear from it: sd_listen_fds(3) and sd_notify(3)."""

import os
import socket
from contextlib import suppress

import trio

_FIRST_DESCRIPTOR = 3


def inherited_sockets() -> tuple[list[str], list[str]]:
    """The addresses for clients, and those with `FileDescriptorName=admin`."""
    if os.environ.get("LISTEN_PID") != str(os.getpid()):
        return [], []
    names = dict(enumerate(os.environ.get("LISTEN_FDNAMES", "").split(":")))
    main: list[str] = []
    admin: list[str] = []
    for index in range(int(os.environ.get("LISTEN_FDS", 0))):
        (admin if names.get(index) == "admin" else main).append(f"fd://{_FIRST_DESCRIPTOR + index}")
    return main, admin


def is_listening() -> bool:
    return bool(os.environ.get("NOTIFY_SOCKET"))


def notify(**state: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        # One line each, so that a status cannot pass for another variable.
        text = "".join(f"{key}={' '.join(str(value).split())}\n" for key, value in state.items())
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(1)
            manager.sendto(
                text.encode(errors="replace"), "\0" + address[1:] if address[0] == "@" else address
            )


async def feed_watchdog() -> None:
    """From the event loop, so that a stuck loop is what the watchdog catches."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    if microseconds.isdecimal() and os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid()):
        while int(microseconds):
            notify(WATCHDOG=1)
            await trio.sleep(int(microseconds) / 3e6)
