"""A modern client that makes one call, and retries it in every way that a client might."""

import math

import trio

from tests.model.clients.http_request import PATIENCE, HttpRequest
from tests.model.clients.modern_judge import ModernJudge
from tests.model.history import Promise
from tests.model.wire import (
    CALLS,
    CAPABILITIES,
    MODERN,
    REQUEST,
    TOOLS,
    VERSION,
    answer_to,
    mark_of,
    reason_of,
)

_GONE = {"gone": True}  # in place of a response, when the client has left


class ModernClient:
    def __init__(self, history, rng, bridge, timeouts, fickleness, caller, capabilities):
        """`fickleness` is the chance that it will not wait long for a response."""
        self._history, self._rng, self._bridge, self._timeouts = history, rng, bridge, timeouts
        self._fickleness = fickleness
        self._call = history.new_call(caller, capabilities, rng.choice(CALLS), rng.choice(list(TOOLS)))
        self._judge = ModernJudge(history, timeouts, self._call)
        self._answered = []  # the states under which it has given answers

    async def run(self):
        rng, call = self._rng, self._call
        if rng.random() < 0.1:
            self._judge.listing(await self._send("tools/list", {}, call.caller))
            call.began = trio.current_time()
        dawdling = 0.4 if self._timeouts.answer > 60 else 0.1  # long enough to be reclaimed
        reply = await self._request({}, self._disconnect())
        while reply and (result := reply.get("result", {})).get("resultType") == "input_required":
            if rng.random() < 0.06:
                self._history.note("parked call abandoned", call.tag)
                return
            late = self._timeouts.answer + rng.choice([-1, -0.025, 0, 0.001, 3, 5, 8])
            await trio.sleep(late if rng.random() < dawdling else rng.choice([0, 0, 0.01, 0.1, 0.5, 2]))
            reply = await self._retry(result["requestState"], result.get("inputRequests", {})) or reply
            if reply is _GONE:
                return
        if self._answered and rng.random() < 0.3:
            await trio.sleep(rng.choice([0, 1, 59, 61]))
            await self._stale(rng.choice(self._answered), {})

    async def _retry(self, state, asked):
        """Returns the next response, or None if the round should be as it was."""
        rng, note = self._rng, self._history.note
        roll = rng.random()
        if roll < 0.1:
            return await self._foreign(state, asked)
        if roll < 0.2 and (earlier := [each for each in self._answered if each != state]):
            return await self._stale(rng.choice(earlier), asked)
        if roll < 0.25 and asked:
            malformed = {rng.choice(list(asked)): {"action": 5}}
            reply = await self._request({"requestState": state, "inputResponses": malformed}, malformed=True)
            return None if reply and reason_of(reply) == "invalid_answer" else reply or _GONE
        if roll < 0.3:
            note("retry without answers", self._call.tag)
            return await self._request({"requestState": state, "inputResponses": {"other-1": {}}}) or _GONE
        if len(asked) > 1 and rng.random() < 0.4:
            note("partial retry", self._call.tag)
            asked = {key: asked[key] for key in rng.sample(list(asked), len(asked) - 1)}
        replies = []

        async def answer(delay):
            await trio.sleep(delay)
            replies.append(await self._request(self._answers(state, asked), self._disconnect()))

        async with trio.open_nursery() as nursery:
            for _ in range(rng.choice([1, 1, 1, 2, 3])):
                nursery.start_soon(answer, rng.choice([0, 0, 0.01, 0.5]))
        if not any(replies) and rng.random() < 0.5:
            note("retry after a disconnect", self._call.tag)
            await answer(rng.choice([0, 0.1]))
        return next(filter(None, replies), _GONE)

    def _answers(self, state, asked):
        responses = self._responses(asked)
        binding = state not in self._answered and self._judge.is_fresh(state)
        for key, request in asked.items():
            question = self._history.questions[mark_of(request["params"])]
            question.offers.setdefault(state, {"result": responses[key]})
            if binding and question.due is None:
                question.due = {"result": responses[key]}
        self._answered.append(state)
        return {"requestState": state, "inputResponses": responses}

    def _responses(self, asked):
        mark = self._history.mark
        return {key: answer_to(each["method"], mark("answer"), self._rng) for key, each in asked.items()}

    async def _stale(self, state, asked):
        """Answers to the present round, under the state of one that is over."""
        self._history.note("stale state", self._call.tag)
        await self._request({"requestState": state, "inputResponses": self._responses(asked)})

    async def _foreign(self, state, asked):
        call, fault = self._call, self._rng.choice(["caller", "arguments", "seal"])
        self._history.note(f"state with the wrong {fault}", call.tag)
        params = call.params | {"requestState": state, "inputResponses": self._responses(asked)}
        if fault == "arguments":
            params["arguments"] = {"tag": call.tag, "more": "1"}
        elif fault == "seal":
            params["requestState"] = state[:40] + ("B" if state[40] == "A" else "A") + state[41:]
        caller = "stranger" if fault == "caller" else call.caller
        reply = await self._send(call.method, params, caller, call.attempt())
        refused = reply and reason_of(reply) == "invalid_state"
        self._history.require(refused, Promise.OWN_CALL, "a foreign state was taken", call.tag, reply)

    def _disconnect(self):
        leaves = self._rng.random() < self._fickleness
        return self._rng.choice([0, 0.01, 0.025, 0.1, 0.5, 1, 3]) if leaves else math.inf

    async def _request(self, retry, disconnect=math.inf, malformed=False):
        call, state = self._call, retry.get("requestState")
        attempt = call.attempt(self._judge.rounds.get(state), retry.get("inputResponses"))
        attempt.leaves_at = trio.current_time() + disconnect
        with self._judge.waiting(state), trio.move_on_after(disconnect) as scope:
            reply = await self._send(call.method, call.params | retry, call.caller, attempt)
        if scope.cancelled_caught:
            self._history.note("disconnect", call.tag)
            call.disconnected = True
            return None
        if reply:
            self._judge.response(attempt, reply, state, malformed)
        return reply

    async def _send(self, method, params, caller, attempt=None):
        history, tag = self._history, self._call.tag
        id = history.mark("request")
        history.attempts[id] = attempt
        token = id if self._rng.random() < 0.4 else None
        meta = params.get("_meta", {}) | {VERSION: MODERN, CAPABILITIES: self._call.capabilities}
        meta |= ({REQUEST: id} if attempt else {}) | ({"progressToken": token} if token else {})
        headers = {"mcp-protocol-version": MODERN, "mcp-method": method}
        headers |= {"mcp-name": params["name"]} if attempt else {}
        http = HttpRequest(
            self._bridge, self._rng, caller, lambda each: self._judge.notification(each, token)
        )
        history.log("sends", tag, method, list(params.get("inputResponses", ())))
        with trio.move_on_after(PATIENCE):
            await http.send("POST", headers, {"id": id, "method": method, "params": params | {"_meta": meta}})
        ids = [response["id"] for response in http.responses]
        history.require(ids == [id], Promise.ANSWERED, "not one response", tag, ids)
        return http.reply
