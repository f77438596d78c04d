"""What one large message costs the bridge, for each shape of value in each part of a message.

    python -m tests.benchmarks.tiny_values [--megabytes 30] [--all-pairings] [--seconds 600] [PART ...]

Each cell has the bridge's peak memory above idle, as a multiple of the value's size, and the longest stall of
its loop: the most CPU seconds that it used between two answers to /healthz. A `!` marks a message that got
an error. It needs Linux.
"""

import argparse
import http.client
import itertools
import json
import sys
import threading
import time
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from tests.benchmarks.wire import Wire, megabytes, scratch
from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import EVERYTHING, Client
from tests.support.site import Site

SERVER = Path(__file__).with_name("tiny_values_server.py")
VALUE = "$VALUE"  # stands for the large value in a message


def array(item):
    return lambda size: b"[" + (item + b",") * (size // (len(item) + 1)) + item + b"]"


SHAPES = {
    "ints": array(b"0"),
    "arrays": array(b"[]"),
    "objects": array(b'{"a":null}'),
    "keys": lambda size: b"{" + b",".join(b'"%06x":0' % n for n in range(size // 11)) + b"}",
    "nested": array(b"[" * 200 + b"]" * 200),
    # As many entries as the bridge will take apart, each with something to translate.
    "entries": lambda size: array(
        b'{"type":"resource_link","title":null,"name":"%s"}' % (b"a" * (size // 24_000 - 48))
    )(size),
    "escapes": lambda size: b'"' + rb"\\,\ud83d\"" * (size // 11) + b'"',
    "emoji": lambda size: b'"' + b"a," * (size // 2) + '😀"'.encode(),
}

# Each part has a request's method and params, and the result that the server gives, if not its usual one.
CALL, ASK = {"name": "echo"}, {"name": "ask"}
TOOL = {"name": "echo", "inputSchema": {"type": "object", "properties": VALUE}}
PARTS = {
    "arguments": ("tools/call", CALL | {"arguments": {"a": VALUE}}, None),
    "question": ("tools/call", ASK | {"arguments": {"a": VALUE}}, None),
    "answer": ("tools/call", ASK, None),
    "params": ("tools/call", VALUE, None),
    "_meta": ("tools/call", CALL | {"_meta": {"a": VALUE}}, None),
    "capabilities": ("tools/call", CALL, None),
    "list-params": ("tools/list", {"a": VALUE}, None),
    "result": ("tools/call", CALL, VALUE),
    "structured": ("tools/call", CALL, {"content": [], "structuredContent": {"a": VALUE}}),
    "content": ("tools/call", CALL, {"content": VALUE}),
    "result-_meta": ("tools/call", CALL, {"content": [], "_meta": VALUE}),
    "tools": ("tools/list", {}, {"tools": VALUE}),
    "schema": ("tools/list", {}, {"tools": [TOOL]}),
    "batch": ("tools/call", CALL, None),
}
# The eras of client and server. By default each part is measured in the one that translates it most.
PAIRINGS = [("modern", "legacy"), ("legacy", "modern"), ("modern", "modern"), ("legacy", "legacy")]
COSTLIER_FOR_LEGACY = ("capabilities", "structured", "content", "schema")


class Trial:
    """A bridge in front of a server of one era, and a client of one era."""

    def __init__(self, site, client_era, server_era):
        self._script, self._server_era = site.directory / "script", server_era
        args = [str(SERVER), server_era, str(self._script)]
        site.config["servers"]["a"] = {"command": sys.executable, "args": args, "era": server_era}
        self._site = site.start()
        self._process = psutil.Process(site.daemon.process.pid)
        # The oldest revision with sessions needs the most translation.
        url, is_modern = site.url("a"), client_era == "modern"
        self._client = Client(url) if is_modern else LegacyClient(url, revision="2025-03-26")
        self._wire = Wire(self._client)
        if not is_modern:
            self._wire.send(self._client.greeting())
            self._client.session = self._wire.response.headers["mcp-session-id"]
            self._wire.send({"jsonrpc": "2.0", "method": "notifications/initialized"})
        self._wire.send(self._client.request("tools/call", CALL))
        with self._watching():  # the health routes are loaded at their first use
            pass
        self._idle = megabytes(site.daemon)

    @property
    def is_spent(self):
        """Whether the bridge holds memory that would be counted against the next message."""
        return megabytes(self._site.daemon) > self._idle + 15

    def _post(self, message, value, headers_of=None):
        connection = http.client.HTTPConnection(urlsplit(self._client.url).netloc, timeout=60)
        headers = self._client.headers(headers_of or message)
        connection.request("POST", urlsplit(self._client.url).path, filled(message, value), headers)
        return connection.getresponse()

    def _converse(self, part, value):
        """Send the part's request, answer any question, and return the start of the last message."""
        method, params, _ = PARTS[part]
        client = self._client
        client.capabilities = {"extensions": {"a": VALUE}} if part == "capabilities" else EVERYTHING
        request = client.request(method, CALL if params == VALUE else params)
        if part == "capabilities" and client.era == "legacy":
            request = client.greeting()
        elif part == "_meta":
            request = client.request(method, CALL, params["_meta"])
        answer = {"action": "accept", "content": VALUE if part == "answer" else {}}
        response = self._post(request | {"params": VALUE} if params == VALUE else request, value, request)
        last = b""
        with closing(response):
            for line in response:
                if not (line := line.removeprefix(b"data: ")).startswith(b"{"):
                    continue
                last = line[:100]
                if len(line) < 10_000 and b'"inputRequests"' in line:
                    last = self._post(self._wire.retry(request, json.loads(line), answer), value).read()[:100]
                elif len(line) < 10_000 and b'"elicitation/create"' in line:
                    reply = {"jsonrpc": "2.0", "id": json.loads(line)["id"], "result": answer}
                    self._post(reply, value).read()
        return last

    @contextmanager
    def _watching(self):
        """Yields a list that gets the bridge's CPU time at each answer to /healthz."""
        times, done = [sum(self._process.cpu_times()[:2])], threading.Event()

        def watch():
            with closing(http.client.HTTPConnection(urlsplit(self._site.root).netloc, timeout=60)) as health:
                for _ in range(20_000):
                    is_last = done.wait(0.005)
                    health.request("GET", "/healthz")
                    health.getresponse().read()
                    times.append(sum(self._process.cpu_times()[:2]))
                    if is_last:
                        return

        (watcher := threading.Thread(target=watch)).start()
        try:
            yield times
        finally:
            done.set()
            watcher.join()

    def measure(self, part, value):
        if part == "batch":
            self._script.write_bytes(value + b'\n{"jsonrpc":"2.0","id":$ID,"result":{"content":[]}}')
        elif result := PARTS[part][2]:
            if self._server_era == "modern" and result != VALUE:
                result = result | {"resultType": "complete"}
            self._script.write_bytes(b'{"jsonrpc":"2.0","id":$ID,"result":%s}' % filled(result, value))
        proc = Path(f"/proc/{self._process.pid}")
        (proc / "clear_refs").write_text("5")  # resets the peak
        with self._watching() as times:
            last = self._converse(part, value)
        self._script.unlink(missing_ok=True)
        peak = int((proc / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
        stall = max(after - before for before, after in itertools.pairwise(times))
        mark = " " if b'"result"' in last else "!"
        return f"{(peak - self._idle * 1e6) / len(value):5.1f}x {stall:4.2f}{mark}"


def filled(message, value):
    return json.dumps(message).encode().replace(f'"{VALUE}"'.encode(), value)


def row(part, pairing, values):
    cells = []
    while len(cells) < len(values):
        with scratch(lambda serve, directory: Site(partial(serve, fork=True), directory)) as site:
            trial = Trial(site, *pairing)
            for value in values[len(cells) :]:
                cells.append(trial.measure(part, value))
                if trial.is_spent or PARTS[part][0] == "tools/list":  # which may now be cached
                    break
    return cells


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--megabytes", type=int, default=10)
    parser.add_argument("--all-pairings", action="store_true", help="all four, for each part")
    parser.add_argument("--seconds", type=float, default=120, help="after which no further row is begun")
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    values = [make(options.megabytes * 10**6) for make in SHAPES.values()]
    rows = [
        (part, pairing)
        for part in options.parts or PARTS
        for pairing in (PAIRINGS if options.all_pairings else [PAIRINGS[part in COSTLIER_FOR_LEGACY]])
    ]
    print(f"{'part':13}{'client':7}{'server':7}", *(f"{shape:>11} " for shape in SHAPES))
    for part, pairing in rows:
        if time.monotonic() > deadline:
            sys.exit("Out of time. Name fewer parts, or raise --seconds.")
        print(f"{part:13}{pairing[0]:7}{pairing[1]:7}", *row(part, pairing, values), flush=True)


if __name__ == "__main__":
    main()
