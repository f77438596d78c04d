"""What the simulated servers of both eras do with one request for a call."""

import trio

from tests.model.wire import NOT_INITIALIZED, question_of, unknown_fields

_KINDS = ("elicitation", "sampling")
_PAUSES = (0, 0, 0.001, 0.025, 0.075, 0.3, 1, 2)


class Tool:
    """A subclass has `_work`, which ends by replying, and `_after_cancel`."""

    def __init__(self, process, id, params, attempt):
        self.work = trio.CancelScope()
        self._process, self._id, self._params, self._attempt = process, id, params, attempt
        self._history, self._rng, self._call = process.history, process.rng, attempt.call

    async def run(self):
        with self.work:
            await self._work()
            return
        await self._after_cancel()

    async def _step(self, progress=1):
        rng, process = self._rng, self._process
        await trio.sleep(rng.choice(_PAUSES))
        if (token := self._params.get("_meta", {}).get("progressToken")) is not None:
            params = {"progressToken": token, "progress": progress, **unknown_fields(self._call.tag)}
            process.write(method="notifications/progress", params=params)
        if process.side.era == "legacy" and rng.random() < 0.1:
            process.ask(None, "ping", {})
        if rng.random() < process.mishaps / 3:
            process.crash()

    async def _linger(self):
        if self._rng.random() < 0.08:
            await trio.sleep(self._rng.choice([6, self._process.side.timeouts.call, 100]))

    def _draft_question(self, capabilities):
        """Returns a mark, a method and parameters. Now and then the server ignores what was declared."""
        offered = [kind for kind in _KINDS if kind in capabilities]
        kind = self._rng.choice(offered if offered and self._rng.random() < 0.95 else _KINDS)
        self._call.asked_undeclared |= kind not in self._call.capabilities
        mark = self._history.mark("question")
        self._history.log("asks", self._call.tag, mark, kind)
        return mark, *question_of(kind, mark)

    def _finish(self, **members):
        own = unknown_fields(self._history.mark("reply"))
        if self._rng.random() < 0.15:
            # A tool that has run may fail in the very words of a server that refuses to run it.
            error = self._rng.choice([{"code": 7, "message": "It failed."}, NOT_INITIALIZED])
            self._reply(error=error | {"data": own})
        else:
            self._reply(result={"content": [], "messages": [], **own, **members})

    def _reply(self, **reply):
        self._attempt.reply = reply
        self._process.write(id=self._id, **reply)
