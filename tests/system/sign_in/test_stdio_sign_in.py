"""`stdio --url` and a server that wants a sign-in."""

import json
import os
import shlex
import stat
from contextlib import AsyncExitStack, asynccontextmanager
from urllib.parse import parse_qs, urlsplit

import pytest

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import Client
from tests.support.observe import fetch
from tests.support.puppet.intercept import intercept
from tests.support.real.stdio import report, stdio
from tests.support.sign_in.issuer import add_protected
from tests.support.waiting import eventually, gather

CLIENT = Client("")
# Python runs this first. It kills the process half way through writing the first file that holds a token.
CRASH = """
import os, pathlib, signal
def fsync(descriptor, real=os.fsync):
    drafts = pathlib.Path(os.environ["XDG_STATE_HOME"]).rglob(".*/*.json")
    if any(b"access-" in path.read_bytes() for path in drafts):
        os.ftruncate(descriptor, 40)
        os.kill(os.getpid(), signal.SIGKILL)
    real(descriptor)
os.fsync = fsync
"""


async def call(process, name="run"):
    process.send(CLIENT.call_request(name=name))
    return await process.receive()


async def one_call(guard, *flags, name="run"):
    async with stdio("--url", guard.url, *flags) as process:
        reply = await call(process, name)
    assert guard.issuer.leaks_in(json.dumps(reply), process.log) == []
    return reply


def why(reply):
    return reply["error"]["data"]["reason"], reply["error"]["data"]["outcome"]


@asynccontextmanager
async def copies(count, guard):
    async with AsyncExitStack() as stack:
        yield [
            await stack.enter_async_context(stdio("--url", guard.url, "--header", f"x-copy: {n}"))
            for n in range(count)
        ]


@pytest.mark.parametrize("options", [{}, {"era": "modern"}, {"sse": True}], ids=str)
async def test_the_first_launch_opens_the_browser_and_the_next_is_silent(
    site, browser, state_home, monkeypatch, options
):
    guard = add_protected(site, **options)
    monkeypatch.setenv("MCP_BRIDGE_TOKEN", "for-the-bridge")
    async with stdio("--url", guard.url) as process:
        process.send(LegacyClient("").greeting())
        assert "result" in await process.receive()
    assert f"\n{browser.urls[0]}\n" in process.log
    assert report(await one_call(guard))
    assert (len(browser.urls), guard.users_of("run")) == (1, ["ada"])
    assert await eventually(lambda: browser.pages) == ["mcp-bridge is signed in. You can close this page.\n"]
    assert "MCP_BRIDGE_TOKEN" not in browser.environments[0]
    assert guard.issuer.leaks_in(process.log) == []
    [stored] = state_home.glob("mcp-bridge/sign-ins/*.json")
    assert (json.loads(stored.read_text())["version"], stat.S_IMODE(stored.stat().st_mode)) == (1, 0o600)


async def test_in_a_whole_file_one_servers_sign_in_holds_up_no_other(site, browser):
    guard = add_protected(site)
    site.config["servers"]["a"] = {"url": guard.url}
    site.add("b")
    browser.away.touch()
    async with stdio("--config", site.write()) as process:
        process.send(waiting := CLIENT.call_request(name="a__run"))
        await eventually(lambda: browser.urls)
        assert (await call(process, "b__run"))["id"] != waiting["id"]
        browser.away.unlink()
        assert report(await process.receive())
    assert (len(browser.urls), guard.users_of("run")) == (1, ["ada"])


@pytest.mark.parametrize("consents", [True, False])
async def test_copies_that_start_together_open_one_browser(guard, browser, consents):
    guard.issuer.response = {} if consents else {"code": None, "error": "access_denied"}
    browser.away.touch()
    async with copies(3, guard) as processes:
        for process in processes * 2:
            process.send(CLIENT.call_request())
        await eventually(lambda: browser.urls and len({each["x-copy"] for each in guard.headers}) == 3)
        browser.away.unlink()
        replies = [await process.receive() for process in processes * 2]
        replies.append(await call(processes[0]))
    assert len(browser.urls) == len(guard.issuer.asked("registration")) == 1
    if consents:
        assert all(map(report, replies))
    else:
        assert {why(reply) for reply in replies} == {("sign_in_required", "not_run")}
        assert all("was denied" in reply["error"]["message"] for reply in replies)
        assert replies[0]["error"]["message"].endswith(
            f"With the same --header, run: mcp-bridge login --url {guard.url}"
        )


async def test_twenty_calls_in_three_processes_use_the_rotating_refresh_token_once(guard, browser):
    async with copies(3, guard) as processes:
        assert all(map(report, await gather(*map(call, processes))))
        guard.issuer.delay = 0.3
        for refreshes in 1, 2:
            guard.issuer.expire()
            for process in (callers := (processes * 7)[:20]):
                process.send(CLIENT.call_request())
            assert all([report(await process.receive()) for process in callers])
            assert len(guard.issuer.refreshes) == refreshes
    assert (len(browser.urls), guard.puppet.runs) == (1, 43)


async def test_a_sign_in_outlasts_the_request_that_caused_it(guard, browser):
    browser.away.touch()
    async with stdio("--url", guard.url) as process:
        process.send(first := CLIENT.call_request(name="cancelled"))
        await eventually(lambda: browser.urls)
        process.send(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": first["id"]}}
        )
        process.send(CLIENT.call_request())
        await eventually(lambda: process.events("call"))
        browser.away.unlink()
        assert report(await process.receive())
    assert (len(browser.urls), guard.users_of("cancelled")) == (1, [])


async def test_a_login_in_a_terminal_serves_a_launch_that_waits(guard, site, browser):
    browser.away.touch()
    async with stdio("--url", guard.url) as process:
        process.send(CLIENT.call_request())
        await eventually(lambda: browser.urls)
        (elsewhere := site.directory / "journal").touch()
        assert (await site.run("login", "--url", guard.url, BROWSER_JOURNAL=str(elsewhere))).returncode == 0
        assert report(await process.receive())


async def test_a_revoked_token_and_a_missing_scope_each_open_the_browser_again(guard, browser):
    guard.needs = {"write": "files:write"}
    async with stdio("--url", guard.url) as process:
        session = report(await call(process))["session"]
        guard.issuer.revoke()
        assert report(await call(process))["session"] == session
        assert report(await call(process, "write"))["session"] == session
    assert [parse_qs(urlsplit(url).query)["scope"] for url in browser.urls] == [["read"]] * 2 + [
        ["read files:write"]
    ]
    assert guard.puppet.runs == 3


@pytest.mark.parametrize("how", ["revoked", "forgotten"])
async def test_a_launch_whose_sign_in_has_ended_opens_the_browser(guard, site, browser, how):
    await site.run("login", "--url", guard.url)
    guard.issuer.revoke()
    if how == "forgotten":
        guard.issuer.clients.clear()
    assert report(await one_call(guard))
    assert len(browser.urls) == 2


async def test_a_server_that_wants_ever_more_scopes_gets_three_sign_ins(guard, browser):
    class EverMore(dict):
        def get(self, tool):
            return tool and f"scope-{len(guard.issuer.asked('authorization'))}"

    guard.needs = EverMore()
    assert why(await one_call(guard)) == ("upstream_auth", "not_run")
    assert len(browser.urls) == 3


async def test_a_server_that_refuses_a_new_token_gets_one_sign_in(guard, browser):
    guard.issuer.grant_of = lambda _: None
    async with stdio("--url", guard.url) as process:
        replies = [await call(process) for _ in range(3)]
    assert all("goes on refusing" in reply["error"]["message"] for reply in replies)
    assert len(browser.urls) == 1


async def test_a_forged_response_does_not_beat_the_real_one(guard, browser):
    browser.away.touch()
    async with stdio("--url", guard.url) as process:
        process.send(CLIENT.call_request())
        [url] = await eventually(lambda: browser.urls)
        [listener] = parse_qs(urlsplit(url).query)["redirect_uri"]
        assert (await fetch(listener)).status_code == 404
        forged = await fetch(f"{listener}?code=forged&state=<script>")
        assert (await fetch(url, follow_redirects=True)).text.startswith("mcp-bridge is signed in")
        assert "wrong state" in forged.text
        assert report(await process.receive())
    assert guard.issuer.asked("token", code="forged") == []


@pytest.mark.parametrize(
    ("response", "says"),
    [({"state": "other"}, "wrong state"), ({"iss": "https://other.example"}, "wrong iss")],
)
async def test_a_bad_response_is_explained_to_the_client_and_in_the_browser(guard, browser, response, says):
    guard.issuer.response = response
    reply = await one_call(guard)
    assert (why(reply), says in reply["error"]["message"]) == (("sign_in_required", "not_run"), True)
    assert says in (await eventually(lambda: browser.pages))[0]
    assert guard.issuer.asked("token") == []


async def test_with_an_authorization_header_a_401_opens_no_browser(guard, browser):
    assert why(await one_call(guard, "--header", "Authorization: Bearer mine")) == (
        "upstream_auth",
        "not_run",
    )
    assert (browser.urls, guard.issuer.requests) == ([], [])


async def test_a_server_that_wants_a_key_opens_no_browser(site, browser):
    puppet = site.puppet(over="http")
    intercept(puppet, lambda _: True, 401, '{"error": "send X-Key"}')
    async with stdio("--url", puppet.http.url) as process:
        reply = await call(process)
    assert (why(reply), browser.urls) == (("upstream_auth", "not_run"), [])
    assert 'Set its headers or oauth, or give --header. It said: "send X-Key"' in reply["error"]["message"]


async def test_a_crash_in_mid_write_loses_no_sign_in_and_leaves_no_lock(guard, site, browser, state_home):
    guard.issuer.token_response = {"refresh_token": "lasting"}
    assert (await site.run("login", "--url", guard.url)).returncode == 0
    [stored] = state_home.glob("mcp-bridge/sign-ins/*.json")
    before = stored.read_bytes()
    (site.directory / "sitecustomize.py").write_text(CRASH)
    crashed = await site.run("login", "--url", guard.url, PYTHONPATH=str(site.directory))
    assert (crashed.returncode, stored.read_bytes()) == (-9, before)
    assert report(await one_call(guard))
    assert len(browser.urls) == 2
    assert (await site.run("logout", "--url", guard.url)).returncode == 0
    assert [path.suffix for path in stored.parent.iterdir()] == [".lock"]


async def test_the_command_in_an_error_signs_in_for_those_very_flags(guard, site, browser):
    guard.issuer.response = {"code": None, "error": "access_denied"}
    flags = "--state-dir", site.directory / "my state", "--scope", "own"
    command = shlex.split((await one_call(guard, *flags))["error"]["message"].partition("Run: ")[2])
    guard.issuer.response = {}
    assert (await site.run(*command[1:])).stdout == f"Signed in at {guard.issuer.url}, with the scope own.\n"
    assert report(await one_call(guard, *flags))
    assert len(browser.urls) == 2


async def test_without_a_place_to_store_it_a_sign_in_lasts_for_the_launch(guard, site, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", os.devnull)
    assert report(await one_call(guard))
    done = await site.run("login", "--url", guard.url)
    assert (done.returncode, done.stdout, "could not be stored" in done.stderr) == (1, "", True)


async def test_a_tool_that_always_gives_401_opens_the_browser_once(guard, browser):
    async with stdio("--url", guard.url) as process:
        assert report(await call(process))
        intercept(guard.puppet, "tools/call", 401)
        assert "goes on refusing" in (await call(process))["error"]["message"]
    assert len(browser.urls) == 2


async def test_urls_that_differ_in_their_query_have_a_sign_in_each(guard, site, browser):
    await site.run("login", "--url", f"{guard.url}?key=first")
    guard.issuer.response = {"code": None, "error": "access_denied"}
    async with (
        stdio("--url", f"{guard.url}?key=first") as first,
        stdio("--url", f"{guard.url}?key=other") as other,
    ):
        assert report(await call(first))
        said = (await call(other))["error"]["message"]
    assert said.endswith(f"With the same query in the URL, run: mcp-bridge login --url {guard.url}")


async def test_an_exit_spends_no_refresh_token(guard):
    async with stdio("--url", guard.url) as process:
        assert report(await call(process))
        guard.issuer.expire()
    assert guard.issuer.refreshes == []
    assert report(await one_call(guard))
    assert list(guard.puppet.http.sessions) == ["session-1"]


async def test_a_refresh_that_could_not_be_stored_is_not_begun(guard, site):
    await site.run("login", "--url", guard.url)
    (site.directory / "sitecustomize.py").write_text("import os\nos.fsync = lambda _: os.close(-1)")
    guard.issuer.expire()
    assert (await site.run("check", "--url", guard.url, PYTHONPATH=str(site.directory))).returncode == 1
    assert guard.issuer.refreshes == []
    assert report(await one_call(guard))


async def test_a_url_that_no_request_can_reach_gives_an_error_and_no_traceback():
    async with stdio("--url", "https://my_h\u00f6st.localhost/mcp") as process:
        assert "not a valid URL" in (await call(process))["error"]["message"]
