"""The in-memory harness cannot let a test pass that should fail."""

import socket
import time

import pytest
import structlog
import trio

from tests.support.memory.current import CURRENT
from tests.support.memory.machine import Machine
from tests.support.observe import check_logs
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, eventually, settle, time_limit


async def test_a_call_that_takes_too_long_fails(rig, era, client_era, over):
    """This is the example in conftest.py."""
    it = rig("--call-timeout", 60, era=era, over=over)
    client = await it.connect(client_era)
    async with background(client.call(["gate", "never"])) as replies:
        await it.until(running=1)
        await advance(61)
    assert replies[0].why == ("timeout", "unknown")


@pytest.mark.parametrize("at_once", [False, True])
async def test_every_clock_follows_the_mock_one_and_advancing_it_never_times_a_test_out(at_once):
    before = time.time(), time.monotonic()
    await advance(3600, at_once=at_once)
    assert (time.time() - before[0], time.monotonic() - before[1]) == pytest.approx((3600, 3600))


def test_a_test_that_hangs_fails():
    async def hang():
        with time_limit(100):
            await trio.sleep_forever()

    with pytest.raises(trio.TooSlowError):
        Machine().run(hang)


def test_a_test_that_spins_fails():
    async def spin():
        while True:
            await trio.lowlevel.checkpoint()

    with pytest.raises(AssertionError, match="without letting the clock move"):
        Machine(max_steps=1000).run(spin)


def test_an_internal_error_in_a_bridges_log_fails_the_test():
    machine = Machine()

    async def log_as_the_bridge():
        CURRENT.set(machine.serve("--", "sh"))
        await settle()
        structlog.get_logger().error("internal error")

    machine.run(log_as_the_bridge)
    with pytest.raises(AssertionError, match="internal error"):
        check_logs(machine.daemons)


async def test_a_real_socket_is_refused():
    with socket.socket() as real, pytest.raises(AssertionError, match="belongs in tests/system"):
        real.bind(("127.0.0.1", 0))


async def test_a_restarted_bridge_finds_its_port_and_its_usage_counts_as_a_new_process_would(site):
    puppet = site.add("a")
    client = site.start(listen="127.0.0.1:8750", state_dir="state").client("a")
    await client.call()
    assert alive(puppet.pids[0])
    await site.drain()
    assert await site.exited() == 0
    assert not alive(puppet.pids[0])
    site.start()
    await eventually(lambda: site.daemon.events("serving"))
    assert site.daemon.events("usage counts will not be kept") == []
    assert (await client.call()).report["session"] == str(puppet.pids[1])
