"""`mcp-bridge stdio`, whose one client has launched it."""

import io
import json
import os
import shlex
import subprocess

import pytest

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import LIST_ROOTS, ROOTS, Client, accept, elicit
from tests.support.real.daemon import COMMAND, alive
from tests.support.real.stdio import report, stdio
from tests.support.rig import Puppet
from tests.support.waiting import eventually


async def test_piped_requests_are_all_answered_and_nothing_is_left_running(tmp_path, era):
    puppet, client = Puppet(tmp_path / "puppet", {"era": era}), LegacyClient("")
    lines = [json.dumps(client.greeting()), "", "not json", json.dumps(client.call_request(["sleep", 0.2]))]
    done = subprocess.run(
        [*COMMAND, "stdio", "--", *puppet.command],
        input="\ufeff" + "\n".join(lines),
        capture_output=True,
        text=True,
    )
    opening, *rest = sorted(
        map(json.loads, done.stdout.splitlines()), key=lambda message: message.get("id", 1.5)
    )
    assert (done.returncode, opening["result"]["serverInfo"]["name"], rest[0]["error"]["code"]) == (
        0,
        "puppet",
        -32700,
    )
    assert [int(report(rest[1])["session"])] == puppet.pids
    assert not alive(puppet.pids[0])


async def test_a_legacy_client_is_asked_for_roots_only_after_its_initialize_result(tmp_path):
    puppet, client = (
        Puppet(tmp_path / "puppet", {"on": {"notifications/initialized": [LIST_ROOTS]}}),
        LegacyClient(""),
    )
    async with stdio("--", *puppet.command) as bridge:
        bridge.send(
            client.request("tools/list"),
            client.greeting(),
            {"jsonrpc": "2.0", "method": "notifications/initialized"},
        )
        assert (await bridge.receive())["error"]["message"] == "Send initialize first."
        assert "protocolVersion" in (await bridge.receive())["result"]
        bridge.send({"jsonrpc": "2.0", "id": (await bridge.receive())["id"], "result": ROOTS})
        assert await eventually(lambda: puppet.answers) == [ROOTS]


async def test_a_legacy_client_answers_a_question_on_stdio(tmp_path, era):
    puppet, client = Puppet(tmp_path / "puppet", {"era": era}), LegacyClient("")
    async with stdio("--", *puppet.command) as bridge:
        bridge.send(client.greeting(), client.call_request(elicit()))
        await bridge.receive()
        bridge.send({"jsonrpc": "2.0", "id": (await bridge.receive())["id"], "result": accept()})
        assert report(await bridge.receive())["answers"] == [accept()]


async def test_a_listen_is_acknowledged_on_stdio_however_far_behind_the_client_is(tmp_path):
    puppet, client = Puppet(tmp_path / "puppet", {}), Client("")
    async with stdio("--", *puppet.command) as bridge:
        # The first reply fills the pipe, and the second waits behind it.
        for count, size in enumerate([200_000, 5_000_000], 1):
            bridge.send(client.call_request(["big", size, False]))
            await eventually(lambda count=count: len(bridge.events("call")) == count)
        bridge.send(client.request("subscriptions/listen", {"notifications": {"toolsListChanged": True}}))
        bridge.send(client.call_request(["gate", "after the listen"]))
        await puppet.reached("after the listen")
        bridge.stdout = io.BufferedReader(bridge.stdout)
        methods = {(await bridge.receive()).get("method") for _ in range(3)}
        assert methods == {None, "notifications/subscriptions/acknowledged"}
        puppet.open("after the listen")


async def test_a_modern_client_answers_cancels_and_listens_on_stdio(tmp_path, era):
    puppet, client = Puppet(tmp_path / "puppet", {"era": era}), Client("")
    async with stdio("--max-message-bytes", 5000, "--", *puppet.command) as bridge:
        bridge.send(
            listen := client.request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        )
        assert (await bridge.receive())["method"] == "notifications/subscriptions/acknowledged"
        bridge.send(call := client.call_request(elicit()))
        asked = (await bridge.receive())["result"]
        retry = {
            "inputResponses": dict.fromkeys(asked["inputRequests"], accept()),
            "requestState": asked["requestState"],
        }
        bridge.send(client.request("tools/call", call["params"] | retry))
        assert report(await bridge.receive())["answers"] == [accept()]
        bridge.send(large := client.call_request(["mark", "x" * 6000]))
        refused = await bridge.receive()
        assert (refused["id"], refused["error"]["data"]["reason"]) == (large["id"], "too_large")
        bridge.send(stuck := client.call_request(["gate", "never"]))
        await puppet.reached("never")
        bridge.send(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": stuck["id"]}}
        )
        await eventually(lambda: puppet.received("notifications/cancelled"))
        bridge.terminate()
        assert (await bridge.receive())["id"] == listen["id"]


async def test_stdio_reaches_a_daemon_on_a_unix_socket_and_takes_batches(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the path must be short
    daemon = serve("--", *Puppet(tmp_path / "puppet", {}).command, listen="unix:bridge.sock")
    client = LegacyClient("", revision="2025-03-26")
    async with stdio("--url", daemon.url) as bridge:
        bridge.send(client.greeting(), [client.request("ping"), client.call_request(elicit())])
        await bridge.receive()
        bridge.send({"jsonrpc": "2.0", "id": (await bridge.receive())["id"], "result": accept()})
        ping, call = await bridge.receive()
        assert (ping["result"], report(call)["answers"]) == ({}, [accept()])


async def test_discover_and_then_initialize_both_work_on_one_connection(tmp_path):
    client = LegacyClient("")
    async with stdio("--", *Puppet(tmp_path / "puppet", {}).command) as bridge:
        bridge.send(Client("").request("server/discover"))
        assert (await bridge.receive())["result"]["supportedVersions"] == ["2026-07-28"]
        bridge.send(client.greeting())
        assert (await bridge.receive())["result"]["protocolVersion"] == "2025-11-25"
        bridge.send(client.call_request())
        assert report(await bridge.receive())["answers"] == []


async def launch_and_list(puppet, *flags, **popen):
    async with stdio(*flags, "--", *puppet.command, **popen) as bridge:
        bridge.send(Client("").request("tools/list"))
        assert (await bridge.receive())["result"]["tools"] == []


def files_in(directory):
    return [path for path in directory.rglob("*") if path.is_file()]


async def test_a_second_launch_knows_the_era_and_only_findings_are_kept(tmp_path, state_home):
    puppet = Puppet(tmp_path / "puppet", {})
    for _ in range(2):
        await launch_and_list(puppet)
    assert (len(puppet.received("server/discover")), len(puppet.received("initialize"))) == (1, 2)
    [kept] = files_in(state_home)
    assert kept.relative_to(state_home).match("mcp-bridge/projects/*/servers/*.json")


@pytest.mark.parametrize("named", [False, True], ids=["launched there", "--cwd"])
async def test_two_projects_with_one_relative_command_share_no_findings(tmp_path, named):
    puppets = [Puppet(tmp_path / era, {"era": era}) for era in ("legacy", "modern")]
    for puppet in puppets:
        (puppet.home / "server").write_text(f"#!/bin/sh\nexec {shlex.join(puppet.command)}")
        (puppet.home / "server").chmod(0o755)
        puppet.command = ["./server"]
    for puppet in puppets * 2:
        await launch_and_list(
            puppet, *(["--cwd", puppet.home] if named else []), cwd=None if named else puppet.home
        )
    assert (len(puppets[0].received("server/discover")), puppets[1].received("initialize")) == (1, [])


async def test_a_state_dir_takes_the_findings_in_place_of_the_users_directory(tmp_path, state_home):
    await launch_and_list(Puppet(tmp_path / "puppet", {}), "--state-dir", tmp_path / "state")
    assert (len(files_in(tmp_path / "state/servers")), state_home.exists()) == (1, False)


@pytest.mark.parametrize("ignored", ["", "relative"])
async def test_findings_go_under_the_home_unless_xdg_state_home_is_absolute(tmp_path, ignored):
    (home := tmp_path / "home").mkdir()
    env = os.environ | {"HOME": str(home), "XDG_STATE_HOME": ignored}
    await launch_and_list(Puppet(tmp_path / "puppet", {}), env=env, cwd=home)
    [kept] = files_in(home)
    assert kept.relative_to(home).match(".local/state/mcp-bridge/projects/*/servers/*.json")


@pytest.mark.parametrize("home", ["missing", "unwritable"])
async def test_a_home_that_cannot_keep_findings_stops_nothing(tmp_path, home):
    (tmp_path / "unwritable").mkdir()
    (tmp_path / "unwritable/.local").touch()  # permissions would not stop root
    env = os.environ | {"HOME": str(tmp_path / home), "XDG_STATE_HOME": ""}
    await launch_and_list(Puppet(tmp_path / "puppet", {}), env=env)
    assert not (tmp_path / "missing").exists()
