"""What systemd hands a service, and wants to hear from it: sd_listen_fds(3) and sd_notify(3)."""

import os
import socket
from contextlib import suppress

import trio

_FIRST_DESCRIPTOR = 3


def inherited_sockets() -> tuple[list[str], list[str]]:
    """The addresses of the sockets from systemd: those for clients, and those named `admin`.

    A socket unit gives that name with `FileDescriptorName=admin`.
    """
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


def is_main_process() -> bool:
    """Whether systemd started this very process, and so takes its end for the end of the service."""
    return os.environ.get("SYSTEMD_EXEC_PID") == str(os.getpid())


def notify(**state: object) -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        # One line each, so that a status cannot pass for another variable.
        text = "".join(f"{key}={' '.join(str(value).split())}\n" for key, value in state.items())
        target = "\0" + address[1:] if address[0] == "@" else address  # "@" is the abstract namespace
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
            manager.settimeout(1)
            manager.sendto(text.encode(errors="replace"), target)


async def feed_watchdog() -> None:
    """Ping systemd's watchdog from the event loop, so that it catches a loop that is stuck."""
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    if microseconds.isdecimal() and os.environ.get("WATCHDOG_PID", str(os.getpid())) == str(os.getpid()):
        while int(microseconds):
            notify(WATCHDOG=1)
            await trio.sleep(int(microseconds) / 3e6)
