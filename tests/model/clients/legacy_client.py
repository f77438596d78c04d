"""A legacy client over Streamable HTTP. It opens a session, and makes a few calls that may overlap.

It cancels calls, drops and resumes streams, answers questions well, badly or never, and may end its session
at any time.
"""

import itertools
import math
from functools import partial

import trio

from tests.model.clients.http_request import PATIENCE, HttpRequest
from tests.model.clients.legacy_judge import LegacyJudge
from tests.model.history import ClientSession, Promise
from tests.model.wire import CALLS, TOOLS, answer_to, unknown_fields

_MOMENTS = (0, 0.01, 0.025, 0.1, 0.5, 1, 3)


class LegacyClient:
    def __init__(self, history, rng, bridge, timeouts, fickleness, caller, capabilities):
        """`fickleness` is the chance that it will not simply wait for a response."""
        self._history, self._rng, self._bridge, self._timeouts = history, rng, bridge, timeouts
        self._fickleness = fickleness
        name, revision = history.mark("client"), rng.choice(["2025-11-25", "2025-11-25", "2025-06-18"])
        self._session = history.sessions[name] = ClientSession(name, caller, capabilities, revision)
        self._judge = LegacyJudge(history, timeouts, self._session)
        self._ids = itertools.count(1)  # Every client uses the same ids and progress tokens.
        self._running = 0
        self._chores = None  # A nursery for what the client does beside its calls, and drops when it leaves.

    async def run(self):
        rng = self._rng
        async with trio.open_nursery() as self._chores:
            if not await self._initialize():
                return
            if rng.random() < 0.5:
                self._chores.start_soon(self._listen)
            if rng.random() < 0.15:
                self._judge.listing((await self._post({"id": next(self._ids), "method": "tools/list"})).reply)
            if rng.random() < 0.2:
                self._chores.start_soon(self._delete, rng.choice([0, 0.1, 1, 3, 6]))
            async with trio.open_nursery() as calls:
                for _ in range(rng.randint(1, 4)):
                    calls.start_soon(self._call)
                    await trio.sleep(rng.choice([0, 0, 0.1, 1, 3, 8]))
            if rng.random() < 0.5:
                await self._delete(rng.choice([0, 1]))
            self._session.dropped_a_stream = True
            self._chores.cancel_scope.cancel()
        await self._judge.finish()

    async def _initialize(self):
        session, id = self._session, next(self._ids)
        self._history.log("initializes", session.name, repr(session.caller), session.revision)
        params = {
            "protocolVersion": session.revision,
            "capabilities": session.capabilities,
            "clientInfo": {"name": session.name, "version": "1"},
        }
        http = await self._post({"id": id, "method": "initialize", "params": params})
        session.id = http.headers.get("mcp-session-id")
        self._judge.greeting(http.reply)
        if session.id:
            await self._post({"method": "notifications/initialized"})
        return session.id

    async def _listen(self):
        with trio.move_on_after(self._rng.choice([1, 5, math.inf, math.inf])):
            await self._http().send("GET", _headers_of(self._session))
        self._session.dropped_a_stream = True

    async def _delete(self, delay):
        await trio.sleep(delay)
        session = self._session
        if not session.deleted:
            self._history.note(
                "session ended with calls running" if self._running else "session ended", session.name
            )
            session.deleted = True
            await self._http().send("DELETE", _headers_of(session))

    # Calls

    async def _call(self):
        rng, session, id = self._rng, self._session, next(self._ids)
        method, name = rng.choice(CALLS), rng.choice(list(TOOLS))
        call = self._history.new_call(session.caller, session.capabilities, method, name, session)
        call.attempt()
        meta = call.params["_meta"] | ({"progressToken": id} if rng.random() < 0.4 else {})
        self._judge.tokens[call] = meta.get("progressToken")
        if rng.random() < self._fickleness / 2:
            self._chores.start_soon(self._cancel, call, id)
        http, was_deleted = self._http(call), session.deleted
        self._running += 1
        with trio.move_on_after(
            rng.choice(_MOMENTS) if rng.random() < self._fickleness / 2 else PATIENCE
        ) as wait:
            message = {"id": id, "method": method, "params": call.params | {"_meta": meta}}
            await http.send("POST", _headers_of(session), message)
        if wait.cancelled_caught and not http.responses and trio.current_time() < call.began + PATIENCE:
            http = await self._resume(call, http.last_event_id)
        self._running -= 1
        if http:
            self._judge.response(call, id, http, was_deleted)

    async def _resume(self, call, last_event_id):
        """Returns the request that resumed the stream, or None if the client will never see the response."""
        self._history.note("legacy disconnect", call.tag)
        call.disconnected = self._session.dropped_a_stream = True
        if last_event_id is None or self._rng.random() < 0.2:
            return None
        await trio.sleep(self._rng.choice(_MOMENTS))
        http = self._http(call)
        with trio.move_on_after(PATIENCE):
            await http.send("GET", _headers_of(self._session) | {"last-event-id": last_event_id})
        if http.status == 200:
            self._history.note("stream resumed", call.tag)
        return http

    async def _cancel(self, call, id):
        await trio.sleep(self._rng.choice(_MOMENTS))
        self._history.note("legacy cancel", call.tag)
        call.given_up = True
        await self._post({"method": "notifications/cancelled", "params": {"requestId": id}})
        await self._judge.cancel_arrives(call)

    # Questions

    def _on_message(self, call, message):
        if "id" not in message:
            self._judge.notification(call, message)
        elif question := self._judge.question(call, message):
            self._chores.start_soon(self._answer, message["id"], question)

    async def _answer(self, id, question):
        rng, history = self._rng, self._history
        if rng.random() < 0.1:
            await self._answer_as_another_client(id, question)
        if rng.random() < 0.05:
            history.note("question ignored", question.call.tag)
            return
        late = self._timeouts.answer + rng.choice([-1, -0.025, 0, 0.001, 3])
        await trio.sleep(late if rng.random() < 0.08 else rng.choice([0, 0, 0.01, 0.1, 0.5, 2]))
        for again in range(rng.choice([1, 1, 1, 2])):
            if again:
                history.note("question answered twice", question.call.tag)
            reply = self._reply_to(question)
            self._judge.answering(question, reply)
            await self._post({"id": id, **reply})

    def _reply_to(self, question):
        roll, mark = self._rng.random(), self._history.mark("answer")
        if roll < 0.06 or question.kind not in self._session.capabilities:
            return {"error": {"code": -1, "message": "The user refused.", **unknown_fields(mark)}}
        if roll < 0.1:
            return {"result": {"action": 5, **unknown_fields(mark)}}
        return {"result": answer_to(question.method, mark, self._rng)}

    async def _answer_as_another_client(self, id, question):
        """The inspector knows nothing of this answer, and so fails the run if it reaches the server."""
        sessions = self._history.sessions.values()
        if others := [
            each for each in sessions if each.id and not each.deleted and each is not self._session
        ]:
            other = self._rng.choice(others)
            self._history.note("answer from another client", question.call.tag, other.name)
            result = answer_to(question.method, self._history.mark("answer"), self._rng)
            http = HttpRequest(self._bridge, self._rng, other.caller, None)
            await http.send("POST", _headers_of(other), {"id": id, "result": result})

    # HTTP

    def _http(self, call=None):
        return HttpRequest(self._bridge, self._rng, self._session.caller, partial(self._on_message, call))

    async def _post(self, message):
        http = self._http()
        with trio.move_on_after(PATIENCE):
            await http.send("POST", _headers_of(self._session), message)
        if http.status == 404:
            self._judge.session_gone()
        else:
            wanted = [message["id"]] if "id" in message and "method" in message else []
            answered = [each["id"] for each in http.responses] == wanted and (wanted or http.status == 202)
            self._history.require(answered, Promise.ANSWERED, "a message was not taken", message, http.status)
        return http


def _headers_of(session):
    return {"mcp-session-id": session.id, "mcp-protocol-version": session.revision} if session.id else {}
