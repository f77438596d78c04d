"""A session of either era, and its answer to each method."""

import itertools
import json
import os
from contextlib import suppress
from pathlib import Path

from tests.support.puppet import CAPABILITIES, INFO, META, MODERN, is_modern
from tests.support.puppet.script import ModernRun, NoReply, Run
from tests.support.puppet.tasks import Tasks


class Session:
    """`options` are those of `Puppet`. `write(text, about)` sends a line that concerns request `about`."""

    modern = False

    def __init__(self, runtime, home, options, name, write):
        self.home, self.options, self.name, self.write = Path(home), options, name, write
        self.runtime, self.changed = runtime, runtime.condition()
        self.ids = itertools.count()
        self.answers = {}
        self.capabilities = None
        self.attempts = 0
        self.arrivals = {}
        self.tasks = options.setdefault("task_store", Tasks()) if options.get("tasks") else None

    def note(self, entry):
        descriptor = os.open(self.home / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        os.write(descriptor, json.dumps({"session": self.name, **entry}).encode() + b"\n")
        os.close(descriptor)

    def send(self, about=None, **message):
        self.write(json.dumps({"jsonrpc": "2.0", **message}), about)

    def receive(self, line):
        message = json.loads(line)
        self.note({**message, "line": line} if len(line) < 10_000 else {"method": message.get("method")})
        if "method" not in message:
            self.answers.setdefault(message["id"], message)
            self.changed.notify()
        elif "id" in message:
            self.runtime.spawn(self.serve, message)
        elif script := self.options.get("on", {}).get(message["method"]):
            self.runtime.spawn(self.play, script)

    async def play(self, script):
        """Play a script that belongs to no request."""
        with suppress(NoReply):
            await Run(self, {}).play(script)

    async def serve(self, request):
        method, params = request["method"], request.get("params", {})
        script = params.get("arguments", {}).get("script") or self.options.get("on", {}).get(method, [])
        run = self.new_run(request)
        if self.modern and method == "tools/call" and (refusal := self.options.get("refuses_modern_calls")):
            script = [["finish", {"error": {"code": -32600, "message": refusal}}]]
        if self.options.get("tasks") and await self.tasks.serve(self, request, script):
            return
        with suppress(NoReply):
            await run.play(script)
            self.send(request["id"], id=request["id"], **self.reply(method, params, run))

    def new_run(self, request):
        return Run(self, request)

    def reply(self, method, params, run):
        return self.plain_reply(method, params, run)

    def plain_reply(self, method, params, run):
        report = json.dumps({"session": self.name, "offered": self.capabilities, "answers": run.answers})
        text = {"type": "text", "text": report}
        match method:
            case "initialize":
                self.capabilities = params["capabilities"]
                result = {
                    "protocolVersion": self.options.get("revision", params["protocolVersion"]),
                    "capabilities": self.options.get("capabilities", CAPABILITIES),
                    "serverInfo": INFO,
                    "instructions": "Pull the strings.",
                }
            case "tools/list":
                result = {"tools": self.options.get("tools", [])}
            case "prompts/list" if "prompts" in self.options:
                result = {"prompts": self.options["prompts"]}
            case "prompts/list":
                result = {"prompts": [{"name": self.name}], "nextCursor": f"after-{self.name}"}
            case "resources/list":
                result = {"resources": self.options.get("resources", [])}
            case "tools/call":
                result = {"content": [text]}
            case "prompts/get":
                result = {"messages": [{"role": "user", "content": text}]}
            case "resources/read":
                result = {"contents": [{"uri": params["uri"], "text": report}]}
            case "resources/subscribe" if "missing" in params["uri"]:
                return {"error": {"code": -32002, "message": "No such resource"}}
            case "ping" | "logging/setLevel" | "resources/subscribe" | "resources/unsubscribe":
                result = {}
            case "completion/complete":
                result = {"completion": {"values": [params["argument"]["value"] + "thon"]}}
            case "vendor/echo":
                result = {"echo": params}
            case _:
                return {"error": {"code": -32601, "message": "Method not found"}}
        return {"result": result}


class ModernSession(Session):
    """A modern-only server. Each retry plays the script from its start."""

    modern = True

    def __init__(self, runtime, home, options, name, write, listeners=None):
        super().__init__(runtime, home, options, name, write)
        self.listeners = [] if listeners is None else listeners

    def receive(self, line):
        super().receive(line)
        if (message := json.loads(line)).get("method") == "notifications/cancelled":
            self.listeners[:] = [each for each in self.listeners if each[1] != message["params"]["requestId"]]

    def new_run(self, request):
        return ModernRun(self, request)

    def reply(self, method, params, run):
        self.capabilities = params.get("_meta", {}).get(META + "clientCapabilities")
        revision = self.options.get("modern_revision", MODERN)
        if self.capabilities is None or params["_meta"].get(META + "protocolVersion") != revision:
            data = {"supported": [revision], "requested": params.get("protocolVersion", "")}
            return {"error": {"code": -32022, "message": "Unsupported protocol version", "data": data}}
        if method == "subscriptions/listen":
            uris = [
                uri
                for uri in params["notifications"].get("resourceSubscriptions", [])
                if "missing" not in uri
            ]
            honoured = params["notifications"] | {"resourceSubscriptions": uris}
            self.listeners.append((self, run.id))
            acknowledgement = {"notifications": honoured, "_meta": {META + "subscriptionId": run.id}}
            run.notify("notifications/subscriptions/acknowledged", acknowledgement)
            raise NoReply
        if method == "server/discover":
            capabilities = self.options.get("capabilities", CAPABILITIES)
            reply = {
                "result": {
                    "supportedVersions": [revision],
                    "capabilities": capabilities,
                    "instructions": "Pull.",
                }
            }
        else:
            reply = self.plain_reply(method, params, run)
        if "result" in reply:
            reply["result"] |= {"resultType": "complete", "_meta": {META + "serverInfo": INFO}}
            if method.endswith(("/list", "/discover")):
                reply["result"] |= self.options.get("hints", {"ttlMs": 0, "cacheScope": "public"})
        return reply


class BothEras:
    """A process of both eras. `options["both"]` says how it chooses, as real SDKs do.

    "first": it keeps to the era of the first request. "initialize": it is modern until that is sent.
    """

    def __init__(self, *arguments):
        self.legacy, self.modern = Session(*arguments), ModernSession(*arguments)
        self.note, self.play, self.options = self.legacy.note, self.legacy.play, self.legacy.options
        self.chosen = None

    def receive(self, line):
        if json.loads(line).get("method") == "initialize":
            self.chosen = (self.options["both"] == "first" and self.chosen) or self.legacy
        self.chosen = self.chosen or self.modern
        self.chosen.receive(line)


def process_session(runtime, home, options, pid, write):
    """Begin the one session of a process. `write(data)` puts bytes on its standard output."""

    def write_line(text, about):
        write((text + options.get("newline", "\n")).encode())

    kind = ModernSession if is_modern(home) else BothEras if options.get("both") else Session
    session = kind(runtime, home, options, str(pid), write_line)
    session.note({"mark": "started"})
    return session
