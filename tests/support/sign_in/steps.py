"""A caller's steps at the bridge's sign-in route, as `login --bridge` takes them."""

from urllib.parse import urlsplit

from tests.support.observe import fetch
from tests.support.site import bearer

REDIRECT = "http://127.0.0.1:1234/callback"
TOKENS = {"tokens": {name: f"token-of-{name}" for name in ("ada", "bob", "cy")}}


def token(caller):
    return caller and f"token-of-{caller}"


async def step(site, caller, name, server="a", **params):
    """The result, or else the error's message."""
    request = {"jsonrpc": "2.0", "id": 1, "method": "mcp-bridge/sign-in", "params": {"step": name} | params}
    url = f"{site.root}/servers/{server}/sign-in"
    body = (await fetch(url, "POST", json=request, headers=bearer(token(caller)))).json()
    return body.get("result") or body["error"]["message"]


async def consent(url, user="ada"):
    """Visit the issuer, and return the address to which it sends the browser."""
    return (await fetch(url, headers={"user": user})).headers["location"]


async def begin(site, caller, server="a"):
    """Return the query with which the browser comes back."""
    begun = await step(site, caller, "begin", server, redirect_uri=REDIRECT)
    assert "url" in begun and isinstance(begun, dict), begun
    return urlsplit(await consent(begun["url"], caller)).query


async def sign_in(site, caller, server="a"):
    done = await step(site, caller, "finish", server, response=await begin(site, caller, server))
    assert isinstance(done, dict), done
    return done
