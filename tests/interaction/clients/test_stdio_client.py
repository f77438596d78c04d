"""A client that launches `mcp-bridge stdio`. tests/system/test_stdio.py has what needs a real process."""

import pytest
import trio

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import Client, elicit
from tests.support.memory.stdio import launch
from tests.support.real.stdio import report
from tests.support.rig import Puppet
from tests.support.waiting import advance, settle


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


async def test_the_child_gets_the_clients_environment_less_the_bridges_own(machine, tmp_path):
    given = {"DISPLAY": ":1", "XDG_RUNTIME_DIR": "/run/user/7", "API_KEY": "hunter2-hunter2", "MODE": "a"}
    env = given | {"MCP_BRIDGE_TOKEN": "the bridge's own", "LATIN_1": "caf\udce9"}
    puppet = Puppet(tmp_path / "puppet", {})
    async with launch(machine, "--env", "MODE=b", "--", *puppet.command, env=env) as bridge:
        await bridge.send(Client("").call_request(["stderr", "key hunter2-hunter2\n"], ["environment"]))
        [seen] = report(await bridge.receive())["answers"]
    assert {name: seen[name] for name in env if name in seen} == given | {"MODE": "b"}
    assert [event["text"] for event in bridge.events("stderr")] == ["key [secret]"]


async def test_a_command_that_has_the_whole_environment_gets_no_advice_on_it(machine, tmp_path):
    puppet = Puppet(tmp_path / "puppet", {"at_start": [["exit"]]})
    async with launch(machine, "--", *puppet.command, env={"MCP_BRIDGE_TOKEN": "own"}) as bridge:
        await bridge.send(Client("").call_request())
        assert (await bridge.receive())["error"]["data"]["reason"] == "start_failed"
    assert bridge.events("the server failed to start")
    assert "--env" not in bridge.stderr.getvalue()


@pytest.mark.parametrize(("id", "named"), [(7, "7"), ("7", 7), (7, 7.0)])
async def test_a_cancel_may_spell_the_id_another_way(machine, tmp_path, id, named):
    puppet = Puppet(tmp_path / "puppet", {})
    async with launch(machine, "--", *puppet.command) as bridge:
        await bridge.send(Client("").call_request(["gate", "never"]) | {"id": id})
        await puppet.reached("never")
        await bridge.send(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": named}}
        )
        await settle()
        assert len(puppet.received("notifications/cancelled")) == 1


@pytest.mark.parametrize("flags", [[], ["--era", "client"]], ids=["auto", "client"])
@pytest.mark.parametrize("patience", [3, 5, 8])
async def test_claude_code_reaches_a_slow_server_in_one_start(machine, tmp_path, era, flags, patience):
    """The messages are those of Claude Code 2.1, which never cancels its discovery."""
    puppet = Puppet(tmp_path / "puppet", {"era": era, "at_start": [["sleep", 17]]})
    declared = {"roots": {"listChanged": True}, "elicitation": {"form": {}, "url": {}}}
    client = LegacyClient("", declared, name="claude-code")
    for launches in (1, 2):  # the second starts from what the first has found
        began = trio.current_time()
        async with launch(machine, *flags, "--", *puppet.command) as bridge:
            await bridge.send(
                Client("", declared, name="claude-code").request("server/discover")
                | {"id": "server-discover-probe-1"}
            )
            await advance(patience)
            await bridge.send(client.greeting() | {"id": 0})
            assert [(await bridge.receive())["id"] for _ in range(2)] == ["server-discover-probe-1", 0]
            initialized = {"jsonrpc": "2.0", "method": "notifications/initialized"}
            await bridge.send(initialized, client.request("tools/list") | {"id": 1})
            assert (await bridge.receive())["result"]["tools"] == []
            await bridge.send(client.call_request(elicit()))
            assert (await bridge.receive())["method"] == "elicitation/create"
            assert (trio.current_time() - began < 18.5, len(puppet.pids)) == (True, launches)
