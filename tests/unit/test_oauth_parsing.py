"""The parsers of what servers, issuers and browsers send during a sign-in."""

from urllib.parse import urlencode, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.core.net import is_loopback_redirect
from bridge.oauth.authorization import answered_by
from bridge.oauth.challenge import challenge_in, scopes_in
from bridge.oauth.errors import OAuthError, quoted
from bridge.oauth.fetcher import parsed, resource_of
from bridge.oauth.records import PendingSignIn

NAMES = st.from_regex(r"[a-z_]{1,20}", fullmatch=True)
VALUES = st.text(st.characters(min_codepoint=0x20, max_codepoint=0x7E), max_size=60)
PIECES = (
    "http://",
    "https://",
    "127.0.0.1",
    "localhost",
    "[::1]",
    "a.example",
    "xn--",
    *"/:@?#\\%.[]é 0\n",
    ":80",
)
URLS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@given(st.dictionaries(NAMES, VALUES, max_size=6), st.sampled_from([",", ", ", " ,\t"]))
def test_a_challenge_gives_back_its_parameters_whatever_they_quote(parameters, comma):
    escaped = {name: value.replace("\\", "\\\\").replace('"', '\\"') for name, value in parameters.items()}
    header = "Bearer " + comma.join(f'{name.upper()}="{value}"' for name, value in escaped.items())
    assert challenge_in({"www-authenticate": header}) == parameters


def test_a_long_word_in_a_challenge_is_read_in_one_pass(monkeypatch):
    """At this length, trying each of its letters as a name's start would take hours."""
    monkeypatch.setattr("bridge.oauth.challenge._READ", 2**21)
    assert challenge_in({"www-authenticate": f"Bearer {'a' * 2**20}, scope=b"}) == {"scope": "b"}


@given(st.text())
def test_scopes_and_quotations_are_safe_to_show(text):
    assert all(
        scope.isascii() and scope.isprintable() and " " not in scope for scope in scopes_in({"scope": text})
    )
    assert quoted(text).isprintable()


@given(st.sampled_from(["http://", "https://", ""]), URLS)
def test_any_text_is_a_web_address_or_is_refused(scheme, rest):
    try:
        url = parsed(scheme + rest, "It")
    except OAuthError:
        return
    assert (url.scheme in ("http", "https"), url.userinfo) == (True, b"")
    assert not set(resource_of(scheme + rest)) & set("?# \n")


@given(st.sampled_from(["http://127.0.0.1", "http://localhost:1", "http://[::1]:80"]), URLS)
def test_an_accepted_redirect_stays_on_loopback(start, rest):
    if is_loopback_redirect(start + rest):
        assert urlsplit(start + rest).hostname in ("127.0.0.1", "localhost", "::1")
        assert not set(rest) & set("@\\\n")


@given(st.lists(st.sampled_from(["right", "Right", "right ", "é", "righ"]), max_size=3))
def test_only_one_exact_state_finds_a_sign_in(states):
    pending = PendingSignIn(None, "right", "", "", False, 0)
    query = urlencode([("state", state) for state in states])
    if states == ["right"]:
        assert answered_by(query, [pending]) is pending
    else:
        with pytest.raises(OAuthError, match="wrong state"):
            answered_by(query, [pending])


@pytest.mark.parametrize(
    ("url", "resource"),
    [
        ("HTTPS://MCP.Example:443/", "https://mcp.example"),
        ("https://mcp.example:8443/a%2Fb/mcp/?key=secret#part", "https://mcp.example:8443/a%2Fb/mcp/"),
    ],
)
def test_a_resource_is_the_canonical_url_without_its_query(url, resource):
    assert resource_of(url) == resource
