"""Odd servers at a URL: how they open a session, and what their HTTP looks like."""

import gzip
import json
import time
import zlib
from itertools import chain, islice

import brotli

from tests.differential.odd.over_http import EVENTS, JSON, Response, event
from tests.differential.odd.server import Quirk, encode, error

PROBE, INITIALIZED = "server/discover", "notifications/initialized"
SSE = "http://{address}/sse"
PAGE = Response(200, b"<html>Hello</html>", content_type="text/html")
BOM = b"\xef\xbb\xbf"


def on(name, respond, **fields):
    """Give `respond`, or what it makes of the request, for that verb, method or tool."""

    def http(request):
        if name not in request.names:
            return request.usual()
        return respond if isinstance(respond, Response) else respond(request)

    return Quirk(http=http, **fields)


def changes(name, as_json=False, status=None, body=None, headers=None, **fields):
    """Serve the request as usual, then change the response. `body` is a function of the usual body."""

    def respond(request):
        usual = request.usual(as_json)
        return usual.but(status, body and body(usual.body), **headers or {})

    return on(name, respond, **fields)


def requires(condition, status=400, **fields):
    return Quirk(http=lambda request: request.usual() if condition(request) else Response(status), **fields)


def events(template, **fields):
    return Quirk(frame=lambda message: template % encode(message), **fields)


def rpc_error(status, code):
    return lambda request: Response(status, encode(error(request.message, code)), content_type=JSON)


def hang_up(_request=None):
    raise ConnectionAbortedError


def then(action):
    """The end of a stream that does something instead of ending."""
    yield action()


def stays_open(_request=None):
    time.sleep(30)
    hang_up()


def redirects(status):
    def http(request):
        return request.usual() if request.path == "/mcp/" else Response(status, location="/mcp/")

    return Quirk(http=http)


def balancer(request):
    """It finds a session's node by two cookies, and renews one of them with each response."""
    if "initialize" in request.names:
        response = request.usual()
        node = response.headers["mcp_session_id"]
        return response.but(set_cookie=[f"node={node}; Path=/; HttpOnly", "zone=a; Max-Age=600"])
    cookies = set((request.headers["cookie"] or "").split("; "))
    if request.session and not cookies >= {f"node={request.session_id}", "zone=a"}:
        return Response(404)
    return request.usual().but(set_cookie="zone=a; Max-Age=600")


def sets_a_cookie_by_redirect(request):
    if request.headers["cookie"] == "seen=1":
        return request.usual()
    return Response(307, location=request.path, set_cookie="seen=1")


def restarts(status):
    def http(request):
        if request.session_id and not request.session:
            return Response(status, b"No such session")
        response = request.usual()
        if "restart" in request.names:
            request.server.sessions.clear()
        return response

    return Quirk(http=http, steps="echo restart reconnect echo", sdk="typescript")


def expires_when_idle(request):
    if request.session and request.command == "POST":
        now = time.monotonic()
        if now - vars(request.session).get("used", now) > 2.5:
            return Response(404)
        request.session.used = now
    return request.usual()


def has_one_session(request):
    """As a TypeScript server does that makes one transport for all its clients. It never has another."""
    if request.server.streams:
        return rpc_error(400, -32600)(request)
    return request.usual()


def answers_get(status):
    """It takes the client's answer to a question, but says so with this status."""

    def http(request):
        response = request.usual()
        return response.but(status, b"{}", content_type=JSON) if "result" in request.message else response

    return Quirk(http=http, steps="form count")


def ends_each_get_stream(request):
    """Long polling: each GET gives one message, and questions come only there."""
    if request.command == "GET" and request.session:
        body = chain([b"retry: 10\n\n"], request.frames(islice(request.pushed(), 2)))
        return Response(200, body, content_type=EVENTS)
    return asks_on_the_get_stream(request) if "form" in request.names else request.usual()


def replies_on_the_get_stream(response, **fields):
    def respond(request):
        request.push()
        return response

    return on("tools/call", respond, sdk="typescript", **fields)


def asks_on_the_get_stream(request):
    def replies():
        for reply in request.session.receive(request.message):
            if "method" in reply:
                request.session.stream.put(reply)
            else:
                yield event(reply)

    return Response(200, replies(), content_type=EVENTS)


def resumes(polls=1, cut=False):
    """A call's stream ends before its result, which the last of so many GETs with Last-Event-ID gives."""

    def http(request):
        if "tools/call" in request.names:
            request.session.kept = b"".join(request.usual().body)
            number = 0
        elif request.headers["last-event-id"]:
            number = int(request.headers["last-event-id"].partition("-")[2]) + 1
        else:
            return request.usual()
        start = b"id: %d-%d\nretry: 10\n" % (request.session.calls, number)
        body = [start + (request.session.kept if number == polls else b"data:\n\n")]
        return Response(
            200, chain(body, then(hang_up) if cut and number < polls else ()), content_type=EVENTS
        )

    return Quirk(http=http)


def ends_by_closing(request):
    response = request.usual()
    body = response.body if isinstance(response.body, bytes) else b"".join(response.body)
    return response.but(body=body, content_length=None, connection="close")


def hints_first(request):
    request.wfile.write(b"HTTP/1.1 103 Early Hints\r\nlink: </a>\r\n\r\n")
    return request.usual()


def compressed_stream(body):
    packer = zlib.compressobj(wbits=31)
    for chunk in body:
        yield packer.compress(chunk) + packer.flush(zlib.Z_SYNC_FLUSH)
    yield packer.flush()


def stumbles(response, **fields):
    """One call fails, and the session with its state goes on."""
    return on("stumble", response, steps="count stumble count", **fields)


def ends_the_stream(request):
    """As the Python SDK 1.9 does at a method that it does not know."""
    if not request.session:
        return Response(405)
    request.session.stream.put(None)
    return Response(202)


def sse(get=None, post=None, **fields):
    """An HTTP+SSE server. `post` is its response to a POST at the URL of its stream."""

    def http(request):
        if request.command == "GET":
            return get(request) if get else request.usual()
        return post if post and request.path == "/sse" else request.usual()

    return Quirk(http=http, url=SSE, **fields)


OPENING = {
    "nothing odd": Quirk(steps="list echo form sample refuse"),
    **{
        f"probe: {status}": on(PROBE, PAGE.but(status))
        for status in (200, 401, 403, 404, 405, 422, 429, 500, 503)
    },
    "probe: 202": on(PROBE, Response(202)),
    "probe: 500 with an error": on(PROBE, rpc_error(500, -32603)),
    "probe: 400 with an own code that the modern era gave to headers": on(
        PROBE, rpc_error(400, -32020), translates=False
    ),
    "probe: a redirect to a page": on(PROBE, Response(302, location="/login")),
    "probe: empty JSON": on(PROBE, Response(200, content_type=JSON)),
    "probe: an empty stream": on(PROBE, Response(200, content_type=EVENTS)),
    "probe: hangs up": on(PROBE, hang_up),
    "probe: never answered": on(PROBE, stays_open, waits=True),
    "stateless, with JSON": Quirk(http=lambda request: request.usual(as_json=True, stateless=True)),
    "initialized: 200 with a body": changes(INITIALIZED, status=200, body=lambda _: b"OK"),
    "initialized: 204": changes(INITIALIZED, status=204),
    "initialized: 400": changes(INITIALIZED, status=400),
    "initialized: 404": changes(INITIALIZED, status=404),
    "initialized: 500": changes(INITIALIZED, status=500),
    "initialized: a stream that stays open": changes(
        INITIALIZED, status=200, body=lambda _: then(stays_open), headers={"content_type": EVENTS}
    ),
    **{
        f"GET: {status}": on("GET", PAGE.but(status), steps="count count")
        for status in (200, 400, 401, 404, 500)
    },
    "GET: an empty stream": on("GET", Response(200, content_type=EVENTS), steps="count count"),
    "GET: hangs up": on("GET", hang_up, steps="count count"),
    "GET: never answered": on("GET", stays_open, steps="count count"),
    "DELETE: 500": on("DELETE", Response(500), steps="echo reconnect echo"),
    "needs a User-Agent": requires(lambda request: request.headers["user-agent"], 403),
    "needs an Accept on every request": requires(
        lambda request: EVENTS in (request.headers["accept"] or ""), 406
    ),
    "needs the revision in a header": requires(
        lambda request: (
            "initialize" in request.names or request.headers["mcp-protocol-version"] == "2025-11-25"
        )
    ),
    "needs the very Accept of the official clients": requires(
        lambda request: request.command != "POST" or request.headers["accept"] == f"{JSON}, {EVENTS}", 406
    ),
    "needs a length and a bare type": requires(
        lambda request: (
            request.command != "POST"
            or (request.headers["content-length"] and request.headers["content-type"] == JSON)
        ),
        415,
    ),
    "refuses the headers of the modern era": requires(
        lambda request: "mcp-method" not in request.headers, 403
    ),
    "needs its query as written": requires(
        lambda request: request.path == "/mcp?key=a%2Fb+c&flag", url="http://{address}/mcp?key=a%2Fb+c&flag"
    ),
    "redirects with 307": redirects(307),
    "redirects with 308": redirects(308),
    "modern: nothing odd": Quirk(era="modern", steps="list echo form sample refuse"),
    "modern: JSON": changes("POST", True, era="modern"),
    "modern: gives a session id": changes("POST", headers={"mcp_session_id": "1"}, era="modern"),
    "modern: 500 to all but its own requests": requires(
        lambda request: "mcp-method" in request.headers, 500, era="modern"
    ),
    "modern: a cookie by redirect": Quirk(http=sets_a_cookie_by_redirect, era="modern"),
}

SESSIONS = {
    "cookies of a balancer": Quirk(http=balancer, steps="count count form"),
    "a cookie by redirect": Quirk(http=sets_a_cookie_by_redirect),
    **{f"after a restart: {status}": restarts(status) for status in (400, 401, 404)},
    "expires unless pinged": Quirk(
        http=expires_when_idle, steps="count idle count", translates=False, waits=True
    ),
    "has only one session": on("initialize", has_one_session, steps="list count form count"),
    "one call gets 401": stumbles(Response(401)),
    "one call gets 500": stumbles(PAGE.but(500)),
    "one call gets 429": stumbles(Response(429, b"Slow down", retry_after=137)),
    "one call gets 403": stumbles(
        Response(403, www_authenticate='Bearer error="insufficient_scope", scope="a"')
    ),
    "one call gets 400": stumbles(PAGE.but(400)),
    "one call gets 502": stumbles(PAGE.but(502)),
    "one call gets a page": stumbles(PAGE),
    "one call gets an empty stream": stumbles(Response(200, content_type=EVENTS)),
    "one call is hung up on": stumbles(hang_up, sdk="typescript"),
}

RESPONSES = {
    "202, and the result on the GET stream": replies_on_the_get_stream(Response(202), steps="echo form"),
    "an empty stream, and the result on the GET stream": replies_on_the_get_stream(
        Response(200, content_type=EVENTS)
    ),
    "asks on the GET stream": on("form", asks_on_the_get_stream, steps="echo form"),
    "ends each GET stream after one message": Quirk(http=ends_each_get_stream, steps="form form"),
    **{f"an answer gets {status}": answers_get(status) for status in (200, 500)},
    "resumed": resumes(),
    "resumed after a cut": resumes(cut=True),
    "resumed many times": resumes(polls=6),
    "201": changes("tools/call", status=201),
    "103 first": on("POST", hints_first),
    "no length, and the connection closes": on("POST", ends_by_closing),
    "a header of 40 kB": changes("POST", headers={"content_security_policy": "a" * 40_000}),
    "a header that is not ASCII": changes("POST", headers={"server": "café"}),
    "JSON: a type with capitals and a charset": changes(
        "POST", True, headers={"content_type": "Application/JSON;charset=UTF-8"}
    ),
    "JSON: the type application/json-rpc": changes(
        "POST", True, headers={"content_type": "application/json-rpc"}
    ),
    "JSON: the type twice": changes("POST", True, headers={"content_type": [JSON, JSON]}),
    "JSON: gzip": changes("echo", True, body=gzip.compress, headers={"content_encoding": "gzip"}),
    "JSON: Brotli": changes(
        "echo", True, body=brotli.compress, headers={"content_encoding": "br"}, sdk="typescript"
    ),
    "JSON: deflate": changes("echo", True, body=zlib.compress, headers={"content_encoding": "deflate"}),
    "JSON: an encoding that is none": changes("echo", True, headers={"content_encoding": "utf-8"}),
    "JSON: a batch of one": changes("echo", True, body=lambda body: b"[%s]" % body, sdk="typescript"),
    "JSON: a byte order mark": changes("echo", True, body=lambda body: BOM + body, sdk="typescript"),
    "JSON: on many lines": changes(
        "echo", True, body=lambda body: json.dumps(json.loads(body), indent=2).encode()
    ),
    **{
        f"JSON: an error with {status}": changes("refuse", True, status, steps="count refuse count")
        for status in (400, 500)
    },
    "JSON: an error with a null id": changes(
        "refuse", True, body=lambda body: encode(json.loads(body) | {"id": None}), steps="refuse echo"
    ),
    "events: CRLF, no name and no space": events(b"data:%s\r\n\r\n"),
    "events: CR": events(b"event: message\rdata: %s\r\r: more\r"),
    "events: comments and unknown fields": events(b": hello\n\nretry: soon\nodd\ndata: %s\n: bye\n\n"),
    "events: an empty one first": events(b"id: 1\ndata:\n\ndata: %s\n\n"),
    "events: one of another kind first": events(b"event: ping\ndata: {}\n\ndata: %s\n\n"),
    "events: one that is not JSON first": events(
        b"data: hello\n\ndata: %s\n\ndata: [DONE]\n\n", sdk="typescript"
    ),
    "events: a byte order mark": events(BOM + b"data: %s\n\n", sdk="typescript"),
    "events: not UTF-8": events(b": caf\xe9\ndata: %s\n\n"),
    "events: data on many lines": Quirk(frame=lambda message: event(message).replace(b", ", b",\ndata: ")),
    "events: another id in the reply": Quirk(frame=lambda message: event(message | {"id": "other"})),
    "events: 2 MB": changes(
        "echo", body=lambda body: (each.replace(b"llo", b"o" * 2**21) for each in body), sdk="typescript"
    ),
    "events: a byte at a time": changes("echo", body=lambda body: (bytes([each]) for each in b"".join(body))),
    "events: gzip": changes(
        "tools/call", body=compressed_stream, headers={"content_encoding": "gzip"}, steps="echo form"
    ),
    "events: open after the result": changes("tools/call", body=lambda body: chain(body, then(stays_open))),
    "events: cut after the result": changes("tools/call", body=lambda body: chain(body, then(hang_up))),
}

HTTP_SSE = {
    "SSE: nothing odd": sse(steps="list echo form sample refuse"),
    "SSE: a relative endpoint": sse(lambda request: request.usual_sse("messages")),
    "SSE: an absolute endpoint": sse(
        lambda request: request.usual_sse(f"http://{request.headers['host']}/m")
    ),
    "SSE: other events before the endpoint": sse(
        lambda request: (usual := request.usual()).but(
            body=chain([b": hi\n\nevent: ping\ndata: 1\n\n"], usual.body)
        )
    ),
    **{
        f"SSE: a POST to the stream gets {status}": sse(post=PAGE.but(status))
        for status in (200, 403, 404, 500)
    },
    "SSE: a POST to the stream opens one": on(
        "POST",
        lambda request: (
            request.usual()
            if request.session
            else Response(
                200,
                chain([b"event: endpoint\ndata: /messages?session=1\n\n"], then(stays_open)),
                content_type=EVENTS,
            )
        ),
        url=SSE,
    ),
    "SSE: the probe ends the stream": on(PROBE, ends_the_stream, url=SSE),
    "SSE: one call gets 500": stumbles(PAGE.but(500), url=SSE, sdk="typescript"),
    "SSE: the stream redirects with 302": sse(
        lambda request: request.usual() if "moved" in request.path else Response(302, location="/moved/sse")
    ),
    "SSE: messages get 200": changes("tools/call", status=200, url=SSE),
    "SSE: a cookie by redirect": Quirk(http=sets_a_cookie_by_redirect, url=SSE),
}

QUIRKS = OPENING | SESSIONS | RESPONSES | HTTP_SSE
