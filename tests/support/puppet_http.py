"""The puppet over Streamable HTTP of either era, or HTTP+SSE, in threads of the test's own process."""

import copy
import itertools
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.puppet import is_modern
from tests.support.puppet.sessions import ModernSession, Session


def is_reply(text):
    return '"method"' not in text[:60]


class EventStream:
    """Events that outlive a connection, so that they can be resumed. None ends one connection."""

    def __init__(self, name):
        self.name = name
        self.events = []
        self.changed = threading.Condition()
        self.done = False
        self.readers = 0

    def add(self, text, last=False):
        with self.changed:
            self.events.append(text)
            self.done |= last
            self.changed.notify_all()

    def read(self, start):
        for index in itertools.count(start):
            with self.changed:
                self.changed.wait_for(lambda index=index: index < len(self.events) or self.done, 120)
                if index >= len(self.events) or self.events[index] is None:
                    return
            yield f"{self.name}/{index + 1}", self.events[index]


class HttpSession(Session):
    def __init__(self, home, options, name):
        super().__init__(home, options, name, self.route)
        self.streams = {"get": EventStream("get")}

    def route(self, text, about):
        last = text is not None and is_reply(text)
        if about is None or (self.options.get("on_get") and text is not None and not last):
            if self.streams["get"].readers:  # as in the SDKs, it is lost if nobody listens
                self.streams["get"].add(text)
        else:
            self.streams[str(about)].add(text, last=last)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def answer(self, status, body="", **headers):
        self.send_response(status)
        headers = {"content_type": "application/json", "content_length": len(body.encode())} | headers
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body.encode())

    def stream(self, session, stream, start, opening=""):
        options = session.options
        self.close_connection = True
        stream.readers += 1
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("mcp-session-id", session.name)
        self.send_header("connection", "close")
        self.end_headers()
        self.wfile.write(opening.encode())
        if options.get("resumable"):
            self.wfile.write(f"id: {stream.name}/{start}\nretry: 50\ndata:\n\n".encode())
        for id, text in stream.read(start):
            event = options.get("event", "data: {}\n\n").replace("{}", text)
            self.wfile.write((f"id: {id}\n{event}" if options.get("resumable") else event).encode())

    def serve(self):
        puppet = self.server
        self.body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        self.message = json.loads(self.body or "{}")
        puppet.requests.append(copy.copy(self))  # one handler serves a whole connection
        if puppet.intercept(self):
            return
        if is_modern(puppet.home) or puppet.options.get("sse"):
            with suppress(OSError):
                self.serve_modern() if is_modern(puppet.home) else self.serve_sse()
            return
        if "mcp-session-id" not in self.headers and self.message.get("method") != "initialize":
            self.answer(400, "Bad Request: Missing session ID")
            return
        if self.message.get("method") == "initialize":
            session = HttpSession(puppet.home, puppet.options, f"session-{next(puppet.numbers)}")
            puppet.sessions[session.name] = session
        elif not (session := puppet.sessions.get(self.headers["mcp-session-id"])):
            self.answer(*puppet.unknown_session)
            return
        with suppress(OSError):
            getattr(self, self.command.lower())(session)

    do_GET = do_POST = do_DELETE = serve

    def serve_modern(self):
        puppet, stream = self.server, EventStream("modern")
        if self.command != "POST" or "id" not in self.message:
            self.answer(202 if self.command == "POST" else 405)
            return

        def write(text, about):
            stream.add(text, last=text is None or is_reply(text))

        def watch():
            with suppress(OSError):
                self.connection.recv(1)
            if not stream.done:
                session.note({"mark": "disconnected"})
                puppet.listeners[:] = [each for each in puppet.listeners if each[0] is not session]
                stream.add(None, last=True)

        session = ModernSession(puppet.home, puppet.options, "modern", write, puppet.listeners)
        if self.headers["mcp-protocol-version"] != "2026-07-28":
            refusal = session.reply("", {}, None)
            self.answer(400, json.dumps({"jsonrpc": "2.0", "id": self.message["id"], **refusal}))
            return
        threading.Thread(target=watch, daemon=True).start()
        session.receive(self.body)
        self.stream(session, stream, 0)

    def serve_sse(self):
        puppet, name = self.server, self.path.partition("?to=")[2]
        if self.command == "GET":
            name, stream = f"session-{next(puppet.numbers)}", EventStream("get")
            puppet.sessions[name] = session = Session(
                puppet.home, puppet.options, name, lambda text, _: stream.add(text)
            )
            session.streams = {"get": stream}
            endpoint = puppet.options.get("endpoint", "messages")
            self.stream(session, stream, 0, f"event: endpoint\ndata: {endpoint}?to={name}\n\n")
        elif name in puppet.sessions:
            puppet.sessions[name].receive(self.body)
            self.answer(202, "Accepted")
        else:
            self.answer(404 if name else 405)

    def post(self, session):
        if "method" not in self.message or "id" not in self.message:
            session.receive(self.body)
            self.answer(session.options.get("accepted", 202))
            return
        stream = session.streams[str(self.message["id"])] = EventStream(self.message["id"])
        session.receive(self.body)
        if session.options.get("json"):
            self.answer(200, [text for _, text in stream.read(0)][-1], mcp_session_id=session.name)
        else:
            self.stream(session, stream, 0)

    def get(self, session):
        name, _, start = self.headers.get("last-event-id", "get").partition("/")
        stream = session.streams[name]
        start = int(start or len(stream.events))
        while stream.events[start : start + 1] == [None]:
            start += 1
        self.stream(session, stream, start)

    def delete(self, session):
        self.server.forget(session.name)
        self.answer(200)


class HttpPuppet(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, home, options, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.home, self.options = home, options
        self.url = f"http://127.0.0.1:{self.server_port}/mcp"
        self.numbers = itertools.count(1)
        self.sessions = {}
        self.requests = []
        self.listeners = []
        self.unknown_session = (404,)
        self.intercept = lambda request: False  # returns true if it has answered the request
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, request, address):
        """The bridge closes connections whenever it likes."""

    def forget(self, *names):
        for name in names or list(self.sessions):
            for stream in list(self.sessions.pop(name).streams.values()):
                stream.add(None, last=True)

    def close(self):
        self.shutdown()
        self.server_close()
        self.end_streams()

    def end_streams(self):
        """As a restart would."""
        self.forget()
        for session, id in list(self.listeners):
            session.write(None, id)
        self.listeners.clear()
