"""The bridge's own readers of HTTP/1.1, against h11."""

import h11

from bridge.http.plain_request import plain_request_in
from bridge.http.response_reader import BadResponse, ResponseReader
from tests.fuzz.targets import target


@target("POST /mcp?a=1 HTTP/1.1\r\nHost: a\r\nConnection: keep-alive\r\nContent-Length: 2\r\n\r\n{}")
def plain_request(data):
    """Hypercorn may be given a plain request later, and must then see the same one."""
    if (found := plain_request_in(data)) is None:
        return
    parser, body = h11.Connection(h11.SERVER), data[found.head_size :].ljust(found.size - found.head_size)
    parser.receive_data(data[: found.head_size] + body)
    head = parser.next_event()
    assert (head.method, head.target, head.http_version) == (b"POST", found.target, b"1.1")
    assert list(head.headers) == found.headers
    assert not body or parser.next_event().data == body
    assert isinstance(parser.next_event(), h11.EndOfMessage)
    assert parser.their_state is h11.DONE
    assert not parser.trailing_data[0]


def read_response(pieces):
    """The status, the body and whether the connection could be used again; or None for a bad response."""
    reader, pieces, body = ResponseReader(), iter(pieces), b""

    def until(next_part):
        while (part := next_part()) is None:
            reader.feed(next(pieces, b""))
        return part

    try:
        while (head := until(reader.next_head)).status < 200:
            pass
        while piece := until(reader.next_piece):
            body += piece
    except BadResponse:
        return None
    return head.status, body, reader.allows_reuse


def read_with_h11(data):
    parser, status, body = h11.Connection(h11.CLIENT), None, b""
    parser.send(h11.Request(method="GET", target="/", headers=[("host", "server")]))
    parser.receive_data(data)
    parser.receive_data(b"")
    try:
        while not isinstance(event := parser.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data):
                body += event.data
    except h11.ProtocolError:
        return None
    return status, body


@target(
    "HTTP/1.1 100 \r\n\r\nHTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi",
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1;a=b\r\nh\r\n0\r\nX: y\r\n\r\n",
    "HTTP/1.0 204\nX: a\n b\n\n",
)
def http_response(data):
    """However it is cut, a response reads the same. Where h11 can read it too, they agree."""
    whole, bytewise = read_response([data]), read_response(data[n : n + 1] for n in range(len(data)))
    assert (whole and whole[:2]) == (bytewise and bytewise[:2])
    if whole and (theirs := read_with_h11(data)):
        assert whole[:2] == theirs
