"""What `stdio` adds to the wait for a server's first reply: `python -m tests.benchmarks.launch [ROUNDS]`.

It needs only the bridge, so run it with the Python of a plain install. Where `rich` is installed, as it is
for the linters, structlog imports it, and every launch takes longer.
"""

import compileall
import http.client
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import product
from pathlib import Path

import bridge
from bridge.protocol.revisions import CLIENT_CAPABILITIES, PROTOCOL_VERSION

STDIO = [sys.executable, "-m", "bridge", "stdio"]
ECHO = [sys.executable, str(Path(__file__).with_name("echo_server.py"))]
_GREETING = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
_META = {PROTOCOL_VERSION: "2026-07-28", CLIENT_CAPABILITIES: {}}
FIRST_REQUESTS = {
    "legacy": json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": _GREETING}),
    "modern": json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list", "params": {"_meta": _META}}),
}


def launch(command, era, state=None):
    """Milliseconds until the first reply. Without a `state` directory, the bridge remembers nothing."""
    with tempfile.TemporaryDirectory() as fresh:
        env, pipe = os.environ | {"XDG_STATE_HOME": state or fresh}, subprocess.PIPE
        began = time.perf_counter()
        with subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=env
        ) as process:
            os.write(process.stdin.fileno(), f"{FIRST_REQUESTS[era]}\n".encode())
            reply = process.stdout.readline()
            took = time.perf_counter() - began
            process.communicate(timeout=30)
    assert "result" in json.loads(reply), reply
    return took * 1000


def post(port, era):
    """Milliseconds until the first reply, for a client that speaks HTTP itself."""
    began = time.perf_counter()
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST", "/mcp", FIRST_REQUESTS[era])
        assert "result" in json.load(connection.getresponse())
    return (time.perf_counter() - began) * 1000


def listening(stack, era):
    """Start a server at a URL, and return its port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = stack.enter_context(subprocess.Popen([*ECHO, str(port), era]))
    stack.callback(server.terminate)
    for _ in range(200):
        with suppress(ConnectionError):
            post(port, era)
            return port
        time.sleep(0.05)
    raise TimeoutError("the server does not listen")


def cases(stack):
    """For each case: its name, and a way to time it with no bridge, at a first launch, and at a later one."""
    ports = {era: listening(stack, era) for era in FIRST_REQUESTS}
    for where, client, server in product(("command", "URL"), FIRST_REQUESTS, FIRST_REQUESTS):
        # With no bridge, the client has to be of the server's era.
        if where == "command":
            target, direct = ["--", *ECHO, server], partial(launch, [*ECHO, server], server)
        else:
            url = f"http://127.0.0.1:{ports[server]}/mcp"
            target, direct = ["--url", url], partial(post, ports[server], server)
        bridged = partial(launch, [*STDIO, *target], client)
        bridged(state := stack.enter_context(tempfile.TemporaryDirectory()))
        yield f"{client} client, {server} {where}", (direct, bridged, partial(bridged, state))


def with_range(times):
    return f"{statistics.median(times):.0f} ({min(times):.0f} to {max(times):.0f})"


def main(rounds=9):
    compileall.compile_dir(bridge.__path__[0], quiet=1)  # as pip does
    row = "{:32}{:20}{:24}{}".format
    print(f"Milliseconds from launch to the first reply: the median of {rounds} rounds, and the range")
    print(row("", "no bridge", "added at first launch", "added with findings"))
    with ExitStack() as stack:
        for name, timers in cases(stack):
            # Each round times all three in turn, so that they share the machine's moods.
            times = [[timer() for timer in timers] for _ in range(rounds)]
            columns = zip(
                *((direct, first - direct, later - direct) for direct, first, later in times), strict=True
            )
            print(row(name, *map(with_range, columns)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
