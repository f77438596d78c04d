"""What a sign-in refuses of servers, issuers and responses. Every name and address here is in memory."""

import json

import pytest

from tests.support.sign_in.issuer import Guard, StrictIssuer
from tests.support.sign_in.steps import REDIRECT, TOKENS, begin, sign_in, step, token
from tests.support.waiting import advance

NAMES = {
    "mcp.example": "100.128.0.1",
    "id.example": "100.128.0.2",
    "mcp.corp.example": "10.0.0.1",
    "id.corp.example": "10.0.0.2",
    "loop.example": "127.0.0.1",
}


@pytest.fixture
def hosted(site, machine):
    """`hosted(server_host, issuer_origin)` starts a bridge for a server that is not on loopback."""

    def start(server_host, issuer_origin, keys=()):
        machine.network.names = NAMES
        http, puppet = site.puppet(over="http").http, site.add("a", over="http")
        issuer = StrictIssuer(http, f"{issuer_origin}:{http.server_port}")
        guard = Guard(puppet.http, issuer, f"https://{server_host}:{puppet.http.server_port}")
        client = {"sign_in_client": {"issuer": issuer.url}} if keys else {}
        site.config["servers"]["a"] = {"url": guard.url, "sign_in": "caller"} | client
        site.start({"no_proxy": "*"}, auth=TOKENS)
        return guard

    return start


async def refusal(site):
    said = await step(site, "ada", "begin", redirect_uri=REDIRECT)
    assert isinstance(said, str), said
    return said


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"state": "other"}, "wrong state"),
        ({"state": None}, "wrong state"),
        ({"state": "é"}, "wrong state"),
        ({"iss": "https://other.example"}, "wrong iss"),
        ({"iss": ""}, "wrong iss"),
        ({"iss": None}, "no iss"),
        (
            {"iss": "https://other.example", "error": "access_denied", "error_description": "lure"},
            "wrong iss",
        ),
        ({"code": None, "error": "access_denied"}, "The sign-in was denied"),
        ({"error": "invalid_scope", "error_description": "No\n\x1b[2Jsuch"}, '"invalid_scope: No [2Jsuch"'),
        ({"code": None}, "no single code"),
    ],
)
async def test_a_bad_response_never_reaches_the_token_endpoint(protect, site, changes, says):
    issuer = protect().issuer
    issuer.response = changes
    said = await step(site, "ada", "finish", response=await begin(site, "ada"))
    assert says in said
    assert ("lure" in said, issuer.leaks_in(said), issuer.asked("token")) == (False, [], [])
    assert (await site.client("a", token("ada")).call()).why[0] == "sign_in_required"


async def test_a_failed_sign_in_leaves_the_earlier_one(protect, site):
    issuer = protect().issuer
    await sign_in(site, "ada")
    issuer.response = {"code": "made-up"}
    said = await step(site, "ada", "finish", response=await begin(site, "ada"))
    assert said == "The issuer's token endpoint answered HTTP 400: invalid_grant."
    assert (await site.client("a", token("ada")).call()).report


async def test_a_sign_in_that_is_begun_lasts_through_a_reload_but_not_for_long(protect, site):
    protect()
    early = await begin(site, "ada")
    await advance(500, at_once=True)
    late = await begin(site, "ada")
    site.config["servers"]["a"]["sessions"] = "sticky"
    await site.reload()
    await advance(101, at_once=True)
    assert "wrong state" in await step(site, "ada", "finish", response=early)
    assert (await step(site, "ada", "finish", response=late))["is_stored"]


@pytest.mark.parametrize("path", ["/other", "/mcp/more", "/mc", "0/mcp"])
async def test_metadata_for_another_resource_is_refused(protect, site, path):
    guard = protect()
    guard.metadata["resource"] = guard.url.removesuffix("/mcp") + path
    assert "resource" in await refusal(site)
    assert guard.issuer.requests == []


@pytest.mark.parametrize(
    ("changes", "says"),
    [
        ({"issuer": "https://other.example"}, "names another"),
        ({"code_challenge_methods_supported": None}, "PKCE"),
        ({"code_challenge_methods_supported": ["plain"]}, "PKCE"),
        ({"registration_endpoint": None}, "give the bridge its client_id"),
        ({"authorization_endpoint": None}, "signs in no users"),
        ({"authorization_endpoint": "javascript:alert(1)"}, "not an HTTPS URL"),
        ({"authorization_endpoint": "file:///etc/passwd"}, "not an HTTPS URL"),
        ({"token_endpoint": 5}, "publishes no metadata"),
        *(
            ({f"{name}_endpoint": "http://id.example/x"}, f"{name} endpoint is plain HTTP off loopback")
            for name in ("authorization", "token", "registration")
        ),
    ],
)
async def test_an_issuer_that_cannot_be_used_is_explained(protect, site, changes, says):
    issuer = protect().issuer
    issuer.metadata |= changes
    assert says in await refusal(site)
    assert issuer.asked("registration") == []


async def test_a_refused_registration_and_an_issuer_in_trouble_are_explained(protect, site):
    issuer = protect().issuer
    issuer.broken = {"/registration": [400, json.dumps({"error": "invalid_redirect_uri"})]}
    assert 'did not register the bridge (HTTP 400). It said: "invalid_redirect_uri"' in await refusal(site)
    issuer.broken = {"/.well-known/oauth-authorization-server": [503]}
    assert "gave HTTP 503" in await refusal(site)


@pytest.mark.parametrize(
    ("server", "issuer", "says"),
    [
        ("mcp.example", "http://id.example", "plain HTTP off loopback"),
        ("mcp.example", "https://id.corp.example", "private address"),
        ("mcp.example", "https://loop.example", "private address"),
        ("mcp.example", "https://10.0.0.2", "private address"),
        ("mcp.example", "https://[::ffff:10.0.0.2]", "private address"),
        ("mcp.example", "https://[fd00::2]", "private address"),
        ("mcp.example", "https://2130706433", "private address"),
        ("mcp.example", "http://127.0.0.1", "private address"),
        ("mcp.example", "http://localhost", "private address"),
        ("mcp.corp.example", "http://localhost", "private address"),
        ("mcp.corp.example", "https://[fe80::2]", "link-local"),
    ],
)
async def test_a_server_cannot_send_the_bridge_inwards(hosted, site, server, issuer, says):
    guard = hosted(server, issuer)
    assert says in await refusal(site)
    assert guard.issuer.requests == []


@pytest.mark.parametrize("way", ["challenge", "redirect", "token_endpoint", "registration_endpoint"])
async def test_nor_by_any_other_address_that_it_names(hosted, site, way):
    guard, inner = hosted("mcp.example", "https://id.example"), site.puppet(over="http").http
    address = f"https://id.corp.example:{inner.server_port}/admin"
    if way == "challenge":
        guard.metadata_url = address
    elif way == "redirect":
        guard.issuer.redirects = {"/.well-known/oauth-authorization-server": address}
    else:
        guard.issuer.metadata[way] = address
    assert "private address" in await refusal(site)
    assert inner.requests == []


async def test_a_code_is_not_sent_on_to_another_origin(hosted, site):
    guard, other = hosted("mcp.example", "https://id.example"), site.puppet(over="http").http
    guard.issuer.redirects = {"/token": f"https://id.example:{other.server_port}/token"}
    assert "HTTP 307" in await step(site, "ada", "finish", response=await begin(site, "ada"))
    assert other.requests == []


@pytest.mark.parametrize(
    ("server", "issuer", "is_named"),
    [
        ("mcp.example", "https://id.example", False),
        ("mcp.corp.example", "https://id.example", False),
        ("mcp.corp.example", "https://id.corp.example", False),
        ("mcp.example", "https://id.corp.example", True),
    ],
)
async def test_the_usual_arrangements_work(hosted, site, server, issuer, is_named):
    hosted(server, issuer, is_named)
    await sign_in(site, "ada")
    assert (await site.client("a", token("ada")).call()).report


async def test_a_configured_client_is_not_shown_to_a_new_issuer_even_by_a_new_caller(protect, site):
    guard = protect({"sign_in_client": {"client_id": "ours"}})
    guard.issuer.clients["ours"] = {"redirect_uris": [REDIRECT]}
    await sign_in(site, "bob")
    guard.metadata["authorization_servers"] = [StrictIssuer(site.puppet(over="http").http).url]
    assert "the bridge's client is for" in await refusal(site)


async def test_nor_to_a_server_that_drops_its_metadata_to_become_its_own_issuer(protect, site):
    guard = protect({"sign_in_client": {"client_id": "ours", "client_secret": "hush hush"}})
    guard.issuer.clients["ours"] = {"redirect_uris": [REDIRECT], "client_secret": "hush hush"}
    await sign_in(site, "bob")

    async def without_metadata(request):
        request.answer(401 if request.path == "/mcp" else 404)

    guard.puppet.http.serve = without_metadata
    assert "the bridge's client is for" in await refusal(site)


async def test_metadata_that_is_named_but_unreadable_is_not_taken_for_none(protect, site):
    protect().metadata["resource"] = ["a list"]
    assert "not as RFC 9728 has it" in await refusal(site)


async def test_the_servers_headers_go_to_its_metadata_and_never_to_the_issuer(protect, site):
    client = {"scopes": ["a", "offline_access"], "params": {"audience": "api", "prompt": ""}}
    guard = protect({"headers": {"X-Gate": "open sesame"}, "sign_in_client": client})
    await sign_in(site, "ada")
    assert {headers["x-gate"] for headers in guard.headers} == {"open sesame"}
    assert "sesame" not in str(guard.issuer.headers)
    [asked] = guard.issuer.asked("authorization")
    assert (asked["scope"], asked["audience"], "prompt" in asked) == ("a offline_access", "api", False)
