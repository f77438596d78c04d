"""The command, as an operator meets it."""

import os
import pty
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.support.clients.modern import Client, accept, elicit
from tests.support.real.daemon import COMMAND, run

SERVER = ["--", sys.executable]
SECRET, OTHER = "s" * 32, "o" * 32


def test_the_demo_tells_its_story_in_two_screens():
    done = run("demo", "--once", env={"COLUMNS": "100"})
    assert (done.returncode, done.stderr) == (0, "")
    lines = done.stdout.splitlines()
    assert len(lines) <= 45
    assert max(map(len, lines)) <= 100
    [state] = set(re.findall(r"requestState \S+\.\.\.", done.stdout))  # the retry has the one that was given
    assert [" ".join(line.split()) for line in lines if re.match(r" |\d\.", line)] == [
        "1. A modern client (2026-07-28) calls a tool of a legacy server (2025-06-18)",
        "client -> bridge tools/call greet",
        "bridge <> server initialize, and its reply",
        "bridge -> server tools/call greet",
        'bridge <- server elicitation/create "What is your name?"',
        f'client <- bridge input_required "What is your name?", {state}',
        f'client -> bridge tools/call greet, answer {{"name": "world"}}, {state}',
        'bridge -> server answer {"name": "world"}',
        'bridge <- server result "Hello, world!"',
        'client <- bridge result "Hello, world!"',
        "2. The reverse: a legacy client (2025-06-18) calls a tool of a modern server (2026-07-28)",
        "client <> bridge initialize, and its reply",
        "bridge <> server server/discover, and its reply",
        "client -> bridge tools/call greet",
        "bridge -> server tools/call greet",
        'bridge <- server input_required "What is your name?"',
        'client <- bridge elicitation/create "What is your name?"',
        'client -> bridge answer {"name": "world"}',
        'bridge -> server tools/call greet, answer {"name": "world"}',
        'bridge <- server result "Hello, world!"',
        'client <- bridge result "Hello, world!"',
    ]


def test_a_demo_whose_server_fails_shows_the_error():
    script = "import sys, bridge.__main__ as command; sys.executable = 'false'; sys.exit(command.run())"
    done = subprocess.run([sys.executable, "-c", script, "demo", "--once"], capture_output=True, text=True)
    assert done.returncode == 1
    assert re.search(r'client <- bridge +error "', done.stdout)


def test_the_demo_shows_both_wires_and_exits():
    done = run("demo", "--once", "--wire")
    assert (done.returncode, done.stderr) == (0, "")
    in_order = [
        "client -> bridge",
        "initialize",
        "elicitation/create",
        "input_required",
        "inputResponses",
        "world!",
        *(
            "The reverse",
            "server/discover",
            "input_required",
            "elicitation/create",
            "inputResponses",
            "world!",
        ),
    ]
    assert re.search(".*".join(in_order), done.stdout, re.DOTALL)


async def test_the_demo_keeps_serving_until_interrupted():
    command = [*COMMAND, "demo", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as demo:
        try:
            url = next(found[0] for line in demo.stdout if (found := re.search(r"http://\S+", line)))
            client = Client(url)
            done = await client.answer(await client.call(name="greet"), accept("Ada"))
            assert done.result["content"][0]["text"] == "Hello, Ada!"
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0


@pytest.mark.parametrize(
    ("args", "says"),
    [
        ([], "command"),
        (["npx", "server"], "put -- before"),
        (["bridge.toml"], "put --config before"),
        (["--sesions", "sticky", *SERVER], "the nearest is --sessions"),
        (["--public-url", "https://mcp.example.com", *SERVER], "goes in the file"),
        (["--", "./no-such-file"], f"not an executable file at '{Path.cwd()}/no-such-file'"),
        (["--url", "http://127.0.0.1:1", *SERVER], "either"),
        (["--", "no-such-command"], "'no-such-command' was not found on the PATH"),
        (["--url", "example.com/mcp"], "url:"),
        (["--url", "http://me:hush@127.0.0.1:1"], "Authorization"),
        (["--url", "http://127.0.0.1:1", "--header", "Bearer hush"], "NAME: VALUE"),
        (["--url", "http://127.0.0.1:1", "--header", "A: hush\nB: c"], "one line"),
        (["--url", "http://127.0.0.1:1", "--ca-file", "/no/such/file"], "ca_file"),
        (["--header", "A: hush", *SERVER], "headers: this is only for"),
        (["--max-sessions", "0", *SERVER], "max_sessions"),
        (["--call-timeout", "nan", *SERVER], "call_timeout"),
        (["--roots", "upfrnt", *SERVER], "'upfrnt' is not a directory"),
        (["--roots", "upfront", "--sessions", "single", *SERVER], "single"),
        (["--cwd", "/no/such/place", *SERVER], "working directory"),
        (["--listen", "localhost", *SERVER], "HOST:PORT"),
        (["--listen", "127.0.0.1:0", "--secret-file", "/no/such/file", *SERVER], "secret_file"),
    ],
)
def test_a_mistake_gets_status_2_and_a_message_that_names_it(args, says):
    done = run("serve", *args)
    assert done.returncode == 2
    assert says in done.stderr
    assert not re.search("Traceback|hush", done.stderr)


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = run("serve", "--listen", address, *SERVER)
    assert done.returncode == 2
    assert f"{address}: Address already in use" in done.stderr


def test_on_a_terminal_the_log_is_for_people_and_gives_the_url():
    ours, theirs = pty.openpty()
    command = [*COMMAND, "serve", "--listen", "127.0.0.1:0", *SERVER]
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"NO_COLOR": "1"}) as bridge:
        with os.fdopen(ours) as terminal:
            line = terminal.readline()
            bridge.terminate()
    os.close(theirs)
    assert re.match(r"\d\d:\d\d:\d\d \[info +\] serving +url='http://127.0.0.1:\d+/mcp'", line)


def test_a_unix_socket_is_served_and_a_stale_one_replaced(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the path must be short
    for _ in range(2):
        daemon = serve(*SERVER, listen="unix:bridge.sock")
        with httpx2.Client(transport=httpx2.HTTPTransport(uds="bridge.sock")) as http:
            assert http.get("http://localhost/healthz").status_code == 200
        daemon.stop()


async def test_any_listed_secret_opens_a_state_however_the_file_was_saved(rig, serve, tmp_path):
    (secrets := tmp_path / "secrets").write_text(SECRET)
    it = rig("--secret-file", secrets)
    asked = await it.call(elicit())
    for content, reason in [
        (f"\ufeff# rotated\r\n{OTHER}\r\n\r\n{SECRET} \r\n", "interrupted"),
        (OTHER, "invalid_state"),
    ]:
        secrets.write_bytes(content.encode())
        it.attach(serve("--secret-file", secrets, *it.target))
        assert (await it.answer(asked, accept())).why[0] == reason
