"""The promises, as the modern client of one call can see them."""

from collections import Counter
from contextlib import contextmanager

import trio

from tests.model.clients.judge import SLACK, Judge
from tests.model.history import Promise
from tests.model.sides import may_be_gone
from tests.model.wire import is_intact, mark_of, reason_of, unknown_fields

_KEPT = 60  # seconds: how long a round's response is kept, and a parked call is safe from reclaiming


class ModernJudge(Judge):
    def __init__(self, history, timeouts, call):
        super().__init__(history, timeouts)
        self.rounds = {}  # a modern server's, by the state that the client was given
        self._call = call
        self._issued = {}  # when each state was first seen
        self._endings = {}  # the response that ended each round, by state
        self._waiting = Counter()

    def is_fresh(self, state):
        lifetime = self._timeouts.answer if state in self.rounds else min(self._timeouts.answer, _KEPT)
        return trio.current_time() - self._issued[state] < lifetime - SLACK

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

    def response(self, attempt, reply, state, malformed):
        process = self._call.process
        if process and process.side.era == "modern":
            self._from_modern_server(attempt, reply, state)
        else:
            self._from_legacy_server(reply, state, malformed)

    def _from_modern_server(self, attempt, reply, state):
        """Each request stands alone, and gets the reply to that very request."""
        call, result, sent = self._call, reply.get("result", {}), attempt.reply or {}
        round = self._history.rounds.get(mark_of(sent.get("result", {})))
        if reason_of(reply):
            gone = attempt.process is None and may_be_gone(self._history, attempt)
            causes = {
                "expired": state and not self.is_fresh(state) and not attempt.process,
                "interrupted": gone,
            }
            self._bridges_error(attempt, reply["error"], causes)
        elif reply.get("error", {}).get("code") == -32021:
            self._history.note("modern server's undeclared question refused", call.tag)
            true = round and any(each.kind not in call.capabilities for each in round.questions.values())
            self._require(true, Promise.ANSWERED, "no capability was missing", call.tag, reply)
        elif round and "requestState" in result:
            self.rounds[result["requestState"]] = round
            self._questions(result)
            as_sent = sent["result"] | {"requestState": result["requestState"]}
            self._require(result == as_sent, Promise.UNALTERED, "not the server's round", call.tag, reply)
        else:
            self._servers_reply(call, reply, sent)

    def _from_legacy_server(self, reply, state, malformed):
        """Every request is about the call's one run."""
        call, result, error = self._call, reply.get("result", {}), reply.get("error", {})
        reason = reason_of(reply)
        if result.get("resultType") == "input_required":
            self._questions(result)
            asked = result["inputRequests"]
            self._history.note(
                "later round" if len(self._issued) > 1 else "first round", call.tag, list(asked)
            )
            if len(asked) > 1:
                self._history.note("questions gathered")
            self._require(asked, Promise.ANSWERED, "a round without questions", call.tag)
        elif reason:
            self._refusal(error, state, malformed)
        elif error.get("code") == -32021:
            self._history.note("missing capability", call.tag)
            true = call.asked_undeclared and error["data"]["original"] == (call.run.reply or {}).get("error")
            self._require(true, Promise.ANSWERED, "no capability was missing", call.tag, error)
        else:
            self._servers_reply(call, reply, call.run.reply)
        if state and result.get("requestState") != state and reason not in ("expired", "invalid_answer"):
            if state in self._endings:
                self._history.note("response repeated", call.tag)
            same = self._endings.setdefault(state, reply) == reply
            self._require(same, Promise.ONCE, "a round ended in two ways", call.tag, reply)

    def _questions(self, result):
        call = self._call
        self._issued.setdefault(result["requestState"], trio.current_time())
        for request in result.get("inputRequests", {}).values():
            question, mark = self._question(call.tag, request), mark_of(request["params"])
            self._require(len(request) == 2, Promise.UNALTERED, "an altered question", request)
            self._require(question.call is call, Promise.OWN_CALL, "another call's question", call.tag, mark)
            declared = question.kind in call.capabilities
            self._require(declared, Promise.OWN_CALL, "an undeclared question", call.tag, mark)

    def _refusal(self, error, state, malformed):
        call, reclaimed = self._call, "session was needed" in error["message"]
        if reclaimed:
            self._history.note("parked call reclaimed", call.tag)
        age = trio.current_time() - call.began + SLACK
        causes = {
            "expired": state and not self.is_fresh(state),
            "interrupted": call.disconnected or (reclaimed and age >= _KEPT),
            "invalid_answer": malformed,
        }
        self._bridges_error(call.run, error, causes)
