"""Requests that come on connections which were open at the handover."""

import ssl

import httpx2
import pytest
import trio
import trustme

from tests.support.waiting import background, eventually


@pytest.fixture
async def http():
    """A client that keeps its connections for long, as a proxy does."""
    limits = httpx2.Limits(keepalive_expiry=60)
    async with httpx2.AsyncClient(
        trust_env=False, timeout=60, limits=limits, follow_redirects=True
    ) as client:
        yield client


async def post(http, client, request, headers=None):
    return await http.post(client.url, json=request, headers=client.headers(request, headers or {}))


async def held(site, operator, http, token=None, **keys):
    """Start a bridge whose first process will stay after an upgrade, and connect to that process."""
    site.add("a", {"sessions": "single"})
    await (client := operator.start(site, **keys).client("a", token)).call()
    assert (await http.get(f"{site.root}/healthz")).is_success
    return client


async def test_only_the_main_process_decides_who_may_call(site, operator):
    site.add("a", {"sessions": "single"})
    operator.start(site, auth={"tokens": {"ada": "old", "bob": "bob"}})
    session = (await site.client("a", "old").call()).report["session"]
    async with httpx2.AsyncClient(trust_env=False) as http:
        assert (await http.get(f"{site.root}/healthz")).is_success  # a connection to the old process
        site.config["auth"]["tokens"]["ada"] = "new"
        site.write()
        await operator.upgrade()
        request = (old := site.client("a", "old")).call_request()
        assert (await http.post(old.url, json=request, headers=old.headers(request))).status_code == 401
    assert (await site.client("a", "new").call()).report["session"] == session
    async with site.client("a", "bob").listen(toolsListChanged=True) as receive:
        await receive()
        del site.config["auth"]["tokens"]["bob"]
        await operator.reload(site)
        assert await receive() is None


async def test_a_connection_under_tls_is_served_once_more_and_then_moves(site, operator):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(site.directory / "tls.pem")
    authority.configure_trust(context := ssl.create_default_context())
    site.add("a")
    client = operator.start(site, tls_cert="tls.pem", tls_key="tls.pem").client("a")
    async with httpx2.AsyncClient(
        trust_env=False, verify=context, limits=httpx2.Limits(keepalive_expiry=60)
    ) as http:

        async def call():
            request = client.call_request()
            response = await http.post(client.url, json=request, headers=client.headers(request))
            assert "result" in response.json()
            return response.headers.get("connection")

        assert await call() is None
        await operator.upgrade()
        assert [await call(), await call()] == ["close", None]
        assert await site.exited() == 0


@pytest.mark.parametrize("server", ["a", "added"])
async def test_what_only_the_new_file_allows_is_served(site, operator, http, server):
    await held(site, operator, http, "old", auth={"tokens": {"ada": "old"}})
    site.config["auth"]["tokens"]["ada"] = "new"
    site.add("added")
    site.write()
    await operator.upgrade()
    client = site.client(server, "new")
    response = await post(http, client, client.call_request())
    assert [each.status_code for each in response.history] == [307]
    assert response.url == client.url and "result" in response.json()


@pytest.mark.parametrize(("allowed", "status"), [(["https://app.example"], 200), ([], 403)])
async def test_the_new_file_decides_which_origins_may_call(site, operator, http, allowed, status):
    client = await held(site, operator, http, allowed_origins=["https://app.example"])
    site.config["allowed_origins"] = allowed
    site.write()
    await operator.upgrade()
    response = await post(http, client, client.call_request(), {"origin": "https://app.example"})
    assert (response.status_code, response.headers["connection"]) == (status, "close")
    assert response.headers.get_list("access-control-allow-origin") == ["https://app.example"]


async def test_a_new_http_sse_session_does_not_depend_on_the_predecessor(site, operator, http):
    site.add("b")
    client = await held(site, operator, http)
    await operator.upgrade()
    async with http.stream("GET", f"{site.root}/servers/b/sse?x=1") as response:
        assert (response.status_code, response.url.query) == (200, b"x=1")
        await client.call(["exit"])
        assert await site.exited() == 0


async def test_a_call_that_follows_the_last_held_one_on_its_connection_is_answered(site, operator, http):
    """A stream that began before the upgrade could not tell its client to close the connection."""
    puppet = site.add("a", era="modern")
    client = operator.start(site).client("a")
    streamed = client.call_request(["progress", 1], ["gate", "end"], meta={"progressToken": 1})
    async with background(post(http, client, streamed)) as responses:
        await puppet.reached("end")
        await operator.upgrade()
        await trio.sleep(6)  # for which a predecessor keeps any connection
        puppet.open("end")
        await eventually(lambda: responses)
    await trio.sleep(0.2)
    assert "result" in (await post(http, client, client.call_request(["sleep", 3]))).json()
    assert await site.exited() == 0
