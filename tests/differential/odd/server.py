"""A small, correct MCP server of either era, and the ways in which a quirk can bend it.

It shares no code with the bridge or an SDK, and imports little, since it is started hundreds of times.
"""

import json
from queue import SimpleQueue

MODERN = "2026-07-28"
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
INFO = {"name": "odd", "version": "1"}
SECONDS = 30  # No wait is longer, so no thread outlives its test by much.
QUESTIONS = {
    "form": {
        "method": "elicitation/create",
        "params": {
            "message": "Your name?",
            "requestedSchema": {"type": "object", "properties": {"name": {"type": "string"}}},
        },
    },
    "sample": {
        "method": "sampling/createMessage",
        "params": {"messages": [{"role": "user", "content": {"type": "text", "text": "?"}}], "maxTokens": 9},
    },
}
TOOLS = [
    {"name": name, "inputSchema": {"type": "object"}} for name in ("echo", "count", "refuse", *QUESTIONS)
]


def encode(message):
    return json.dumps(message, ensure_ascii=False).encode()


def result(request, value):
    return {"jsonrpc": "2.0", "id": request.get("id"), "result": value}


def error(request, code, message="Refused", **more):
    return {"jsonrpc": "2.0", "id": request.get("id"), "error": {"code": code, "message": message, **more}}


def said(text):
    return {"content": [{"type": "text", "text": text}]}


def is_modern(message):
    return VERSION_KEY in message.get("params", {}).get("_meta", {})


def names(message):
    """What a quirk can call this message: its method and, for a call, the tool."""
    return {message.get("method"), message.get("params", {}).get("name")} - {None}


class Quirk:
    """One way to be odd.

    The server's side:

    - `era` is the one in which a client can use it with no bridge.
    - `rpc(session, message)` gives the messages to send in reply; the usual are `session.usual(message)`.
    - `frame(message)` gives the bytes of a line or an event; the usual differ by transport.
    - `http(request)` gives the HTTP response; the usual is `request.usual()`.

    The client's side:

    - `sdk` names an official client that copes with it, and `options` are for that client.
    - `steps` are what the client does (see clients.py), and `url` is the form of the server's URL.
    - `translates` is false if a client of the other era cannot take the steps, or is meant to fare otherwise.
    - `waits` is true if it takes seconds of real time.
    """

    era = "legacy"
    rpc = staticmethod(lambda session, message: session.usual(message))
    frame = None
    http = staticmethod(lambda request: request.usual())
    sdk = "python"
    options = None
    steps = "list echo echo"
    url = "http://{address}/mcp"
    translates = True
    waits = False

    def __init__(self, **fields):
        assert all(hasattr(Quirk, name) for name in fields)
        vars(self).update(fields)


class Session:
    """One process, or one HTTP session. The file `journal` counts the runs of tools over all sessions."""

    def __init__(self, quirk, journal):
        self.quirk = quirk
        self.journal = journal
        self.seen = []  # the requests and notifications so far, with the present one last
        self.answers = SimpleQueue()
        self.calls = 0

    def receive(self, message):
        if "method" not in message:
            self.answers.put(message)
            return []
        self.seen.append(message)
        return self.quirk.rpc(self, message)

    def usual(self, message, era=None):
        if "id" not in message:
            return
        modern = (era or self.quirk.era) == "modern"
        method, params = message["method"], message.get("params", {})
        if modern and not is_modern(message):
            yield error(message, -32022, data={"supported": [MODERN], "requested": "2025-11-25"})
            return
        if method == "tools/call" and params["name"] == "refuse":
            yield error(message, -31000, "out of tea", data={"cups": 0})
            return
        cached = {"ttlMs": 0, "cacheScope": "private"} if modern else {}
        if method == "initialize":
            value = {
                "protocolVersion": params["protocolVersion"],
                "capabilities": {"tools": {}},
                "serverInfo": INFO,
            }
        elif method == "server/discover" and modern:
            value = {"supportedVersions": [MODERN], "capabilities": {"tools": {}}, **cached}
        elif method == "ping":
            value = {}
        elif method == "tools/list":
            value = {"tools": TOOLS, **cached}
        elif method == "tools/call":
            value = yield from self.call(params, modern)
        else:
            yield error(message, -32601, "Method not found")
            return
        if modern:
            value = {"resultType": "complete", "_meta": {"io.modelcontextprotocol/serverInfo": INFO}, **value}
        yield result(message, value)

    def call(self, params, modern):
        name = params["name"]
        if name in QUESTIONS and modern and "inputResponses" not in params:
            return {"resultType": "input_required", "inputRequests": {"only": QUESTIONS[name]}}
        self.calls += 1
        with open(self.journal, "ab") as journal:  # noqa: PTH123 (pathlib is slow to import)
            journal.write(b".")
            run = journal.tell()
        if name == "count":
            return said(f"run {run}: call {self.calls} of this session")
        if name not in QUESTIONS:
            return said(f"run {run}: héllo 🌉")
        if modern:
            answer = params["inputResponses"]["only"]
        else:
            answer = (yield from self.ask(QUESTIONS[name]))["result"]
        return said(f"run {run}: {json.dumps(answer['content'], sort_keys=True)}")

    def ask(self, question):
        yield {"jsonrpc": "2.0", "id": 0, **question}
        return self.answers.get(timeout=SECONDS)
