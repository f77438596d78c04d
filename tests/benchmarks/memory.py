"""Large results and floods: `python -m tests.benchmarks.memory [PART...]`. It takes about six minutes.

It fails if a response is cut, or if the bridge passes a target in memory or in another server's delay.
"""

import json
import resource
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.benchmarks.load import ECHO, tool_call
from tests.benchmarks.wire import Wire, megabytes, scratch
from tests.support.clients.legacy import LegacyClient
from tests.support.real.daemon import wait_for
from tests.support.real.fleet import free_port, is_listening
from tests.support.site import Site, bearer

MB = 1_000_000
COMMAND = {"command": ECHO[0], "args": ECHO[1:]}
CALLERS = [f"caller-{number}" for number in range(40)]
TOKENS = {"tokens": {name: name for name in CALLERS}}


@contextmanager
def bridge(over, **keys):
    with scratch(Site) as site, subprocess.Popen([*ECHO, str(port := free_port())]) as server:
        try:
            wait_for(lambda: is_listening(port), "the server")
            url = {"url": f"http://127.0.0.1:{port}/mcp"}
            site.config["servers"] = {"a": (url if over == "URL" else COMMAND) | {"interactive": False}}
            yield site.start(**keys)
        finally:
            server.kill()


def peak_megabytes(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / MB


def wire_to(site, era="modern", caller=None):
    if era == "modern":
        return Wire(site.client("a", caller))
    wire = Wire(LegacyClient(site.url("a"), headers=bearer(caller)))
    wire.post(wire.client.greeting())
    wire.client.session = wire.response.headers["mcp-session-id"]
    return wire


def fetch_big(wire, size, bytes_a_second=float("inf")):
    response = wire.begin(tool_call(wire.client, "big", size=size)).getresponse()
    count = 0
    while chunk := response.read(2**18):
        count += chunk.count(b"x")
        time.sleep(len(chunk) / bytes_a_second)
    assert count >= size, f"only {count} bytes of {size} came"


def at_once(title, wires, site, *arguments):
    began = time.monotonic()
    with ThreadPoolExecutor(len(wires)) as threads:
        list(threads.map(lambda wire: fetch_big(wire, *arguments), wires))
    peak, seconds = peak_megabytes(site.daemon), time.monotonic() - began
    time.sleep(1)
    print(f"{title}: all whole in {seconds:.1f} s; peak {peak:.0f} MB, then {megabytes(site.daemon):.0f} MB")
    return peak


def results():
    for over in "URL", "command":
        for era, named in ("modern", False), ("modern", True), ("legacy", True):
            with bridge(over, **({"auth": TOKENS} if named else {})) as site:
                wires = [wire_to(site, era, name if named else None) for name in CALLERS]
                who = f"{'named' if named else 'anonymous'} {era} callers"
                title = f"40 results of 30 MB from a {over}, for {who}"
                assert at_once(title, wires, site, 30 * MB) < 900


def capped():
    """The bound is what the manual's rule leaves of the cap."""
    for size in 10, 30:
        with bridge("URL", auth=TOKENS, max_memory_bytes=140 * MB) as site:
            resource.prlimit(site.daemon.process.pid, resource.RLIMIT_DATA, (400 * MB, 400 * MB))
            wires = [wire_to(site, caller=name) for name in CALLERS]
            assert at_once(f"40 results of {size} MB under a cap of 400 MB", wires, site, size * MB) < 400


def slow():
    with bridge("URL") as site:
        at_once(
            "6 results of 30 MB, read at 2 MB/s", [wire_to(site) for _ in range(6)], site, 30 * MB, 2 * MB
        )


def freed():
    for era in "modern", "legacy":
        with bridge("command", auth=TOKENS) as site:
            before = megabytes(site.daemon)
            for name in CALLERS[:20]:
                wire = wire_to(site, era, name)
                assert len(wire.send(tool_call(wire.client, text="x" * 20 * MB))) > 20 * MB
            time.sleep(0.5)
            kept = megabytes(site.daemon) - before
            print(f"20 {era} callers echo 20 MB each, in turn: {kept:.0f} MB stay")
            assert kept < 100


def median_ms(wire, seconds):
    times, until = [], time.monotonic() + seconds
    while (began := time.monotonic()) < until:
        assert b"marco" in wire.send(tool_call(wire.client))
        times.append(time.monotonic() - began)
    return statistics.median(times) * 1000, statistics.mean(times) * 1000


def floods():
    note = json.dumps({"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info"}})
    lines = {"empty lines": "", "short lines": "y", "broken JSON": '{"jsonrpc":"2.0",', "notifications": note}
    with scratch(Site) as site, ThreadPoolExecutor(1) as threads:
        site.config["servers"] = {"a": COMMAND, "b": COMMAND}
        wire, flooder = Wire(site.start().client("a")), Wire(site.client("b"))
        for pipe, kind in [*(("stdout", kind) for kind in lines), ("stderr", "short lines")]:
            usual, _ = median_ms(wire, 1)
            arguments = {"descriptor": 1 if pipe == "stdout" else 2, "line": lines[kind], "seconds": 3}
            flood = threads.submit(flooder.send, tool_call(flooder.client, "flood", **arguments))
            median, mean = median_ms(wire, 3)
            assert b"flooded" in flood.result()
            times = f"{median:.1f} ms (mean {mean:.1f}), not {usual:.1f}"
            print(f"{kind} on {pipe}: another server's median call takes {times}")
            assert median < 5 * usual


if __name__ == "__main__":
    parts = {part.__name__: part for part in (results, capped, slow, freed, floods)}
    for name in sys.argv[1:] or parts:
        parts[name]()
