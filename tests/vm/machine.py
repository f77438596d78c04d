"""The machine under test: its shell, its service manager, and the manual's commands."""

import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
UNIT = "mcp-bridge"
PATIENCE = 600  # seconds; an emulated machine is some twenty times slower than a real one


def say(*words):
    print("    ", " ".join(map(str, words)).replace("\n", "\n     "), flush=True)


def sh(command, status=0, cwd=ROOT):
    """Return the command's output. It must exit with `status`, unless that is None."""
    done = subprocess.run(
        ["bash", "-ec", command],
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=3 * PATIENCE,
    )
    assert status in (None, done.returncode), f"{command}\nstatus {done.returncode}: {done.stdout[-3000:]}"
    return done.stdout.strip()


def block(page, holding):
    """The first fenced block of a page in docs/ that holds this text."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(text for text in blocks if holding in text)


def eventually(condition, seconds=PATIENCE / 3):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"not so within {seconds:.0f} s"
        time.sleep(1)


def show(name, unit=UNIT):
    return sh(f"systemctl show --value -p {name} {unit}")


def main_pid(unit=UNIT):
    return int(show("MainPID", unit))


def members():
    """The ids of the processes in the service's control group."""
    path = Path(f"/sys/fs/cgroup/system.slice/{UNIT}.service/cgroup.procs")
    return set(map(int, path.read_text().split())) if path.exists() else set()


def living(*pids):
    return {pid for pid in pids if Path(f"/proc/{pid}").exists()}


def journal(since, options=""):
    """What the bridge's units have logged since a `time.time()`."""
    return sh(f"journalctl --sync; journalctl -q -u '{UNIT}*' -o cat --since @{since:.3f} {options}")


def stop_everything():
    sh(f"systemctl stop '{UNIT}*.socket' '{UNIT}*.service'; systemctl reset-failed '{UNIT}*'")


@contextmanager
def drop_in(unit, text):
    """Do what `systemctl edit` does, and afterwards stop the service and undo it."""
    path = Path(f"/etc/systemd/system/{unit}.d/override.conf")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    sh("systemctl daemon-reload")
    try:
        yield
    finally:
        stop_everything()
        path.unlink()
        sh("systemctl daemon-reload")
