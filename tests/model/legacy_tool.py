"""What the simulated server does with one call.

It keeps to the limits in docs/sessions.md: it never asks after it has answered the call, nor later after a
cancel than the bridge remembers the call.
"""

import trio

from tests.model.wire import unknown_fields

TOOLS = {"silent": 0, "seldom": 0.3, "curious": 1}  # with the chance that a call asks
_METHODS = {"elicitation": "elicitation/create", "sampling": "sampling/createMessage"}
_PAUSES = (0, 0, 0.001, 0.025, 0.075, 0.3, 1, 2)
_STICKY_MEMORY = 10


class Tool:
    def __init__(self, process, id, params):
        self.work = trio.CancelScope()
        self._process, self._id, self._params = process, id, params
        self._history, self._rng = process.history, process.rng
        self._call = self._history.calls[params["arguments"]["tag"]]

    async def run(self):
        with self.work:
            await self._work()
            self._reply()
            return
        await self._after_cancel()

    async def _work(self):
        rng, process = self._rng, self._process
        asks = rng.random() < TOOLS[self._params["name"]]
        for _ in range(rng.randint(1, 3) if asks else 0):
            await self._step()
            await self._round()
        await self._step()
        if rng.random() < 0.08:
            await trio.sleep(rng.choice([6, process.settings.call_timeout, 100]))

    async def _step(self):
        rng, process = self._rng, self._process
        await trio.sleep(rng.choice(_PAUSES))
        if (token := self._params.get("_meta", {}).get("progressToken")) is not None:
            progress = {"progressToken": token, "progress": 1, **unknown_fields(self._call.tag)}
            process.write(method="notifications/progress", params=progress)
        if rng.random() < 0.1:
            process.ask(None, "ping", {})
        if rng.random() < process.mishaps / 3:
            process.crash()

    async def _round(self):
        rng, questions = self._rng, []
        for _ in range(rng.choice([1, 1, 2, 3])):
            questions.append(self._ask())
            await trio.sleep(rng.choice([0, 0, 0, 0.01, 0.025, 0.5]))
        with trio.move_on_after(rng.choice([0, 0.025, 0.5, 3]) if rng.random() < 0.2 else float("inf")):
            for question in questions:
                await question.heard.wait()
        for question in questions:
            if not question.heard.is_set() and rng.random() < 0.7:
                self._history.note("question withdrawn", self._call.tag)
                question.withdrawn = True
                self._process.write(method="notifications/cancelled", params={"requestId": question.id})

    def _ask(self):
        offered = [kind for kind in _METHODS if kind in self._process.offered]
        kind = self._rng.choice(offered if offered and self._rng.random() < 0.95 else list(_METHODS))
        self._call.asked_undeclared |= kind not in self._call.capabilities
        mark = self._history.mark("question")
        if kind == "elicitation":
            params = {"message": "Go on?", "requestedSchema": {"type": "object", "properties": {}}}
        else:
            params = {"messages": [], "maxTokens": 1}
        question = self._process.ask(self._call, _METHODS[kind], params | unknown_fields(mark))
        self._history.questions[mark] = question
        self._history.log("asks", self._call.tag, mark)
        return question

    async def _after_cancel(self):
        rng, settings = self._rng, self._process.settings
        if rng.random() < 0.6:
            remembered = _STICKY_MEMORY if settings.sessions == "sticky" else settings.call_timeout
            if rng.random() < 0.5:
                await trio.sleep(rng.choice([0, 0.1, 1, 1.9, 2, 4]))
            else:
                with trio.move_on_after(remembered - 0.5):
                    await self._process.next_call.wait()  # the worst moment to ask
            self._history.note("question after a cancel", self._call.tag)
            await self._ask().heard.wait()
        if rng.random() < 0.5:
            self._history.note("cancelled call answered", self._call.tag)
            self._reply()
        else:
            self._history.note("cancelled call never answered", self._call.tag)

    def _reply(self):
        own = unknown_fields(self._call.tag)
        if self._rng.random() < 0.15:
            self._call.reply = {"error": {"code": 7, "message": "It failed.", "data": own}}
        else:
            self._call.reply = {"result": {"content": [], "messages": [], **own}}
        self._process.write(id=self._id, **self._call.reply)
