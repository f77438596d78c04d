"""Reading the proxy variables."""

import os
from unittest import mock

import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.core.proxies import Proxy, proxy_for, proxy_mistake


@pytest.fixture
def environment(monkeypatch):
    def set_only(**variables):
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    return set_only


@pytest.mark.parametrize(
    ("variables", "url", "expected"),
    [
        ({"HTTP_PROXY": "p:3128"}, "http://a.test", Proxy("http://p:3128", "HTTP_PROXY")),
        ({"HTTP_PROXY": " u:pw@[::1]:1 "}, "http://a.test", Proxy("http://u:pw@[::1]:1", "HTTP_PROXY")),
        ({"HTTP_PROXY": "p:1"}, "https://a.test", None),
        (
            {"https_proxy": "https://p", "HTTPS_PROXY": "q"},
            "https://a.test",
            Proxy("https://p", "https_proxy"),
        ),
        ({"ALL_PROXY": "socks5h://p:1"}, "https://a.test", Proxy("socks5h://p:1", "ALL_PROXY")),
        ({"ALL_PROXY": "socks4://p", "HTTP_PROXY": "q"}, "http://a.test", Proxy("http://q", "HTTP_PROXY")),
        ({"all_proxy": "p", "HTTP_PROXY": ""}, "http://a.test", Proxy("http://p", "all_proxy")),
        ({"ALL_PROXY": "p"}, "http://localhost:1", None),
        ({"ALL_PROXY": "p"}, "http://[::1]:1", None),
        ({"ALL_PROXY": "p"}, "unix:/run/a:/mcp", None),
    ],
)
def test_which_variable_applies(environment, variables, url, expected):
    environment(**variables)
    assert proxy_for(url) == expected


@pytest.mark.parametrize(
    ("entries", "covered", "not_covered"),
    [
        ("a.test", "http://b.A.test.", "http://ba.test"),
        (".a.test", "http://a.test", "http://a.test.org"),
        ("*.a.test", "http://b.a.test", "http://a.test"),
        ("x, y a.test", "http://a.test", "http://b.test"),
        ("a.test:8080", "http://a.test:8080", "http://a.test"),
        ("a.test:443", "https://a.test", "http://a.test"),
        ("https://a.test", "https://a.test", "http://a.test"),
        ("10.0.0.0/8", "http://10.1.2.3:81", "http://11.1.2.3"),
        ("10.1.2.3:81", "http://10.1.2.3:81", "http://10.1.2.3:82"),
        ("fd00::/8", "http://[fd00::1]", "http://[fe00::1]"),
        ("[fd00::1]:81", "http://[fd00:0::1]:81", "http://[fd00::1]"),
        ("10.0.0.0/99,[,:,.,,a.test", "http://a.test", "http://10.0.0.1"),
    ],
)
def test_what_no_proxy_covers(environment, entries, covered, not_covered):
    environment(ALL_PROXY="p", NO_PROXY=entries)
    assert (proxy_for(covered), proxy_for(not_covered)) == (None, Proxy("http://p", "ALL_PROXY"))


def test_a_star_covers_all_and_an_unusable_variable_that_does_not_apply_is_no_mistake(environment):
    environment(ALL_PROXY="ftp://p", NO_PROXY="x,*")
    assert proxy_mistake("http://a.test") is None


@pytest.mark.parametrize(
    "value",
    [
        *("ftp://u:hush@p", "socks4://u:hush@p", "http://", "p:hush", "p:99999", "http://[hush", "hush p"),
        *("u:1/hush@p", "u:hush@999.1.1.1"),
    ],
)
def test_an_unusable_value_is_named_and_not_quoted(environment, value):
    environment(HTTPS_PROXY=value)
    mistake = proxy_mistake("http://a.test", "https://a.test")
    assert mistake.startswith("$HTTPS_PROXY ")
    assert "hush" not in mistake


_PIECES = st.sampled_from(
    [*":/@[].,*%?# -é", "://", "::1", "http", "socks5", "a.test", "10.0.0.0", "80", "xn--"]
)
_VALUES = st.lists(_PIECES, max_size=8).map("".join)


@given(_VALUES, _VALUES)
def test_any_value_is_either_a_named_mistake_or_one_that_httpx2_takes(proxy, exemptions):
    with mock.patch.dict(os.environ, {"ALL_PROXY": proxy, "NO_PROXY": exemptions}, clear=True):
        if mistake := proxy_mistake("http://a.test"):
            assert mistake.startswith("$ALL_PROXY ")
        elif found := proxy_for("http://a.test"):
            assert httpx2.Proxy(found.url).url.raw_host
