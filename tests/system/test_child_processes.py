"""What only a real child process shows: its descendants, its environment, its pipes and its remains."""

import json
import shlex
import signal
import sys

import psutil
import pytest

from tests.support.clients.modern import Client
from tests.support.real.daemon import alive
from tests.support.rig import Puppet
from tests.support.waiting import background, eventually, gather


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
async def test_no_child_or_grandchild_outlives_the_bridge(rig, how):
    it = rig()
    [grandchild] = (await it.call(["spawn_stubborn_child"])).report["answers"]
    family = [process.pid for process in psutil.Process(it.daemon.process.pid).children(recursive=True)]
    assert {grandchild, *it.pids} <= set(family)
    it.daemon.process.send_signal(how)
    assert it.daemon.process.wait(30) == (-how if how == signal.SIGKILL else 0)
    await eventually(lambda: not any(map(alive, family)))


async def test_a_child_that_exits_fails_its_call_at_once_and_the_next_call_works(rig):
    it = rig()
    [grandchild] = (await it.call(["spawn_stubborn_child"])).report["answers"]  # it holds stdout open
    crashed = await it.call(["stderr", "hush: out of memory\n"], ["exit"])
    assert crashed.why == ("server_exited", "unknown")
    assert "hush" not in crashed.text
    assert "out of memory" in it.daemon.events("the server exited")[0]["stderr"]
    assert (await it.call()).report["session"] == str(it.pids[1])
    assert it.runs == 3
    await eventually(lambda: not alive(grandchild))


async def test_a_child_that_never_starts_is_tried_with_back_off_and_reported_down(rig):
    it = rig("--era", "legacy", at_start=[["stderr", "x", 256 * 1024], ["stderr", " no licence"], ["exit"]])
    assert (await it.get("/servers/default/healthz")).status_code == 200
    for _ in range(6):
        replies = await gather(
            *(Client(it.daemon.url, declared).call() for declared in [{}, {"sampling": {}}] * 5)
        )
        assert {reply.why for reply in replies} == {("start_failed", "not_run")}
    failures = it.daemon.events("the server failed to start")
    pauses = [failure["next_attempt_after"] for failure in failures]
    assert pauses[:4] == [0.25, 0.5, 1, 2]
    assert len(it.pids) == len(failures) < 8
    assert failures[0]["stderr"].endswith("xxx no licence")
    assert len(it.daemon.log) < 50_000
    await eventually(lambda: not any(map(psutil.pid_exists, it.pids)))
    assert [
        (await it.get(path)).status_code for path in ("/servers/default/healthz", "/healthz", "/readyz")
    ] == [
        503,
        200,
        200,
    ]


async def test_a_command_that_disappears_is_named_with_the_path(serve, tmp_path):
    (link := tmp_path / "my-server").symlink_to(sys.executable)
    daemon = serve("--env", f"PATH={tmp_path}", "--", "my-server")
    link.unlink()
    refused = await Client(daemon.url).call()
    assert refused.why == ("start_failed", "not_run")
    assert "my-server" in refused.error["message"]
    assert str(tmp_path) in refused.error["message"]


async def test_a_child_gets_its_env_and_none_of_the_bridges_secrets(rig):
    it = rig("--env", "MINE=a=b", env={"TOKEN": "secret", "NOTIFY_SOCKET": "", "LC_TIME": "C"})
    [seen] = (await it.call(["environment"])).report["answers"]
    assert (seen["MINE"], seen["LC_TIME"]) == ("a=b", "C")
    assert "PATH" in seen
    assert not {"TOKEN", "NOTIFY_SOCKET"} & seen.keys()


async def test_a_line_far_over_the_limit_is_never_held_in_memory(rig):
    it = rig("--max-message-bytes", 100_000)
    await it.call()
    process, sizes = psutil.Process(it.daemon.process.pid), []
    before = process.memory_info().rss
    async with background(it.call(["big", 60_000_000, True])) as done:
        await eventually(lambda: sizes.append(process.memory_info().rss) or done)
    assert done[0].why == ("too_large", "unknown")
    assert max(sizes) - before < 15_000_000


async def test_notifications_for_a_server_that_is_not_reading_end_no_call(rig):
    it = rig("--interactive", "false", "--max-memory-bytes", 2**30)  # so that the backlog fills first
    note = json.dumps({"jsonrpc": "2.0", "method": "vendor/note", "params": {"text": "x" * 25_000_000}})
    async with background(it.call(["gate", "bystander"])) as bystander:
        await it.reached("bystander")
        (child := psutil.Process(it.pids[0])).suspend()
        try:
            for _ in range(4):
                assert (await it.client.post({"method": "vendor/note"}, content=note)).status == 202
        finally:
            child.resume()
        await eventually(lambda: len(it.received("vendor/note")) == 3)
        it.open("bystander")
        await eventually(lambda: bystander)
    assert bystander[0].report


async def test_a_server_runs_in_the_cwd_that_a_clients_file_gives_it(site, serve):
    (work := site.directory / "work").mkdir()
    (path := site.directory / ".cursor/mcp.json").parent.mkdir()
    path.write_text(json.dumps({"mcpServers": {"a": site.puppet().table | {"cwd": "work"}}}))
    done = await Client(serve("--config", path).url).call()
    assert work.samefile(psutil.Process(int(done.report["session"])).cwd())


@pytest.mark.parametrize("script", ["exec {}", "#!/bin/sh\nexec setsid {}", "#!/bin/sh\nexec 3<&0\n{} <&3 &"])
async def test_a_launcher_may_lack_its_first_line_or_exit_before_its_server(serve, tmp_path, script):
    puppet, launcher = Puppet(tmp_path / "puppet", {}), tmp_path / "launcher"
    launcher.write_text(script.format(shlex.join(puppet.command)))
    launcher.chmod(0o755)
    daemon = serve("--", launcher)
    client = Client(daemon.url)
    assert (await client.call(["sleep", 0.5])).report["session"] == str(puppet.pids[0])
    assert (await client.call(["exit"])).why == ("server_exited", "unknown")
    assert (await client.call()).report["session"] == str(puppet.pids[1])
    daemon.process.terminate()
    assert daemon.process.wait(30) == 0
    await eventually(lambda: not alive(puppet.pids[1]))
