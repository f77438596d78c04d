"""A modern client that makes one call, and retries it in every way that a client might."""

import math

import trio

from bridge.core.interface import Caller
from bridge.protocol import jsonrpc
from tests.model.history import Call, Promise
from tests.model.legacy_tool import TOOLS
from tests.model.modern_judge import Judge
from tests.model.wire import decode, encode, unknown_fields

_PATIENCE = 600  # seconds, far over the sum of the timeouts
_GONE = {"gone": True}  # in place of a response, when the client has left


class _Stream:
    def __init__(self, rng, judge, token):
        self._rng, self._judge, self._token = rng, judge, token

    async def write(self, lines):
        for line in lines:
            self._judge.notification(decode(line), self._token)
        await trio.sleep(self._rng.choice([0, 0, 0.025]))


class Client:
    def __init__(self, history, rng, server, settings, fickleness, caller, capabilities):
        """`fickleness` is the chance that it will not wait long for a response."""
        self._history, self._rng, self._server, self._settings = history, rng, server, settings
        self._fickleness = fickleness
        tag = history.mark("call")
        params = {"name": rng.choice(list(TOOLS)), "arguments": {"tag": tag}, **unknown_fields(tag)}
        method = rng.choice(["tools/call", "tools/call", "tools/call", "prompts/get"])
        self._call = history.calls[tag] = Call(tag, caller, capabilities, method, params, trio.current_time())
        self._judge = Judge(history, self._call, settings)
        self._answered = []  # the states under which it has given answers

    async def run(self):
        rng, call = self._rng, self._call
        self._history.log("begins", call.tag, call.caller, list(call.capabilities), call.params["name"])
        if rng.random() < 0.1:
            self._judge.listing(await self._send("tools/list", {}, call.caller))
        dawdling = 0.4 if self._settings.answer_timeout > 60 else 0.1  # long enough to be reclaimed
        reply = await self._request({}, self._disconnect())
        while reply and (result := reply.get("result", {})).get("resultType") == "input_required":
            if rng.random() < 0.06:
                self._history.note("parked call abandoned", call.tag)
                return
            late = self._settings.answer_timeout + rng.choice([-1, -0.025, 0, 0.001, 3, 5, 8])
            await trio.sleep(late if rng.random() < dawdling else rng.choice([0, 0, 0.01, 0.1, 0.5, 2]))
            reply = await self._retry(result["requestState"], result["inputRequests"]) or reply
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
        if roll < 0.25:
            malformed = {rng.choice(list(asked)): {"action": 5}}
            reply = await self._request({"requestState": state, "inputResponses": malformed}, malformed=True)
            return None if reply and _reason(reply) == "invalid_answer" else reply or _GONE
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
            question = self._history.questions[request["params"]["x-future"]["mark"]]
            question.offers.setdefault(state, responses[key])
            if binding and question.due is None:
                question.due = responses[key]
        self._answered.append(state)
        return {"requestState": state, "inputResponses": responses}

    def _responses(self, asked):
        shapes = {
            "elicitation/create": {"action": self._rng.choice(["accept", "decline"]), "content": {}},
            "sampling/createMessage": {"role": "assistant", "content": {"type": "text"}, "model": "m"},
        }
        return {
            key: shapes[request["method"]] | unknown_fields(self._history.mark("answer"))
            for key, request in asked.items()
        }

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
        reply = await self._send(call.method, params, "stranger" if fault == "caller" else call.caller)
        refused = reply and _reason(reply) == "invalid_state"
        self._history.require(refused, Promise.OWN_CALL, "a foreign state was taken", call.tag, reply)

    def _disconnect(self):
        leaves = self._rng.random() < self._fickleness
        return self._rng.choice([0, 0.01, 0.025, 0.1, 0.5, 1, 3]) if leaves else math.inf

    async def _request(self, retry, disconnect=math.inf, malformed=False):
        call, state = self._call, retry.get("requestState")
        with self._judge.waiting(state), trio.move_on_after(disconnect) as scope:
            reply = await self._send(call.method, call.params | retry, call.caller)
        if scope.cancelled_caught:
            self._history.note("disconnect", call.tag)
            call.disconnected = True
            return None
        if reply:
            self._judge.response(reply, state, malformed)
        return reply

    async def _send(self, method, params, caller):
        id = self._history.mark("request")
        token = id if self._rng.random() < 0.4 else None
        meta = params.get("_meta", {}) | {
            "io.modelcontextprotocol/protocolVersion": "2026-07-28",
            "io.modelcontextprotocol/clientCapabilities": self._call.capabilities,
            **({"progressToken": token} if token else {}),
        }
        message = {"jsonrpc": "2.0", "id": id, "method": method, "params": params | {"_meta": meta}}
        request, stream = jsonrpc.from_client(encode(message)), _Stream(self._rng, self._judge, token)
        self._history.log("sends", self._call.tag, method, list(params.get("inputResponses", ())))
        with trio.move_on_after(_PATIENCE):
            final = await self._server.modern.serve(request, Caller(caller), None, stream)
            return {"error" if final.reply.failed else "result": decode(encode(final.reply.body))}
        self._history.require(False, Promise.ANSWERED, "no response", self._call.tag)
        return None


def _reason(reply):
    return reply.get("error", {}).get("data", {}).get("reason")
