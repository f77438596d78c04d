"""Static tokens, a proxy's header, `forward_auth`, `allow` and CORS; and that callers share nothing."""

import pytest

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import Client, accept, elicit
from tests.support.observe import fetch
from tests.support.puppet.intercept import intercept, posts
from tests.support.site import bearer

TOKENS = {"tokens": {"ada": "ada-token", "bob": "bob-token"}}
WELL_KNOWN = "/.well-known/oauth-protected-resource"
TOOLS = "notifications/tools/list_changed"


async def test_only_a_known_token_of_an_allowed_caller_reaches_a_server(site, era):
    puppet = site.add("a", {"allow": ["ada"]}, over="http", era=era)
    site.start(auth=TOKENS)
    for token, status, challenge in [
        (None, 401, 'Bearer realm="mcp-bridge"'),
        ("wrong", 401, 'Bearer error="invalid_token"'),
        ("bob-token", 403, ""),
    ]:
        refused = await site.client("a", token).call()
        assert refused.status == status
        assert refused.headers.get("www-authenticate", "").startswith(challenge)
    assert (await site.get("/servers/a/sse")).status_code == 401
    assert puppet.http.requests == []
    assert (await site.client("a", "ada-token").call()).report
    assert not any("authorization" in request.headers for request in puppet.http.requests)
    assert (await site.metrics())['http_refusals_total{status="401"}'] == 3


async def test_one_caller_can_use_nothing_of_anothers(site, era):
    puppet = site.add("a", era=era)
    site.start(auth=TOKENS)
    ada, bob = site.client("a", "ada-token"), site.client("a", "bob-token")

    asked = await ada.call(elicit())
    assert (await bob.answer(asked, accept("Bob"))).why[0] == "invalid_state"
    done = await ada.answer(asked, accept("Ada"))
    assert done.report["answers"] == [accept("Ada")]
    assert done.report["session"] != (await bob.call()).report["session"]

    old, thief = (
        await site.legacy_client("a", "ada-token"),
        LegacyClient(site.url("a"), headers=bearer("bob-token")),
    )
    thief.session = old.session
    assert [(await thief.call()).status, (await thief.delete()).status] == [404, 404]
    assert (await old.call()).report

    async with bob.listen(toolsListChanged=True) as bob_hears, ada.listen(toolsListChanged=True) as ada_hears:
        await bob_hears(), await ada_hears()
        await ada.call(["announce", TOOLS, {"of": "ada"}])
        assert (await ada_hears())["params"]["of"] == "ada"
        await bob.call(["announce", TOOLS, {"of": "bob"}])
        assert (await bob_hears())["params"]["of"] == "bob"
    assert not any("Bob" in entry.get("line", "") for entry in puppet.journal)


async def test_callers_share_sessions_only_when_told_to_and_never_a_parked_call(site, era):
    site.add("a", {"isolate_callers": False}, era=era)
    site.start(auth=TOKENS | {"anonymous": True})
    ada, nobody = site.client("a", "ada-token"), site.client("a")
    assert (await ada.call()).report["session"] == (await nobody.call()).report["session"]
    assert (await nobody.answer(await ada.call(elicit()), accept())).why[0] == "invalid_state"
    assert (await site.client("a", "wrong").call()).status == 401


@pytest.mark.parametrize(("proxies", "status"), [(["127.0.0.0/8"], 200), (["192.0.2.1", "unix"], 401)])
async def test_a_header_names_the_caller_only_from_a_trusted_proxy(site, proxies, status, era):
    site.add("a", {"allow": ["ada"]}, era=era)
    site.start(auth={"header": {"name": "X-User", "trusted_proxies": proxies}})
    assert (await Client(site.url("a"), headers={"x-user": "ada"}).call()).status == status
    assert (await site.client("a").call()).status == 401


async def test_a_reload_that_takes_a_token_from_a_caller_ends_its_streams(site, era):
    site.add("a", era=era)
    site.start(auth=TOKENS)
    ada, bob = site.client("a", "ada-token"), site.client("a", "bob-token")
    async with ada.listen(toolsListChanged=True) as ada_hears, bob.listen(toolsListChanged=True) as bob_hears:
        await ada_hears(), await bob_hears()
        site.config["auth"] = {"tokens": {"ada": "ada-token", "cyd": "bob-token"}}
        await site.reload()
        assert await bob_hears() is None
        await ada.call(["announce", TOOLS])
        assert (await ada_hears())["method"] == TOOLS


async def test_an_allowed_origin_gets_cors_and_no_other_gets_in(site, era):
    site.add("a", era=era)
    site.start(auth=TOKENS, allowed_origins=["https://app.example"], public_url="https://mcp.example")
    asking = {"origin": "https://app.example", "access-control-request-headers": "authorization, mcp-param-x"}
    preflight = await fetch(site.url("a"), "OPTIONS", headers=asking)
    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
        204,
        "authorization, mcp-param-x",
    )
    for token, status in (None, 401), ("ada-token", 200):
        client = site.client("a", token)
        reply = await client.post(
            client.call_request(), {"origin": "https://app.example", "host": "mcp.example"}
        )
        assert (reply.status, reply.headers["access-control-allow-origin"]) == (status, "https://app.example")
        assert "Mcp-Session-Id" in reply.headers["access-control-expose-headers"]
    refused = await fetch(site.url("a"), "OPTIONS", headers=asking | {"origin": "https://other.example"})
    assert (refused.status_code, refused.headers.get("access-control-allow-origin")) == (403, None)


async def test_the_admin_listener_checks_host_and_admin_allow(site):
    site.add("a")
    site.start(auth=TOKENS, admin_allow=["ada"])
    for options, status in [
        ({}, 401),
        ({"headers": bearer("bob-token")}, 403),
        ({"headers": bearer("ada-token")}, 200),
        ({"auth": ("anyone", "ada-token")}, 200),
        ({"headers": bearer("ada-token") | {"host": "rebound.example"}}, 403),
    ]:
        assert (await fetch(f"{site.admin}/metrics", **options)).status_code == status
    assert (await site.get("/metrics", headers=bearer("ada-token"))).status_code == 404


async def test_with_forward_auth_the_server_decides_and_callers_share_nothing(site, era):
    puppet = site.add("a", {"forward_auth": True}, over="http", era=era)
    good, challenge = {"Bearer ada", "Bearer bob"}, 'Bearer resource_metadata="https://mcp.example/m"'
    intercept(
        puppet,
        lambda request: request.headers["authorization"] not in good,
        401,
        '{"own": 1}',
        www_authenticate=challenge,
    )
    site.start()
    stranger = LegacyClient(site.url("a"), headers=bearer("wrong"))
    for _ in range(3):
        for refused in await site.client("a").call(), await stranger.post(stranger.greeting()):
            assert (refused.status, refused.headers["www-authenticate"], refused.body) == (
                401,
                challenge,
                {"own": 1},
            )
    assert (await site.get("/servers/a/healthz")).status_code == 200

    ada, bob, old = site.client("a", "ada"), site.client("a", "bob"), await site.legacy_client("a", "ada")
    assert (await bob.answer(await ada.call(elicit()), accept())).why[0] == "invalid_state"
    assert (await bob.call()).report
    assert [request.headers["authorization"] for request in posts(puppet, "tools/call")] == [
        "Bearer ada",
        "Bearer bob",
    ]
    good.remove("Bearer ada")
    assert [(await ada.call()).status, (await old.call()).status, (await bob.call()).status] == [
        401,
        401,
        200,
    ]
    assert "Bearer" not in site.daemon.log

    intercept(puppet, lambda request: request.path == f"{WELL_KNOWN}/mcp", 200, '{"resource": "theirs"}')
    assert (await site.get(f"{WELL_KNOWN}/mcp")).json() == {"resource": "theirs"}


async def test_host_and_origin_must_be_loopback_or_allowed(rig, era, client_era):
    it = rig("--allowed-host", "mcp.example.com", "--allowed-origin", "https://app.example.com", era=era)
    client = await it.connect(client_era)
    for header, value, status in [
        ("host", "localhost:1", 200),
        ("host", "[::1]:80", 200),
        ("host", "MCP.example.com:443", 200),
        ("host", "evil.example.com", 403),
        ("host", "localhost.example.com", 403),
        ("host", "evil.example.com@localhost", 403),
        ("origin", "http://localhost:3000", 200),
        ("origin", "https://app.example.com", 200),
        ("origin", "http://app.example.com", 403),
        ("origin", "null", 403),
        ("origin", "http://[", 403),
    ]:
        reply = await client.post(client.request("tools/list"), {header: value})
        assert reply.status == status, value
        assert status == 200 or f"allowed_{header}s" in reply.error["message"]
