"""Checks of `mcp-bridge upgrade`, and that systemd manages the successor as it did the first process."""

import json
import os
import re
import shutil
import signal
import tempfile
import time
from pathlib import Path

from tests.vm import lifecycle
from tests.vm.client import TOKEN, answer, call, park, request, status, text_of, traffic
from tests.vm.machine import ROOT, UNIT, block, eventually, living, main_pid, say, sh, show, stop_everything
from tests.vm.service import COMMAND, CONFIG, MISTAKE, REPLICAS, SECRETS, replicas, running

WATCHDOG_SECONDS = 30


def upgraded():
    """Upgrade with a form open, which keeps the predecessor alive. Return its id, and the form."""
    running()
    predecessor, form = main_pid(), park()
    verdict = json.loads(sh(f"{COMMAND} upgrade --json"))
    assert verdict["ok"] and verdict["pid"] == main_pid() != predecessor
    assert living(predecessor)
    return predecessor, form


def check_upgrade_to_a_changed_install():
    running()
    predecessor, form, version = main_pid(), park(), f"99.{int(time.time())}"
    with tempfile.TemporaryDirectory() as clone, traffic() as outcomes:
        shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "tests"), dirs_exist_ok=True)
        path = Path(clone, "bridge/__init__.py")
        path.write_text(re.sub(r'__version__ = ".*"', f'__version__ = "{version}"', path.read_text()))
        say(sh(block("systemd.md", "install --upgrade"), cwd=clone).splitlines()[-1])
        now = status()
        assert (now["version"], now["pid"]) == (version, main_pid())
        assert len(now["predecessors"]) == 1
        assert text_of(answer(form)) == "yes"
        eventually(lambda: not living(predecessor))
    assert outcomes == {"ok"}
    assert (show("ActiveState"), main_pid()) == ("active", now["pid"])


def check_refused_upgrade():
    """A bad file, and then a broken install, leave the old process serving."""
    running()
    before, form = main_pid(), park()
    (module,) = Path("/opt/mcp-bridge/lib").glob("*/site-packages/bridge/__init__.py")
    # Only the service's copy breaks. The command that asks for the upgrade runs as root.
    crash = "\nimport os\nif os.getuid():\n    raise ImportError('broken on purpose')\n"
    with traffic() as outcomes:
        for path, damage in (CONFIG, MISTAKE), (module, crash):
            good = path.read_text()
            path.write_text(good + damage)
            try:
                say(sh(f"{COMMAND} upgrade", status=1))
            finally:
                path.write_text(good)
            assert (show("ActiveState"), main_pid()) == ("active", before)
    assert outcomes == {"ok"}
    assert text_of(answer(form)) == "yes"


def check_successor_feeds_the_watchdog():
    """It does so both while its predecessor lives and after that has gone."""
    predecessor, form = upgraded()
    successor = main_pid()
    time.sleep(WATCHDOG_SECONDS + 5)
    assert text_of(answer(form)) == "yes"
    eventually(lambda: not living(predecessor))
    time.sleep(WATCHDOG_SECONDS + 5)
    assert (show("ActiveState"), main_pid()) == ("active", successor)


def check_reload_after_upgrade():
    _, form = upgraded()
    lifecycle.check_reload()
    assert text_of(answer(form)) == "yes"


def check_changed_secret_needs_a_restart():
    """Neither a reload nor an upgrade reads it, and both leave the old one in place."""
    running()
    changed = "b" * 40
    (SECRETS / "alice").write_text(changed)
    try:
        sh(f"systemctl reload {UNIT}; {COMMAND} upgrade")
        assert call("pid")
        assert request("pid", token=changed)["status"] == 401
        sh(f"systemctl restart {UNIT}")
        assert text_of(request("pid", token=changed))
    finally:
        (SECRETS / "alice").write_text(TOKEN)
        stop_everything()


def check_upgrades_overlap():
    """The second is asked for by a signal."""
    first, first_form = upgraded()
    second, second_form = main_pid(), park()
    sh(f"systemctl kill --kill-who=main -s USR2 {UNIT}")
    eventually(lambda: main_pid() != second)
    assert [text_of(answer(form)) for form in (first_form, second_form)] == ["yes", "yes"]
    eventually(lambda: not living(first, second))
    assert call("pid")


def check_killed_predecessor():
    predecessor, form = upgraded()
    successor = main_pid()
    os.kill(predecessor, signal.SIGKILL)
    eventually(lambda: not living(predecessor))
    assert "interrupted" in str(answer(form)["error"])
    assert call("pid")
    assert main_pid() == successor


def check_crash_after_upgrade():
    upgraded()
    lifecycle.check_crash()


def check_watchdog_after_upgrade():
    upgraded()
    lifecycle.check_watchdog()


def check_restart_after_upgrade():
    """A restart waits for a form that the predecessor holds, as for one of the main process."""
    _, form = upgraded()
    successor = main_pid()
    with traffic() as outcomes:
        sh(f"systemctl restart --no-block {UNIT}")
        time.sleep(10)
        assert text_of(answer(form)) == "yes"
        eventually(lambda: main_pid() != successor and show("ActiveState") == "active")
    assert outcomes == {"ok"}


def check_stop_after_upgrade():
    upgraded()
    lifecycle.check_stop()


def check_upgrade_of_replicas():
    first, second, _ = REPLICAS
    with replicas():
        before = {port: main_pid(f"{UNIT}@{port}") for port in REPLICAS}
        forms = {port: park(first) for port in (first, second)}
        with traffic(first) as outcomes:
            say(sh(block("scaling.md", "--control-socket")))
            for port in REPLICAS:
                assert status(10000 + port)["pid"] == main_pid(f"{UNIT}@{port}") != before[port]
            for port, form in forms.items():
                assert text_of(answer(form, port)) == "yes"
            eventually(lambda: not living(*before.values()))
        assert outcomes == {"ok"}
