"""Installs the bridge as the manual says, and puts it in the state that a check starts from."""

import shutil
from contextlib import contextmanager
from pathlib import Path

from tests.vm.client import TOKEN, call
from tests.vm.machine import PATIENCE, ROOT, UNIT, block, say, sh, show, stop_everything

COMMAND = "/opt/mcp-bridge/bin/mcp-bridge"
CONFIG = Path("/etc/mcp-bridge/bridge.toml")
SECRETS = Path("/etc/mcp-bridge/secrets")
# Outside the clone, which the service may be unable to see. It also marks the install as this script's.
PROBE = Path("/opt/mcp-bridge-probe.py")
MISTAKE = "comand = 1\n"
REPLICAS = 8761, 8762, 8763


def probe(name):
    """The table of a server that runs the probe. Its timeouts allow for emulation."""
    timeouts = f"start_timeout = {PATIENCE}\nqueue_timeout = {PATIENCE}\n"
    return f'\n[servers.{name}]\ncommand = "python3"\nargs = ["{PROBE}"]\n{timeouts}'


def good_file():
    """The sample configuration, with a token from a secret and two probes."""
    sample = (ROOT / "systemd/bridge.toml").read_text()
    sample = sample.replace("[servers.memory]\n", f"[servers.memory]\nstart_timeout = {PATIENCE}\n")
    auth = '\n[auth]\ntokens = { alice = "${file:secrets_alice}" }\n'
    return sample + auth + probe("probe") + probe("second")


def install():
    shutil.copyfile(ROOT / "tests/vm/server.py", PROBE)
    slow = Path("/etc/systemd/system.conf.d/slow.conf")
    slow.parent.mkdir(exist_ok=True)
    slow.write_text(f"[Manager]\nDefaultTimeoutStartSec={PATIENCE}\n")
    for line in block("systemd.md", "-m venv").splitlines():
        say("$", line)
        sh(line)
    assert show("ActiveState") == "active"
    stop_everything()
    (SECRETS / "alice").write_text(TOKEN + "\n")


def running():
    """Have the service answer calls. Starting is slow, so one that runs with the right file is kept."""
    if CONFIG.read_text() != good_file():
        stop_everything()
        CONFIG.write_text(good_file())
    sh(f"systemctl start {UNIT}")
    assert call("pid")


@contextmanager
def replicas():
    """Run the manual's replicas in place of the service. Each has its admin listener at 10000 + its port."""
    stop_everything()
    fleet = block("scaling.md", "secrets_replicas")
    CONFIG.write_text('admin_listen = "127.0.0.1:1${PORT}"\n' + fleet + probe("probe"))
    try:
        sh(f"install -m 644 systemd/{UNIT}@.* /etc/systemd/system/; systemctl daemon-reload")
        sh(block("scaling.md", "enable --now"))
        yield
    finally:
        stop_everything()
