"""When a server cannot be used, the error says which setting to look at."""

import pytest

from tests.support.clients.legacy import LegacyClient
from tests.support.puppet.intercept import intercept
from tests.support.waiting import settle

HEADERS = {"headers": {"authorization": "Bearer hush"}}


async def error_for(site, client_era, status, keys=()):
    """The error that a client gets when its server's URL answers everything with this status."""
    intercept(site.add("a", keys, over="http"), lambda request: True, status)
    site.start()
    if client_era == "modern":
        return (await site.client("a").call()).error
    client = LegacyClient(site.url("a"))
    return (await client.post(client.greeting())).error


@pytest.mark.parametrize("status", [401, 403])
async def test_a_server_that_wants_credentials_names_the_settings_that_give_them(site, client_era, status):
    error = await error_for(site, client_era, status)
    assert error["message"].endswith(
        f"wants credentials (HTTP {status}). Set its headers or oauth, or give --header."
    )
    assert error["data"]["reason"] == "upstream_auth"


@pytest.mark.parametrize("status", [401, 403])
async def test_refused_headers_are_named_and_not_shown(site, client_era, status):
    error = await error_for(site, client_era, status, HEADERS)
    assert error["message"].endswith(
        f"bridge's credentials (HTTP {status}). Check its headers setting or --header."
    )
    assert "hush" not in str(error)


@pytest.mark.parametrize("status", [401, 403])
async def test_a_refused_oauth_token_names_the_oauth_setting(site, client_era, status):
    issuer = site.puppet(over="http")
    intercept(issuer, "POST", 200, '{"access_token": "hush", "token_type": "Bearer"}')
    serve = issuer.http.serve

    async def serve_form(request):
        request.body = ""  # the puppet reads only JSON
        await serve(request)

    issuer.http.serve = serve_form
    oauth = {"token_url": issuer.http.url, "client_id": "a", "client_secret": "hush"}
    error = await error_for(site, client_era, status, {"oauth": oauth})
    assert error["message"].endswith(f"bridge's credentials (HTTP {status}). Check its oauth setting.")
    assert "hush" not in str(error)


@pytest.mark.parametrize(("status", "is_hinted"), [(404, True), (405, True), (500, False)])
async def test_a_url_with_nothing_at_it_suggests_the_usual_path(site, client_era, status, is_hinted):
    message = (await error_for(site, client_era, status))["message"]
    assert f"The server answered HTTP {status}." in message
    assert ("Check the path of its url, which is often /mcp." in message) == is_hinted


@pytest.mark.parametrize(
    ("command", "hint"), [("~/no-such-command", " Write ${HOME} for ~."), ("./none", "")]
)
async def test_a_tilde_in_a_command_is_not_expanded_and_the_log_says_what_to_write(site, command, hint):
    site.config["servers"]["a"] = {"command": command}
    site.start()
    await settle()
    [event] = site.daemon.events("the server cannot work as it is")
    assert "is not an executable file" in event["why"]
    assert event["why"].endswith(f"'.{hint}")
