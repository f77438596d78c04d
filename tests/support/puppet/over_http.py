"""The puppet over Streamable HTTP of either era, or HTTP+SSE, whatever carries the requests."""

import copy
import itertools
import json
from contextlib import suppress

from tests.support.puppet import MODERN, is_modern
from tests.support.puppet.sessions import ModernSession, Session


def is_reply(text):
    return '"method"' not in text[:60]


class HttpRequest:
    """A request as the puppet sees it: `command`, `path`, `headers`, `body`, and the JSON-RPC `message`.

    What carries it supplies `begin(status, headers)`, `write(text)` and `async disconnected()`.
    """

    def answer(self, status, body="", **headers):
        headers = {"content_type": "application/json", "content_length": len(body.encode())} | headers
        self.begin(status, {name.replace("_", "-"): str(value) for name, value in headers.items()})
        self.write(body)


class EventStream:
    """Events that outlive a connection, so that they can be resumed. None ends one connection."""

    def __init__(self, runtime, name):
        self.name = name
        self.events = []
        self.changed = runtime.condition()
        self.done = False
        self.readers = 0

    def add(self, text, last=False):
        self.events.append(text)
        if last:
            self.done = True
        self.changed.notify()

    async def read(self, start, take):
        """Call `take(id, text)` for each event from `start` on, until the connection should end."""
        for index in itertools.count(start):
            await self.changed.until(lambda index=index: index < len(self.events) or self.done)
            if index >= len(self.events) or self.events[index] is None:
                return
            take(f"{self.name}/{index + 1}", self.events[index])


class HttpSession(Session):
    def __init__(self, runtime, home, options, name):
        super().__init__(runtime, home, options, name, self.route)
        self.streams = {"get": EventStream(runtime, "get")}

    def route(self, text, about):
        last = text is not None and is_reply(text)
        if about is None or (self.options.get("on_get") and text is not None and not last):
            if self.streams["get"].readers:  # as in the SDKs, it is lost if nobody listens
                self.streams["get"].add(text)
        else:
            self.streams[str(about)].add(text, last=last)


class HttpEndpoint:
    """The puppet's sessions behind one URL. A subclass passes each `HttpRequest` to `serve`."""

    def __init__(self, runtime, home, options, port):
        self.runtime, self.home, self.options = runtime, home, options
        self.server_port, self.url = port, f"http://127.0.0.1:{port}/mcp"
        self.numbers = itertools.count(1)
        self.sessions = {}
        self.requests = []
        self.listeners = []
        self.unknown_session = (404,)
        self.intercept = lambda request: False  # returns true if it has answered the request

    def forget(self, *names):
        for name in names or list(self.sessions):
            for stream in list(self.sessions.pop(name).streams.values()):
                stream.add(None, last=True)

    def end_streams(self):
        """End every session and stream, as a restart would."""
        self.forget()
        for session, id in list(self.listeners):
            session.write(None, id)
        self.listeners.clear()

    async def serve(self, request):
        request.message = json.loads(request.body or "{}")
        self.requests.append(copy.copy(request))  # on a socket, one object serves a whole connection
        with suppress(ConnectionError):  # the bridge closes connections whenever it likes
            if self.intercept(request):
                return
            is_modern_request = request.headers.get("mcp-protocol-version") == MODERN
            if is_modern(self.home) or (self.options.get("both") and is_modern_request):
                await self._serve_modern(request)
            elif self.options.get("sse"):
                await self._serve_sse(request)
            else:
                await self._serve_legacy(request)

    async def _stream(self, request, session, stream, start=0, opening=""):
        def send(id, text):
            event = self.options.get("event", "data: {}\n\n").replace("{}", text)
            request.write(f"id: {id}\n{event}" if self.options.get("resumable") else event)

        stream.readers += 1
        kind = "text/event-stream; charset=utf-8"
        request.begin(200, {"content-type": kind, "mcp-session-id": session.name, "connection": "close"})
        request.write(opening)
        if self.options.get("resumable"):
            request.write(f"id: {stream.name}/{start}\nretry: 50\ndata:\n\n")
        await stream.read(start, send)

    async def _serve_modern(self, request):
        stream = EventStream(self.runtime, "modern")
        if request.command != "POST" or "id" not in request.message:
            request.answer(202 if request.command == "POST" else 405)
            return

        def write(text, about):
            stream.add(text, last=text is None or is_reply(text))

        async def watch():
            await request.disconnected()
            if not stream.done:
                session.note({"mark": "disconnected"})
                self.listeners[:] = [each for each in self.listeners if each[0] is not session]
                stream.add(None, last=True)

        session = ModernSession(self.runtime, self.home, self.options, "modern", write, self.listeners)
        if request.headers["mcp-protocol-version"] != self.options.get("modern_revision", MODERN):
            refusal = session.reply("", {}, None)
            request.answer(400, json.dumps({"jsonrpc": "2.0", "id": request.message["id"], **refusal}))
            return
        self.runtime.spawn(watch)
        session.receive(request.body)
        await self._stream(request, session, stream)

    async def _serve_sse(self, request):
        name = request.path.partition("?to=")[2]
        if request.command == "GET":
            name, stream = f"session-{next(self.numbers)}", EventStream(self.runtime, "get")
            session = Session(self.runtime, self.home, self.options, name, lambda text, _: stream.add(text))
            self.sessions[name], session.streams = session, {"get": stream}
            endpoint = self.options.get("endpoint", "messages")
            await self._stream(
                request, session, stream, 0, f"event: endpoint\ndata: {endpoint}?to={name}\n\n"
            )
        elif name in self.sessions:
            self.sessions[name].receive(request.body)
            request.answer(202, "Accepted")
        else:
            request.answer(404 if name else 405)

    async def _serve_legacy(self, request):
        if request.message.get("method") == "initialize":
            session = HttpSession(self.runtime, self.home, self.options, f"session-{next(self.numbers)}")
            self.sessions[session.name] = session
            await self._post(request, session)
        elif "mcp-session-id" not in request.headers:
            request.answer(400, "Bad Request: Missing session ID")
        elif not (session := self.sessions.get(request.headers["mcp-session-id"])):
            request.answer(*self.unknown_session)
        elif request.command == "DELETE":
            self.forget(session.name)
            request.answer(200)
        else:
            await (self._post if request.command == "POST" else self._get)(request, session)

    async def _post(self, request, session):
        message = request.message
        if "method" not in message or "id" not in message:
            session.receive(request.body)
            request.answer(self.options.get("accepted", 202))
            return
        stream = session.streams[str(message["id"])] = EventStream(self.runtime, message["id"])
        session.receive(request.body)
        if self.options.get("json"):
            texts = []
            await stream.read(0, lambda _, text: texts.append(text))
            if texts:
                request.answer(200, texts[-1], mcp_session_id=session.name)
        else:
            await self._stream(request, session, stream)

    async def _get(self, request, session):
        name, _, start = request.headers.get("last-event-id", "get").partition("/")
        stream = session.streams[name]
        start = int(start or len(stream.events))
        while stream.events[start : start + 1] == [None]:
            start += 1
        await self._stream(request, session, stream, start)
