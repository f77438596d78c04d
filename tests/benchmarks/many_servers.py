"""Start time, idle size and the page with many servers: `python -m tests.benchmarks.many_servers [COUNT]`."""

import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import psutil
import tomli_w

from tests.support.real.daemon import COMMAND

RUNS = 7


def measure(count):
    with (
        tempfile.TemporaryDirectory() as scratch,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
        socket.socket() as held,
    ):
        held.bind(("127.0.0.1", 0))  # it refuses the health checks, and no other program can take its port
        url = f"http://127.0.0.1:{held.getsockname()[1]}/mcp"
        servers = {f"s{n}": {"url": url} if n % 2 else {"command": sys.executable} for n in range(count)}
        manager.bind(f"{scratch}/notify")
        manager.settimeout(30)
        config = {
            "listen": f"unix:{scratch}/main",
            "admin_listen": f"unix:{scratch}/admin",
            "state_dir": scratch,
        }
        (path := Path(scratch, "bridge.toml")).write_text(tomli_w.dumps(config | {"servers": servers}))
        command, env = [*COMMAND, "serve", "--config", path], {"NOTIFY_SOCKET": f"{scratch}/notify"}
        began = time.monotonic()
        with subprocess.Popen(command, env=env, stderr=subprocess.DEVNULL) as daemon:
            try:
                assert b"READY=1" in manager.recv(4096)
                ready, memory = time.monotonic() - began, psutil.Process(daemon.pid).memory_info
                idle = memory().rss / 1e6
                for name, routes in (
                    ("main", [f"servers/{name}/healthz" for name in servers]),
                    ("admin", ["metrics"]),
                ):
                    with httpx2.Client(transport=httpx2.HTTPTransport(uds=f"{scratch}/{name}")) as http:
                        assert all(http.get(f"http://localhost/{route}").text for route in routes)
                watched = memory().rss / 1e6
                with httpx2.Client(transport=httpx2.HTTPTransport(uds=f"{scratch}/admin")) as http:
                    pages = [http.get("http://localhost/").raise_for_status() for _ in range(20)]
                return ready, idle, watched, statistics.median(page.elapsed.total_seconds() for page in pages)
            finally:
                daemon.terminate()


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 50
    ready, idle, watched, page = map(
        statistics.median, zip(*(measure(count) for _ in range(RUNS)), strict=True)
    )
    print(f"{count} servers: ready in {ready:.2f} s; {idle:.0f} MB idle; {watched:.0f} MB once monitored")
    print(f"the admin page: {page * 1000:.0f} ms")
