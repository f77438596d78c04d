"""An odd server at a loopback URL, in threads. A path that ends in /sse speaks HTTP+SSE."""

import json
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import Empty, SimpleQueue
from threading import Thread

from tests.differential.odd.server import SECONDS, Session, encode, error, names

JSON, EVENTS = "application/json", "text/event-stream"


class Response:
    """A `body` of bytes is sent with its length, and any other is iterated for chunks.

    Headers are keywords, with underscores for dashes. A list repeats the header, and None leaves it out.
    """

    def __init__(self, status, body=b"", **headers):
        self.status, self.body, self.headers = status, body, headers

    def but(self, status=None, body=None, **headers):
        return Response(status or self.status, self.body if body is None else body, **self.headers | headers)


def event(message):
    return b"event: message\ndata: " + encode(message) + b"\n\n"


class Request(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = SECONDS

    def handle(self):
        with suppress(ConnectionError):  # The client has hung up, or a quirk does.
            super().handle()

    def respond(self):
        self.message = json.loads(self.rfile.read(int(self.headers["content-length"] or 0)) or "{}")
        self.names = {self.command, *names(self.message)}
        self.session_id = self.headers["mcp-session-id"] or self.path.partition("?session=")[2]
        self.session = self.server.sessions.get(self.session_id)
        self.write(self.server.quirk.http(self))

    do_GET = do_POST = do_DELETE = respond

    def write(self, response):
        whole = isinstance(response.body, bytes)
        length = {"content_length": len(response.body)} if whole else {"transfer_encoding": "chunked"}
        self.send_response_only(response.status)
        for name, values in (length | response.headers).items():
            for value in values if isinstance(values, list) else [] if values is None else [values]:
                self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if whole:
            self.wfile.write(response.body)
            return
        for chunk in filter(None, response.body):
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
        self.wfile.write(b"0\r\n\r\n")

    def usual(self, as_json=False, stateless=False):
        """Serve the request as the specification has it, by default with a session and a stream."""
        if self.path.endswith("/sse") or "?session=" in self.path:
            return self.usual_sse()
        headers = {}
        if stateless or self.server.quirk.era == "modern":
            if self.command != "POST":
                return Response(405)
            self.session = self.server.only_session
        elif "initialize" in self.names:
            headers["mcp_session_id"] = self.open_session()
        elif not self.session:
            body = encode(error({}, -32000, "No valid session"))
            return Response(404 if self.session_id else 400, body, content_type=JSON)
        if self.command == "GET":
            return Response(200, self.frames(self.pushed()), content_type=EVENTS)
        if self.command == "DELETE":
            self.server.sessions.pop(self.session_id).stream.put(None)
            return Response(200)
        replies = self.session.receive(self.message)
        if not {"id", "method"} <= self.message.keys():
            return Response(202)
        if as_json:
            return Response(200, encode(list(replies)[-1]), content_type=JSON, **headers)
        return Response(200, self.frames(replies), content_type=EVENTS, **headers)

    def usual_sse(self, endpoint="/messages"):
        if self.command == "GET":
            first = f"event: endpoint\ndata: {endpoint}?session={self.open_session()}\n\n".encode()
            return Response(200, self.frames(self.pushed(first)), content_type=EVENTS)
        if not self.session:
            return Response(405)
        self.push()
        return Response(202, b"Accepted")

    def open_session(self):
        self.session = Session(self.server.quirk, self.server.journal)
        self.session.stream = SimpleQueue()
        self.server.sessions[name := uuid.uuid4().hex] = self.session
        self.server.streams.append(self.session.stream)
        return name

    def push(self):
        """Serve the message in the background, and send the replies on the session's GET stream."""
        replies, stream = self.session.receive(self.message), self.session.stream
        Thread(target=lambda: list(map(stream.put, replies)), daemon=True).start()

    def pushed(self, first=b": open\n\n"):
        yield first
        with suppress(Empty):
            yield from iter(lambda: self.session.stream.get(timeout=SECONDS), None)

    def frames(self, messages):
        frame = self.server.quirk.frame or event
        return (each if isinstance(each, bytes) else frame(each) for each in messages)

    def log_message(self, *_):
        """The bridge's log tells more."""


@contextmanager
def serving(quirk, journal):
    """Yield the URL of a new server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Request) as server:
        server.quirk, server.journal = quirk, journal
        server.sessions, server.streams, server.only_session = {}, [], Session(quirk, journal)
        (thread := Thread(target=server.serve_forever, args=(0.02,))).start()
        try:
            yield quirk.url.format(address=f"127.0.0.1:{server.server_port}")
        finally:
            server.shutdown()
            thread.join()
            for stream in server.streams:
                stream.put(None)
