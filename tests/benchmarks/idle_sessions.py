"""What idle legacy sessions cost: `python -m tests.benchmarks.idle_sessions [COUNT]`."""

import http.client
import json
import sys
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.support.daemon import Daemon
from tests.support.legacy_client import LegacyClient
from tests.support.rig import Puppet


def open_session(connection, client, *then):
    """Initialise, and send `then`. One connection serves all, so that only sessions are measured."""
    client.session = None
    for message in (client.greeting(), {"jsonrpc": "2.0", "method": "notifications/initialized"}, *then):
        connection.request("POST", "/mcp", json.dumps(message), client.headers(message))
        response = connection.getresponse()
        assert response.status < 300 and b'"error"' not in response.read()
        client.session = client.session or response.headers["mcp-session-id"]


def measure(era, count, with_level):
    with tempfile.TemporaryDirectory() as scratch:
        puppet = Puppet(Path(scratch, "puppet"), {"era": era})
        daemon = Daemon(Path(scratch, "log"), "--", *puppet.command)
        try:
            connection = http.client.HTTPConnection(urlsplit(daemon.url).netloc, timeout=60)
            client, bridge = LegacyClient(daemon.url), psutil.Process(daemon.process.pid)
            then = [client.request("logging/setLevel", {"level": "info"})] if with_level else []
            open_session(connection, client, *then)
            before = bridge.memory_info().rss
            for _ in range(count):
                open_session(connection, client, *then)
            growth = (bridge.memory_info().rss - before) / 1e6
            what = f"{era} server" + (", each with a log level" if with_level else "")
            memory = f"{before / 1e6:.0f} MB + {growth:.1f} MB"
            print(f"{count} sessions, {what}: {memory}, {len(puppet.pids) - 1} more processes")
        finally:
            daemon.stop()


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    for era, with_level in [("legacy", False), ("modern", False), ("modern", True)]:
        measure(era, count, with_level)
