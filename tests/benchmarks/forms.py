"""A thousand forms wait at once on one process of a stock SDK's server: `python -m tests.benchmarks.forms`.

It fails unless each caller gets its own question and result, a bystander's call takes at most twice its usual
time, and the bridge stays under 120 MB.
"""

import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tests.benchmarks.load import ELICITS, tool_call
from tests.benchmarks.wire import Wire, scratch
from tests.support.clients.modern import accept
from tests.support.real import cache
from tests.support.site import Site

FORMS, AT_ONCE, BYSTANDERS_CALLS = 1000, 32, 500
MOST_MEGABYTES, MOST_SLOWDOWN = 120, 2
PEERS = Path(__file__).parents[1] / "interop/peers"


class Peer(NamedTuple):
    command: Callable[[Path], list]  # given a scratch directory
    form: tuple[str, str]  # a tool, and the argument that its question quotes
    plain: tuple[str, dict]  # a tool that asks nothing, and its arguments


SERVERS = {
    "TypeScript SDK 1.x": Peer(
        lambda _: [cache.node(), PEERS / "typescript/legacy_server.mjs", "stdio"],
        ("test_elicitation", "message"),
        ("echo", {"text": "marco"}),
    ),
    "Python SDK 1.x": Peer(
        lambda home: [
            cache.python_with("mcp", "1.30.0"),
            PEERS / "python/sdk1_server.py",
            "stdio",
            home / "runs",
        ],
        ("elicit", "topic"),
        ("progress", {"steps": 0}),
    ),
}


def start(site, peer):
    command, *args = map(str, peer.command(site.directory))
    site.config["servers"]["a"] = {"command": command, "args": args, "sessions": "single", "lease": "turn"}
    site.start(auth={"tokens": {f"c{n}": f"t{n}" for n in range(FORMS + 1)}})
    fill_in(open_form(site, peer, FORMS))  # so the bridge knows that the server asks
    return site


def open_form(site, peer, number):
    wire, (tool, argument) = Wire(site.client("a", f"t{number}", capabilities=ELICITS)), peer.form
    asked = wire.post(request := tool_call(wire.client, tool, **{argument: f"<form {number}>"}))
    wire.close()
    [question] = asked["result"]["inputRequests"].values()
    assert f"<form {number}>" in question["params"]["message"], (number, question)
    answer = accept(f"<answer {number}>")
    answer["content"] |= {"username": "u", "email": "e"}
    return wire, wire.retry(request, asked, answer), number


def fill_in(form):
    wire, retry, number = form
    done = wire.post(retry)
    wire.close()
    assert f"<answer {number}>" in done["result"]["content"][0]["text"], (number, done)


def bystanders_times(sites, peer):
    """The median milliseconds of a plain call at each site. They are called in turn, to share the noise."""
    wires = [Wire(site.client("a", f"t{FORMS}", capabilities=ELICITS)) for site in sites]
    times, (tool, arguments) = [[] for _ in sites], peer.plain
    for _ in range(BYSTANDERS_CALLS):
        for wire, each in zip(wires, times, strict=True):
            began = time.perf_counter()
            assert not wire.post(tool_call(wire.client, tool, **arguments))["result"].get("isError")
            each.append((time.perf_counter() - began) * 1000)
    return map(statistics.median, times)


def peak_megabytes(site):
    status = Path(f"/proc/{site.daemon.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def measure(name, peer):
    with scratch(Site) as quiet, scratch(Site) as busy, ThreadPoolExecutor(AT_ONCE) as threads:
        start(quiet, peer), start(busy, peer)
        began = time.perf_counter()
        forms = list(threads.map(lambda number: open_form(busy, peer, number), range(FORMS)))
        opening = time.perf_counter() - began
        usual, beside = bystanders_times([quiet, busy], peer)
        random.Random(0).shuffle(forms)
        began = time.perf_counter()
        list(threads.map(fill_in, forms))
        answering, peak = time.perf_counter() - began, peak_megabytes(busy)
        print(f"{name}: {FORMS:,} forms opened in {opening:.1f} s, and answered in {answering:.1f} s")
        print(f"  a bystander's call: {usual:.2f} ms as usual, and {beside:.2f} ms beside the forms")
        print(f"  the bridge's peak: {peak:.0f} MB, against {peak_megabytes(quiet):.0f} MB with no forms")
        assert len(busy.daemon.events("session opened")) == 1
        assert beside <= MOST_SLOWDOWN * usual
        assert peak < MOST_MEGABYTES


if __name__ == "__main__":
    for server in SERVERS.items():
        measure(*server)
