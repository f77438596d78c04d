"""The units, and the protocols between a service and its manager."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.clients.modern import Client
from tests.support.observe import fetch
from tests.support.real.daemon import COMMAND, run, wait_for
from tests.support.real.programs import free_port, program

UNITS = Path(__file__).parents[2] / "systemd"


@pytest.fixture
def units(tmp_path):
    """As shipped, but for the place where the bridge is installed."""
    for unit in UNITS.glob("mcp-bridge*"):
        (tmp_path / unit.name.replace("@", "@8761")).write_text(
            unit.read_text().replace("/opt/mcp-bridge", sys.prefix)
        )
    return sorted(tmp_path.glob("mcp-bridge*"))


def analyze(*args):
    return subprocess.run([program("systemd-analyze"), *args], capture_output=True, text=True, timeout=60)


def test_the_units_are_valid(units):
    assert {unit.suffix for unit in units} == {".service", ".socket"}
    done = analyze("verify", "--recursive-errors=no", *units)
    assert done.returncode == 0, done.stderr


def test_the_services_exposure_is_under_2(units):
    for service in [unit for unit in units if unit.suffix == ".service"]:
        done = analyze("security", "--offline=true", "--threshold=19", service)
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_template_is_confined_as_the_plain_service_is():
    plain, template = ((UNITS / name).read_text() for name in ("mcp-bridge.service", "mcp-bridge@.service"))
    assert plain[plain.index("LoadCredential") :] == template[template.index("LoadCredential") :]


@pytest.mark.parametrize("name", ["mcp-bridge.service", "mcp-bridge@.service"])
def test_the_reload_command_loads_no_code_from_the_servers_home(name, tmp_path):
    """It runs as root, with a home and working directory that the servers can write to."""
    unit = (UNITS / name).read_text()
    [command] = re.findall(r"^ExecReload=\+(.*)", unit, re.MULTILINE)
    [directory] = re.findall(r"^RuntimeDirectory=(.*)", unit, re.MULTILINE)
    (tmp_path / "bridge.py").write_text("open('loaded', 'w')")
    done = subprocess.run(
        command.replace("/opt/mcp-bridge", sys.prefix).replace("%t", "run").split(),
        cwd=tmp_path,
        env={"HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert not (tmp_path / "loaded").exists()
    assert done.returncode == 1
    assert f"run/{directory}/control" in done.stderr


def test_the_sample_configuration_is_valid_with_and_without_its_comments(tmp_path):
    for name in "alice", "tickets":
        (tmp_path / f"secrets_{name}").write_text(name)
    sample = (UNITS / "bridge.toml").read_text()
    for text in sample, re.sub(r"^#(?!tls_)(?=\S)", "", sample, flags=re.MULTILINE):
        (path := tmp_path / "bridge.toml").write_text(text)
        assert "The configuration is valid" in run("check", "--offline", "--config", path).stdout


async def test_it_takes_systemds_sockets_and_tells_it_each_state(site, tmp_path, monkeypatch):
    def told(key):
        while key not in (
            state := dict(line.split("=", 1) for line in manager.recv(4096).decode().splitlines())
        ):
            pass
        return state

    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    site.add("a")
    site.config["listen"] = "192.0.2.1:1"
    main, admin = (f"127.0.0.1:{free_port()}" for _ in range(2))
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
        (tmp_path / "journal").open("w") as journal,
    ):
        manager.bind("notify")
        manager.settimeout(30)
        stream = os.fstat(journal.fileno())
        variables = [
            "NOTIFY_SOCKET=notify",
            "WATCHDOG_USEC=1500000",
            f"JOURNAL_STREAM={stream.st_dev}:{stream.st_ino}",
        ]
        activate = [program("systemd-socket-activate"), "-l", main, "-l", admin, "--fdname=main:admin"]
        command = [
            *activate,
            *(f"--setenv={each}" for each in variables),
            *COMMAND,
            "serve",
            "--config",
            site.write(),
        ]
        with subprocess.Popen(command, stderr=journal) as service:
            try:
                wait_for(lambda: admin in (tmp_path / "journal").read_text(), "the sockets")
                [seen] = (await Client(f"http://{main}/mcp").call(["environment"])).report["answers"]
                assert not [
                    name for name in seen if name.startswith(("LISTEN_", "NOTIFY_", "WATCHDOG_", "JOURNAL_"))
                ]
                assert told("READY")["STATUS"].startswith("Servers: 1.")
                assert told("WATCHDOG") == told("WATCHDOG") == {"WATCHDOG": "1"}
                assert (await fetch(f"http://{admin}/metrics")).is_success
                site.path.write_text("broken")
                service.send_signal(signal.SIGHUP)
                assert int(told("RELOADING")["MONOTONIC_USEC"])
                assert "The latest reload was refused" in told("READY")["STATUS"]
            finally:
                service.terminate()
            assert int(told("STOPPING")["EXTEND_TIMEOUT_USEC"]) > 30e6
    assert service.returncode == 0
    lines = re.findall(r"^<(\d)>(.*)", (tmp_path / "journal").read_text(), re.MULTILINE)
    assert {(priority, json.loads(line)["level"]) for priority, line in lines} == {
        ("6", "info"),
        ("3", "error"),
    }
