"""What a failure of any process costs, at any step of an upgrade."""

import os
import signal
from contextlib import contextmanager

import httpx2
import psutil
import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.clients.tasks import WITH_TASKS, offering, start
from tests.support.observe import fetch
from tests.support.real.daemon import alive, wait_for
from tests.support.waiting import background, eventually, gather


def at(step, action):
    """Code for a successor, which does `action` in place of a step of its takeover."""
    return f"""
from bridge.upgrade.takeover import Takeover
def fail(*_, **__):
    open({{marker!r}}, "w").write(str(os.getpid()))
    {action}
Takeover.{step} = fail
"""


KILL, FREEZE = "os.kill(os.getpid(), 9)", "os.kill(os.getpid(), 19)"
STEPS = ["begin", "listeners", "commit", "confirm"]


@contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Bystanders:
    """Has things open at a bridge, and checks later that they have been left alone."""

    def __init__(self, site):
        self.site = site
        self.puppet = site.add("a")

    async def open(self):
        self.client, self.deleted = self.site.client("a"), await self.site.legacy_client("a")
        self.asked = await self.client.call(elicit())
        await self.client.call()
        await self.deleted.delete()

    async def check(self):
        site = self.site
        assert (await self.client.answer(self.asked, accept())).report["answers"] == [accept()]
        assert (await self.client.call()).report
        assert (await self.deleted.call()).status == 404
        [usage] = [server["usage"] for server in (await fetch(f"{site.admin}/report")).json()["servers"]]
        calls = {key: n for key, n in (await site.metrics()).items() if key.startswith("calls_total")}
        assert sum(client["count"] for client in usage["clients"]) == sum(calls.values())
        assert sum(n for key, n in calls.items() if "tools/call" in key) == self.puppet.runs


@pytest.mark.parametrize("step", STEPS)
async def test_a_successor_that_is_killed_leaves_the_old_process_serving(site, operator, tmp_path, step):
    bystanders = Bystanders(site)
    operator.start(site, faulty=True)
    await bystanders.open()
    descriptors = psutil.Process(site.daemon.process.pid).num_fds()
    operator.sabotage(at(step, KILL).format(marker=str(tmp_path / "pid")))
    done = await operator.command("upgrade")
    assert (done.returncode, done.stdout) == (1, "")
    assert "the upgrade was refused: The new process was killed by signal 9 before it" in done.stderr
    await eventually(lambda: psutil.Process(site.daemon.process.pid).num_fds() <= descriptors)
    assert (await site.metrics())['upgrades_total{outcome="refused"}'] == 1
    await bystanders.check()

    # The next attempt works, and takes every count along.
    operator.sabotage("")
    await bystanders.open()
    await operator.upgrade()
    await bystanders.check()


@pytest.mark.parametrize("detached", [False, True], ids=["alone", "under systemd"])
@pytest.mark.parametrize("step", STEPS[::3])
async def test_a_successor_that_hangs_is_killed_and_no_call_fails_meanwhile(
    site, operator, tmp_path, monkeypatch, step, detached
):
    if detached:
        monkeypatch.setenv("NOTIFY_SOCKET", str(tmp_path / "nobody"))
    bystanders, marker = Bystanders(site), tmp_path / "pid"
    operator.start(site, faulty=True)
    await bystanders.open()
    operator.sabotage(at(step, FREEZE).format(marker=str(marker)))
    async with background(operator.command("upgrade")) as done:
        pid = int(await eventually(lambda: marker.exists() and marker.read_text()))
        async with background(bystanders.client.call()) as meanwhile:
            if step == "begin":
                await eventually(lambda: meanwhile)
            operator.skip(61)
            site.daemon.process.send_signal(signal.SIGHUP)  # wakes it
            await eventually(lambda: done and meanwhile)
    assert meanwhile[0].report
    assert done[0].returncode == 1
    assert "The new process was stopped, since" in done[0].stderr
    assert not alive(pid)
    await bystanders.check()


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ("os._exit(3)", "The new process exited with status 3 before it was ready."),
        ("import bridge.upgrade.takeover as it; it.VERSION = 2", "cannot take over in format 1. Restart"),
    ],
    ids=["broken", "another format"],
)
async def test_a_release_that_cannot_take_over_is_refused(site, operator, fault, why):
    site.add("a")
    operator.start(site, faulty=True)
    operator.sabotage(fault)
    done = await operator.command("upgrade")
    assert done.returncode == 1
    assert why in done.stderr
    assert (await site.client("a").call()).report


async def test_a_bad_file_refuses_the_upgrade(site, operator):
    site.add("a")
    operator.start(site)
    site.config["servers"]["a"]["comand"] = "x"
    site.write()
    done = await operator.command("upgrade")
    assert done.returncode == 1
    assert "servers.a.comand" in done.stderr
    assert (await site.client("a").call()).report


async def test_a_stop_during_an_upgrade_ends_the_successor_too(site, operator, tmp_path):
    site.add("a")
    operator.start(site, faulty=True)
    operator.sabotage(at("commit", FREEZE).format(marker=str(marker := tmp_path / "pid")))
    async with background(operator.command("upgrade")) as done:
        pid = int(await eventually(lambda: marker.exists() and marker.read_text()))
        await site.drain()
        await eventually(lambda: done)
    assert "The bridge is stopping" in done[0].stderr
    assert await site.exited() == 0
    assert not alive(pid)


async def test_a_killed_predecessor_costs_only_what_it_held(site, operator):
    pooled, single = site.add("a", {"interactive": True}), site.add("single", {"sessions": "single"})
    sticky, tasks = site.add("sticky", {"sessions": "sticky"}), site.add("tasks", **offering("legacy"))
    operator.start(site)
    client, with_tasks = site.client("a"), site.client("tasks", capabilities=WITH_TASKS)
    had_state, had_none = await site.legacy_client("sticky"), await site.legacy_client("sticky")
    await had_state.call()
    old_form, task = await client.call(elicit()), await start(with_tasks, ["gate", "never"])
    await site.client("single").call()
    old = [pid for each in (pooled, single, sticky, tasks) for pid in each.pids]
    await operator.upgrade()
    new_form = await client.call(elicit())
    async with background(site.client("single").call(["gate", "never"])) as forwarded:
        await single.reached("never")
        site.daemon.process.kill()
        await eventually(lambda: forwarded)
    assert forwarded[0].why == (await client.answer(old_form, accept())).why == ("interrupted", "unknown")
    assert (await with_tasks.send("tasks/get", {"taskId": task["taskId"]})).why == ("interrupted", "unknown")
    assert not any(map(alive, old))
    assert (await had_state.call()).status == 404
    assert (await had_none.call()).report
    assert (await client.answer(new_form, accept())).report
    assert (await site.client("single").call()).report
    assert single.runs == 3
    [event] = site.daemon.events("a predecessor died, and what it held is lost")
    assert (event["parked"], event["tasks"]) == (1, 1)
    assert (await site.metrics())['predecessors_total{outcome="killed"}'] == 1
    await site.exited()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=["killed", "stopped"])
async def test_the_predecessors_and_their_children_end_with_the_main_process(site, operator, number):
    puppet = site.add("a")
    operator.start(site)
    pids = [site.daemon.process.pid]
    for _ in range(2):
        await site.client("a").call(elicit())
        pids.append(await operator.upgrade())
    os.kill(pids[-1], number)
    await operator.gone(*pids, *puppet.pids)
    assert await site.exited() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR2])
def test_a_signal_does_not_spoil_an_exit_that_has_begun(serve, number):
    daemon = serve("--", "sh")
    daemon.process.send_signal(signal.SIGINT)
    wait_for(lambda: daemon.events("stopping"), "the stop to begin")
    wait_for(lambda: daemon.process.send_signal(number) or daemon.process.poll() is not None, "the exit")
    assert daemon.process.returncode == 0


async def test_a_drain_waits_for_the_calls_of_predecessors(site, operator):
    puppet = site.add("a")
    operator.start(site, drain_timeout=600)
    asked = await (client := site.client("a")).call(elicit())
    os.kill(main := await operator.upgrade(), signal.SIGTERM)
    assert (await eventually(lambda: site.daemon.events("draining")))[0]["calls"] == 1
    assert (await client.call()).why == ("draining", "not_run")
    assert (await client.answer(asked, accept())).report["answers"] == [accept()]
    await operator.gone(main, *puppet.pids)
    assert await site.exited() == 0


async def test_at_upgrade_timeout_what_is_left_ends_as_at_a_restart(site, operator):
    site.add("a")
    single, _ = site.add("single", {"sessions": "single"}), site.add("sticky", {"sessions": "sticky"})
    operator.start(site, drain_timeout=600)
    client, legacy = site.client("a"), await site.legacy_client("sticky")
    asked, _ = await client.call(elicit()), await legacy.call()
    async with background(site.client("single").call(["gate", "end"])) as running:
        await single.reached("end")
        await operator.upgrade()
        site.config["upgrade_timeout"] = 0.1
        await operator.reload(site)
        [event] = await eventually(lambda: site.daemon.events("upgrade_timeout has passed"))
        assert (event["running"], event["parked"], event["sessions"]) == (1, 1, 3)
        async with background(site.client("single").call()) as waiting:
            assert (await legacy.call()).status == 404
            await site.until("a", parked=0)
            assert not waiting
            single.open("end")
            await eventually(lambda: running and waiting)
    assert [int(reply[0].report["session"]) for reply in (running, waiting)] == single.pids
    assert await site.exited() == 0
    await eventually(lambda: site.daemon.events("a predecessor has ended"))
    assert (await client.answer(asked, accept())).why == ("interrupted", "unknown")
    assert (await legacy.call()).status == 404
    metrics = await site.metrics()
    assert metrics['predecessors_total{outcome="timeout"}'] == 1
    assert [n for key, n in metrics.items() if 'cause="upgrade"' in key] == [1, 1, 1]


async def test_a_frozen_predecessor_does_not_hold_up_other_calls_or_the_status(site, operator):
    site.add("a")
    operator.start(site)
    asked = await (client := site.client("a")).call(elicit())
    await operator.upgrade()
    with frozen(site.daemon.process), trio.fail_after(20):
        assert (await client.call()).report
        assert (await site.status("a"))["parked"] == 1
    assert (await client.answer(asked, accept())).report
    assert await site.exited() == 0


async def test_an_orphan_does_not_keep_a_single_server_for_a_running_call(site, operator):
    """Whatever starts the bridge again would start that server beside it."""
    puppet = site.add("a", {"sessions": "single"})
    client = operator.start(site, drain_timeout=600).client("a")
    async with background(client.call(["gate", "never"])) as replies:
        await puppet.reached("never")
        os.kill(await operator.upgrade(), signal.SIGKILL)
        await operator.gone(*puppet.pids)
        assert (await eventually(lambda: replies))[0].why == ("interrupted", "unknown")


async def test_a_frozen_predecessor_whose_link_is_full_leaves_no_request_unanswered(site, operator):
    site.add("a", {"queue_timeout": 1})
    asked = await (client := operator.start(site).client("a")).call(elicit())
    await operator.upgrade()
    with frozen(site.daemon.process):
        async with httpx2.AsyncClient(trust_env=False, timeout=60, limits=httpx2.Limits()) as http:
            await gather(*[http.get(f"{site.admin}/status") for _ in range(400)])
        assert (await client.answer(asked, accept())).why in [("busy", "not_run"), ("interrupted", "unknown")]
