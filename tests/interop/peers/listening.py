"""Runs a peer that serves HTTP on a loopback port of its own choosing."""

import re
import subprocess
from contextlib import contextmanager

from tests.support.real.daemon import wait_for


@contextmanager
def listening(log_path, *command):
    """Yield the MCP URL of `command`, which must print `listening on 127.0.0.1:PORT`."""

    def address():
        log = log_path.read_text()
        assert process.poll() is None, log
        return re.search(r"^listening on (127\.0\.0\.1:\d+)\n", log, re.MULTILINE)

    with log_path.open("wb") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
    try:
        yield f"http://{wait_for(address, 'the peer to listen')[1]}/mcp"
    finally:
        process.kill()
        process.wait()
        print(log_path.read_text()[-2000:])
