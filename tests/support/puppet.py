"""A server that does what each call's `script` argument says, and journals what it receives.

Run as a script it speaks stdio; `puppet_http` serves the same sessions over HTTP.
"""

import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

CAPABILITIES = {
    "tools": {"listChanged": True},
    "prompts": {"listChanged": True},
    "resources": {"subscribe": True},
    "completions": {},
    "logging": {},
}
INFO = {"name": "puppet", "version": "1"}
MODERN, META = "2026-07-28", "io.modelcontextprotocol/"
PATIENCE = 60  # no step waits longer


class NoReply(Exception):
    pass


class Session:
    """`options` are those of `Puppet`. `write(text, about)` sends a line that concerns request `about`."""

    def __init__(self, home, options, name, write):
        self.home, self.options, self.name, self.write = Path(home), options, name, write
        self.ids = itertools.count()
        self.answers = {}
        self.capabilities = None
        self.attempts = 0
        self.barriers = {}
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
            self.answers.setdefault(message["id"], queue.Queue()).put(message)
        elif "id" in message:
            threading.Thread(target=self.serve, args=[message], daemon=True).start()
        elif script := self.options.get("on", {}).get(message["method"]):
            threading.Thread(target=Run(self, {}).play, args=[script], daemon=True).start()

    def serve(self, request):
        method, params = request["method"], request.get("params", {})
        script = params.get("arguments", {}).get("script") or self.options.get("on", {}).get(method, [])
        run = self.new_run(request)
        if self.options.get("tasks") and self.tasks.serve(self, request, script):
            return
        with suppress(NoReply, queue.Empty):
            run.play(script)
            self.send(request["id"], id=request["id"], **self.reply(method, params, run))

    def new_run(self, request):
        return Run(self, request)

    def reply(self, method, params, run):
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


class Run:
    """One script. Each step is `[method of this class, *arguments]`."""

    def __init__(self, session, request):
        self.session, self.request, self.id = session, request, request.get("id")
        self.answers = []
        self.asked = []

    def play(self, script):
        for step, *arguments in script:
            getattr(self, step)(*arguments)

    def put(self, method, params=None):
        """Send a request without waiting for its answer."""
        self.asked.append(id := next(self.session.ids))
        self.session.send(self.id, id=id, method=method, params=params or {})

    def collect(self):
        while self.asked:
            answer = self.session.answers.setdefault(self.asked.pop(0), queue.Queue()).get(timeout=PATIENCE)
            self.answers.append(answer.get("result", answer.get("error")))
            self.session.note({"answered": self.answers[-1]})

    def ask(self, method, params=None):
        self.put(method, params)
        self.collect()

    def together(self, *questions):
        """Send several requests in one write."""
        ids = [next(self.session.ids) for _ in questions]
        batch = [
            {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            for id, (_, method, params) in zip(ids, questions, strict=True)
        ]
        self.asked += ids
        self.session.write(json.dumps(batch), self.id)
        self.collect()

    def withdraw(self):
        self.notify("notifications/cancelled", {"requestId": self.asked.pop()})

    def notify(self, method, params=None):
        self.session.send(self.id, method=method, params=params or {})

    def announce(self, method, params=None):
        """Send a notification that concerns no request."""
        self.session.send(method=method, params=params or {})

    def progress(self, value):
        token = self.request["params"].get("_meta", {}).get("progressToken")
        self.notify("notifications/progress", {"progressToken": token, "progress": value})

    def repeat(self, times, *script):
        for _ in range(times):
            self.play(script)

    def sleep(self, seconds):
        time.sleep(seconds)

    def gate(self, name):
        """Wait until the test opens this gate."""
        self.mark(f"at {name}")
        deadline = time.monotonic() + PATIENCE
        while not (self.session.home / name).exists() and time.monotonic() < deadline:
            time.sleep(0.01)

    def mark(self, name):
        self.session.note({"mark": name})

    def meet(self, count):
        """Wait until `count` calls are here at once."""
        self.session.barriers.setdefault(count, threading.Barrier(count)).wait(PATIENCE)

    def until_attempt(self, count, *script):
        self.session.attempts += 1
        if self.session.attempts < count:
            self.play(script)

    def raw(self, text):
        """Write a line as it is, with the request's id for $ID."""
        self.session.write(text.replace("$ID", json.dumps(self.id)), self.id)

    def finish(self, reply):
        self.session.send(self.id, id=self.id, **reply)
        raise NoReply

    def big(self, size, id_last):
        result = {"result": {"content": [{"type": "text", "text": "é" * (size // 2)}]}}
        envelope = {"jsonrpc": "2.0", "id": self.id}
        self.raw(json.dumps(result | envelope if id_last else envelope | result, ensure_ascii=False))
        raise NoReply

    def hang(self):
        raise NoReply

    def hang_up(self):
        """Over HTTP, end the response stream."""
        self.session.write(None, self.id)

    def exit(self):
        os._exit(3)

    def stderr(self, text, times=1):
        sys.stderr.write(text * times)
        sys.stderr.flush()

    def environment(self):
        self.answers.append(dict(os.environ))

    def set_tools(self, tools):
        self.session.options["tools"] = tools

    def spawn_stubborn_child(self):
        """Leave a grandchild that ignores EOF and SIGTERM, and become as stubborn."""
        child = subprocess.Popen(["sh", "-c", f"trap '' TERM; exec sleep {PATIENCE}"])
        self.answers.append(child.pid)
        self.session.options["stubborn"] = True


class ModernSession(Session):
    """A modern-only server. Each retry plays the script from its start."""

    def __init__(self, home, options, name, write, listeners=None):
        super().__init__(home, options, name, write)
        self.listeners = [] if listeners is None else listeners

    def receive(self, line):
        super().receive(line)
        if (message := json.loads(line)).get("method") == "notifications/cancelled":
            self.listeners[:] = [each for each in self.listeners if each[1] != message["params"]["requestId"]]

    def new_run(self, request):
        return ModernRun(self, request)

    def reply(self, method, params, run):
        self.capabilities = params.get("_meta", {}).get(META + "clientCapabilities")
        if self.capabilities is None:
            data = {"supported": [MODERN], "requested": params.get("protocolVersion", "")}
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
                    "supportedVersions": [MODERN],
                    "capabilities": capabilities,
                    "instructions": "Pull.",
                }
            }
        else:
            reply = super().reply(method, params, run)
        if "result" in reply:
            reply["result"] |= {"resultType": "complete", "_meta": {META + "serverInfo": INFO}}
            if method.endswith(("/list", "/discover")):
                reply["result"] |= self.options.get("hints", {"ttlMs": 0, "cacheScope": "public"})
        return reply


class ModernRun(Run):
    def __init__(self, session, request):
        super().__init__(session, request)
        params = request.get("params", {})
        self.known = json.loads(params.get("requestState", "[]")) + list(
            params.get("inputResponses", {}).items()
        )

    def ask(self, method, params=None):
        self.together(["ask", method, params or {}])

    def together(self, *questions):
        known = dict(self.known)
        asked = {
            f"q{len(self.answers) + n}": {"method": m, "params": p} for n, (_, m, p) in enumerate(questions)
        }
        if not asked.keys() <= known.keys():
            result = {
                "resultType": "input_required",
                "inputRequests": asked,
                "requestState": json.dumps(self.known),
            }
            self.finish({"result": result})
        self.answers += [known[key] for key in asked]

    def announce(self, method, params=None):
        for session, id in list(self.session.listeners):
            session.send(id, method=method, params=(params or {}) | {"_meta": {META + "subscriptionId": id}})

    def end_listeners(self):
        while self.session.listeners:
            session, id = self.session.listeners.pop()
            session.send(id, id=id, result={"resultType": "complete"})


class Task(Run):
    """A script that runs as a task, of its session's era."""

    def __init__(self, session, request, name):
        super().__init__(session, request)
        self.name, self.modern = name, isinstance(session, ModernSession)
        self.id = None
        self.state, self.outcome, self.ended = {"status": "working"}, None, threading.Event()
        self.wanted, self.given = {}, queue.Queue()

    def run(self, script):
        with suppress(NoReply, queue.Empty):
            self.play(script)
            self.finish({"result": Session.reply(self.session, "tools/call", {}, self)["result"]})

    def finish(self, reply, status=None):
        if not self.ended.is_set():
            self.outcome, self.state = (
                reply,
                {"status": status or ("failed" if "error" in reply else "completed")},
            )
            self.ended.set()
        raise NoReply

    def cancelled(self):
        self.finish({"error": {"code": -32603, "message": "Cancelled"}}, "cancelled")

    def status(self, message):
        self.state["statusMessage"] = message

    def ask(self, method, params=None):
        if self.modern:
            self.wanted[f"q{len(self.answers)}"] = {"method": method, "params": params or {}}
            self.answers.append(self.given.get(timeout=PATIENCE))
        else:
            super().ask(method, (params or {}) | {"_meta": {META + "related-task": {"taskId": self.name}}})

    def described(self):
        ms, now = "Ms" if self.modern else "", "2026-01-01T00:00:00Z"
        task = {"taskId": self.name, "createdAt": now, "lastUpdatedAt": now, **self.state}
        task |= {f"ttl{ms}": self.session.options["tasks"], f"pollInterval{ms}": 50}
        if self.modern and self.outcome and task["status"] != "cancelled":
            return task | self.outcome
        return (
            task | {"status": "input_required", "inputRequests": dict(self.wanted)} if self.wanted else task
        )


class Tasks:
    """With the option `tasks`, which is their TTL, the tool `job` runs as one whenever the client allows."""

    def __init__(self):
        self.all, self.numbers = {}, itertools.count(1)

    def serve(self, session, request, script):
        method, params, modern = (
            request["method"],
            request.get("params", {}),
            isinstance(session, ModernSession),
        )
        declared = params.get("_meta", {}).get(META + "clientCapabilities", {}).get("extensions", {})
        if params.get("name") == "job" and (META + "tasks" in declared if modern else "task" in params):
            task = Task(session, request, f"task-{next(self.numbers)}")
            self.all[task.name] = task
            created = task.described() | {"resultType": "task"} if modern else {"task": task.described()}
            session.send(request["id"], id=request["id"], result=created)
            task.run(script)
        elif task := self.all.get(params.get("taskId")):
            if method == "tasks/cancel":
                with suppress(NoReply):
                    task.cancelled()
            for key, answer in params.get("inputResponses", {}).items():
                del task.wanted[key]
                task.given.put(answer)
            reply = {"result": task.described() | ({"resultType": "complete"} if modern else {})}
            if method == "tasks/result":
                task.ended.wait(PATIENCE)
                reply = task.outcome
            session.send(request["id"], id=request["id"], **reply)
        else:
            return False
        return True


def is_modern(home):
    return (Path(home) / "modern").exists()


def main(home, options):
    lock = threading.Lock()

    def write(text, about):
        with lock:
            sys.stdout.buffer.write(text.encode() + options.get("newline", "\n").encode())
            sys.stdout.buffer.flush()

    signal.signal(signal.SIGTERM, lambda *_: options.get("stubborn") or os._exit(0))
    session = (ModernSession if is_modern(home) else Session)(home, options, str(os.getpid()), write)
    session.note({"mark": "started"})
    Run(session, {}).play(options.get("at_start", []))
    for line in sys.stdin.buffer:
        session.receive(line.decode())
    if options.get("stubborn"):
        time.sleep(PATIENCE)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
