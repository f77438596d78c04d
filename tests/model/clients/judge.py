"""The promises about a call's response that hold for clients of both eras."""

import trio

from tests.model.history import Promise
from tests.model.sides import is_out_of_time
from tests.model.wire import is_intact, mark_of

SLACK = 0.2  # seconds between the end of a round and its client's reading of the response


class Judge:
    def __init__(self, history, timeouts):
        self._history, self._timeouts, self._require = history, timeouts, history.require

    def listing(self, reply):
        if reply and "result" in reply:
            self._history.note("list")
            self._require(reply["result"]["tools"], Promise.UNALTERED, "an empty list", reply)

    def _question(self, call, request):
        """Returns the question, having checked that it arrived as the server asked it."""
        question = self._history.questions[mark_of(request["params"])]
        same = (request["method"], request["params"]) == (question.method, question.params)
        self._require(same, Promise.UNALTERED, "an altered question", call, request)
        return question

    def _servers_reply(self, call, reply, sent):
        kind = "result" if "result" in reply else "error"
        self._history.note(f"server's {kind}", call.tag)
        own = sent and kind in sent and is_intact(reply[kind], sent[kind])
        self._require(own, Promise.UNALTERED, "not the server's reply", call.tag, reply)
        if own:
            self._history.note(f"{call.pairing}: {kind}")

    def _bridges_error(self, attempt, error, causes, never_ran=True):
        """Check that the error has its cause: one that any client can meet, or one of the given `causes`.

        `never_ran` is false if earlier rounds have run that the client knows nothing of.
        """
        call, timeouts, process = attempt.call, self._timeouts, attempt.process
        reason, outcome = error["data"]["reason"], error["data"]["outcome"]
        self._history.note(
            f"{'legacy client: ' * bool(call.session)}{reason}, {outcome}", call.tag, error["message"]
        )
        if outcome == "not_run":
            attempt.said_not_run = True
            self._require(never_ran and not process, Promise.ONCE, "not_run after a run", call.tag, error)
        unsent = process is None and outcome == ("not_run" if never_ran else "unknown")
        age = trio.current_time() - attempt.began + SLACK
        # A call that was never written may have been placed on any process.
        failed = any(each.failed for each in ([process] if process else self._history.processes))
        sides = [process.side] if process else self._history.sides
        is_late = any(is_out_of_time(self._history, side) for side in sides)
        replaced = is_late and "was replaced" in error["message"]
        usual = {
            "busy": age >= timeouts.queue and unsent,
            "interrupted": (failed or replaced) and (process or unsent),
            "server_exited": failed,
            "start_failed": failed and unsent,
            "timeout": age >= timeouts.call,
        }
        true = usual.get(reason) or causes.get(reason)
        self._require(true, Promise.ANSWERED, "an error without its cause", call.tag, error)
