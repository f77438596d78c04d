"""What a simulated legacy server does with one call.

It keeps to the limits in docs/reference/sessions.md: it never asks after it has answered the call, nor later
after a cancel than the bridge remembers the call. Under `lease = "turn"` it asks nothing more while it waits.
"""

import trio

from tests.model.servers.tool import Tool
from tests.model.wire import TOOLS

_STICKY_MEMORY = 10


class LegacyTool(Tool):
    async def _work(self):
        asks = self._rng.random() < TOOLS[self._params["name"]]
        for _ in range(self._rng.randint(1, 3) if asks else 0):
            await self._step()
            await self._round()
        await self._step()
        await self._linger()
        self._finish()

    async def _round(self):
        rng, questions, takes_turns = self._rng, [], self._process.side.lease == "turn"
        for _ in range(rng.choice([1, 1, 2, 3])):
            questions.append(self._ask())
            if not takes_turns:
                await trio.sleep(rng.choice([0, 0, 0, 0.01, 0.025, 0.5]))
        with trio.move_on_after(rng.choice([0, 0.025, 0.5, 3]) if rng.random() < 0.2 else float("inf")):
            for question in questions:
                await question.heard.wait()
        for question in questions:
            if not question.heard.is_set() and (takes_turns or rng.random() < 0.7):
                self._history.note("question withdrawn", self._call.tag)
                question.withdrawn = True
                self._process.write(method="notifications/cancelled", params={"requestId": question.id})

    def _ask(self):
        mark, method, params = self._draft_question(self._process.offered)
        self._history.questions[mark] = question = self._process.ask(self._call, method, params)
        return question

    async def _after_cancel(self):
        rng, side = self._rng, self._process.side
        if rng.random() < 0.6:
            is_kept = side.sessions == "sticky" or (side.sessions, side.lease) == ("single", "turn")
            remembered = _STICKY_MEMORY if is_kept else side.timeouts.call
            if rng.random() < 0.5:
                await trio.sleep(rng.choice([0, 0.1, 1, 1.9, 2, 4]))
            else:
                with trio.move_on_after(remembered - 0.5):
                    await self._process.next_call.wait()  # the worst moment to ask
            self._history.note("question after a cancel", self._call.tag)
            await self._ask().heard.wait()
        if rng.random() < 0.5:
            self._history.note("cancelled call answered", self._call.tag)
            self._finish()
        else:
            self._history.note("cancelled call never answered", self._call.tag)
