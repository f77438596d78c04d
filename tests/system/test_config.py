"""The configuration file, and `check`."""

import json
import ssl

import httpx2
import pytest
import trustme

from tests.support.clients.modern import Client
from tests.support.observe import fetch
from tests.support.real.daemon import run

URL = '[servers.a]\nurl = "http://127.0.0.1:1/mcp"\n'


def test_a_file_that_cannot_be_read_and_a_flag_that_belongs_in_it_are_named(tmp_path):
    path = tmp_path / "bridge.toml"
    assert f"{path}: No such file" in run("serve", "--config", path).stderr
    path.write_text(URL, "utf-16")
    assert "Save it as UTF-8" in run("serve", "--config", path).stderr
    assert (
        "era: with --config, this goes in the file"
        in run("serve", "--config", path, "--era", "legacy").stderr
    )


async def test_variables_and_files_are_filled_in_however_the_files_were_saved(site, serve):
    (credentials := site.directory / "credentials").mkdir()
    (credentials / "key").write_bytes(b"\xef\xbb\xbffrom a file\r\n")
    env = {
        "A": "${SET}/${UNSET_HERE:-données}",
        "B": "${file:key}",
        "C": "$${SET} $SET",
        "D": 8080,
        "E": True,
    }
    site.add("a", {"env": env, "max_sessions": "${LIMIT}"})
    site.path.write_bytes(b"\xef\xbb\xbf# A comment\r\n" + site.write().read_bytes().replace(b"\n", b"\r\n"))
    daemon = serve(
        "--config", site.path, env={"SET": "set", "LIMIT": "2", "CREDENTIALS_DIRECTORY": str(credentials)}
    )
    [seen] = (await Client(daemon.url).call(["environment"])).report["answers"]
    assert [seen[name] for name in env] == ["set/données", "from a file", "${SET} $SET", "8080", "true"]


async def test_each_server_has_its_own_route_and_starts_at_its_first_request(site):
    a, b = site.add("a"), site.add("b", era="modern")
    site.start()
    assert (await site.get("/servers/a/healthz")).json() == {"status": "idle"}
    assert (await site.client("b").call()).report
    assert (len(a.pids), len(b.pids)) == (0, 1)
    for url in site.url("c"), f"{site.root}/mcp":
        assert "/servers/NAME/mcp" in (await Client(url).call()).error["message"]


async def test_tls_is_served_both_ways_and_a_reload_takes_a_new_certificate(site, serve):
    def issue():
        (certificate := (authority := trustme.CA()).issue_cert("127.0.0.1")).private_key_pem.write_to_path(
            key
        )
        certificate.cert_chain_pems[0].write_to_path(site.directory / "cert.pem")
        authority.cert_pem.write_to_path(trusted)

    key, trusted = site.directory / "key.pem", site.directory / "ca.pem"
    issue()
    site.add("a")
    site.start(tls_cert="cert.pem", tls_key="key.pem")
    assert site.root.startswith("https://")
    with pytest.raises(httpx2.TransportError):
        await fetch(site.root.replace("https", "http"))
    assert (await Client(serve("--url", site.url("a")).url).call()).why == ("unreachable", "not_run")
    assert (await Client(serve("--url", site.url("a"), "--ca-file", trusted).url).call()).report
    issue()
    await site.reload()
    assert httpx2.get(f"{site.root}/readyz", verify=ssl.create_default_context(cafile=trusted)).is_success


def test_check_says_what_each_server_is_or_why_it_failed_and_calls_no_tool(site):
    tools = [{"name": name, "inputSchema": {"type": "object"}} for name in "xy"]
    working = [
        site.add("old", tools=tools),
        site.add("new", era="modern", over="http"),
        site.add("sse", over="http", sse=True),
    ]
    site.add(
        "dies",
        {"env": {"API_KEY": "a-long-secret"}},
        at_start=[["stderr", "\x1b[2Jbad key a-long-"], ["stderr", "secret"], ["exit"]],
    )
    site.config["servers"]["missing"] = {"command": "no-such-command"}
    done = run("check", "--config", site.write())
    assert done.returncode == 1
    assert [line.split()[:6] for line in done.stdout.splitlines()[1:5]] == [
        ["old", "ok", "legacy", "2025-11-25", "stdio", "2"],
        ["new", "ok", "modern", "2026-07-28", "http", "0"],
        ["sse", "ok", "legacy", "2025-11-25", "sse", "0"],
        ["dies", "FAILED", "-", "-", "-", "-"],
    ]
    assert "dies: The server exited with status 3. Tried server/discover (it exited), then" in done.stdout
    assert "Check its command, args and env.\n  | \\x1b[2Jbad key [secret]" in done.stdout
    assert "--env NAME" in done.stdout
    assert "'no-such-command' was not found on the PATH" in done.stdout
    assert "old: starting" in done.stderr
    assert [puppet.runs for puppet in working] == [0, 0, 0]


def test_check_takes_a_command_and_prints_json_and_offline_starts_nothing(site):
    puppet = site.puppet()
    assert run("check", "--offline", "--", *puppet.command).returncode == 0
    assert puppet.pids == []
    done = run("check", "--json", "--", *puppet.command)
    [server] = json.loads(done.stdout)["servers"]
    assert (done.returncode, server["name"], server["era"], server["tools"]) == (0, "default", "legacy", 0)
    assert server["start_seconds"] >= 0
