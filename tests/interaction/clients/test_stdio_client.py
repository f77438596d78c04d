"""A client that launches `mcp-bridge stdio`. tests/system/test_stdio.py has what needs a real process."""

import pytest

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import Client
from tests.support.memory.stdio import launch
from tests.support.real.stdio import report
from tests.support.rig import Puppet
from tests.support.waiting import advance


@pytest.mark.parametrize("patience", [0, 5])
async def test_initialize_interrupts_a_discovery_that_is_still_pending(machine, tmp_path, era, patience):
    puppet, client = Puppet(tmp_path / "puppet", {"era": era, "at_start": [["sleep", 17]]}), LegacyClient("")
    discover, greeting = Client("").request("server/discover") | {"id": "probe"}, client.greeting()
    async with launch(machine, "--", *puppet.command) as bridge:
        if patience:
            await bridge.send(discover)
            await advance(patience)
            await bridge.send(greeting)
        else:
            await bridge.send(discover, greeting)
        interrupted = await bridge.receive()
        why = interrupted["error"]["data"]
        assert (interrupted["id"], why["reason"], why["outcome"]) == ("probe", "interrupted", "not_run")
        assert (await bridge.receive())["result"]["protocolVersion"] == "2025-11-25"
        await bridge.send(client.call_request())
        assert report(await bridge.receive())["answers"] == []


async def test_a_discovery_that_the_client_cancelled_gets_no_response(machine, tmp_path):
    puppet = Puppet(tmp_path / "puppet", {"at_start": [["sleep", 17]]})
    cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": "probe"}}
    async with launch(machine, "--", *puppet.command) as bridge:
        await bridge.send(Client("").request("server/discover") | {"id": "probe"})
        await advance(5)
        await bridge.send(cancel, greeting := LegacyClient("").greeting())
        assert (await bridge.receive())["id"] == greeting["id"]
