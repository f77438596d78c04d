"""What a simulated modern server does with one request: it opens another round, or ends the call."""

import trio

from tests.model.history import Question, Round
from tests.model.servers.tool import Tool
from tests.model.wire import CAPABILITIES, TOOLS, unknown_fields

_MOST_ROUNDS = 4


class ModernTool(Tool):
    @property
    def _depth(self):
        return self._attempt.round.depth + 1 if self._attempt.round else 1

    async def _work(self):
        await self._step(progress=self._depth)
        await self._linger()
        self._respond()

    def _respond(self):
        chance = 0.5 if self._attempt.round else TOOLS[self._params["name"]]
        if self._depth <= _MOST_ROUNDS and self._rng.random() < chance:
            self._open_round()
        else:
            self._finish(resultType="complete")

    def _open_round(self):
        """Every round uses the same keys, so that only the state tells one from another."""
        rng, history, questions = self._rng, self._history, {}
        for number in range(rng.choice([0, 1, 1, 1, 2, 3])):
            mark, method, params = self._draft_question(self._params["_meta"][CAPABILITIES])
            questions[f"key-{number}"] = history.questions[mark] = Question(self._call, None, method, params)
        mark = history.mark("round")
        state = None if questions and rng.random() < 0.15 else mark
        history.rounds[mark] = Round(self._call, self._process.side, self._depth, state, questions)
        result = {"resultType": "input_required", **unknown_fields(mark)}
        if state:
            result["requestState"] = state
        if questions:
            result["inputRequests"] = {
                key: {"method": each.method, "params": each.params} for key, each in questions.items()
            }
        history.log("opens", mark, "of", self._call.tag)
        self._reply(result=result)
        if rng.random() < self._process.mishaps:
            self._process.crash()  # So the retry needs another process, which may fail to start.

    async def _after_cancel(self):
        if self._rng.random() < 0.5:
            await trio.sleep(self._rng.choice([0, 0.1, 1, 4]))
            self._history.note("modern server answered after a cancel", self._call.tag)
            self._respond()
