"""Targets for what a protected server and its issuer send. No target looks up a name, or connects."""

from contextlib import suppress
from unittest import mock

import httpx2

from bridge.core import limits
from bridge.core.fetch import Fetched
from bridge.core.settings import ServerSettings, SignInClient
from bridge.oauth import authorization, fetcher
from bridge.oauth.challenge import challenge_in, scopes_in
from bridge.oauth.discovery import discover
from bridge.oauth.errors import OAuthError
from bridge.upstream.transports.http_cookies import SessionCookies
from bridge.upstream.transports.http_refusal import refusal
from tests.fuzz.targets import finish, stretched, target, texts_in

_URL = "https://a.example/b/mcp"
_SETTINGS = ServerSettings(url=_URL)


def _response(status, headers):
    return httpx2.Response(status, headers=headers, request=httpx2.Request("POST", _URL))


@target(
    'Bearer error="insufficient_scope", scope="a b\\"", resource_metadata=https://a.example/m\n'
    'Fri, 31 Dec 1999 23:59:59 GMT\n/c?d\n{"error":{"message":"e"}}',
    "Basic realm=a\n1.5\nhttps://u:p@b.example:1/\n<p>",
)
def challenges(data):
    """Lines: WWW-Authenticate, Retry-After, Location, and a body. Any refusal is told in one line."""
    *values, body = [*stretched(data).split(b"\n"), b"", b"", b""][:4]
    headers = list(zip((b"www-authenticate", b"retry-after", b"location"), values, strict=True))
    for status in 401, 429, 307:
        assert len(str(refusal(_SETTINGS, _response(status, headers), body)).splitlines()) == 1
    for scope in scopes_in(challenge_in(httpx2.Headers(headers))):
        assert scope.isascii() and scope.isprintable() and not set(scope) & set(' "\\')


@target(
    'Bearer resource_metadata="https://a.example/m", scope="a"\n'
    '{"resource":"https://a.example/b","authorization_servers":["https://i.example/t"]}\n'
    '{"issuer":"https://i.example/t","token_endpoint":"https://i.example/token",'
    '"authorization_endpoint":"https://i.example/a?b=c","registration_endpoint":"https://i.example/r",'
    '"code_challenge_methods_supported":["S256"],"scopes_supported":["offline_access"]}\n'
    '{"client_id":"a","client_secret":"b","token_endpoint_auth_method":"client_secret_basic","scope":"a"}\n'
    '{"access_token":"a","refresh_token":"b","expires_in":"60"}\n'
    "code=a&iss=https://i.example/t",
    'Bearer\n\n\n\n\n{"client_id":"a"}\n{"error":"invalid_grant"}\ncode=a',
)
def sign_in(data):
    """Lines: a challenge, the body of each response in turn, and last the query of the browser's return.

    The sign-in ends with a token that fits in a header, or with an `OAuthError`.
    """
    header, *bodies = texts_in(data := stretched(data), data.count(b"\n") + 1)
    query, responses = bodies.pop() if bodies else "", iter(bodies)

    async def fetch(method, url, tls, headers, **options):
        httpx2.Request(method, url, headers=headers, json=options.get("json"), content=options.get("content"))
        return Fetched(200, httpx2.Headers(), next(responses, "").encode())

    async def no_addresses(url):
        return []

    async def steps():
        own = fetcher.OAuthFetcher(_SETTINGS, {})
        found = await discover(own, challenge_in({"www-authenticate": header}), None)
        pending, url = await authorization.begin(own, found, SignInClient(), "http://[::1]/", None, False)
        assert url.startswith(("https://", "http://")) and url.isprintable()
        assert (await authorization.finish(own, pending, query)).tokens.header.isascii()

    with mock.patch.multiple(fetcher, fetch=fetch, _addresses=no_addresses), suppress(OAuthError):
        finish(steps())


@target(
    "a=1; Path=/b; Domain=.a.example; Max-Age=60; Secure\nb; Expires=Fri, 31 Dec 2999 23:59:59 GMT",
    'a="b c"; Version=1; Port="443"\nown=2\nc=^d',
)
def cookies(data):
    """Lines: Set-Cookie. What goes back is a bounded header, in which the operator's cookie comes first."""
    lines = [line for line in stretched(data).split(b"\n") if not set(line) & set(b"\0\r")]  # as h11 has them
    (jar := SessionCookies()).take_from(_response(200, [(b"set-cookie", line) for line in lines]))
    jar.add_to(request := httpx2.Request("POST", _URL, headers={"cookie": "own=1"}))
    sent = request.headers["cookie"]
    assert sent.startswith("own=1") and sent.isascii() and sent.isprintable()
    assert len(sent) <= 2 * limits.SESSION_COOKIE_BYTES  # quoting may add to a value
    jar.add_to(elsewhere := httpx2.Request("POST", "https://b.example/b/mcp"))
    assert "cookie" not in elsewhere.headers
