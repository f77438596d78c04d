"""A daemon whose stderr is a pipe that nobody reads."""

import json
import subprocess
from types import SimpleNamespace

import pytest
import trio

from tests.support.clients.modern import Client
from tests.support.observe import metrics
from tests.support.real.daemon import COMMAND
from tests.support.waiting import eventually

FLOOD = ["stderr", "\1" * 2000 + "\n", 150]  # each of these characters takes six bytes of the log


@pytest.fixture
def bridge(site):
    """Its log has been read only as far as its addresses."""
    site.add("a")
    with subprocess.Popen([*COMMAND, "serve", "--config", site.write()], stderr=subprocess.PIPE) as process:
        try:
            admin, url = (json.loads(process.stderr.readline())["url"] for _ in range(2))
            yield SimpleNamespace(process=process, admin=admin, client=Client(url))
        finally:
            process.kill()


async def overflow(bridge):
    async def dropped():
        return (await metrics(bridge))["log_lines_dropped_total"]

    assert (await bridge.client.call(FLOOD)).report
    await eventually(dropped)


async def test_calls_go_on_and_the_bridge_can_stop(bridge):
    await overflow(bridge)
    for _ in range(10):
        assert (await bridge.client.call()).report
    bridge.process.terminate()
    assert await trio.to_thread.run_sync(bridge.process.wait, 30) == 0


async def test_a_reader_that_comes_back_gets_whole_lines_and_the_count_of_the_others(bridge):
    await overflow(bridge)
    async with trio.open_nursery() as nursery:
        lines = []
        nursery.start_soon(
            lambda: trio.to_thread.run_sync(lines.extend, bridge.process.stderr, abandon_on_cancel=True)
        )
        await eventually(lambda: any(b"dropped log lines" in line for line in lines))
        bridge.process.terminate()
    events = [json.loads(line) for line in lines]
    kept = sum(event["event"] in ("stderr", "call") for event in events)
    dropped = sum(event["count"] for event in events if event["event"].startswith("dropped log lines"))
    assert kept + dropped == FLOOD[2] + 1
    assert "stopping" in [event["event"] for event in events]
