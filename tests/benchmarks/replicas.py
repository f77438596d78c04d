"""What forwarding, a dead replica, sessions and parked calls cost: `python -m tests.benchmarks.replicas`."""

import statistics
import time

from tests.benchmarks.wire import Wire, megabytes, scratch
from tests.support.clients.modern import accept, elicit
from tests.support.real.fleet import Fleet
from tests.support.site import Site

RETRIES = 400
HELD = {"stdio": 100, "http": 200}


def timed_retry(owner, through):
    request = owner.client.call_request(elicit())
    retry = through.retry(request, owner.post(request), accept())
    began = time.perf_counter()
    reply = through.post(retry)
    return (time.perf_counter() - began) * 1000, reply


def forwarding():
    with scratch(Fleet) as fleet:
        fleet.add("a", {"interactive": True})
        fleet.start()
        owner, other = (Wire(fleet.at(index).client("a")) for index in (0, 1))
        times = {owner: [], other: []}
        for through in [owner, other] * RETRIES:
            milliseconds, reply = timed_retry(owner, through)
            assert "content" in reply["result"]
            times[through].append(milliseconds)
        direct, forwarded = map(statistics.median, times.values())
        print(f"a retry: {direct:.2f} ms at its owner, and {forwarded - direct:.2f} ms more if forwarded")

        request = owner.client.call_request(elicit())
        retry = other.retry(request, owner.post(request), accept())
        began = time.perf_counter()
        fleet.kill(0)
        assert other.post(retry)["error"]["data"]["reason"] == "interrupted"
        print(f"from kill -9 of its owner to a retry's error: {(time.perf_counter() - began) * 1000:.0f} ms")


def holding(over, count):
    """By handles, which open sessions without parking a call."""
    with scratch(Site) as site:
        site.add("a", {"interactive": True, "max_sessions": count + 2, "sessions": "handles"}, over=over)
        wire = Wire(site.start().client("a"))

        def opened():
            return wire.post(wire.client.request("tools/call", {"name": "open_session"}))["result"][
                "structuredContent"
            ]

        def call(handle, *script):
            return wire.post(
                wire.client.request("tools/call", {"name": "run", "arguments": handle | {"script": script}})
            )

        call(opened(), elicit())
        sizes, handles = [megabytes(site.daemon)], []
        for _ in range(count):
            handles.append(handle := opened())
            assert "content" in call(handle)["result"]
        sizes.append(megabytes(site.daemon))
        assert all("requestState" in call(handle, elicit())["result"] for handle in handles)
        session, parked = (
            (after - before) * 1000 / count
            for before, after in zip(sizes, [sizes[1], megabytes(site.daemon)], strict=True)
        )
        print(
            f"over {over}: {session:.0f} kB a session, and {parked:.0f} kB more while a call is parked on it"
        )


if __name__ == "__main__":
    forwarding()
    for over, count in HELD.items():
        holding(over, count)
