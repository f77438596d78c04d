"""The promises, as the client of one call can see them."""

from collections import Counter
from contextlib import contextmanager

import trio

from tests.model.history import Promise
from tests.model.wire import is_intact, unknown_fields

_KEPT = 60  # seconds: how long a round's response is kept, and a parked call is safe from reclaiming
_SLACK = 0.2  # between the end of a round and its client's reading of the response


class Judge:
    def __init__(self, history, call, settings):
        self._history, self._call, self._settings = history, call, settings
        self._require = history.require
        self._issued = {}  # when each state was first seen
        self._endings = {}  # the response that ended each round, by state
        self._waiting = Counter()

    def is_fresh(self, state):
        return trio.current_time() - self._issued[state] < min(self._settings.answer_timeout, _KEPT) - _SLACK

    @contextmanager
    def waiting(self, state):
        if self._waiting[state]:
            self._history.note("concurrent retry", self._call.tag)
        self._waiting[state] += 1
        yield
        self._waiting[state] -= 1

    def notification(self, message, token):
        self._history.note("progress")
        own = is_intact(message["params"], {"progressToken": token, **unknown_fields(self._call.tag)})
        self._require(own, Promise.OWN_CALL, "another request's progress", self._call.tag, message)

    def listing(self, reply):
        if reply and "result" in reply:
            self._history.note("list")
            self._require(reply["result"]["tools"], Promise.UNALTERED, "an empty list", reply)

    def response(self, reply, state, malformed):
        call, result, error = self._call, reply.get("result", {}), reply.get("error", {})
        reason = error.get("data", {}).get("reason")
        if result.get("resultType") == "input_required":
            self._questions(result)
        elif reason:
            self._refusal(reason, error, state, malformed)
        elif error.get("code") == -32021:
            self._history.note("missing capability", call.tag)
            true = call.asked_undeclared and error["data"]["original"] == (call.reply or {}).get("error")
            self._require(true, Promise.ANSWERED, "no capability was missing", call.tag, error)
        else:
            kind = "result" if result else "error"
            self._history.note(f"server's {kind}", call.tag)
            own = call.reply and kind in call.reply and is_intact(reply[kind], call.reply[kind])
            self._require(own, Promise.UNALTERED, "not the server's reply", call.tag, reply)
        if state and result.get("requestState") != state and reason not in ("expired", "invalid_answer"):
            if state in self._endings:
                self._history.note("response repeated", call.tag)
            same = self._endings.setdefault(state, reply) == reply
            self._require(same, Promise.ONCE, "a round ended in two ways", call.tag, reply)

    def _questions(self, result):
        call, asked = self._call, result["inputRequests"]
        self._issued.setdefault(result["requestState"], trio.current_time())
        self._history.note("later round" if len(self._issued) > 1 else "first round", call.tag, list(asked))
        if len(asked) > 1:
            self._history.note("questions gathered")
        self._require(asked, Promise.ANSWERED, "a round without questions", call.tag)
        for request in asked.values():
            mark = request["params"]["x-future"]["mark"]
            question = self._history.questions[mark]
            self._require(question.call is call, Promise.OWN_CALL, "another call's question", call.tag, mark)
            sent = {"method": question.method, "params": question.params}
            self._require(request == sent, Promise.UNALTERED, "an altered question", request)
            declared = question.method.partition("/")[0] in call.capabilities
            self._require(declared, Promise.OWN_CALL, "an undeclared question", call.tag, mark)

    def _refusal(self, reason, error, state, malformed):
        call, settings, outcome = self._call, self._settings, error["data"]["outcome"]
        self._history.note(f"{reason}, {outcome}", call.tag, error["message"])
        if outcome == "not_run":
            call.said_not_run = True
            self._require(call.process is None, Promise.ONCE, "not_run after a run", call.tag, error)
        age = trio.current_time() - call.began + _SLACK
        # A call that was never written may have been placed on any process.
        suspects = [call.process] if call.process else self._history.processes
        failed = any(process.failed for process in suspects)
        reclaimed = "session was needed" in error["message"]
        if reclaimed:
            self._history.note("parked call reclaimed", call.tag)
        causes = {
            "busy": age >= settings.queue_timeout and outcome == "not_run",
            "expired": state and not self.is_fresh(state),
            "interrupted": call.disconnected or failed or (reclaimed and age >= _KEPT),
            "invalid_answer": malformed,
            "server_exited": failed,
            "start_failed": failed and outcome == "not_run",
            "timeout": age >= settings.call_timeout,
        }
        self._require(causes.get(reason), Promise.ANSWERED, "an error without its cause", call.tag, error)
