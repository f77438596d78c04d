"""The promises, as they can be seen at the bridge's end of one process's pipes."""

import trio

from tests.model.history import Promise
from tests.model.wire import is_intact

_RECLAIM_AFTER = 60


class Inspector:
    def __init__(self, history, process):
        self._history, self._process, self._settings = history, process, process.settings
        self._require = history.require
        self._calls = {}  # by request id
        self._owed = []  # the server's requests that the bridge has read

    def started(self):
        history, settings, name = self._history, self._settings, self._process.name
        history.log("starts", name, "of generation", *settings.args)
        alive = [each for each in history.processes if each.alive]
        peers = sum(each.settings.args == settings.args for each in alive)
        limit = 1 if settings.sessions == "single" else settings.max_sessions
        self._require(peers < limit, Promise.BOUNDED, "a session over the limit", name)
        if settings.sessions == "single":
            older = [each.name for each in alive if each.settings.args < settings.args]
            self._require(not older, Promise.BOUNDED, "a single server runs beside its old self", older)
        elif peers + 1 == limit:
            history.note("max_sessions reached")
        if peers < len(alive):
            history.note("two generations at once")
        history.processes.append(self._process)

    def stopped(self):
        self._history.log("stops", self._process.name)
        for question in self._owed if not self._process.failed else ():
            excused = question.withdrawn or question.read_at == trio.current_time()
            self._require(question.answered or excused, Promise.ANSWERED, "no answer", question.params)

    def read(self, message, questions):
        now = trio.current_time()
        if "method" not in message:
            if (call := self._calls.get(message["id"])) and call.over_at is None:
                call.over_at = now
        elif "id" in message:
            question = questions[message["id"]]
            question.read_at = now
            self._owed.append(question)
            if question.method.partition("/")[0] in self._process.offered:
                self._history.asks_since.setdefault(self._settings.args, now)

    def written(self, message, questions):
        match message.get("method"):
            case None:
                self._answer(questions[message["id"]], message)
            case "tools/call" | "prompts/get":
                self._call(message["id"], message["params"])
            case "notifications/cancelled":
                if call := self._calls.get(message["params"]["requestId"]):
                    self._history.note("cancel", call.tag)
                    call.cancelled, call.over_at = True, trio.current_time()

    def _call(self, id, params):
        call, process = self._history.calls[params["arguments"]["tag"]], self._process
        self._history.log("runs", call.tag, "on", process.name)
        self._require(call.process is None, Promise.ONCE, "a second run", call.tag)
        self._require(not call.said_not_run, Promise.ONCE, "a run after not_run", call.tag)
        self._require(is_intact(params, call.params), Promise.UNALTERED, "an altered call", params)
        if self._settings.sessions != "single":
            mixed = {each.caller for each in self._calls.values()} - {call.caller}
            self._require(not mixed, Promise.OWN_CALL, "callers share a session", call.tag)
            own = process.offered.keys() == call.capabilities.keys()
            self._require(own, Promise.OWN_CALL, "another profile's session", call.tag)
        if any(each.over_at is None for each in self._calls.values()):
            self._history.note("calls side by side")
        if any(each.cancelled and each.reply is None for each in self._calls.values()):
            self._history.note("session reused after a cancel")
        call.process, self._calls[id] = process, call

    def _answer(self, question, message):
        now, call, result = trio.current_time(), question.call, message.get("result")
        self._require(not question.answered, Promise.ANSWERED, "a second answer", message)
        question.answered = True
        if call is None:
            self._history.note("ping answered")
            self._require(result == {} and now == question.read_at, Promise.ANSWERED, "a bad pong", message)
            return
        mark = question.params["x-future"]["mark"]
        self._history.log("answers", mark, message)
        if call.over_at is not None:
            prompt = now <= max(call.over_at, question.read_at)
            self._require(prompt, Promise.ANSWERED, "a question outlived its call", mark)
        if result is not None and result != {"action": "cancel"}:
            self._history.note("answer delivered")
            given = result == question.due if question.due else result in question.offers.values()
            self._require(given, Promise.OWN_CALL, "not the client's first answer", mark, result)
        elif call.over_at is None:
            self._stand_in(question, mark, message.get("error", {}).get("message", ""))

    def _stand_in(self, question, mark, error):
        """The bridge answered for the client, while the call was running."""
        call, history = question.call, self._history
        if "certain" in error:
            history.note("uncertain question refused", mark)
            since = history.asks_since.get(self._settings.args, float("inf"))
            leased = self._settings.interactive is True or call.began > since
            self._require(not leased, Promise.LEASED, "a leased call's question was refused", mark)
        elif question.method.partition("/")[0] not in call.capabilities:
            history.note("undeclared question refused", mark)
        else:
            history.note("question answered for the client", mark)
            waited = trio.current_time() - call.began
            if waited < _RECLAIM_AFTER:
                expired = waited >= self._settings.answer_timeout and question.due is None
                self._require(expired, Promise.ANSWERED, "the client's answer was not awaited", mark)
