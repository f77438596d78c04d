"""The bridge as an OAuth resource and as an OAuth client, with a real authorization server."""

import base64
import json
import re
import time

import httpx2
import jwt
import mcp
import pytest
import trio
from mcp.client.oauth import BrowserAuth
from mcp.client.streamable_http import streamable_http_client

from tests.support.clients.modern import accept, elicit
from tests.support.observe import fetch
from tests.support.puppet.intercept import intercept, posts
from tests.support.waiting import background, eventually, gather

WELL_KNOWN = "/.well-known/oauth-protected-resource"


@pytest.fixture
def guarded(site, issuer):
    site.add("a", tools=[{"name": "run", "inputSchema": {"type": "object"}}])
    site.add("b")
    return site.start(auth={"jwt": {"issuer": issuer.url, "scopes": ["mcp"]}, "tokens": {"bob": "static"}})


async def status(site, token, server="a"):
    return (await site.client(server, token).call()).status


@pytest.mark.parametrize("mode", ["2026-07-28", "legacy"])
async def test_the_official_client_completes_its_oauth_flow(guarded, issuer, mode):
    async def browse(url):
        nursery.start_soon(lambda: fetch(url, follow_redirects=True))

    async with trio.open_nursery() as nursery:
        async with httpx2.AsyncClient(auth=BrowserAuth("test", open_url=browse), trust_env=False) as http:
            async with mcp.Client(
                streamable_http_client(guarded.url("a"), http_client=http), mode=mode
            ) as client:
                assert not (await client.call_tool("run")).is_error
    assert (issuer.consent["resource"], issuer.consent["scope"]) == (guarded.url("a"), "mcp")
    assert {event["caller"] for event in guarded.daemon.events("call")} == {"ada"}


async def test_a_jwt_that_is_not_right_in_every_way_gets_401(guarded, issuer):
    url = guarded.url("a")
    good = issuer.token(url)
    claims, (header, _, signature) = jwt.decode(good, options={"verify_signature": False}), good.split(".")
    altered = base64.urlsafe_b64encode(json.dumps(claims | {"sub": "root"}).encode()).rstrip(b"=").decode()
    assert await status(guarded, good) == 200
    for token in [
        issuer.token(url, exp=time.time() - 60),
        issuer.token(url, exp=None),
        issuer.token(url, nbf=time.time() + 60),
        issuer.token(url, iss="https://other.example"),
        issuer.token(url, sub=None),
        issuer.token(url, sub=""),
        issuer.token(guarded.url("b")),
        issuer.token(guarded.root),
        issuer.token("http://localhost:1/servers/a/mcp"),
        issuer.token(None),
        jwt.encode(claims, None, "none"),
        jwt.encode(claims, "k" * 32, "HS256", {"kid": "first"}),
        f"{header}.{altered}.{signature}",
        f"{header}.{altered}.",
        "not.a.jwt",
    ]:
        client = guarded.client("a", token)
        refused = await client.post(client.call_request(), {"host": "localhost:1"})
        assert refused.status == 401, token
        assert 'error="invalid_token"' in refused.headers["www-authenticate"]
    assert await status(guarded, good, "b") == 401
    assert guarded.puppets[0].runs == 1


async def test_challenges_lead_to_the_metadata_and_name_the_scopes(guarded, issuer):
    metadata = f"{guarded.root}{WELL_KNOWN}/servers/a/mcp"
    assert (await guarded.client("a").call()).headers[
        "www-authenticate"
    ] == f'Bearer resource_metadata="{metadata}", scope="mcp"'
    assert (await fetch(metadata)).json() == {
        "resource": guarded.url("a"),
        "authorization_servers": [issuer.url],
        "scopes_supported": ["mcp"],
        "bearer_methods_supported": ["header"],
    }
    narrow = await guarded.client("a", issuer.token(guarded.url("a"), scope="other")).call()
    assert narrow.status == 403
    assert 'error="insufficient_scope"' in narrow.headers["www-authenticate"]
    assert await status(guarded, issuer.token([guarded.url("a") + "/", "x"], scope=None, scp=["mcp"])) == 200


@pytest.mark.parametrize("advertised", [["api://APP/mcp", "offline_access"], []])
async def test_clients_are_told_the_advertised_scopes_and_tokens_need_the_others(site, issuer, advertised):
    site.add("a")
    site.start(auth={"jwt": {"issuer": issuer.url, "scopes": ["mcp"], "advertised_scopes": advertised}})
    assert (await site.get(f"{WELL_KNOWN}/mcp")).json().get("scopes_supported", []) == advertised
    for token, code in (None, 401), ("x", 401), (issuer.token(site.url("a"), scope="api://APP/mcp"), 403):
        refused = await site.client("a", token).call()
        told = re.findall(r' scope="(.*?)"', refused.headers["www-authenticate"])
        assert (refused.status, told) == (code, [" ".join(advertised)] if advertised else [])
    assert await status(site, issuer.token(site.url("a"), scope=None, scp="mcp")) == 200


async def test_scopes_and_roles_count_in_each_shape_that_issuers_give_them(site, issuer):
    site.add("a")
    site.start(auth={"jwt": {"issuer": issuer.url, "scopes": ["read", "write"]}})
    for claims, expected in [
        ({"scp": "write other read"}, 200),
        ({"scp": ["read", "write"]}, 200),
        ({"scope": ["read", "write"]}, 200),
        ({"roles": ["read", "write"]}, 200),
        ({"roles": [{"value": "read"}, {"value": "write", "primary": True}]}, 200),
        ({"scp": "read", "roles": "write"}, 200),
        ({"scope": "", "scp": "read write"}, 200),
        ({"scope": "read", "scp": "write"}, 200),
        ({"roles": ["read"]}, 403),
        ({"roles": ["cannot read or write"]}, 403),
        ({"roles": "read write"}, 403),
        ({"scp": {"read": 1}, "roles": [None, 1, ["read"], {"value": ["write"]}]}, 403),
        ({"groups": ["read", "write"]}, 403),
    ]:
        assert await status(site, issuer.token(site.url("a"), **{"scope": None} | claims)) == expected, claims


async def test_behind_a_proxy_the_audience_is_the_public_url(site, issuer):
    site.add("a")
    site.start(
        public_url="https://mcp.example/team",
        auth={"jwt": {"issuer": issuer.url, "jwks_url": issuer.jwks_url}},
    )
    assert (await site.get(f"{WELL_KNOWN}/mcp")).json()["resource"] == "https://mcp.example/team/mcp"
    assert await status(site, issuer.token("HTTPS://MCP.example/team/mcp")) == 200
    assert await status(site, issuer.token(site.url("a"))) == 401


async def test_a_new_key_is_fetched_once_for_all_and_holds_up_no_other_caller(guarded, issuer):
    old = issuer.token(guarded.url("a"))
    assert await status(guarded, old) == 200
    issuer.rotate("second")
    issuer.open.clear()
    async with background(
        gather(*(status(guarded, issuer.token(guarded.url("a"))) for _ in range(5)))
    ) as new:
        await eventually(lambda: issuer.paths.count("/keys") == 2)
        assert [await status(guarded, token) for token in (old, "static")] == [200, 200]
        issuer.open.set()
        assert await eventually(lambda: new) == [[200] * 5]
    assert issuer.paths.count("/keys") == 2
    assert await status(guarded, old) == 401


async def test_without_the_keys_a_token_is_not_called_invalid(guarded, issuer):
    issuer.broken = (500,)
    assert await status(guarded, token := issuer.token(guarded.url("a"))) == 503
    issuer.broken = None
    assert await status(guarded, token) == 200


async def test_a_stream_ends_with_its_token_and_a_parked_call_outlives_it(guarded, issuer):
    lasting = guarded.client("a", issuer.token(guarded.url("a")))
    await lasting.call()
    brief = guarded.client("a", issuer.token(guarded.url("a"), exp=time.time() - 1))
    async with brief.listen(toolsListChanged=True) as receive:
        asked = await brief.call(elicit())
        assert "acknowledged" in (await receive())["method"]
        assert await receive() is None
    assert (await lasting.answer(asked, accept())).report


def with_grant(site, issuer, **keys):
    oauth = {
        "token_url": f"{issuer.url}/token",
        "client_id": "bridge",
        "client_secret": "hush:hush!",
        "scopes": ["a", "b"],
    }
    return site.add("a", {"oauth": oauth | keys}, over="http"), site.start().client("a")


async def test_the_bridge_gets_a_token_of_its_own_and_replaces_one_that_is_refused(site, issuer):
    puppet, client = with_grant(site, issuer)
    await gather(*(client.call() for _ in range(5)))
    basic = "Basic " + base64.b64encode(b"bridge:hush%3Ahush%21").decode()
    assert issuer.grants == [
        {
            "grant_type": "client_credentials",
            "scope": "a b",
            "resource": puppet.http.url,
            "authorization": basic,
        }
    ]
    intercept(puppet, lambda request: request.headers["authorization"] == "Bearer granted-1", 401)
    assert (await client.call()).report
    assert (len(issuer.grants), puppet.runs) == (2, 6)


async def test_its_token_is_renewed_before_it_expires(site, issuer):
    issuer.lifetime = 0.4
    puppet, client = with_grant(site, issuer, auth_method="client_secret_post")
    await client.call(["sleep", 0.3])
    await client.call()
    first, second = (request.headers["authorization"] for request in posts(puppet, "tools/call"))
    assert first != second
    assert issuer.grants[0]["client_secret"] == "hush:hush!"


async def test_a_refused_grant_is_explained_without_the_secret(site, issuer):
    issuer.broken = (401, json.dumps({"error": "invalid_client", "error_description": "hush:hush!"}))
    refused = await with_grant(site, issuer)[1].call()
    assert refused.why == ("upstream_auth", "not_run")
    assert "invalid_client" in refused.error["message"]
    assert "hush" not in refused.text + site.daemon.log


async def test_a_reload_checks_no_open_streams_jwt_again(guarded, issuer):
    old = guarded.client("a", issuer.token(guarded.url("a")))
    async with old.listen(toolsListChanged=True) as receive:
        await receive()
        issuer.rotate("second")
        new = guarded.client("a", issuer.token(guarded.url("a")))
        await new.call()
        await guarded.reload()
        await new.call(["announce", "notifications/tools/list_changed"])
        assert "list_changed" in (await receive())["method"]
        guarded.config["servers"]["a"]["allow"] = ["bob"]
        await guarded.reload()
        assert await receive() is None
    assert issuer.paths.count("/keys") == 2
