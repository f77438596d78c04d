"""`tap`, `restart` and `status NAME` as real commands, also across an upgrade."""

import json
import os
import re
import signal
import subprocess

import pytest

from tests.support.real.daemon import COMMAND, alive
from tests.support.real.forked import Forked
from tests.support.waiting import background, eventually


class RunningTap:
    def __init__(self, operator, number, *args):
        self.out, self.err = (operator.directory / f"tap-{number}.{name}" for name in ("out", "err"))
        self.err.touch()
        args = ["tap", *args, "--control-socket", str(operator.control)]
        self.process = Forked(args, dict(os.environ), str(self.out), str(self.err))

    async def says(self, text):
        await eventually(lambda: text in self.err.read_text())

    async def shows(self, text, times):
        def lines():
            return [line for line in self.out.read_text().split("\n")[:-1] if text in line]

        await eventually(lambda: len(lines()) >= times)
        return lines()

    async def exit_status(self):
        await eventually(lambda: self.process.poll() is not None)
        return self.process.returncode


@pytest.fixture
def tap(operator):
    taps = []

    async def start(*args):
        taps.append(new := RunningTap(operator, len(taps), *args))
        await new.says("attached to")
        return new

    yield start
    for each in taps:
        each.process.kill()


async def test_a_tap_is_readable_and_ends_with_ctrl_c_or_the_bridge(site, operator, tap):
    puppet = site.add("a")
    operator.start(site)
    first, second = await tap("a"), await tap()
    await site.client("a", name="desk").call()
    lines = await first.shows("tools/call", 4)
    assert re.match(
        r'\d\d:\d\d:\d\d\.\d{3}  client -> bridge  a desk +tools/call #1  \{"name":"run"', lines[0]
    )
    assert re.search(rf"bridge <- server  a current pid {puppet.pids[-1]} +tools/call #\d result ", lines[2])
    first.process.send_signal(signal.SIGINT)
    assert await first.exit_status() == 130
    site.daemon.process.terminate()
    assert await second.exit_status() == 0
    assert second.err.read_text().endswith("the bridge has stopped.\n")
    assert await site.exited() == 0


async def test_a_tap_says_so_if_the_bridge_is_killed(site, operator, tap):
    site.add("a")
    operator.start(site)
    running = await tap()
    site.daemon.process.kill()
    assert await running.exit_status() == 1
    assert "the tap has lost the bridge" in running.err.read_text()
    await site.exited()


def test_a_tap_ends_quietly_with_its_pipe_though_no_message_comes(site, operator):
    site.add("a")
    operator.start(site)
    command = [*COMMAND, "tap", "--control-socket", operator.control]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "attached" in process.stderr.readline()
            process.stdout.close()
            assert (process.wait(30), process.stderr.read()) == (141, "")
        finally:
            process.kill()


async def test_an_unknown_name_is_a_clear_error(site, operator):
    site.add("a")
    operator.start(site)
    for done in (
        await operator.command("tap", "b"),
        await operator.command("restart", "b"),
        await site.run("status", "b", "--admin", site.admin),
    ):
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr.endswith("named 'b'. The bridge has: a.\n")
    done = await site.run("status", "a", "--admin", site.root)  # which, like an old bridge, lacks the route
    assert done.returncode == 1 and "its release cannot list sessions" in done.stderr


async def test_a_frozen_process_is_found_and_replaced(site, operator):
    puppet = site.add("a")
    client = operator.start(site).client("a")
    async with background(client.call(["gate", "never"])) as replies:
        await puppet.reached("never")
        os.kill(pid := puppet.pids[-1], signal.SIGSTOP)
        done = await site.run("status", "a", "--admin", site.admin)
        assert re.search(rf"{pid} .* current +legacy +running run for \d+ s\n", done.stdout)
        done = await operator.command("restart", "a")
        assert done.returncode == 0
        assert done.stdout.startswith("Restarted a: ended 1 session, and interrupted 1 call.")
        assert not alive(pid) and replies[0].why == ("interrupted", "unknown")
    assert (await client.call()).report


async def test_all_three_reach_what_a_predecessor_holds(site, operator, tap):
    site.add("a", {"sessions": "single"})
    client = operator.start(site.group()).client("a")
    old = int((await client.call()).report["session"])
    running = await tap("a", "--json")
    pid = await operator.upgrade()
    await running.says(f"attached to a (pid {pid}")

    await client.call()
    records = list(map(json.loads, await running.shows("tools/call", 4)))
    assert [(each["from"], each["pid"]) for each in records] == [
        ("client", None),
        ("bridge", old),
        ("server", old),
        ("bridge", None),
    ]
    await site.client("team").call(name="a__run")  # the group's request to its member is no client's
    assert [json.loads(each)["pid"] for each in (await running.shows("tools/call", 6))[4:]] == [old, old]
    done = await site.run("status", "a", "--json", "--admin", site.admin)
    [session] = json.loads(done.stdout)["replicas"][0]["sessions"]
    assert (session["pid"], session["predecessor"]) == (old, site.daemon.process.pid)

    done = await operator.command("restart", "a", "--json")
    assert json.loads(done.stdout)["restarted"] == {"sessions": 1, "interrupted": 0}
    assert not alive(old)
    assert "mcp-bridge/stateLost" in (await client.call()).result["_meta"]
    assert await site.exited() == 0  # the tap does not keep the predecessor
    assert len(await running.shows("tools/call", 10)) == 10
