"""What an upgrade carries over, and which process then serves what."""

import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import trio

import bridge
from tests.support.clients.modern import accept, elicit
from tests.support.clients.tasks import WITH_TASKS, offering, start, until
from tests.support.observe import fetch
from tests.support.real.daemon import alive
from tests.support.waiting import gather


async def test_the_successor_runs_the_code_that_is_installed_now(site, operator, serve, tmp_path):
    """The bridge is started by a link to one environment's script, which is then pointed at another's."""
    for release in "1", "2":
        shutil.copytree(Path(bridge.__file__).parent, package := tmp_path / release / "bridge")
        (package / "__init__.py").write_text(f'__version__ = "{release}"')
        (script := tmp_path / release / "mcp-bridge").write_text(
            f"#!{sys.executable}\nimport sys\nfrom bridge.__main__ import run\nsys.exit(run())"
        )
        script.chmod(0o755)
    (current := tmp_path / "current").symlink_to("1")
    site.add("a")
    site._serve = lambda *args, **options: serve(*args, command=[current / "mcp-bridge"], **options)
    operator.start(site)
    asked = await (client := site.client("a")).call(elicit())
    current.unlink()
    current.symlink_to("2")
    shutil.rmtree(tmp_path / "1")
    done = await operator.command("upgrade")
    status = (await fetch(f"{site.admin}/status")).json()
    assert done.stdout == f"Upgraded. mcp-bridge 2 is serving, with pid {status['pid']}.\n"
    assert "does not run from this installation" in done.stderr
    assert [status["version"], status["predecessors"][0]["version"]] == ["2", "1"]
    assert (await client.answer(asked, accept())).report["answers"] == [accept()]
    assert await site.exited() == 0


async def test_sigusr2_upgrades_and_an_idle_predecessor_goes_at_once(site, operator, era):
    puppet = site.add("a", era=era)
    operator.start(site)
    await site.client("a").call()
    site.daemon.process.send_signal(signal.SIGUSR2)
    assert await site.exited() == 0
    assert not any(map(alive, puppet.pids))
    assert (await site.client("a").call()).report
    assert len(puppet.received("server/discover")) == (1 if era == "legacy" else 2), (
        "the era was learned again"
    )
    assert (await site.metrics())['upgrades_total{outcome="ok"}'] == 1


async def test_upgrades_that_are_asked_for_at_once_happen_in_turn(site, operator):
    site.add("a")
    asked = await (client := operator.start(site).client("a")).call(elicit())
    pids = await gather(operator.upgrade(), operator.upgrade(), operator.upgrade())
    assert len(set(pids)) == 3
    assert (await client.answer(asked, accept())).report
    main = (await fetch(f"{site.admin}/status")).json()["pid"]
    await operator.gone(site.daemon.process.pid, *set(pids) - {main})
    assert (await site.metrics())['upgrades_total{outcome="ok"}'] == 3


async def test_status_and_the_page_show_what_a_predecessor_holds(site, operator):
    site.add("a")
    await operator.start(site).client("a").call(elicit())
    await operator.upgrade()
    await site.client("a").call(elicit())
    status, metrics = await site.status("a"), await site.metrics()
    assert (status["sessions"], status["parked"], len(status["parked_calls"])) == (2, 2, 2)
    assert metrics['sessions{server="a"}'] == metrics['parked_calls{server="a"}'] == 2
    sentence = f"A predecessor (pid {site.daemon.process.pid}, {bridge.__version__}) still has 1 session"
    assert sentence in (await fetch(site.admin)).text
    done = await site.run("status", "--admin", site.admin)
    assert (done.returncode, sentence in done.stderr) == (0, True)


async def test_the_files_have_every_count_and_every_ended_session_once(site, operator, serve):
    site.add("a")
    operator.start(site, state_dir="state")
    before, after, kept = [await site.legacy_client("a") for _ in range(3)]
    for client in before, after, kept:
        await client.call()
    await before.delete()
    main = await operator.upgrade()
    await after.call()
    await after.delete()
    await kept.call()
    await site.client("a").call()
    assert [(await client.call()).status for client in (before, after)] == [404, 404]
    os.kill(main, signal.SIGTERM)
    await operator.gone(main, site.daemon.process.pid)
    assert not operator.control.exists()
    assert not site.daemon.events("usage counts will not be kept")

    operator.start(site)
    [server] = (await fetch(f"{site.admin}/report")).json()["servers"]
    assert sum(client["count"] for client in server["usage"]["clients"]) == 3 + 6  # initializes, and calls
    for client in before, after, kept:
        client.url = site.url("a")
    assert [(await client.call()).status for client in (before, after, kept)] == [404, 404, 200]


async def test_a_sticky_caller_stays_with_its_state_and_another_gets_the_new_code(
    site, operator, era, client_era
):
    site.add("a", {"sessions": "sticky"}, era=era)
    operator.start(site, auth={"tokens": {"ada": "a", "bob": "b"}})
    ada = await site.connect(client_era, "a", "a")
    session = (await ada.call()).report["session"]
    main = await operator.upgrade()
    assert (await ada.call()).report["session"] == session
    bobs = int((await (await site.connect(client_era, "a", "b")).call()).report["session"])
    assert Path(f"/proc/{bobs}/stat").read_text().split()[3] == str(main)


@pytest.mark.parametrize("mode", ["sticky", "single"])
@pytest.mark.parametrize("cause", ["crash", "reload", "upgrade"])
async def test_a_client_is_told_once_of_state_that_a_predecessor_lost(site, operator, mode, cause):
    puppet = site.add("a", {"sessions": mode})
    await (client := operator.start(site).client("a")).call()
    await operator.upgrade()
    if cause == "crash":
        os.kill(puppet.pids[0], signal.SIGKILL)
    elif cause == "reload":
        site.add("a", {"sessions": mode})
    else:
        site.config["upgrade_timeout"] = 0.1
    await operator.reload(site)
    assert await site.exited() == 0  # so only the main process can tell
    marks = [(await client.call()).result.get("_meta", {}).get("mcp-bridge/stateLost") for _ in range(2)]
    assert marks == [cause, None]


async def test_a_predecessor_stays_for_a_result_that_nobody_has_collected(site, operator):
    puppet = site.add("a", **offering("legacy"))
    client = operator.start(site).client("a", capabilities=WITH_TASKS)
    task = await start(client, ["gate", "end"])
    await operator.upgrade()
    puppet.open("end")
    await operator.gone(*puppet.pids)
    await until(client, task, status="completed")
    assert await site.exited() == 0


async def test_the_keys_that_need_a_restart_are_named(site, operator):
    site.add("a")
    operator.start(site)
    site.config |= {"listen": "127.0.0.1:1", "log_level": "debug"}
    site.write()
    assert json.loads((await operator.command("reload", "--json")).stdout)["need_restart"] == [
        "listen",
        "log_level",
    ]
    done = await operator.command("upgrade")
    assert (done.returncode, done.stderr) == (
        0,
        "mcp-bridge: these keys take effect only at a restart: listen\n",
    )


async def test_a_replica_is_upgraded_and_the_others_notice_nothing(fleet, operator):
    fleet.add("a")
    single, sticky = fleet.add("single", {"sessions": "single"}), fleet.add("sticky", {"sessions": "sticky"})
    fleet.start_directory()
    fleet.start(control_socket=str(operator.directory / "${PORT}"))
    operator.daemons += fleet.replicas
    first, other = fleet.at(0), fleet.at(1)
    legacy, asked = await first.legacy_client("a"), await first.client("a").call(elicit())
    clients = [other.client("single"), other.client("sticky"), legacy]
    await first.client("single").call(), await first.client("sticky").call()
    sessions = [(await client.call()).report["session"] for client in clients]
    await operator.upgrade(operator.directory / str(fleet.ports[0]))
    fleet.send_to(2, legacy)
    with pytest.raises(trio.TooSlowError), trio.fail_after(6):  # longer than a lock that is not renewed lasts
        while True:
            assert [(await client.call()).report["session"] for client in clients] == sessions
            await trio.sleep(0.1)
    assert (await other.client("a").answer(asked, accept())).report["answers"] == [accept()]

    # When it lets go, any replica may have the servers at once.
    await legacy.delete()
    for client in clients[:2]:
        await client.call(["exit"])
    assert await first.exited() == 0
    for client in clients[:2]:
        assert (await client.call()).report["session"] not in sessions
    assert len(single.pids) == len(sticky.pids) == 2
