"""Where the control socket is, who may use it, and what `reload` prints."""

import json
import socket
import stat
import subprocess

import pytest

from tests.support.real.daemon import COMMAND, run


async def test_reload_waits_for_the_verdict(site, operator):
    site.add("a"), site.add("b")
    operator.start(site)
    site.add("a", era="modern"), site.add("c")
    del site.config["servers"]["b"]
    site.write()
    done = await operator.command("reload")
    assert (done.returncode, done.stdout) == (0, "Reloaded. Added: c. Changed: a. Removed: b.\n")
    assert (await site.client("c").call()).report

    site.config["servers"]["a"]["comand"] = "x"
    site.write()
    done = await operator.command("reload", "--json")
    verdict = json.loads(done.stdout)
    assert (done.returncode, verdict["ok"], verdict["pid"]) == (1, False, site.daemon.process.pid)
    assert "servers.a.comand" in verdict["why"]
    assert done.stderr == f"mcp-bridge: the reload was refused: {verdict['why']}\n"


def test_in_the_journal_a_verdict_has_its_priority(site, operator, tmp_path):
    """The unit logs any other line as an error."""
    site.add("a")
    operator.start(site)
    site.config["state_dir"] = "elsewhere"
    site.write()
    with (path := tmp_path / "journal").open("w") as journal:
        env = {"JOURNAL_STREAM": f"{path.stat().st_dev}:{path.stat().st_ino}"}
        command = [*COMMAND, "reload", "--control-socket", operator.control]
        subprocess.run(command, stdout=journal, stderr=journal, env=env, timeout=60, check=True)
    assert path.read_text().splitlines() == [
        "<6>Reloaded.",
        "<4>mcp-bridge: these keys take effect only at a restart: state_dir",
    ]


@pytest.mark.parametrize("command", ["reload", "upgrade"])
async def test_with_no_bridge_the_command_says_where_it_looked(operator, command):
    done = await operator.command(command)
    assert done.returncode == 1
    assert f"cannot reach {operator.control}: No such file or directory" in done.stderr


async def test_the_default_is_in_the_runtime_directory_or_else_the_state_directory(serve, operator):
    state, runtime = operator.directory / "state", operator.directory
    for directory, env in (state, {}), (runtime, {"RUNTIME_DIRECTORY": f"{runtime}:/other"}):
        daemon = serve("--state-dir", state, "--", "sh", env=env)
        assert stat.S_IMODE((directory / "control").stat().st_mode) == 0o600
        assert (await operator.command("reload", control=directory / "control")).returncode == 0
        daemon.process.kill()  # which leaves the socket's file for the next to find
        daemon.process.wait()
    assert not serve("--state-dir", state, "--", "sh").events("there is no control socket")


async def test_a_default_that_is_in_use_or_too_long_is_only_a_warning(serve, operator):
    first = serve("--state-dir", operator.directory, "--", "sh")
    for directory, why in (
        (operator.directory, "another bridge"),
        (operator.directory / ("x" * 110), "too long"),
    ):
        daemon = serve("--state-dir", directory, "--", "sh")
        assert why in daemon.events("there is no control socket")[0]["why"]
        assert daemon.stop() == 0
    assert json.loads((await operator.command("reload", "--json")).stdout)["pid"] == first.process.pid


def test_a_path_that_was_asked_for_must_work_and_no_file_is_replaced(operator):
    operator.control.write_text("precious")
    done = run("serve", "--listen", "127.0.0.1:0", "--control-socket", operator.control, "--", "sh")
    assert (done.returncode, "control_socket: cannot listen on" in done.stderr) == (2, True)
    assert operator.control.read_text() == "precious"


@pytest.mark.parametrize(
    "line", [b"\n", b"\xff\n", b"[]\n", b"x" * 200_000, b'{"command": "dance"}\n'], ids=range(5)
)
async def test_a_command_that_makes_no_sense_does_no_harm(site, operator, line):
    site.add("a")
    operator.start(site)
    with socket.socket(socket.AF_UNIX) as raw:
        raw.settimeout(30)
        raw.connect(str(operator.control))
        try:
            raw.sendall(line)
            reply = raw.recv(4096)
        except ConnectionError:
            reply = b""
    assert (b"does not know this command" in reply) == (b"dance" in line)
    assert (await operator.command("reload")).returncode == 0


async def test_a_dynamic_user_lets_only_root_in(site, operator):
    """The bridge is made to see itself as such a user, and the command as run by the user in a file."""
    site.add("a")
    (operator.directory / "sitecustomize.py").write_text(
        "import os, socket, struct\n"
        "os.geteuid = lambda: 61200\n"
        "real = socket.socket.getsockopt\n"
        "def getsockopt(self, *args):\n"
        "    if args[:2] != (socket.SOL_SOCKET, socket.SO_PEERCRED):\n"
        "        return real(self, *args)\n"
        "    return struct.pack('iII', 1, int(open(os.environ['WHO']).read()), 0)\n"
        "socket.socket.getsockopt = getsockopt\n"
    )
    who = operator.directory / "who"
    site.start({"PYTHONPATH": str(operator.directory), "WHO": str(who)}, control_socket=str(operator.control))
    who.write_text("61200")
    done = await operator.command("reload")
    assert (done.returncode, "Only root" in done.stderr, site.daemon.events("reloaded")) == (1, True, [])
    who.write_text("0")
    assert (await operator.command("reload")).returncode == 0


@pytest.mark.parametrize(
    ("setup", "why"),
    [
        ("os.getpid = lambda: 1", "container's first process"),
        ("os.environ['SYSTEMD_EXEC_PID'] = str(os.getpid())", "Type=notify"),
    ],
    ids=["container", "Type=simple"],
)
async def test_an_upgrade_is_refused_where_the_old_process_must_not_exit(site, operator, setup, why):
    site.add("a")
    (operator.directory / "sitecustomize.py").write_text(f"import os\n{setup}")
    site.start({"PYTHONPATH": str(operator.directory)}, control_socket=str(operator.control))
    done = await operator.command("upgrade")
    assert (done.returncode, why in done.stderr) == (1, True)
