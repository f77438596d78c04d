"""Programs of the system that some tests need."""

import os
import shutil
import socket

import pytest


def program(*names):
    """The path of the first that is installed. Without one the test is skipped, or in CI fails."""
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    found = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    return found or (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {names[0]} on the PATH")


def free_port():
    """For a program that cannot be given port 0. It is below the range that the kernel hands out."""
    for port in _PORTS:
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        return port
    raise AssertionError("no port is free")


_FIRST = 20_000 + 500 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_PORTS = iter(range(_FIRST, _FIRST + 500))
