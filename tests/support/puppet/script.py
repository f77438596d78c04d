"""The steps that a script may hold."""

import json

from tests.support.puppet import META


class NoReply(Exception):
    pass


class Run:
    """One script. Each step is `[method of this class, *arguments]`."""

    def __init__(self, session, request):
        self.session, self.request, self.id = session, request, request.get("id")
        self.runtime = session.runtime
        self.answers = []
        self.asked = []

    async def play(self, script):
        for step, *arguments in script:
            if waiting := getattr(self, step)(*arguments):
                await waiting

    async def _until(self, predicate):
        if not await self.session.changed.until(predicate):
            raise NoReply

    def put(self, method, params=None):
        """Send a request without waiting for its answer."""
        self.asked.append(id := next(self.session.ids))
        self.session.send(self.id, id=id, method=method, params=params or {})

    async def collect(self):
        while self.asked:
            await self._until(lambda: self.asked[0] in self.session.answers)
            answer = self.session.answers.pop(self.asked.pop(0))
            self.answers.append(answer.get("result", answer.get("error")))
            self.session.note({"answered": self.answers[-1]})

    async def ask(self, method, params=None):
        self.put(method, params)
        await self.collect()

    async def together(self, *questions):
        """Send several requests in one write."""
        ids = [next(self.session.ids) for _ in questions]
        batch = [
            {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            for id, (_, method, params) in zip(ids, questions, strict=True)
        ]
        self.asked += ids
        self.session.write(json.dumps(batch), self.id)
        await self.collect()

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

    async def repeat(self, times, *script):
        for _ in range(times):
            await self.play(script)

    async def sleep(self, seconds):
        await self.runtime.sleep(seconds)

    async def gate(self, name):
        """Wait until the test opens this gate."""
        self.mark(f"at {name}")
        await self.runtime.until_exists(self.session.home / name)

    def mark(self, name):
        self.session.note({"mark": name})

    async def meet(self, count):
        """Wait until `count` calls are here at once."""
        arrivals = self.session.arrivals.setdefault(count, [])
        arrivals.append(this := object())
        group_end = (arrivals.index(this) // count + 1) * count
        self.session.changed.notify()
        await self._until(lambda: len(arrivals) >= group_end)

    async def until_attempt(self, count, *script):
        self.session.attempts += 1
        if self.session.attempts < count:
            await self.play(script)

    def needs(self, era):
        """Fail as the Python SDK does when a tool asks in a style that the request's era lacks."""
        if era == "legacy" and self.session.modern:
            words = "this transport context has no back-channel for server-initiated requests."
            self.finish({"error": {"code": -32600, "message": f"Cannot send 'elicitation/create': {words}"}})
        if era == "modern" and not self.session.modern:
            self.finish({"error": {"code": -32603, "message": "Handler returned an invalid result"}})

    def era(self):
        self.answers.append("modern" if self.session.modern else "legacy")

    async def when(self, text, *script):
        """Play a script only if the request holds this text."""
        if text in json.dumps(self.request):
            await self.play(script)

    def go_deaf(self):
        """Read on, and answer nothing more."""
        self.session.receive = lambda line: None
        raise NoReply

    async def block(self, seconds):
        """Read nothing for a while, as a Python server does that runs a synchronous tool."""
        unread, session = [], self.session
        session.receive = unread.append
        await self.runtime.sleep(seconds)
        del session.receive
        for line in unread:
            session.receive(line)

    def set_script(self, method, *script):
        """Give this session another script for a method."""
        self.session.options = self.session.options | {
            "on": self.session.options.get("on", {}) | {method: script}
        }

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
        self.runtime.exit(3)
        raise NoReply

    def stderr(self, text, times=1):
        self.runtime.write_stderr(text * times)

    async def unless_env(self, name, value, *script):
        if self.runtime.environ.get(name) != value:
            await self.play(script)

    def environment(self):
        self.answers.append(dict(self.runtime.environ))

    def set_task_ttl(self, milliseconds):
        self.session.options["tasks"] = milliseconds

    def page(self, pages):
        """Answer a list by its cursor, or "first" for none. Replies come in turn, and the last repeats."""
        replies = pages[self.request.get("params", {}).get("cursor", "first")]
        turn = self.session.options.setdefault("turns", {}).setdefault(json.dumps(replies), [0])
        reply, turn[0] = replies[min(turn[0], len(replies) - 1)], turn[0] + 1
        self.finish(reply) if reply else self.hang()

    def set_tools(self, tools):
        self.session.options["tools"] = tools

    def spawn_stubborn_child(self):
        """Leave a grandchild that ignores EOF and SIGTERM, and become as stubborn."""
        self.answers.append(self.runtime.spawn_stubborn_child())
        self.session.options["stubborn"] = True


class ModernRun(Run):
    def __init__(self, session, request):
        super().__init__(session, request)
        params = request.get("params", {})
        self.known = json.loads(params.get("requestState", "[]")) + list(
            params.get("inputResponses", {}).items()
        )

    async def ask(self, method, params=None):
        await self.together(["ask", method, params or {}])

    async def together(self, *questions):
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
