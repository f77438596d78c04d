"""The steps that a script may hold."""

import json
import os
import queue
import subprocess
import sys
import threading
import time

from tests.support.puppet import META, PATIENCE


class NoReply(Exception):
    pass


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
