"""What `lease = "turn"` promises, as it can be seen at the bridge's end of one process's pipes."""

import math

import trio

from tests.model.history import Promise

_INSTANT = 1e-6  # for the rounding in sums of seconds


class TurnInspector:
    """Calls take turns, so a question is refused only in an overlap that has one of a few good reasons."""

    def __init__(self, history, process, attempts):
        self._history, self._process, self._side, self._attempts = history, process, process.side, attempts
        self._open = []  # the questions that the bridge has read, and that are neither answered nor withdrawn

    @property
    def _applies(self):
        is_shared = self._process.inspector.owner is None and self._process.offered
        return self._side.lease == "turn" and self._side.era == "legacy" and is_shared

    def _waits(self, attempt):
        return any(question.call is attempt.call for question in self._open)

    def _others(self, call, waiting):
        unfinished = (each for each in self._attempts if each.over_at is None and each.call is not call)
        return [each for each in unfinished if self._waits(each) == waiting]

    def _is_leased(self, call):
        return self._side.interactive is True or call.began > self._history.asks_since.get(
            self._side, math.inf
        )

    def read(self, message):
        if not self._applies or "method" not in message:
            return
        if "id" in message and (question := self._process.questions[message["id"]]).call:
            self._open.append(question)
        elif message["method"] == "notifications/cancelled":
            question = self._process.questions[message["params"]["requestId"]]
            if question in self._open:
                self._open.remove(question)
                question.call.run.out_of_turn = True
                if self._others(question.call, waiting=False):
                    self._history.note("question withdrawn while another call runs", question.call.tag)

    def called(self, call):
        if not self._applies:
            return
        if waiting := self._others(call, waiting=True):
            self._history.note("call runs while another waits", call.tag)
        if len(waiting) > 1:
            self._history.note("several calls wait on one session")
        running = [each for each in self._others(call, waiting=False) if not each.out_of_turn]
        if not self._is_leased(call):
            call.run.out_of_turn = True  # It may have been placed before the server was known to ask.
        self._history.require(
            call.run.out_of_turn or not running, Promise.LEASED, "a call out of turn", call.tag
        )

    def answered(self, question):
        if question not in self._open:
            return
        self._open.remove(question)
        call, waited = question.call, trio.current_time() - question.read_at
        if waited and call.run.over_at is None and self._others(call, waiting=True):
            self._history.note("answer delivered while another call waits", call.tag)
        # A call that has had one of its answers is running, though it has another question open.
        if waited + _INSTANT >= self._side.timeouts.queue and self._may_run_beside(call):
            self._history.note("answer delivered out of turn", call.tag)
            call.run.out_of_turn = True

    def _may_run_beside(self, call):
        answered = {each.call for each in self._process.questions.values() if each.answered}
        return self._others(call, waiting=False) or any(x.call in answered for x in self._others(call, True))

    def cancelled(self, attempt):
        if self._applies and self._waits(attempt) and self._others(attempt.call, waiting=True):
            self._history.note("waiting call cancelled while others wait", attempt.call.tag)

    def may_hold_cancel(self, attempt):
        """A cancel wakes a tool that waits, so it too waits while another call runs."""
        return self._applies and self._waits(attempt) and self._may_run_beside(attempt.call)

    def _may_have_ended(self, call):
        has_left = call.given_up or (call.session.deleted if call.session else call.disconnected)
        return has_left or trio.current_time() - call.began >= self._side.timeouts.answer

    def excuses_refusal(self, call):
        if not self._applies:
            return False
        if call.run.out_of_turn and self._may_have_ended(call):
            return True  # Its tool woke by itself, while its cancel waited for a turn.
        unfinished = [each for each in self._attempts if each.over_at is None]
        unanswered = [each for each in self._attempts if each.cancelled and each.reply_read_at is None]
        if excused := bool(unanswered) or (len(unfinished) > 1 and any(x.out_of_turn for x in unfinished)):
            self._history.note("question refused in an overlap", call.tag)
        return excused
