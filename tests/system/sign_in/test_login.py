"""The `login` and `logout` commands, and what `check` and `import` say of a server that wants a sign-in."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from functools import partial

import pytest
import trio

from tests.support.clients.modern import accept, elicit
from tests.support.puppet.intercept import intercept
from tests.support.real.daemon import COMMAND, run
from tests.support.sign_in.issuer import add_protected
from tests.support.sign_in.steps import TOKENS, consent, sign_in, step, token
from tests.support.waiting import gather

REQUIRED = "sign_in_required", "not_run"


async def do_as_told(site, refused, **env):
    assert refused.why == REQUIRED
    program, *args = shlex.split(refused.error["message"].rpartition("run: ")[2])
    done = await site.run(*args, **env)
    assert (program, done.returncode) == ("mcp-bridge", 0), done.stderr
    return done


async def test_over_ssh_the_redirected_address_is_pasted(guard, site, browser):
    command = [*COMMAND, "login", "--url", guard.url, "--no-browser"]
    with subprocess.Popen(command, stdin=-1, stdout=-1, stderr=-1, text=True) as login:
        try:
            url = (await trio.to_thread.run_sync(lambda: [login.stderr.readline() for _ in range(2)]))[
                1
            ].strip()
            pasted = f"hello\n{url}\n  '{await consent(url)}' \r\n"
            login.stdin.write(pasted)
            login.stdin.flush()  # and it stays open, as a terminal does
            assert await trio.to_thread.run_sync(login.wait, 30) == 0
            assert login.stdout.read() == f"Signed in at {guard.issuer.url}, with the scope read.\n"
            assert (said := login.stderr.read()).count("That is not it") == 2
        finally:
            login.kill()
    assert (browser.urls, guard.issuer.leaks_in(said)) == ([], [])
    assert (await site.run("logout", "--url", guard.url)).stdout == "Signed out. The tokens are revoked.\n"
    assert (await site.run("logout", "--url", guard.url)).stdout == "There was no sign-in.\n"


async def test_ctrl_c_ends_a_login_quietly(guard):
    command = [*COMMAND, "login", "--url", guard.url, "--no-browser"]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stdin=-1, stderr=-1, text=True, preexec_fn=as_in_a_terminal) as login:
        try:
            await trio.to_thread.run_sync(login.stderr.readline)
            login.send_signal(signal.SIGINT)
            assert await trio.to_thread.run_sync(login.wait, 30) == 130
            assert "Traceback" not in login.stderr.read()
        finally:
            login.kill()


async def test_a_registered_client_listens_at_its_own_redirect(guard, site):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        redirect = f"http://localhost:{taken.getsockname()[1]}/oauth/back"
        guard.issuer.clients["ours"] = {"client_secret": "hush hush", "redirect_uris": [redirect]}
        flags = "login", "--url", guard.url, "--client-id", "ours", "--redirect-uri", redirect
        busy = await site.run(*flags)
    assert (busy.returncode, f"Cannot listen at {redirect}" in busy.stderr) == (1, True)
    assert (await site.run(*flags, MCP_BRIDGE_CLIENT_SECRET="hush hush")).returncode == 0
    guard.issuer.expire()
    assert (await site.run("check", "--url", guard.url)).returncode == 0
    assert (len(guard.issuer.refreshes), guard.issuer.asked("registration")) == (1, [])


async def test_the_operator_signs_in_for_all_callers(guard, site, operator):
    site.config["servers"]["a"]["sign_in"] = "shared"
    site.add("child")
    operator.start(site, auth=TOKENS, state_dir="state")
    ada, bob = site.client("a", token("ada")), site.client("a", token("bob"))
    assert "login --server a" in site.daemon.events("the server has no sign-in")[0]["advice"]
    done = await do_as_told(site, await ada.call(), USER_IN_BROWSER="team")
    assert all(each.report for each in await gather(ada.call(), bob.call()))
    assert guard.users_of("run") == ["team", "team"]
    environment = await site.client("child", token("ada")).call(["environment"])
    assert guard.issuer.leaks_in(done.stdout, done.stderr, site.daemon.log, environment.text) == []
    assert "revoked" in (await operator.command("logout", "--server", "a")).stdout
    assert (await bob.call()).why == REQUIRED
    assert (await site.get("/servers/a/healthz")).status_code == 200
    for name, says in ("b", "It has a, child"), ("child", "has no sign-in"), ("a.next", "no such server"):
        refused = await operator.command("login", "--server", name)
        assert (refused.returncode, says in refused.stderr) == (1, True)


async def test_the_next_side_of_a_rollout_is_signed_in_to_by_its_own_name(guard, site, operator):
    site.config["servers"]["a"] = site.puppet().table | {
        "next": {"url": guard.url, "sign_in": "shared", "percent": 100}
    }
    client = operator.start(site, state_dir="state").client("a")
    await do_as_told(site, await client.call())
    assert (await client.call()).report


async def test_a_caller_signs_in_with_its_own_jwt(guard, site, issuer):
    site.config["servers"]["a"]["sign_in"] = "caller"
    site.start(auth={"jwt": {"issuer": issuer.url}}, state_dir="state")
    for own, says in ("", "Set $MCP_BRIDGE_TOKEN"), ("wrong", "refused $MCP_BRIDGE_TOKEN"):
        refused = await site.run("login", "--bridge", site.url("a"), MCP_BRIDGE_TOKEN=own)
        assert (refused.returncode, says in refused.stderr) == (1, True)
    refused = await site.client("a", issuer.token(site.url("a"))).call()
    await do_as_told(site, refused, MCP_BRIDGE_TOKEN=issuer.token(site.url("a")))
    assert (await site.client("a", issuer.token(site.url("a"))).call()).report
    assert (await site.client("a", issuer.token(site.url("a"), sub="bob")).call()).why == REQUIRED


async def test_a_predecessor_shares_the_sign_in_even_across_a_new_secret(guard, site, operator):
    site.config["servers"]["a"]["sign_in"] = "caller"
    (secret := site.directory / "secret").write_text("o" * 32)
    operator.start(site, auth=TOKENS, state_dir="state", secret_file="secret")
    ada = site.client("a", token("ada"))
    await do_as_told(site, await ada.call(), MCP_BRIDGE_TOKEN=token("ada"))
    parked = await ada.call(elicit())
    secret.write_text(f"{'n' * 32}\n{'o' * 32}")
    await operator.upgrade()
    guard.issuer.expire()
    assert (await ada.call()).report
    guard.issuer.expire()
    assert (await ada.answer(parked, accept())).report
    secret.write_text("z" * 32)
    await operator.upgrade()
    assert (await ada.call()).report
    assert (len(guard.issuer.refreshes), guard.issuer.leaks_in(site.daemon.log)) == (2, [])


async def test_check_says_who_must_sign_in_and_registers_nothing(guard, site, browser):
    for name, mode in ("each", "caller"), ("all", "shared"):
        site.config["servers"][name] = {"url": guard.url, "sign_in": mode}
    intercept(site.add("key", over="http"), lambda _: True, 401)
    add_protected(site, "wrong", {"sign_in": "shared"}).metadata["resource"] = "https://other.example/mcp"
    site.config["auth"] = TOKENS
    checked = json.loads((await site.run("check", "--json", "--config", site.write())).stdout)["servers"]
    expected = [
        (False, True, f'It wants a sign-in, at {guard.issuer.url}. For serve, set sign_in = "caller"'),
        (True, True, "login --bridge"),
        (True, True, "mcp-bridge login --server all"),
        (False, False, "Set its headers"),
        (False, False, "for another resource"),
    ]
    for row, (ok, wants, says) in zip(checked, expected, strict=True):
        assert (row["ok"], row["wants_sign_in"], says in row["problem"]) == (ok, wants, True), row
    assert (browser.urls, guard.issuer.asked("registration")) == ([], [])


async def test_check_of_a_url_uses_the_users_own_sign_in(guard, site):
    before = await site.run("check", "--url", guard.url)
    assert (before.returncode, f"mcp-bridge login --url {guard.url}" in before.stdout) == (1, True)
    await site.run("login", "--url", guard.url)
    after = await site.run("check", "--url", guard.url)
    assert (after.returncode, "Under serve it needs sign_in" in after.stdout) == (0, True)
    assert (await site.run("check", "--config", site.write())).returncode == 1


async def test_check_tries_a_server_that_needs_a_key_as_a_caller_who_has_one(site):
    keys = {"per_caller": {"ada": {"env": {"KEY": "adas"}}}}
    site.add("a", keys, at_start=[["unless_env", "KEY", "adas", ["exit"]]])
    site.config["auth"] = TOKENS
    checked = await site.run("check", "--config", site.write())
    assert (checked.returncode, "only for the callers in per_caller" in checked.stdout) == (0, True)


async def test_import_names_the_urls_that_want_a_sign_in_and_sends_them_nothing(guard, site):
    servers = {
        "hosted": {"url": guard.url, "headers": {"X-Key": "private"}},
        "keyed": {"url": guard.url, "headers": {"Authorization": "Bearer mine"}},
        "open": site.puppet(over="http").table,
    }
    (path := site.directory / "mcp.json").write_text(json.dumps({"mcpServers": servers}))
    offline = await site.run("import", "--offline", path)
    assert guard.headers == []
    done = await site.run("import", path)
    assert [line.partition(":")[0] for line in done.stderr.splitlines() if "sign-in" in line] == [
        "servers.hosted"
    ]
    assert (done.stdout, "private" in str(guard.headers)) == (offline.stdout, False)


URL = {"url": "https://mcp.example/mcp"}
FLEET = {"fleet": {"advertise": "http://127.0.0.1:1"}, "secret_file": "secret"}


@pytest.mark.parametrize(
    ("server", "top", "says"),
    [
        (URL | {"sign_in": "shared"}, FLEET, "servers.a.sign_in: replicas do not share sign-ins"),
        (URL | {"next": URL | {"sign_in": "shared"}}, FLEET, "servers.a.next.sign_in: replicas"),
        (URL | {"sign_in": "caller"}, {"auth": {}}, "servers.a.sign_in: no caller has a name"),
        (URL | {"sign_in": True}, {}, 'this must be "caller" or "shared"'),
        (URL | {"sign_in": "caller", "sessions": "single"}, {}, "sign_in: a caller with its own credentials"),
        (URL | {"sign_in": "shared", "headers": {"authorization": "x"}}, {}, "both set Authorization"),
        ({"url": "http://mcp.example/mcp", "sign_in": "shared"}, {}, "servers.a.url: use https"),
        ({"command": "sh", "sign_in": "shared"}, {}, "only for a server given by url"),
        (URL | {"sign_in_client": {"client_id": "x"}}, {}, "this is for a server with sign_in"),
        *(
            (URL | {"sign_in": "shared", "sign_in_client": client}, {}, f"servers.a.sign_in_client.{says}")
            for client, says in [
                ({"client_secret": "x"}, "client_id: add this key"),
                ({"redirect_uri": "https://app.example/back"}, "redirect_uri: give a loopback URL"),
                ({"metadata_url": "https://app.example"}, "metadata_url: give an HTTPS URL with a path"),
                ({"params": {"state": "x"}}, "params.state: the bridge sets"),
                ({"scope": ["x"]}, "scope: there is no such key here. The nearest is scopes"),
            ]
        ),
        (URL | {"per_caller": {"ada": {}}}, {"auth": {}}, "servers.a.per_caller: no caller has a name"),
        (URL | {"per_caller": ["ada"]}, {}, "per_caller: this must be a table of callers"),
        (URL | {"per_caller": {"ada": "key"}}, {}, "per_caller.ada: this must be a table"),
        (URL | {"per_caller": {"": {}}}, {}, "name the caller"),
        (URL | {"per_caller": {"ada": {"env": {"A": "b"}}}}, {}, "per_caller.ada.env: this is only for"),
        (
            URL | {"per_caller": {"ada": {"headers": {"A": "b\n"}}}},
            {},
            "per_caller.ada.headers: the value of A",
        ),
        (URL | {"per_caller": {"ada": {"header": {}}}}, {}, "The nearest is headers"),
        (
            URL | {"sign_in": "caller", "per_caller": {"ada": {"headers": {"Authorization": "x"}}}},
            {},
            "an Authorization in per_caller",
        ),
        ({"command": "sh", "sessions": "single", "per_caller": {"ada": {"env": {"A": "b"}}}}, {}, '"single"'),
    ],
)
def test_a_mistake_is_named(site, server, top, says):
    site.config |= {"servers": {"a": server}, "auth": TOKENS} | top
    done = run("check", "--offline", "--config", site.write())
    assert (done.returncode, says in done.stderr) == (2, True), done.stderr


@pytest.mark.parametrize(
    ("args", "status", "says"),
    [
        ("login", 2, "one of the arguments --url --bridge --server is required"),
        ("login --server a --client-id x", 2, "--client-id goes with --url"),
        ("login --url http://mcp.example/mcp", 2, "use https"),
        ("login --bridge http://127.0.0.1:1/", 2, "give the URL that a client uses"),
        (f"logout --server a --control-socket {os.devnull}/none", 1, "Is the bridge running"),
    ],
)
def test_wrong_usage_is_explained(args, status, says):
    done = run(*args.split())
    assert (done.returncode, says in done.stderr) == (status, True), done.stderr


async def test_login_to_a_server_that_wants_none_says_so(site):
    done = await site.run("login", "--url", site.puppet(over="http").http.url)
    assert (done.returncode, "asks for no sign-in" in done.stderr) == (1, True)


async def test_the_library_is_loaded_only_to_get_a_token(guard, site):
    async def loads_it(*args):
        command = [sys.executable, "-X", "importtime", "-m", "bridge", *args]
        done = await trio.run_process(command, capture_stdout=True, capture_stderr=True)
        return b" authlib" in done.stderr

    assert await loads_it("login", "--url", guard.url)
    assert not await loads_it("check", "--url", guard.url)
    assert not await loads_it("stdio", "--url", guard.url)


@pytest.mark.parametrize("first", ["logout", "login"])
async def test_a_new_sign_in_inherits_no_session_that_a_predecessor_holds(guard, site, operator, first):
    site.config["servers"]["a"] |= {"sign_in": "caller", "sessions": "sticky"}
    operator.start(site, auth=TOKENS, state_dir="state")

    async def session_of(caller):
        return (await site.client("a", token(caller)).call()).report["session"]

    await gather(sign_in(site, "ada"), sign_in(site, "bob"))
    adas, bobs = await session_of("ada"), await session_of("bob")
    await operator.upgrade()
    if first == "logout":
        await step(site, "ada", "logout")
        assert list(guard.puppet.http.sessions) == [bobs]
    await sign_in(site, "ada")
    assert await session_of("ada") != adas
    assert await session_of("bob") == bobs
