"""The bridge's own readers of requests and responses."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bridge.http.header_lines import header_lines
from bridge.http.plain_request import plain_request_in
from tests.fuzz.http_targets import http_response, plain_request, read_response, read_with_h11

POST = b"POST /mcp?a=1 HTTP/1.1\r\nHost: localhost\r\n%sContent-Length: 2\r\n\r\n{}"
OK = b"HTTP/1.1 200 OK\r\n"
SIZED = b"Content-Length: 2\r\n\r\nhi"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize("line", [b"", b"Connection: Keep-Alive\r\n", b"X:\r\n", b"X: \t caf\xc3\xa9 \r\n"])
def test_an_ordinary_post_is_plain(line):
    assert plain_request_in(POST % line).size == len(POST % line)
    assert plain_request_in((POST % line)[:-2]).size == len(POST % line)
    plain_request(POST % line)


@pytest.mark.parametrize(
    "data",
    [
        *(
            POST % (line + b"\r\n")
            for line in [
                *(b"Transfer-Encoding: chunked", b"Expect: 100-continue", b"Upgrade: h2c", b"Host: other"),
                *(b"Connection: close", b"Content-Length: 2", b"X: a\r\n b", b"X : a", b"X: a\nY: b"),
            ]
        ),
        (POST % b"") + b"\r\n",
        (POST % b"").replace(b"1.1", b"1.0"),
        (POST % b"").replace(b"Host", b"Ghost"),
        (POST % b"").replace(b": 2", b": 99999"),
        (POST % b"").replace(b"/mcp", b"/caf\xc3\xa9"),
        (POST % b"").replace(b"POST ", b"POST http://localhost"),
    ],
)
def test_anything_unusual_is_left_to_hypercorn(data):
    assert plain_request_in(data) is None


@pytest.mark.parametrize(
    ("data", "is_reusable"),
    [
        (OK + SIZED, True),
        (b"HTTP/1.1 200\r\n" + SIZED, True),
        (b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 \r\nLink: </a>\r\n\r\n" + OK + SIZED, True),
        (b"HTTP/1.1 200 OK\nContent-Length: 2\n\nhi", True),
        (OK + b"Content-Length: 2\r\n" + SIZED, True),
        (OK + b"X: folded\r\n over lines\r\nY: \x01\xff\r\n" + SIZED, True),
        (CHUNKED + b"1;a=b\r\nh\r\n1 \r\ni\r\n0\r\nTrailer: x\r\n\r\n", True),
        (OK + b"Content-Length: 9\r\n" + CHUNKED[len(OK) :] + b"2\r\nhi\r\n0\r\n\r\n", True),
        (OK + b"Connection: keep-alive, Close\r\n" + SIZED, False),
        (b"HTTP/1.0 200 OK\r\n" + SIZED, False),
        (OK + b"\r\nhi", False),
        (OK + SIZED + b"stray", False),
        (OK + SIZED + OK + b"Content-Length: 5\r\n\r\nother", False),
    ],
)
def test_every_response_that_the_python_sdk_can_read_is_read(data, is_reusable):
    assert read_with_h11(data) == (200, b"hi")
    assert read_response([data]) == (200, b"hi", is_reusable)
    http_response(data)


@pytest.mark.parametrize("status", [204, 304])
def test_a_status_without_a_body_is_not_waited_on(status):
    assert read_response([b"HTTP/1.1 %d \r\n\r\n" % status]) == (status, b"", True)


@pytest.mark.parametrize(
    "data",
    [
        *(b"", b"SSH-2.0\r\n", OK, OK + SIZED[:-1], OK + b"Content-Length: 3\r\n" + SIZED),
        *(CHUNKED + b"2\r\nhi\r\n", CHUNKED + b"zz\r\n", b"HTTP/1.1 101 \r\nUpgrade: h2c\r\n\r\n"),
    ],
)
def test_a_response_that_is_cut_or_malformed_is_never_taken_for_whole(data):
    assert read_response([data]) is None


@pytest.mark.parametrize("start", [OK + b"X: ", CHUNKED + b"1;", CHUNKED + b"0\r\nX: "])
def test_an_endless_head_extension_or_trailer_is_refused(start):
    pieces = iter([start, *[b"x" * 1000] * 1000])
    assert read_response(pieces) is None
    assert len(list(pieces)) > 800


@pytest.mark.parametrize("header", [(b"a", b"1\r\nb: 2"), (b"a", b"1\rb"), (b"a: 1\r\nb", b""), (b"", b"1")])
def test_no_header_can_add_a_line(header):
    assert header_lines([(b"ok", b"1")]) == b"ok: 1\r\n"
    assert header_lines([(b"ok", b"1"), header]) is None


_LINES = st.sampled_from(
    [
        *(
            b"Content-Length: 2",
            b"Content-Length: 02 ",
            b"Content-Length: 2, 2",
            b"Transfer-Encoding: chunked",
        ),
        *(b"Connection: close", b"Host: a", b" folded", b"X:", b"X: \t1 ", b"Upgrade: h2c"),
    ]
) | st.binary(max_size=6).map(b"Y: ".__add__)
_HEADERS = st.lists(st.tuples(_LINES, st.sampled_from([b"\r\n"] * 5 + [b"\n"])).map(b"".join), max_size=4)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(_HEADERS, st.sampled_from([b"", b"hi", b"2\r\nhi\r\n0\r\n\r\n"]))
def test_any_headers_are_read_as_h11_reads_them(lines, body):
    plain_request(POST % b"".join(lines))
    http_response(data := OK + b"".join(lines) + b"\r\n" + body)
    assert read_response([data]) or not read_with_h11(data)
