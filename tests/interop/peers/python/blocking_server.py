"""A server on the official Python SDK 1.30, whose tools hold up its event loop."""

import os
import threading
import time

from mcp.server.fastmcp import FastMCP

server = FastMCP("python-blocking", log_level="WARNING")


@server.tool()
def work(seconds: float) -> str:
    time.sleep(seconds)
    return str(os.getpid())


@server.tool()
def deadlock() -> str:
    with (lock := threading.Lock()), lock:
        return "never"


server.run()
