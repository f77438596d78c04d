"""Where a request says that it is from and for: its `Origin`, and the path of `public_url`."""

import json

import httpx2
import pytest

from bridge.config.load import load
from bridge.core.errors import ConfigError
from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import Client
from tests.support.observe import fetch
from tests.support.puppet.intercept import intercept

WELL_KNOWN = "/.well-known/oauth-protected-resource"
JWT = {"jwt": {"issuer": "https://id.example"}}


@pytest.mark.parametrize(
    ("allowed", "sent", "other"),
    [
        ("chrome-extension://abcdef", "chrome-extension://abcdef", "chrome-extension://abcdeg"),
        ("tauri://localhost/", "tauri://localhost", "capacitor://localhost"),
        ("safari-web-extension://3F2A-9B", "safari-web-extension://3f2a-9b", "https://3f2a-9b"),
        ("app://.", "app://.", "app://"),
        ("file://", "file://", "null"),
        ("https://App.example:443", "https://app.example", "https://app.example:80"),
    ],
)
async def test_an_origin_of_any_scheme_can_be_allowed(site, allowed, sent, other):
    site.add("a")
    client = site.start(allowed_origins=[allowed]).client("a")
    preflight = await fetch(client.url, "OPTIONS", headers={"origin": sent})
    reply = await client.post(client.call_request(), {"origin": sent})
    assert (preflight.status_code, reply.status) == (204, 200)
    assert [each.headers["access-control-allow-origin"] for each in (preflight, reply)] == [sent, sent]
    assert (await client.post(client.call_request(), {"origin": other})).status == 403


@pytest.mark.parametrize(
    "value",
    ["null", "*", "app.example", "moz-extension://*", "tauri://localhost/page", "app://a@b", "https://"],
)
def test_an_allowed_origin_that_is_unsafe_or_could_never_match_is_a_mistake(tmp_path, value):
    (path := tmp_path / "bridge.toml").write_text(f'allowed_origins = ["{value}"]\nservers.a.command = "a"')
    with pytest.raises(ConfigError, match="allowed_origins"):
        load(path, {})


@pytest.mark.parametrize("path", ["/team", "/a%20b/c", "/servers", "/servers/a/x"])
@pytest.mark.parametrize("removed", [True, False], ids=["the proxy removes it", "the proxy leaves it"])
async def test_every_url_that_a_client_is_given_has_the_path_of_public_url(site, path, removed):
    site.add("a")
    site.start(public_url=f"https://mcp.example{path}/", auth=JWT | {"tokens": {"ada": "token"}})
    public, root = f"https://mcp.example{path}", site.root + ("" if removed else path)

    challenge = (await Client(f"{root}/servers/a/mcp").call()).headers["www-authenticate"]
    assert challenge == f'Bearer resource_metadata="{public}{WELL_KNOWN}/servers/a/mcp"'
    for url, resource in [
        (f"{root}{WELL_KNOWN}/servers/a/mcp", f"{public}/servers/a/mcp"),
        (f"{site.root}{WELL_KNOWN}{path}/servers/a/mcp", f"{public}/servers/a/mcp"),
        (f"{site.root}{WELL_KNOWN}{path}", public),
    ]:
        assert (await fetch(url)).json()["resource"] == resource
    assert f"served at {path}/mcp." in (await fetch(f"{root}/nothing")).text
    assert (await fetch(f"{root}/servers/a/healthz")).status_code == 200
    assert "location" not in (await fetch(f"{root}/servers//a/healthz")).headers

    async with httpx2.AsyncClient(trust_env=False, headers={"authorization": "Bearer token"}) as http:
        async with http.stream("GET", f"{root}/sse") as response:
            lines = response.aiter_lines()
            assert await anext(lines) == "event: endpoint"
            endpoint = (await anext(lines)).removeprefix("data: ")
            assert endpoint.startswith(f"{path}/sse?sessionId=")
            greeting = LegacyClient(None).greeting()
            assert (await http.post(root + endpoint.removeprefix(path), json=greeting)).status_code == 202


async def test_under_forward_auth_the_metadata_for_a_public_path_is_the_servers(site):
    puppet = site.add("a", {"forward_auth": True}, over="http")
    site.start(public_url="https://mcp.example/team")
    theirs = {"resource": "https://mcp.example/team/mcp"}
    intercept(puppet, lambda request: request.path == f"{WELL_KNOWN}/team/mcp", 200, json.dumps(theirs))
    assert (await site.get(f"{WELL_KNOWN}/team/mcp")).json() == theirs
