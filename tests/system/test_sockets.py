"""Calls over real sockets and pipes, which the in-memory harness only imitates."""

import json
import ssl

import trustme

from tests.support.clients.modern import Client, accept, elicit
from tests.support.observe import fetch
from tests.support.puppet.intercept import intercept
from tests.support.waiting import background, eventually, gather

TOOLS = "notifications/tools/list_changed"


async def test_a_question_is_answered_in_every_pairing(rig, era, client_era, over):
    client = await rig(era=era, over=over).connect(client_era)
    done = await client.converse(elicit("Who?"), answers=[accept()])
    assert [question["params"]["message"] for question in client.asked] == ["Who?"]
    assert done.report["answers"] == [accept()]


async def test_a_modern_client_that_closes_its_connection_cancels_its_call(rig, era, over):
    it = rig(era=era, over=over)
    async with background(it.call(["gate", "never"])):
        await it.reached("never")
    if (era, over) == ("modern", "http"):
        await eventually(lambda: it.marks("disconnected"))
    else:
        [cancel] = await eventually(lambda: it.received("notifications/cancelled"))
        assert cancel["params"]["requestId"] == it.received("tools/call")[0]["id"]


async def test_five_mebibytes_pass_whole_both_ways(rig, over):
    it = rig(over=over)
    assert (await it.call(["big", 5 * 2**20, False])).result["content"][0]["text"] == "é" * (5 * 2**19)
    texts = [letter * 2**20 * 5 for letter in "ab"]
    echoes = await gather(*(it.send("vendor/echo", {"text": text}) for text in texts))
    assert [echo.result["echo"]["text"] for echo in echoes] == texts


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


async def test_missing_certificates_fail_the_start_of_only_a_server_that_needs_them(site, tmp_path):
    plain = site.add("plain", over="http")
    site.config["servers"]["secure"] = {"url": plain.http.url.replace("http:", "https:")}
    site.start(env={"SSL_CERT_FILE": str(tmp_path / "missing.pem")})
    assert (await site.client("secure").call()).why == ("start_failed", "not_run")
    assert (await fetch(site.url("secure").replace("/mcp", "/healthz"))).status_code == 503
    assert (await site.client("plain").call()).report


async def test_a_token_withdrawn_while_a_listen_request_arrives_opens_no_stream(site):
    site.add("a")
    site.start(auth={"tokens": {"ada": "t", "bob": "u"}})
    ada = site.client("a", "t")
    request = ada.request("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
    body = json.dumps(request).encode()

    async def slowly():
        yield body[:10]
        await site.client("a", "u").call()  # by now the bridge has admitted the request
        del site.config["auth"]["tokens"]["ada"]
        await site.reload()
        yield body[10:]

    async with ada.open(request, content=slowly()) as response:
        assert response.status_code == 401
