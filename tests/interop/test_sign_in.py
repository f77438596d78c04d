"""Signing in to the Python SDK's `simple-auth` example, unmodified, in a real browser."""

import json
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
import trio
from playwright.sync_api import sync_playwright

from tests.interop.peers.clients import User, play_python, text, tool
from tests.interop.peers.listening import listening
from tests.support.real import cache
from tests.support.real.daemon import wait_for
from tests.support.real.programs import free_port, program
from tests.support.real.stdio import launch_command
from tests.support.waiting import gather

RECORDED = Path(__file__).parent / "peers/python/recorded_example.py"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PASSWORD = "not the one that the form suggests"
ERAS = ("legacy", "modern")
CALLERS = {"ada": "ada-token", "bob": "bob-token"}


class Example:
    """One of the example's servers, which all listen on `localhost`."""

    def __init__(self, stack, python, directory, module, *args):
        port, self._journal = free_port(), directory / f"{module}.journal"
        self.root, self.url = f"http://localhost:{port}", f"http://localhost:{port}/mcp"
        self._journal.touch()
        command = [python, RECORDED, self._journal, f"mcp_simple_auth.{module}", "--port", str(port), *args]
        stack.enter_context(
            listening(directory / f"{module}.log", "env", f"MCP_DEMO_PASSWORD={PASSWORD}", *command)
        )

    def requests(self, path):
        entries = map(json.loads, self._journal.read_text().split("\n")[:-1])
        return [each for each in entries if each["path"] == path]

    def issued(self):
        return [f"Bearer {each['issued']}" for each in self.requests("/token")]

    def calls(self):
        """Who each call of a tool says that it is from, and the `Authorization` that it came with."""
        bodies = [(json.loads(each["body"] or "{}"), each["authorization"]) for each in self.requests("/mcp")]
        return [
            (body["params"]["arguments"]["caller"], authorization)
            for body, authorization in bodies
            if body.get("method") == "tools/call"
        ]


class Browser:
    """`command` is a `$BROWSER` that hands its URL to the test, where Chromium opens it."""

    def __init__(self, directory):
        self._chromium, self._urls = program("chromium", "google-chrome"), directory / "opened"
        self._urls.touch()
        self.command = shlex.join(["sh", "-c", 'echo "$1" >> "$0"', str(self._urls), "%s"])

    def opened(self):
        return self._urls.read_text().split("\n")[:-1]

    async def signing_in(self, action):
        """Await `action`, and meanwhile sign in on the page that it opens."""
        result, _ = await gather(action, trio.to_thread.run_sync(self._sign_in, len(self.opened())))
        return result

    def _sign_in(self, earlier):
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=self._chromium, args=QUIET)
            page = browser.new_page()
            page.goto(wait_for(lambda: self.opened()[earlier:], "the bridge to open the browser")[0])
            page.fill("[name=username]", "demo_user")
            page.fill("[name=password]", PASSWORD)
            page.get_by_role("button", name="Sign In").click()
            page.wait_for_url("http://127.0.0.1:*/callback?*")
            assert page.inner_text("body").strip() == "mcp-bridge is signed in. You can close this page."
            browser.close()


@pytest.fixture(scope="module")
def python():
    return cache.python_with_example("servers/simple-auth", "2.4.1")


@pytest.fixture
def example(python, tmp_path):
    """`example(module, *args)` starts a server."""
    with ExitStack() as stack:
        yield lambda *args: Example(stack, python, tmp_path, *args)


@pytest.fixture
def servers(example):
    """An issuer, and a server that takes only those of its tokens that name it."""
    issuer = example("auth_server")
    return issuer, example("server", "--auth-server", issuer.root, "--oauth-strict")


@pytest.fixture
def browser(tmp_path):
    return Browser(tmp_path)


async def check_two_launches(issuer, server, browser, first_era, second_era):
    async def launch(era):
        command = ["env", f"BROWSER={browser.command}", *launch_command("--url", server.url)]
        user = User([("tools/list", {}), tool("get_time", caller=era)], era=era)
        [report] = await trio.to_thread.run_sync(play_python, command, user)
        listing, time = report["results"]
        assert "current_time" in text(time)
        assert [each["name"] for each in listing["tools"]] == ["get_time"]

    await browser.signing_in(launch(first_era))
    await launch(second_era)

    [token] = issuer.issued()
    assert server.calls() == [(first_era, token), (second_era, token)]
    assert len(browser.opened()) == len(issuer.requests("/register")) == 1


async def test_stdio_signs_in_at_a_servers_issuer_and_the_next_launch_is_silent(servers, browser):
    await check_two_launches(*servers, browser, "legacy", "modern")


async def test_stdio_signs_in_at_a_server_that_is_its_own_issuer(example, browser):
    server = example("legacy_as_server")
    await check_two_launches(server, server, browser, "modern", "legacy")


async def test_no_caller_of_the_daemon_acts_with_anothers_sign_in(servers, browser, site, era):
    async def call(caller, client):
        return await client.send("tools/call", {"name": "get_time", "arguments": {"caller": caller}})

    async def connect(caller):
        return [(caller, await site.connect(each, "time", CALLERS[caller])) for each in ERAS]

    async def call_at_once(clients):
        for reply in await gather(*(call(*each) for each in clients)):
            assert "current_time" in text(reply.result)

    async def refusal(caller, client):
        """The command that the caller is told to run."""
        reply = await call(caller, client)
        assert reply.why[0] == "sign_in_required"
        name, *args = shlex.split(reply.error["message"].rpartition("run: ")[2])
        assert name == "mcp-bridge"
        return args

    async def run(caller, *args):
        done = await site.run(*args, MCP_BRIDGE_TOKEN=CALLERS[caller], BROWSER=browser.command)
        assert done.returncode == 0, done.stderr
        return done.stdout

    async def sign_in(caller):
        command = await refusal(caller, site.client("time", CALLERS[caller]))
        assert issuer.root in await browser.signing_in(run(caller, *command))
        return issuer.issued()[-1]

    issuer, server = servers
    site.config["servers"]["time"] = {"url": server.url, "sign_in": "caller", "era": era}
    site.start(auth={"tokens": CALLERS})

    tokens = {"ada": await sign_in("ada")}
    adas = await connect("ada")
    await call_at_once(adas)
    tokens["bob"] = await sign_in("bob")  # he is refused first, while her sessions are open
    bobs = await connect("bob")
    await call_at_once([each for pair in zip(adas, bobs, strict=True) for each in pair] * 4)

    assert "Signed out" in await run("ada", "logout", "--bridge", site.url("time"))
    for each in adas:
        await refusal(*each)
    await call_at_once(bobs)

    assert tokens["ada"] != tokens["bob"]
    assert sorted(server.calls()) == [("ada", tokens["ada"])] * 10 + [("bob", tokens["bob"])] * 10
    requests = server.requests("/mcp")
    assert {each["authorization"] for each in requests} == {None, *tokens.values()}
    uses = {(each["session"], each["authorization"]) for each in requests if each["authorization"]}
    sessions = [session for session, _ in uses if session]
    assert len(sessions) == len(set(sessions))
    assert bool(sessions) == (era == "legacy")
    assert not any(token.split()[1] in site.daemon.log for token in tokens.values())
