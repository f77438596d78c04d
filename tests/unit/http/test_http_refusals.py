"""Whatever a server puts in a refusal, the client gets a short error of one line."""

import httpx2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.config.validate_server import server_settings
from bridge.upstream.transports.http_cookies import SessionCookies
from bridge.upstream.transports.http_redirects import next_step
from bridge.upstream.transports.http_refusal import refusal

URL = "http://a.test/mcp"
SERVER = server_settings({"url": URL})
WORDS = [
    *(each.encode() for each in ':/@[].,;="\\%?# \té'),
    *(b"\xff", b"http://", b"//", b"mailto:", b"xn--", b"a.test", b"..", b"9" * 12, b"scope=", b"error="),
    *(b"Max-Age=", b"Expires=", b"Path=", b"Domain=", b"Fri, 31 Dec ", b" 23:59:59 ", b"a=1"),
]
VALUES = st.lists(st.sampled_from(WORDS), max_size=6).map(b"".join)
NAMES = (b"location", b"retry-after", b"www-authenticate", b"set-cookie")
BODIES = st.binary(max_size=20) | st.sampled_from([b'{"error": "\\ud800"}', b'{"message": 1}', b"[" * 4000])


@settings(max_examples=500)
@given(st.sampled_from([302, 303, 307, 401, 429, 500]), st.tuples(*[VALUES] * len(NAMES)), BODIES)
def test_any_headers_and_body_give_a_short_error_and_lead_to_no_other_host(status, values, body):
    request = httpx2.Request("POST", URL)
    response = httpx2.Response(status, headers=list(zip(NAMES, values, strict=True)), request=request)
    error = refusal(SERVER, response, body)
    assert (error.http_status, str(error).isprintable(), len(str(error)) < 1000) == (status, True, True)
    if step := next_step(response):
        assert step[1].host == "a.test"
    (cookies := SessionCookies()).take_from(response)
    cookies.add_to(request)
    assert request.headers.get("cookie", "").isascii()


@pytest.mark.parametrize(
    "expiry", ["Max-Age=" + "9" * 400, "Expires=Wed, 09 Fxx 2030 22:23:32 GMT"], ids=["age", "month"]
)
def test_a_cookie_with_an_unreadable_expiry_is_dropped_alone_and_quietly(expiry, recwarn):
    request = httpx2.Request("POST", "http://127.0.0.1/mcp")
    headers = [("set-cookie", f"odd=1; {expiry}"), ("set-cookie", "node=2")]
    (cookies := SessionCookies()).take_from(httpx2.Response(200, headers=headers, request=request))
    cookies.add_to(request)
    assert (request.headers.get("cookie"), recwarn.list) == ("node=2", [])
