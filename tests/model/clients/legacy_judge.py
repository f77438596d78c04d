"""The promises, as one legacy client can see them."""

import trio

from tests.model.clients.judge import SLACK, Judge
from tests.model.history import Promise
from tests.model.wire import is_intact, mark_of, reason_of, unknown_fields


class LegacyJudge(Judge):
    """Where a method takes `stream`, that is the call whose stream a message came on, or None for the GET."""

    def __init__(self, history, timeouts, session):
        super().__init__(history, timeouts)
        self.tokens = {}  # each call's progress token
        self._session = session
        self._given = {}  # the client's first reply to each question
        self._unexplained = []  # each 404 that had no cause yet, with its time and the sticky processes

    def greeting(self, reply):
        session = self._session
        session.greeted_at = now = trio.current_time()
        if reply and "result" in reply:
            agreed = session.id and reply["result"]["protocolVersion"] == session.revision
            self._require(agreed, Promise.UNALTERED, "not the client's revision", reply)
        elif reply:
            waited = now - self._wait_began() + SLACK >= self._timeouts.queue
            failed = any(process.failed for process in self._history.processes)
            causes = {"busy": waited} | dict.fromkeys(
                ["start_failed", "server_exited", "interrupted"], failed
            )
            self._history.note("initialize failed", self._session.name, reply["error"]["message"])
            self._require(causes.get(reason_of(reply)), Promise.ANSWERED, "an error without its cause", reply)

    def _wait_began(self):
        """Clients of one kind share one wait for the server's description, and its outcome.

        A client waits for that when it initializes, and again when a reload moves its GET stream.
        """
        history, now = self._history, trio.current_time()
        return min(
            each.began
            for each in history.sessions.values()
            if each.kind == self._session.kind
            and (each.greeted_at >= now or len(history.plans_since(each.began)) > 1)
        )

    def session_gone(self):
        """The client got 404. Unless it ended the session itself, a sticky process must have been lost."""
        session, history = self._session, self._history
        if session.deleted:
            return
        history.note("sticky state lost", session.name)
        sticky = [each for each in session.processes if each.side.sessions == "sticky"]
        moved = len(history.plans_since(session.began)) > 1
        if not (sticky and moved) and not any(each.inspector.is_closing for each in sticky):
            self._unexplained.append((trio.current_time(), sticky))

    async def finish(self):
        """A 404 may come just before its process stops, in the same instant, so it is judged afterwards."""
        await trio.sleep(SLACK)
        for when, processes in self._unexplained:
            lost = any(each.inspector.stopped_at == when for each in processes)
            self._require(lost, Promise.ANSWERED, "404 for a session that had not ended", self._session.name)

    # What the server sends

    def notification(self, stream, message):
        if message["method"] == "notifications/progress":
            call = self._history.calls[mark_of(message["params"])]
            self._history.note(f"{call.pairing}: progress")
            sent = {"progressToken": self.tokens.get(call), **unknown_fields(call.tag)}
            own = (
                call.session is self._session
                and stream in (None, call)
                and is_intact(message["params"], sent)
            )
            self._require(own, Promise.OWN_CALL, "another call's progress", self._session.name, message)
        elif message["method"] == "notifications/cancelled":
            self._history.note("question withdrawn from a legacy client", self._session.name)

    def question(self, stream, request):
        """Returns the question, if the client should answer it."""
        name, mark = self._session.name, mark_of(request["params"])
        question = self._question(name, request)
        call = question.call
        self._history.note(
            "question on a call's stream" if stream else "question on the GET stream", name, mark
        )
        self._require(
            call.session is self._session, Promise.OWN_CALL, "another client's question", name, mark
        )
        if call.process.inspector.owner is None:
            # The GET stream stands in for a call's own only when that is lost, or has ended.
            own = stream is call or (stream is None and call.disconnected)
            self._require(own, Promise.OWN_CALL, "a question on the wrong stream", name, mark)
            self._require(
                question.kind in call.capabilities, Promise.OWN_CALL, "an undeclared question", mark
            )
        self._require(not question.shown, Promise.ONCE, "a question was put twice", name, mark)
        question.shown = True
        return question if call.session is self._session else None

    # What the client sends

    def answering(self, question, reply):
        """Only the first reply can count, and it must if it is in time."""
        if question not in self._given:
            self._given[question] = question.offers["first"] = reply
            if trio.current_time() < question.read_at + self._timeouts.answer:
                question.due = reply

    async def cancel_arrives(self, call):
        await trio.sleep(SLACK)
        self._has_stopped(call)

    def _has_stopped(self, call):
        for attempt in call.attempts:
            process = attempt.process
            running = process and attempt.over_at is None and not process.inspector.is_closing
            running = running and not process.inspector.turns.may_hold_cancel(attempt)
            self._require(not running, Promise.ANSWERED, "the server was not told of a cancel", call.tag)

    # Responses

    def response(self, call, id, http, was_deleted):
        if http.status == 404:
            self.session_gone()
            if not call.disconnected:
                call.run.said_not_run = True
                self._require(call.process is None, Promise.ONCE, "404 after a run", call.tag)
            return
        self._require(not was_deleted, Promise.ANSWERED, "an ended session took a call", call.tag)
        ids = [response["id"] for response in http.responses]
        self._require(ids == [id], Promise.ANSWERED, "not one response", call.tag, ids)
        if not (reply := http.reply):
            return
        attempt = call.attempts[-1]
        if reason_of(reply):
            self._refusal(attempt, reply["error"])
            return
        sent = attempt.reply
        if sent and "result" in sent:
            sent = {"result": {key: value for key, value in sent["result"].items() if key != "resultType"}}
        self._require(
            "resultType" not in reply.get("result", {}), Promise.UNALTERED, "a modern result", reply
        )
        self._servers_reply(call, reply, sent)

    def _refusal(self, attempt, error):
        call, process, round = attempt.call, attempt.process, attempt.round
        asked = round.questions.values() if round and not process else ()
        replies = [self._given[question] for question in asked if question in self._given]
        late = round and trio.current_time() >= round.read_at + self._timeouts.answer
        put = call.disconnected or all(question.shown for question in asked)
        failed_for_lack = process and call.asked_undeclared and "error" in (attempt.reply or {})
        ended = call.given_up or self._session.deleted
        reclaimed = (
            "session was needed" in error["message"] and process and process.inspector.may_be_reclaimed
        )
        causes = {
            "expired": late and put and any(question.due is None for question in asked),
            "interrupted": ended or reclaimed,
            "invalid_answer": any(reply.get("result", {}).get("action") == 5 for reply in replies),
            "unanswerable": any("error" in reply for reply in replies)
            or any(question.kind not in call.capabilities for question in asked)
            or (failed_for_lack and process.side.era == "legacy" and process.side.sessions == "single"),
        }
        self._bridges_error(attempt, error, causes, never_ran=round is None)
        if ended:
            self._has_stopped(call)
