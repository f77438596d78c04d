"""Checks of what the unit allows the bridge's servers, and what it denies them."""

import shutil
import time
from pathlib import Path

from tests.vm.client import call, request
from tests.vm.machine import UNIT, block, drop_in, eventually, journal, main_pid, say, sh, show
from tests.vm.service import COMMAND, SECRETS, running


def check_confinement():
    running()
    assert 61184 <= int(call("shell", command="id -u")) <= 65519
    assert call("shell", command="cp /bin/echo ~/echo && ~/echo runs") == "runs"
    assert "Read-only" in call("shell", command="touch /opt/x")
    assert "denied" in call("shell", command=f"ls {SECRETS}")


def check_secrets():
    running()
    assert request("pid", token="b" * 40)["status"] == 401


def check_node():
    """The sample's npx server runs, and Node can look up the dynamic user."""
    assert shutil.which("npx"), "install npm"
    running()
    call("create_entities", "memory", entities=[{"name": "kept", "entityType": "t", "observations": []}])
    assert "kept" in Path("/var/lib/mcp-bridge-home/memory.jsonl").read_text()
    name = call("shell", command="node -p 'os.userInfo().username'")
    assert name == UNIT, f"is libnss-systemd installed? {name}"


def check_check_command():
    running()
    say(sh(block("systemd.md", "systemd-run")))


def check_control_socket_refuses_servers():
    running()
    before = main_pid()
    for verb in "reload", "upgrade":
        said = call("shell", command=f"{COMMAND} {verb} 2>&1; echo status $?")
        say(said)
        assert "Only root" in said and said.endswith("status 1")
    assert main_pid() == before


def check_grant():
    def write(folder):
        steps = "mkdir d && echo written >d/f && chmod u+w d && cp -a d e && cat e/f && rm -r d e"
        return call("shell", command=f"cd {folder} && {steps}")

    running()
    sh("groupdel mcp-shared", status=None)
    sh(block("systemd.md", "groupadd").splitlines()[0])
    sh("install -d -m 700 /home/ann; install -d -g mcp-shared -m 770 /home/ann/shared /srv/other")
    with drop_in(f"{UNIT}.service", block("systemd.md", "ReadWritePaths") + "BindPaths=/home/ann/shared\n"):
        sh(f"systemctl restart {UNIT}")
        assert "Read-only" in write("/srv/other")
        for folder in "/srv/shared", "/home/ann/shared":
            assert (said := write(folder)) == "written", said
        call("shell", command="touch /srv/shared/file")
        assert sh("stat -c '%a %G' /srv/shared/file") == "660 mcp-shared"


def check_out_of_memory():
    """The kernel kills a server that takes too much, and the bridge and its other servers go on."""
    running()
    began, before = time.time(), (main_pid(), call("pid", "second"))
    limit = int(show("MemoryCurrent")) + 150 * 2**20
    sh(f"systemctl set-property --runtime {UNIT} MemoryMax={limit} MemorySwapMax=0")
    try:
        assert "error" in request("hog", {"megabytes": 1000})
    finally:
        sh(f"systemctl set-property --runtime {UNIT} MemoryMax=infinity")
    eventually(lambda: "OOM killer" in journal(began))
    assert call("pid")
    assert (main_pid(), call("pid", "second")) == before
