"""The manual's configurations for nginx and HAProxy, and a `public_url` with a path, on the real programs."""

import re
import sys
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import mcp
import pytest
import trio
from mcp.client.oauth import BrowserAuth
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from tests.interop.peers.listening import listening
from tests.support.observe import fetch
from tests.support.real.fleet import DOCS
from tests.support.real.programs import free_port
from tests.support.site import bearer
from tests.support.waiting import background, eventually

TOOLS = [{"name": "run", "inputSchema": {"type": "object"}}]
UNDER_A_PATH = """
server {
    listen 127.0.0.1:8080;
    proxy_http_version 1.1;
    proxy_set_header Host $http_host;
    proxy_buffering off;
    location /team/ { proxy_pass http://127.0.0.1:8750%s; }
    location / { return 404; }
}
"""


async def call_after_signing_in(url, mode):
    """Call a tool as the official client, whose user consents to everything."""

    async def browse(url):
        nursery.start_soon(lambda: fetch(url, follow_redirects=True))

    async with trio.open_nursery() as nursery:
        async with httpx2.AsyncClient(auth=BrowserAuth("test", open_url=browse), trust_env=False) as http:
            async with mcp.Client(streamable_http_client(url, http_client=http), mode=mode) as client:
                return await client.call_tool("run")


@pytest.mark.parametrize("balancer", ["nginx", "haproxy"])
async def test_a_balancer_passes_on_every_parameter_header_and_a_disconnect(fleet, balancer):
    arguments = {"tenant_id": "a", "tenant.id": "b", "t!#$%&'*+^`|~": "c", "empty": "", "long": "d" * 50_000}
    properties = {name: {"type": "string", "x-mcp-header": name} for name in arguments}
    tool = {"name": "run", "inputSchema": {"type": "object", "properties": properties}}
    puppet = fleet.add("a", {"era": "legacy"}, tools=[tool])
    client = fleet.start(balancer).client("a")

    request = client.request("tools/call", {"name": "run", "arguments": arguments | {"script": []}})
    headers = {f"mcp-param-{name}": value for name, value in arguments.items()}
    assert (await client.post(request)).status == 400
    assert (await client.post(request, headers)).report

    # With no stream, the bridge writes no keep-alives, which would reveal the disconnect to any balancer.
    request = client.call_request(["gate", "never"])
    async with background(client.post(request, {"accept": "application/json"})):
        await puppet.reached("never")
    await eventually(lambda: puppet.received("notifications/cancelled"))


@pytest.mark.parametrize("rewrite", ["/", ""], ids=["the proxy removes it", "the proxy leaves it"])
async def test_official_clients_sign_in_and_call_under_a_path(fleet, issuer, rewrite):
    port = free_port()
    root = f"http://127.0.0.1:{port}/team"
    fleet.add("a", tools=TOOLS)
    fleet.start_one(public_url=root, auth={"jwt": {"issuer": issuer.url, "scopes": ["mcp"]}})
    fleet.run_proxy("nginx", UNDER_A_PATH % rewrite, port, {8080: port, 8750: fleet.ports[0]})

    assert not (await call_after_signing_in(f"{root}/mcp", "2026-07-28")).is_error
    assert issuer.consent["resource"] == f"{root}/mcp"
    url = f"{root}/servers/a/sse"
    async with mcp.Client(sse_client(url, headers=bearer(issuer.token(url))), mode="legacy") as client:
        assert not (await client.call_tool("run")).is_error


async def test_the_manuals_routing_lets_a_server_sign_users_in_itself(fleet):
    port = free_port()
    root = f"http://127.0.0.1:{port}"
    [example] = re.findall(r"```nginx\n(.*?)```", (DOCS / "security.md").read_text(), re.DOTALL)
    script = Path(__file__).with_name("self_signing_server.py")
    with listening(fleet.directory / "server.log", sys.executable, script, root) as url:
        replica = fleet.start_one(public_url=root, servers={"a": {"url": url, "forward_auth": True}})
        fleet.run_proxy("nginx", example, port, {8080: port, 8750: fleet.ports[0], 9000: urlsplit(url).port})
        for mode in "2026-07-28", "legacy":
            assert (await call_after_signing_in(f"{root}/mcp", mode)).content[0].text == "ran"
    calls = [event for event in replica.daemon.events("call") if event["method"] == "tools/call"]
    assert [event["era"] for event in calls if event["outcome"] == "ok"] == ["modern", "legacy"]
    unrouted = await replica.get("/.well-known/oauth-authorization-server")
    assert (unrouted.status_code, "sign-in routes" in unrouted.text) == (404, True)
