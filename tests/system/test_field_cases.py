"""What real clients and servers do to a proxy, where no other file's subject covers it."""

import json
import ssl
from pathlib import Path

import psutil
import pytest
import trustme

from bridge.config.load import load
from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import Client, accept, elicit
from tests.support.puppet.intercept import intercept, posts
from tests.support.puppet.sockets import HttpPuppet
from tests.support.real.stdio import report, stdio
from tests.support.rig import Puppet
from tests.support.waiting import background, eventually

TOOLS = "notifications/tools/list_changed"
URL = "http://127.0.0.1:1/mcp"


async def test_sessions_that_are_never_deleted_are_capped_and_expire(rig):
    it = rig("--max-sessions", 2, "--idle-timeout", 1, over="http")
    for _ in range(5):
        assert (await (await it.legacy_client()).call()).report
        assert len(it.http.sessions) <= 2
    await eventually(lambda: not it.http.sessions)


async def test_a_line_far_over_the_limit_is_never_held_in_memory(rig):
    it = rig("--max-message-bytes", 100_000)
    await it.call()
    process, sizes = psutil.Process(it.daemon.process.pid), []
    before = process.memory_info().rss
    async with background(it.call(["big", 60_000_000, True])) as done:
        await eventually(lambda: sizes.append(process.memory_info().rss) or done)
    assert done[0].why == ("too_large", "unknown")
    assert max(sizes) - before < 15_000_000


async def test_a_url_whose_era_is_given_as_legacy_is_never_probed(rig):
    it = rig("--era", "legacy", over="http")
    assert (await it.send("server/discover")).result
    assert (await it.call()).report
    assert posts(it, "server/discover") == []


@pytest.mark.parametrize(
    "words", [("1.9.0", "--era legacy"), ("TypeScript SDK", "60 s")], ids=["probe", "question"]
)
def test_the_manual_names_what_the_bridge_cannot_cure(words):
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    paragraphs = [paragraph for page in pages for paragraph in page.read_text("utf-8").split("\n\n")]
    assert any(all(word in paragraph for word in words) for paragraph in paragraphs)


async def test_no_connection_and_then_a_403_settle_no_era(rig):
    it = rig(over="http", era="modern")
    it.http.close()
    assert (await it.call()).why == ("unreachable", "not_run")
    it.http = HttpPuppet(it.home, {}, it.http.server_port)
    intercept(it, "server/discover", 403)
    assert (await it.call()).why == ("upstream_auth", "not_run")
    assert it.daemon.events("found the server's era") == []
    intercept(it, "nothing")
    assert (await it.call()).report["session"] == "modern"
    assert posts(it, "initialize") == []


async def test_a_legacy_client_gets_its_ids_back_in_a_form_that_it_accepts(rig):
    it = rig()
    client = await it.legacy_client()
    for id, accepted, expected in [
        (0, None, "application/json"),
        ("1", "*/*", "application/json"),
        ("a-1", "text/event-stream", "text/event-stream"),
    ]:
        headers = {"accept": accepted, "content-type": "application/json; charset=utf-8"}
        done = await client.post(client.call_request() | {"id": id}, headers)
        assert (done.body["id"], done.headers["content-type"], done.report["answers"]) == (id, expected, [])
    assert all(run["id"] in range(1, 10) for run in it.received("tools/call"))


async def test_discover_and_then_initialize_both_work_on_one_connection(tmp_path):
    client = LegacyClient("")
    async with stdio("--", *Puppet(tmp_path / "puppet", {}).command) as bridge:
        bridge.send(Client("").request("server/discover"))
        assert (await bridge.receive())["result"]["supportedVersions"] == ["2026-07-28"]
        bridge.send(client.greeting())
        assert (await bridge.receive())["result"]["protocolVersion"] == "2025-11-25"
        bridge.send(client.call_request())
        assert report(await bridge.receive())["answers"] == []


async def test_a_queued_call_that_a_legacy_client_cancels_never_reaches_the_server(rig):
    it = rig("--sessions", "single")
    client, asked = await it.legacy_client(), await it.call(elicit())
    request = client.call_request(name="abandoned")
    async with background(client.post(request)) as ended:
        while not ended:  # a cancel may overtake its call
            await client.tell("notifications/cancelled", requestId=request["id"])
    await it.answer(asked, accept())
    await client.call(name="next")
    assert [run["params"]["name"] for run in it.received("tools/call")] == ["run", "next"]
    assert it.received("notifications/cancelled") == []


async def test_a_get_stream_that_is_never_read_loses_notifications_at_a_bound_and_holds_up_no_call(rig):
    client = await rig().legacy_client()
    async with client.stream() as receive:
        assert (await client.call(["repeat", 800, ["announce", TOOLS, {"pad": "x" * 50_000}]])).report
        await client.delete()
        count = 0
        while await receive():
            count += 1
    assert 0 < count < 800


async def test_a_stream_is_not_resumed_before_its_retry_has_passed(rig):
    it = rig("--call-timeout", 1.5, over="http", event="id: 1\nretry: 600000\ndata: {}\n\n")
    failed = await it.call(["progress", 1], ["hang_up"], ["hang"])
    assert (failed.why, it.runs) == (("timeout", "unknown"), 1)
    assert not any("last-event-id" in request.headers for request in it.http.requests)


async def test_a_redirect_from_https_to_http_is_an_error_that_names_it(site):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(site.directory / "ca.pem")
    it = site.puppet(over="http")
    site.config["servers"]["a"] = {"url": it.http.url.replace("http", "https"), "ca_file": "ca.pem"}
    it.http.get_request = lambda: (context.wrap_socket(it.http.socket.accept()[0], server_side=True), None)
    intercept(it, "POST", 307, location=it.http.url)
    refused = await site.start().client("a").call()
    assert f"redirects to {it.http.url}" in refused.error["message"]


# The bridge's clock runs ten minutes ahead once a file exists.
_CLOCK = """
import os, time
def ahead(clock):
    return lambda: clock() + 601 * os.path.exists(os.environ["LATER"])
time.perf_counter, time.monotonic = ahead(time.perf_counter), ahead(time.monotonic)
"""


async def test_a_stream_that_is_silent_for_ten_minutes_stays_open(rig, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(_CLOCK)
    it = rig(over="http", env={"PYTHONPATH": str(tmp_path), "LATER": str(tmp_path / "later")})
    async with it.client.listen(toolsListChanged=True) as receive:
        await receive()
        async with background(Client(it.daemon.url, {"sampling": {}}).call(["gate", "never"])) as witness:
            await it.reached("never")
            (tmp_path / "later").touch()
            await it.get("/healthz")  # wakes it
            await eventually(lambda: witness)
        assert witness[0].why == ("timeout", "unknown")
        await it.call(["announce", TOOLS, {"n": 1}])
        assert (await receive())["params"]["n"] == 1
    streams = [request.headers["mcp-session-id"] for request in it.http.requests if request.command == "GET"]
    assert streams.count("session-1") == 1


def saved(path, entry, **others):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"mcpServers": {"a": entry}, **others}))
    return path


@pytest.mark.parametrize(
    ("name", "entry", "variable"),
    [
        (".cursor/mcp.json", {"url": URL}, "${env:KEY}"),
        (".roo/mcp.json", {"type": "streamable-http", "url": URL}, "${env:KEY}"),
        (".gemini/settings.json", {"httpUrl": URL}, "${KEY}"),
    ],
)
def test_each_clients_way_to_name_a_url_and_a_variable_is_read(tmp_path, monkeypatch, name, entry, variable):
    monkeypatch.setenv("KEY", "filled")
    settings = load(saved(tmp_path / name, entry | {"headers": {"Key": variable}}), {})
    [server] = settings.servers
    assert (server.url, server.headers, server.transport) == (URL, {"Key": "filled"}, "auto")
    assert settings.notes == ()


async def test_a_url_in_geminis_file_reaches_an_sse_server(site, serve):
    path = saved(site.directory / ".gemini/settings.json", site.puppet(over="http", sse=True).table)
    assert (await Client(serve("--config", path).url).call()).report["session"] == "session-1"


async def test_a_server_runs_in_the_cwd_that_a_clients_file_gives_it(site, serve):
    (work := site.directory / "work").mkdir()
    path = saved(site.directory / ".cursor/mcp.json", site.puppet().table | {"cwd": "work"})
    done = await Client(serve("--config", path).url).call()
    assert work.samefile(psutil.Process(int(done.report["session"])).cwd())


@pytest.mark.parametrize("restriction", [{"sandboxEnabled": True}, {"includeTools": []}], ids=str)
def test_a_restriction_in_a_clients_file_is_never_dropped_silently(tmp_path, restriction):
    path = saved(tmp_path / "mcp.json", {"command": "a"} | restriction, sandbox={"network": {}})
    whole, own = load(path, {}).notes
    assert whole.startswith("sandbox: not carried over. It confines")
    assert own.startswith(f"mcpServers.a.{next(iter(restriction))}: not carried over. It ")
