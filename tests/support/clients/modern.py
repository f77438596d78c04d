"""A bare modern client, for saying exactly what goes on the wire."""

import itertools
import json
import math
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import httpx2
import trio

VERSION = "2026-07-28"
META = "io.modelcontextprotocol/"
EVERYTHING = {"elicitation": {"form": {}, "url": {}}, "sampling": {}, "roots": {}}


def elicit(message="Name?"):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}}
    return ["ask", "elicitation/create", {"message": message, "requestedSchema": schema}]


def accept(name="Ada"):
    return {"action": "accept", "content": {"name": name}}


SAMPLE = ["ask", "sampling/createMessage", {"messages": [], "maxTokens": 5}]
SAMPLED = {"role": "assistant", "content": {"type": "text", "text": "Paris"}, "model": "m"}
LIST_ROOTS = ["ask", "roots/list", {}]
ROOTS = {"roots": [{"uri": "file:///project"}]}


@dataclass
class Reply:
    request: dict
    status: int
    headers: httpx2.Headers
    text: str
    notes: list = field(default_factory=list)
    body: dict = None

    def __post_init__(self):
        if "event-stream" in self.headers.get("content-type", ""):
            events = [line[6:] for line in self.text.split("\n") if line.startswith("data: {")]
            *self.notes, self.body = map(json.loads, events)
        elif self.text:
            self.body = json.loads(self.text)

    @property
    def result(self):
        assert "result" in self.body, self.body
        return self.body["result"]

    @property
    def error(self):
        assert "error" in self.body, self.body
        return self.body["error"]

    @property
    def why(self):
        """The reason and outcome of one of the bridge's own errors."""
        return self.error["data"]["reason"], self.error["data"]["outcome"]

    @property
    def questions(self):
        assert self.result["resultType"] == "input_required", self.result
        return self.result["inputRequests"]

    @property
    def report(self):
        """What the puppet says of a call: its `session`, what that was `offered`, and the `answers`."""
        result = self.result
        [item] = result.get("content") or result.get("contents") or [result["messages"][0]["content"]]
        return json.loads(item["text"])


class AskedCall:
    """A call whose client is yet to answer its `question`."""

    def __init__(self):
        self.question = self.reply = None
        self.is_asked, self.is_over = trio.Event(), trio.Event()
        self._given, self._answers = trio.open_memory_channel(math.inf)

    async def wait_for_answer(self, question):
        self.question = question
        self.is_asked.set()
        return await self._answers.receive()

    async def answer(self, *answers):
        """Answer this question and any later ones in turn, and return the call's final reply."""
        for answer in answers:
            self._given.send_nowait(answer)
        await self.is_over.wait()
        return self.reply


class Client:
    era = "modern"

    def __init__(self, url, capabilities=EVERYTHING, headers=None, name=None):
        self.identity = {META + "clientInfo": {"name": name, "version": "2"}} if name else {}
        self.url, self.capabilities, self.extra_headers = url, capabilities, headers or {}
        self.ids, self.asked = itertools.count(1), []

    def request(self, method, params=None, meta=None):
        own = {META + "protocolVersion": VERSION, META + "clientCapabilities": self.capabilities}
        meta = own | self.identity | (meta or {})
        return {
            "jsonrpc": "2.0",
            "id": next(self.ids),
            "method": method,
            "params": {**(params or {}), "_meta": meta},
        }

    def call_request(self, *script, name="run", meta=None):
        return self.request("tools/call", {"name": name, "arguments": {"script": list(script)}}, meta)

    def headers(self, request, changes=None):
        params = request.get("params", {})
        headers = {
            "accept": "application/json, text/event-stream",
            "content-type": "application/json",
            "mcp-protocol-version": VERSION,
            "mcp-method": request.get("method"),
            "mcp-name": params.get("name", params.get("uri", params.get("taskId"))),
        }
        return {k: v for k, v in (headers | self.extra_headers | (changes or {})).items() if v is not None}

    @asynccontextmanager
    async def open(self, request, headers=None, content=None, method="POST"):
        body = json.dumps(request) if content is None else content
        sent = httpx2.Request(method, self.url, headers=self.headers(request, headers), content=body)
        async with httpx2.AsyncHTTPTransport(verify=False) as transport:
            response = await transport.handle_async_request(sent)
            try:
                yield response
            finally:
                await response.aclose()

    async def post(self, request, headers=None, content=None, method="POST"):
        async with self.open(request, headers, content, method) as response:
            return Reply(request, response.status_code, response.headers, (await response.aread()).decode())

    async def send(self, method, params=None, meta=None):
        return await self.post(self.request(method, params, meta))

    async def call(self, *script, name="run", meta=None):
        return await self.post(self.call_request(*script, name=name, meta=meta))

    async def retry(self, asked, responses, meta=None, **changes):
        params = {"inputResponses": responses, "requestState": asked.result["requestState"], **changes}
        return await self.send(asked.request["method"], asked.request["params"] | params, meta)

    async def answer(self, asked, *answers, meta=None):
        return await self.retry(asked, dict(zip(asked.questions, answers, strict=True)), meta)

    async def complete(self, request, answer_to):
        """Send a request, and return its final reply. `await answer_to(question)` gives each answer."""
        reply, notes = await self.post(request), []
        while (reply.body or {}).get("result", {}).get("resultType") == "input_required":
            notes += reply.notes
            self.asked += reply.questions.values()
            answers = [await answer_to(question) for question in reply.questions.values()]
            reply = await self.answer(reply, *answers, meta=request["params"]["_meta"])
        reply.notes[:0] = notes
        return reply

    # The next three work alike in either era. They keep each question's `method` and `params` in `asked`.

    async def converse(self, *script, answers=(), **options):
        """Make a call, answer its questions in turn, and return its final reply."""
        return await self.converse_on(self.call_request(*script, **options), answers)

    async def converse_on(self, request, answers=()):
        answers = list(answers)

        async def answer_to(question):
            assert answers, f"there is no answer for {question}"
            return answers.pop(0)

        return await self.complete(request, answer_to)

    @asynccontextmanager
    async def asked_call(self, *script, **options):
        """Make a call, and yield an `AskedCall` once its first question has come."""
        call = AskedCall()

        async def run():
            call.reply = await self.complete(self.call_request(*script, **options), call.wait_for_answer)
            assert call.question, f"the call ended without a question: {call.reply.body}"
            call.is_over.set()

        async with trio.open_nursery() as nursery:
            nursery.start_soon(run)
            await call.is_asked.wait()
            yield call
            nursery.cancel_scope.cancel()

    @asynccontextmanager
    async def listen(self, **wanted):
        """Yields a function that awaits the stream's next message."""
        async with self.open(self.request("subscriptions/listen", {"notifications": wanted})) as response:
            async with messages(response) as receive:
                yield receive


@asynccontextmanager
async def messages(response):
    lines = response.aiter_lines()

    async def receive():
        """The next message, or None at a clean end of the stream."""
        async for line in lines:
            if line.startswith("id: "):
                receive.last_id = line[4:]
            if line.startswith(("data: {", "data: [")):
                return json.loads(line[6:])
        return None

    try:
        yield receive
    finally:
        await lines.aclose()
