"""The promises, as they can be seen at the bridge's end of one process's pipes."""

import trio

from tests.model.history import Promise
from tests.model.servers.turns import TurnInspector
from tests.model.sides import is_out_of_time, judge_first_side, judge_retry_side
from tests.model.wire import CAPABILITIES, MODERN, REQUEST, TOOLS, VERSION, is_intact, mark_of

RECLAIM_AFTER = 60
_SLACK = 0.2  # between the bridge's reading of a round and its sealing of the state
_INSTANT = 1e-6  # for the rounding in sums of seconds


class Inspector:
    def __init__(self, history, process):
        self.owner = None  # The process was opened in the name of this client session.
        self.stopped_at = None
        self._history, self._process, self._side = history, process, process.side
        self._require = history.require
        self._attempts = {}  # by request id
        self._owed = []  # the server's requests that the bridge has read
        self.turns = TurnInspector(history, process, self._attempts.values())

    @property
    def is_closing(self):
        return self._process.failed or self.stopped_at is not None

    @property
    def may_be_reclaimed(self):
        """Whether a call has been here for so long that the bridge may close the process to make room."""
        now = trio.current_time()
        may_seem_gone = self.owner is not None and self.owner.dropped_a_stream
        return (self._side.sessions == "pooled" or may_seem_gone) and any(
            now - each.began >= RECLAIM_AFTER and (each.over_at is None or each.over_at >= now - _SLACK)
            for each in self._attempts.values()
        )

    def started(self):
        history, side, name = self._history, self._side, self._process.name
        history.log("starts", name, "of side", side.number)
        alive = [each for each in history.processes if each.alive]
        peers = sum(each.side is side for each in alive)
        limit = 1 if side.sessions == "single" else side.max_sessions
        self._require(peers < limit, Promise.BOUNDED, "a session over the limit", name)
        if side.sessions == "single":
            beside = next(plan.sides for plan in history.plans if side in plan.sides)
            older = [x.name for x in alive if x.side.number < side.number and x.side not in beside]
            self._require(not older, Promise.BOUNDED, "a single server runs beside its old self", older)
        elif peers + 1 == limit:
            history.note("max_sessions reached")
        if peers < len(alive):
            history.note("two generations at once")
        history.processes.append(self._process)

    def stopped(self):
        self._history.log("stops", self._process.name)
        self.stopped_at = trio.current_time()
        for question in self._owed if not self._process.failed else ():
            excused = question.withdrawn or question.read_at == self.stopped_at
            self._require(question.answered or excused, Promise.ANSWERED, "no answer", question.params)

    def read(self, message):
        now = trio.current_time()
        if "method" not in message:
            attempt = self._attempts.get(message["id"])
            if round := self._history.rounds.get(mark_of(message.get("result", {}))):
                self._round_opened(round, awaited=attempt.over_at is None)
            if attempt:
                attempt.reply_read_at = now
            if attempt and attempt.over_at is None:
                attempt.over_at = now
                awaited = self._side.era == "legacy" or now <= attempt.leaves_at
                self._require(
                    awaited, Promise.ANSWERED, "the server was not told of a disconnect", attempt.call.tag
                )
        elif "id" in message:
            question = self._process.questions[message["id"]]
            question.read_at = now
            self._owed.append(question)
            if question.kind in self._process.offered and self.owner is None:
                self._history.asks_since.setdefault(self._side, now)
        self.turns.read(message)

    def _round_opened(self, round, awaited):
        round.read_at = trio.current_time()
        round.in_rollout = all(plan.next for plan in self._history.plans_since(round.read_at))
        for question in round.questions.values():
            question.read_at = round.read_at
        if round.call.session and awaited:
            round.call.attempt(round)

    def written(self, message):
        """Returns the attempt, if the message is a call."""
        params = message.get("params", {})
        match message.get("method"):
            case None:
                self._answer(self._process.questions[message["id"]], message)
            case "initialize" if self._side.era == "legacy" and not self._process.feigns:
                self._greeting(params)
            case "tools/call" | "prompts/get" if params["name"] in TOOLS and not self._process.feigns:
                self._attempts[message["id"]] = attempt = self._call(params)
                return attempt
            case "notifications/cancelled":
                if attempt := self._attempts.get(params["requestId"]):
                    self._cancel(attempt)
        return None

    def _greeting(self, params):
        self.owner = owner = self._history.sessions.get(params["clientInfo"]["name"])
        if owner:
            self._history.log("opens", self._process.name, "for", owner.name)
            owner.processes.append(self._process)
            own = (params["protocolVersion"], params["capabilities"]) == (owner.revision, owner.capabilities)
            self._require(own, Promise.UNALTERED, "not the client's own initialize", params)

    def _cancel(self, attempt):
        call, now = attempt.call, trio.current_time()
        self._history.note("cancel", call.tag)
        self.turns.cancelled(attempt)
        attempt.cancelled, attempt.over_at = True, now
        self._history.note(f"{call.pairing}: cancel", call.tag)
        if call.session:
            wanted = call.given_up or call.session.deleted
        elif self._side.era == "modern":
            wanted = attempt.leaves_at <= now + _INSTANT
        else:
            left = any(each.leaves_at <= now + _INSTANT for each in call.attempts)
            wanted = left or now - call.began >= self._side.timeouts.answer
        overdue = now - attempt.began + _INSTANT >= self._side.timeouts.call
        self._require(wanted or overdue, Promise.ANSWERED, "a cancel that nobody wanted", call.tag)

    # Calls

    def _call(self, params):
        history, process = self._history, self._process
        call = history.calls[params["arguments"]["tag"]]
        attempt = call.attempts[-1] if call.session else history.attempts[params["_meta"][REQUEST]]
        history.log("runs", call.tag, "on", process.name, params.get("requestState", ""))
        again = attempt.process or (call.process and attempt.round is None)
        self._require(not again, Promise.ONCE, "a second run", call.tag)
        self._require(not attempt.said_not_run, Promise.ONCE, "a run after not_run", call.tag)
        self._require(is_intact(params, call.params), Promise.UNALTERED, "an altered call", params)
        call.process = call.process or process
        attempt.process = process
        if attempt.round:
            judge_retry_side(history, attempt, self._side)
        else:
            judge_first_side(history, attempt, self._side)
        if call.session and attempt.round is None:
            self._check_state_is_kept(call)
        if self._side.sessions != "single":
            mixed = {each.call.caller for each in self._attempts.values()} - {call.caller}
            self._require(not mixed, Promise.OWN_CALL, "callers share a session", call.tag)
        if self._side.era == "modern":
            self._modern_call(attempt, params)
        else:
            self._legacy_call(call)
        return attempt

    def _check_state_is_kept(self, call):
        """A legacy client whose sticky session has ended must get 404, and not a fresh server."""
        for process in call.session.processes:
            ended = process.inspector.stopped_at
            used = any(each.reply for each in process.inspector._attempts.values())
            lost = process.side.sessions == "sticky" and used and ended is not None and ended < call.began
            self._require(not lost, Promise.OWN_SESSION, "state was lost in silence", call.tag, process.name)

    def _legacy_call(self, call):
        history, earlier, single = self._history, self._attempts.values(), self._side.sessions == "single"
        own = self.owner is (None if single else call.session)
        self._require(own, Promise.OWN_SESSION, "a call on another's session", call.tag, self._process.name)
        if not single:
            own = self._process.offered.keys() == call.capabilities.keys()
            self._require(own, Promise.OWN_CALL, "another profile's session", call.tag)
        if any(each.over_at is None for each in earlier):
            history.note(
                "calls side by side on a client's own session" if self.owner else "calls side by side"
            )
        if self.owner is None and any(each.cancelled and each.reply is None for each in earlier):
            history.note("session reused after a cancel")
        self._note_company(call)
        self.turns.called(call)

    def _note_company(self, call):
        if any(bool(each.call.session) != bool(call.session) for each in self._attempts.values()):
            self._history.note(f"clients of both eras on one {self._side.era} process")

    def _modern_call(self, attempt, params):
        call, round, meta = attempt.call, attempt.round, params["_meta"]
        self._note_company(call)
        own = (meta.get(VERSION), meta.get(CAPABILITIES)) == (MODERN, call.capabilities)
        self._require(own, Promise.UNALTERED, "not the client's capabilities", call.tag, meta)
        state, responses = params.get("requestState"), params.get("inputResponses")
        asked_for = state == (round and round.state)
        self._require(asked_for, Promise.ONCE, "not the round that was to be retried", call.tag, state)
        due = attempt.responses
        if round and call.session:
            first = {key: each.offers.get("first", {}) for key, each in round.questions.items()}
            due = {key: reply.get("result") for key, reply in first.items()} or None
        self._require(responses == due, Promise.OWN_CALL, "not the client's answers", call.tag, responses)
        if round is None:
            return
        if not call.session:
            in_time = attempt.began < round.read_at + self._side.timeouts.answer + _SLACK
            self._require(in_time, Promise.BOUNDED, "a state outlived answer_timeout", call.tag)
        if round.questions.keys() & (responses or {}).keys():
            self._history.note(f"{call.pairing}: answer delivered")
        if not round.questions or not round.state:
            self._history.note(f"{call.pairing}: round without {'questions' if round.state else 'state'}")
        if sum(each.process is not None for each in round.retries) > 1:
            self._history.note("round repeated by its client", call.tag)

    # Answers to a legacy server

    def _answer(self, question, message):
        now, call = trio.current_time(), question.call
        reply = {key: message[key] for key in ("result", "error") if key in message}
        self._require(not question.answered, Promise.ANSWERED, "a second answer", message)
        question.answered = True
        if call is None:
            self._history.note("ping answered")
            pong = reply == {"result": {}} and now == question.read_at
            self._require(pong, Promise.ANSWERED, "a bad pong", message)
            return
        mark, over_at = mark_of(question.params), call.run.over_at
        self._history.log("answers", mark, message)
        self.turns.answered(question)
        if self.owner:  # A question on a client's own session belongs to the client, and not to a call.
            prompt = now <= question.read_at + self._side.timeouts.answer
            self._require(prompt, Promise.ANSWERED, "a question outlived answer_timeout", mark)
        elif over_at is not None:
            prompt = now <= max(over_at, question.read_at)
            self._require(prompt, Promise.ANSWERED, "a question outlived its call", mark)
        if reply.get("result", {"action": "cancel"}) != {"action": "cancel"} or mark_of(
            reply.get("error", {})
        ):
            self._history.note("answer delivered" if "result" in reply else "client's refusal delivered")
            if "result" in reply:
                self._history.note(f"{call.pairing}: answer delivered")
            given = reply == question.due if question.due else reply in question.offers.values()
            self._require(given, Promise.OWN_CALL, "not the client's first answer", mark, reply)
        elif over_at is None:
            self._stand_in(question, mark, reply.get("error", {}).get("message", ""))

    def _stand_in(self, question, mark, error):
        """The bridge answered for the client, while the call was running."""
        call, history = question.call, self._history
        if "certain" in error:
            history.note("uncertain question refused", mark)
            since = history.asks_since.get(self._side, float("inf"))
            leased = self._side.interactive is True or call.began > since or self.owner
            leased = leased and not self.turns.excuses_refusal(call)
            self._require(not leased, Promise.LEASED, "a leased call's question was refused", mark)
        elif question.kind not in call.capabilities and self.owner is None:
            history.note("undeclared question refused", mark)
        elif is_out_of_time(history, self._side):
            history.note("question ended for a single server's successor", mark)
        elif call.session:
            self._stand_in_for_legacy_client(question, mark)
        else:
            history.note("question answered for the client", mark)
            waited = trio.current_time() - call.began
            if waited < RECLAIM_AFTER:
                expired = waited >= self._side.timeouts.answer and question.due is None
                self._require(expired, Promise.ANSWERED, "the client's answer was not awaited", mark)

    def _stand_in_for_legacy_client(self, question, mark):
        session = question.call.session
        self._history.note("question answered for a legacy client", mark)
        if session.deleted or self.may_be_reclaimed:
            return
        expired = trio.current_time() >= question.read_at + self._side.timeouts.answer and not question.due
        self._require(expired, Promise.ANSWERED, "the client's answer was not awaited", mark)
        put = question.shown or session.dropped_a_stream
        self._require(put, Promise.ANSWERED, "a question was never put to its client", mark)
