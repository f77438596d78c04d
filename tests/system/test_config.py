"""The configuration file, and `check`."""

import json
import ssl
import sys

import httpx2
import pytest
import trustme

from tests.support.clients.modern import Client
from tests.support.observe import fetch
from tests.support.real.daemon import run

COMMAND = f'[servers.a]\ncommand = "{sys.executable}"\n'
URL = '[servers.a]\nurl = "http://127.0.0.1:1/mcp"\n'
OAUTH = 'oauth = { token_url = "http://127.0.0.1:1", client_id = "a", client_secret = "hush" }\n'

MISTAKES = [
    ("", "servers: add a table"),
    ("listen = ", "not valid TOML: Invalid value (at end of document)"),
    ("listen = “x”", "Replace the left double quotation mark there."),
    ("version = 2\n" + COMMAND, "version: this release reads only format 1"),
    ('[server.a]\ncommand = "x"', "server: there is no such key here. The nearest is servers."),
    ('[[servers]]\ncommand = "x"', "servers: write each server as a table"),
    ('[servers."my files"]\ncommand = "x"', 'servers."my files": a name is part of a URL'),
    (
        COMMAND + "max_session = 1",
        "servers.a.max_session: there is no such key here. The nearest is max_sessions.",
    ),
    (
        COMMAND + 'listen = "127.0.0.1:1"',
        "servers.a.listen: there is no such key here. Put it above the first",
    ),
    (COMMAND + 'name = "b"', "servers.a.name: there is no such key"),
    (COMMAND + 'sessions = "stiky"', 'servers.a.sessions: this must be "'),
    (COMMAND + 'call_timeout = "10s"', "servers.a.call_timeout: this must be a number above 0"),
    (COMMAND + "max_sessions = 1.5", "servers.a.max_sessions: this must be a whole number, 1 or more"),
    (COMMAND + 'args = "-y hush"', "servers.a.args: this must be a list of strings"),
    (COMMAND + 'env = { A = "\\u0000" }', "servers.a.env: remove the NUL"),
    (COMMAND + 'env = { A = "${UNSET_HERE}" }', "servers.a.env.A: the variable UNSET_HERE is not set"),
    (COMMAND + 'env = { A = "${hush hush" }', "servers.a.env.A: write ${VAR}"),
    (COMMAND + 'env = { A = "${file:missing}" }', "missing: No such file"),
    (COMMAND + 'url = "http://127.0.0.1:1"', "servers.a: give the server either a command or a url"),
    (COMMAND + 'allow = ["ada"]', "servers.a.allow: no caller has a name. Add tokens"),
    (URL.replace("0.1", "0.256"), "servers.a.url: this must look like"),
    (URL + 'oauth = { token_url = "https://a" }', "servers.a.oauth.client_id: add this key"),
    (URL + OAUTH.replace("127.0.0.1", "id.example"), "servers.a.oauth.token_url: use https"),
    (URL + OAUTH + 'headers = { authorization = "hush" }', "both set Authorization"),
    (URL + 'forward_auth = true\n[auth]\ntokens = { a = "hush" }', "servers.a.forward_auth: the server then"),
    (URL + "forward_auth = true\nisolate_callers = false", "callers cannot share sessions"),
    ('listen = "localhost"\n' + URL, "listen: this must be HOST:PORT"),
    ('listen = "0.0.0.0:1"\n' + URL, "listen: anyone who can reach this address"),
    ('admin_listen = "0.0.0.0:1"\n' + URL, "admin_listen: off loopback this needs tokens"),
    ("anonymous = true\n" + URL, "anonymous: there is no such key here. Put it under [auth]."),
    ('public_url = "mcp.example.com"\n' + URL, "public_url: this must look like"),
    ('allowed_origins = ["https://a.example/app"]\n' + URL, "allowed_origins: give only the scheme"),
    ('tls_cert = "cert.pem"\n' + URL, "tls_key: add this key"),
    ('tls_cert = "bridge.toml"\ntls_key = "bridge.toml"\n' + URL, "tls_cert: cannot load"),
    (URL + '[auth]\ntokens = { a = "hush", b = "hush" }', "auth.tokens.b: a has the same token"),
    (URL + '[auth]\ntokens = { a = "" }', "auth.tokens.a: give a name and a token"),
    (
        URL + '[auth]\nheader = { name = "X", trusted_proxies = ["nginx"] }',
        "trusted_proxies: give IP addresses",
    ),
    (URL + '[auth.jwt]\nissuer = "https://a"\nscopes = ["a b"]', "auth.jwt.scopes: give each scope"),
]


@pytest.mark.parametrize(("text", "says"), MISTAKES, ids=[says[:40] for _, says in MISTAKES])
def test_a_mistake_names_the_file_the_key_and_the_fix_but_no_value(tmp_path, text, says):
    (path := tmp_path / "bridge.toml").write_text(text)
    done = run("check", "--offline", "--config", path)
    assert done.returncode == 2
    assert done.stderr.startswith(f"mcp-bridge: {path}: ")
    assert says in done.stderr
    assert "hush" not in done.stderr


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
    assert "dies: The server exited with status 3.\n  | \\x1b[2Jbad key [secret]" in done.stdout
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
