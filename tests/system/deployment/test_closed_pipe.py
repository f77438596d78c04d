"""A command whose reader has gone, as in `mcp-bridge report | head`, or whose output cannot be written."""

import json
import os
import subprocess
from pathlib import Path

import httpx2
import pytest

from tests.support.real.daemon import COMMAND, wait_for
from tests.support.real.fleet import is_listening
from tests.support.real.programs import free_port


@pytest.fixture
def closed():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(
    ("command", "unbuffered"),
    [
        ("report --admin {admin}", ""),
        ("report --admin {admin}", "1"),
        ("status --json --admin {admin}", ""),
        ("check --config {config}", ""),
        ("diff --config {config} a", ""),
        ("import {client_file}", ""),
        ("demo --once", ""),
        ("serve --help", ""),
    ],
)
def test_a_closed_stdout_ends_a_command_quietly_as_sigpipe_would(site, closed, command, unbuffered):
    table = site.add("a", {"next": site.puppet(prompts=[]).table}, prompts=[]).table
    site.start()
    (client_file := site.directory / "mcp.json").write_text(json.dumps({"mcpServers": {"a": table}}))
    args = command.format(admin=site.admin, config=site.path, client_file=client_file).split()
    env = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(
        [*COMMAND, *args], stdout=closed, stderr=subprocess.PIPE, text=True, env=env, timeout=60
    )
    assert done.returncode == 141, done.stderr
    assert "Traceback" not in done.stderr
    assert "Broken" not in done.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="only Linux has /dev/full")
@pytest.mark.parametrize(
    ("command", "unbuffered"),
    [
        ("call run {{}} --config {config} --server a", ""),
        ("check --offline --config {config}", ""),
        ("import {client_file}", "1"),
        ("stdio --log-level error --config {config}", ""),
        ("stdio --help", "1"),
    ],
)
def test_a_full_disk_ends_a_command_with_one_line(site, command, unbuffered):
    table = site.add("a").table
    (client_file := site.directory / "mcp.json").write_text(json.dumps({"mcpServers": {"a": table}}))
    args = command.format(config=site.write(), client_file=client_file).split()
    env, ping = os.environ | {"PYTHONUNBUFFERED": unbuffered}, b'{"jsonrpc":"2.0","id":1,"method":"ping"}\n'
    with Path("/dev/full").open("w") as full:
        done = subprocess.run(
            [*COMMAND, *args], input=ping, stdout=full, stderr=subprocess.PIPE, env=env, timeout=60
        )
    assert done.stderr == b"mcp-bridge: cannot write to stdout: No space left on device.\n"
    assert done.returncode == 74


def test_a_full_pipe_that_is_not_blocking_is_waited_for(tmp_path):
    value = "x" * 2**20
    (path := tmp_path / "mcp.json").write_text(
        json.dumps({"mcpServers": {"a": {"command": "a", "args": [value]}}})
    )
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    with subprocess.Popen([*COMMAND, "import", path], stdout=writer) as process, os.fdopen(reader) as output:
        os.close(writer)
        assert value in output.read()
    assert process.returncode == 0


def test_a_closed_stderr_ends_a_command_as_sigpipe_would(closed):
    assert subprocess.run([*COMMAND, "import", os.devnull], stderr=closed, timeout=60).returncode == 141


@pytest.mark.parametrize("redirection", [">&-", "<&- >&- 2>&-"])
def test_a_stream_that_is_closed_from_the_start_is_like_dev_null(site, redirection):
    site.add("a")
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *COMMAND, "check", "--config", site.write()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


def test_the_daemon_outlives_the_reader_of_its_log(site, closed):
    site.add("a")
    site.config["listen"] = f"127.0.0.1:{(port := free_port())}"
    command, env = [*COMMAND, "serve", "--config", site.write()], os.environ | {"PYTHONUNBUFFERED": ""}
    process = subprocess.Popen(command, stdout=closed, stderr=closed, env=env)
    try:
        wait_for(lambda: is_listening(port), "the bridge to listen")
        assert httpx2.get(
            f"http://127.0.0.1:{port}/servers/a/healthz", trust_env=False, timeout=30
        ).is_success
        process.terminate()
        assert process.wait(30) == 0
    finally:
        process.kill()
