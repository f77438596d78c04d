"""What idle legacy sessions cost: `python -m tests.benchmarks.idle_sessions [COUNT]`."""

import sys

from tests.benchmarks.wire import Wire, megabytes, scratch
from tests.support.clients.legacy import LegacyClient
from tests.support.site import Site


def open_session(wire, *then):
    """Initialise, and send `then`. One connection serves all, so that only sessions are measured."""
    client = wire.client
    client.session = None
    for message in (client.greeting(), {"jsonrpc": "2.0", "method": "notifications/initialized"}, *then):
        assert "error" not in wire.post(message)
        client.session = client.session or wire.response.headers["mcp-session-id"]


def measure(era, count, with_level):
    with scratch(Site) as site:
        puppet = site.add("a", era=era)
        wire = Wire(LegacyClient(site.start().url("a")))
        then = [wire.client.request("logging/setLevel", {"level": "info"})] if with_level else []
        open_session(wire, *then)
        before = megabytes(site.daemon)
        for _ in range(count):
            open_session(wire, *then)
        what = f"{count} sessions, {era} server" + (", each with a log level" if with_level else "")
        print(f"{what}: {megabytes(site.daemon) - before:.1f} MB and {len(puppet.pids) - 1} processes more")


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    for era, with_level in [("legacy", False), ("modern", False), ("modern", True)]:
        measure(era, count, with_level)
