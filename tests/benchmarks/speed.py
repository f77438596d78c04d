"""The bridge beside npm's mcp-proxy and the FastMCP proxy: `python -m tests.benchmarks.speed [PART...]`.

The parts are rivals, directions, sizes, eliciting, listeners and scale. It needs wrk.
"""

import json
import resource
import socket
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import tomli_w

from tests.benchmarks.load import ECHO, ELICITS, Proxy, median_of, tool_call
from tests.benchmarks.wire import Wire
from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import Client, accept
from tests.support.real import cache
from tests.support.real.daemon import COMMAND
from tests.support.real.programs import free_port
from tests.support.site import bearer

ROUNDS, SECONDS = 5, 2
GATHER_MS = 25
FASTMCP = """
import sys
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy
proxy = create_proxy(StdioTransport(sys.argv[2], sys.argv[3:]), mode="legacy")
proxy.run(transport="http", host="127.0.0.1", port=int(sys.argv[1]), show_banner=False)
"""


class Bench:
    def __init__(self, stack):
        self._stack, self.directory = stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))

    def start(self, command):
        port = free_port()
        return Proxy(self._stack, self.directory, port, *command(port))

    def bridge(self, *flags):
        return self.start(lambda port: [*COMMAND, "serve", "--listen", port, *(flags or ["--", *ECHO])])

    def before_url(self, *manners):
        server = self.start(lambda port: [*ECHO, port, *manners])
        return self.bridge("--url", f"{server.root}/mcp")

    def with_legacy_client(self, *flags):
        proxy = self.bridge(*flags)
        proxy.clients = [client := LegacyClient(f"{proxy.root}/mcp", ELICITS)]
        (wire := Wire(client)).post(client.greeting())
        client.session = wire.response.headers["mcp-session-id"]
        return proxy

    def configured(self, servers, callers, **keys):
        """Its load goes round every caller of every server."""
        table = keys if "url" in keys else {"command": ECHO[0], "args": ECHO[1:], **keys}
        config = {
            "servers": {f"s{n}": table for n in range(servers)},
            "auth": {"tokens": {f"c{n}": f"t{n}" for n in range(callers)}},
        }
        (path := self.directory / "bridge.toml").write_text(tomli_w.dumps(config))
        proxy = self.bridge("--config", path)
        proxy.clients = [
            Client(f"{proxy.root}/servers/s{s}/mcp", ELICITS, bearer(f"t{c}"))
            for s in range(servers)
            for c in range(callers)
        ]
        return proxy

    def rivals(self):
        node, script = cache.node(), cache.node_modules({"mcp-proxy": "6.11.8"}) / ".bin/mcp-proxy"
        python = cache.python_with("fastmcp", "4.2.10")
        return {
            "mcp-proxy": self.start(
                lambda port: [node, script, "--host", "127.0.0.1", "--port", port, "--", *ECHO]
            ),
            "FastMCP": self.start(lambda port: [python, "-c", FASTMCP, port, *ECHO]),
        }


def compare(proxies, latency=True):
    """Each round measures every proxy in turn, so that they share the machine's moods."""
    for proxy in proxies.values():
        for client in proxy.clients:
            Wire(client).send(tool_call(client))
        proxy.load(32, SECONDS)
    runs, sizes = {name: ([], []) for name in proxies}, {name: [] for name in proxies}
    for _ in range(ROUNDS):
        for name, proxy in proxies.items():
            runs[name][0].append(proxy.load(32, SECONDS))
            sizes[name].append(proxy.megabytes)  # at once, since Node.js gives memory back while it is idle
            runs[name][1].extend([proxy.load(1, 1)] if latency else [])
    for name, (many, one) in runs.items():
        alone = f"{median_of(one).median_ms:.2f} ms alone, " if one else ""
        spread = _with_range([run.per_second for run in many], "calls/s")
        cpu = _with_range([run.cpu_us for run in many], "µs of CPU each")
        print(f"  {name}: {spread}, {cpu}, {alone}{statistics.median(sizes[name]):.0f} MB")


def _with_range(values, unit):
    return f"{statistics.median(values):,.0f} {unit} ({min(values):,.0f} to {max(values):,.0f})"


def rivals(bench):
    """Only three take turns here. After a longer pause, Node.js shrinks its heap and runs more slowly."""
    compare(proxies := {"bridge": bench.bridge()} | bench.rivals())
    times = [[proxy.time_big(5_000_000) for proxy in proxies.values()] for _ in range(9)]
    for name, each in zip(proxies, zip(*times, strict=True), strict=True):
        print(f"  {name}: {statistics.median(each):.0f} ms for a result of 5 MB")


def directions(bench):
    compare(
        {
            "legacy command": bench.bridge(),
            "interactive": bench.bridge("--interactive", "true", "--", *ECHO),
            "legacy client, modern command": bench.with_legacy_client("--", *ECHO, "modern"),
            "legacy URL": bench.before_url(),
            "modern URL": bench.before_url("modern"),
            "legacy URL that streams": bench.before_url("streams"),
            "modern URL that streams": bench.before_url("modern", "streams"),
        }
    )


def sizes(bench):
    for size in 4, 8, 16, 32:
        (proxy := bench.bridge()).time_big(1)
        before, took = proxy.megabytes, statistics.median(proxy.time_big(size * 10**6) for _ in range(5))
        peak = (
            int(Path(f"/proc/{proxy.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
            * 1024
            / 1e6
        )
        print(f"  {size} MB: {took:.0f} ms, and {peak - before:.0f} MB more at the peak")


def eliciting(bench):
    wire, plain, whole = Wire(bench.bridge().clients[0]), [], []
    for _ in range(200):
        time.sleep(GATHER_MS / 1000)  # a process that has slept is slower, so both kinds start alike
        began = time.perf_counter()
        wire.post(tool_call(wire.client))
        between = time.perf_counter()
        request = tool_call(wire.client, "ask")
        assert "content" in wire.post(wire.retry(request, wire.post(request), accept()))["result"]
        plain.append((between - began) * 1000)
        whole.append((time.perf_counter() - between) * 1000 - GATHER_MS)
    one, both = statistics.median(plain), statistics.median(whole)
    print(f"  a plain call: {one:.2f} ms; an eliciting one, less the gathering wait: {both:.2f} ms")


def listeners(bench, count=2000):
    quiet, heard = bench.bridge(), bench.bridge()
    [client] = heard.clients
    heard.load(32, 1)
    body = json.dumps(
        request := client.request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    )
    headers = client.headers(request, {"host": "localhost", "content-length": len(body)})
    message = (
        "POST /mcp HTTP/1.1\r\n"
        + "".join(f"{key}: {value}\r\n" for key, value in headers.items())
        + "\r\n"
        + body
    )
    before = heard.megabytes
    with ExitStack() as streams:
        for _ in range(count):
            stream = streams.enter_context(
                socket.create_connection(("127.0.0.1", int(heard.root.rpartition(":")[2])), 30)
            )
            stream.sendall(message.encode())
            assert b"acknowledged" in stream.recv(4096)
        print(f"  {count} streams: {(heard.megabytes - before) * 1000 / count:.0f} kB each")
        compare({"with none": quiet, f"with {count}": heard}, latency=False)


def scale(bench):
    def parking(count, **keys):
        proxy = bench.configured(1, 1, interactive=True, **keys)
        [client] = proxy.clients

        def park(_):
            with closing(Wire(client)) as wire:
                assert "requestState" in wire.post(tool_call(client, "ask"))["result"]

        with ThreadPoolExecutor(16) as threads:
            list(threads.map(park, range(count)))
        return proxy

    def between(label, counts, make):
        compare(proxies := {f"{count:,} {label}": make(count) for count in counts}, latency=False)
        return proxies

    url = bench.start(lambda port: [*ECHO, port, "modern"]).root + "/mcp"
    between("servers", (5, 50), lambda n: bench.configured(n, 1))
    between("callers, a process each", (5, 50), lambda n: bench.configured(1, n, max_sessions=64))
    between("callers of one process", (10, 1000), lambda n: bench.configured(1, n, sessions="single"))
    between("callers of a modern URL", (10, 1000), lambda n: bench.configured(1, n, url=url))
    between("parked calls, a process each", (10, 100), lambda n: parking(n, max_sessions=n + 1))
    turns = partial(parking, sessions="single", lease="turn")
    compare_eliciting(between("parked calls on one process", (10, 1000), turns))
    arrive_together(bench.configured(1, 1000, url=url))


def compare_eliciting(proxies, calls=320):
    """The CPU time of a whole call that is asked a question, and answers it."""

    def converse(client):
        with closing(Wire(client)) as wire:
            for _ in range(calls // 16):
                request = tool_call(client, "ask")
                assert "content" in wire.post(wire.retry(request, wire.post(request), accept()))["result"]

    costs = {name: [] for name in proxies}
    with ThreadPoolExecutor(16) as threads:
        for name, proxy in [*proxies.items()] * ROUNDS:
            before = sum(proxy.process.cpu_times()[:2])
            list(threads.map(converse, proxy.clients * 16))
            costs[name].append((sum(proxy.process.cpu_times()[:2]) - before) / calls * 1e6)
    for name, each in costs.items():
        print(f"  {name}: {_with_range(each, 'µs of CPU for an eliciting call')}")


def arrive_together(proxy):
    """Each caller makes its first call, and all are sent before any response is read."""
    began = time.perf_counter()
    with ExitStack() as stack:
        wires = [stack.enter_context(closing(Wire(client))) for client in proxy.clients]
        for connection in [wire.begin(tool_call(wire.client)) for wire in wires]:
            assert b"marco" in (body := connection.getresponse().read()), body
    took = time.perf_counter() - began
    print(f"  {len(wires):,} new callers of a modern URL at once: all answered in {took:.1f} s")


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_NOFILE, (4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    parts = {part.__name__: part for part in (rivals, directions, sizes, eliciting, listeners, scale)}
    for name in sys.argv[1:] or parts:
        print(name, flush=True)
        with ExitStack() as stack:
            parts[name](Bench(stack))
