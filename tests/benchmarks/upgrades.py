"""What callers notice of upgrades under load: `python -m tests.benchmarks.upgrades`."""

import json
import os
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tests.benchmarks.load import ECHO, ELICITS, tool_call
from tests.benchmarks.wire import Wire, scratch
from tests.support.clients.modern import Client
from tests.support.real.daemon import alive, run, wait_for
from tests.support.site import Site

CLIENTS, UPGRADES, PAUSE = 16, 10, 2
MOST_CALLS = 100_000  # by each client


@contextmanager
def bridge():
    """Yields a site that has a pooled and a `single` server, and a function that upgrades it."""
    with scratch(Site) as site:
        echo, control = {"command": ECHO[0], "args": ECHO[1:]}, site.directory / "control"
        site.config["servers"] = {"pooled": echo, "single": echo | {"sessions": "single"}}
        site.start(control_socket=str(control))
        pids = [site.daemon.process.pid]

        def upgrade():
            pids.append(json.loads(run("upgrade", "--json", "--control-socket", control).stdout)["pid"])

        try:
            yield site, upgrade
        finally:
            os.kill(pids[-1], signal.SIGINT)
            wait_for(lambda: not any(map(alive, pids)), "the bridge to stop")


def milliseconds(wire):
    began = time.perf_counter()
    assert b"marco" in wire.send(tool_call(wire.client))
    return (time.perf_counter() - began) * 1000


def under_load():
    def call_on(name):
        with closing(Wire(Client(site.url(name), ELICITS))) as wire:
            milliseconds(wire)  # starts the server
            return [milliseconds(wire) for _ in range(MOST_CALLS) if not over.is_set()]

    names, over, seconds = ["pooled", "single"] * (CLIENTS // 2), threading.Event(), []
    with bridge() as (site, upgrade), ThreadPoolExecutor(CLIENTS) as pool:
        results = pool.map(call_on, names)
        try:
            for _ in range(UPGRADES):
                time.sleep(PAUSE)
                began = time.monotonic()
                upgrade()
                seconds.append(time.monotonic() - began)
            time.sleep(PAUSE)
        finally:
            over.set()
        calls = [each for result in results for each in result]
    print(
        f"{UPGRADES} upgrades, of {statistics.median(seconds):.1f} s each; {len(calls):,} calls, none failed"
    )
    print(f"median call {statistics.median(calls):.0f} ms; slowest {max(calls):.0f} ms")


def forwarding():
    with bridge() as (site, upgrade):
        wires = {name: Wire(Client(site.url(name), ELICITS)) for name in ("pooled", "single")}
        milliseconds(wires["single"])
        upgrade()
        wires["single"].close()
        rounds = [[milliseconds(wire) for wire in wires.values()] for _ in range(1000)]
    own, forwarded = map(statistics.median, zip(*rounds, strict=True))
    print(f"a call takes {own:.1f} ms in the main process, and {forwarded:.1f} ms in a predecessor")


if __name__ == "__main__":
    under_load()
    forwarding()
