"""Tests that run the real bridge inside the test's process, on a mock clock, and never really wait.

    async def test_a_call_that_takes_too_long_fails(rig, era, client_era, over):
        it = rig("--call-timeout", 60, era=era, over=over)  # the flags of `serve`, and the puppet's options
        client = await it.connect(client_era)
        async with background(client.call(["gate", "never"])) as replies:
            await it.until(running=1)  # as the bridge itself reports it
            await advance(61)
        assert replies[0].why == ("timeout", "unknown")

`rig` puts a bridge in front of one scripted server, the puppet; `site` runs one from a configuration file.
Naming `era` (the server's), `client_era` or `over` runs the test once for each value. In either era,
`client.converse(*script, answers=[...])` makes a call and answers its questions, and
`client.asked_call(*script)` holds one at its first question.

clients/ tests the side that faces clients, servers/ the side that faces servers, and operations/ what an
operator does and sees. The files beside this one test features that span both sides.

Never sleep. Wait for a state with `until`, `reached` or `eventually`, call `settle()` before asserting that
something has not happened, and move the clock with `advance`. The clock also jumps whenever everything waits,
so a test that hangs fails at once. A test that needs a real process, socket or thread belongs in system/.
"""

from functools import partial

import pytest

from tests.support.memory.machine import Machine
from tests.support.memory.servers import MemoryHttpPuppet
from tests.support.observe import check_logs


@pytest.fixture(autouse=True)
def machine(request):
    machine = Machine()
    if request.node.get_closest_marker("trio"):
        request.node.add_marker(pytest.mark.trio(run=machine.run), append=False)
    return machine


@pytest.fixture
def serve(machine):
    """Start bridges with `serve(*flags)`. Each must stop cleanly, with no traceback in its log."""
    yield machine.serve
    check_logs(machine.daemons)


@pytest.fixture
def http_puppet(machine):
    return partial(MemoryHttpPuppet, machine)
