"""A server's process and its pipes, of either era. Nothing on them says whose a question is."""

import itertools
import math

import trio

from tests.model.history import Question
from tests.model.servers.inspector import Inspector
from tests.model.servers.legacy_tool import LegacyTool
from tests.model.servers.modern_tool import ModernTool
from tests.model.wire import MODERN, NOT_INITIALIZED, TOOLS, decode, encode

_PIPE_DELAYS = (0, 0, 0, 0.001, 0.025)
_RELAPSE = 0.3  # the chance that a start fails when the side's last process has failed


class Process:
    def __init__(self, history, rng, side, mishaps):
        """`mishaps` is the chance that a start or a call goes wrong."""
        self.history, self.rng, self.side, self.mishaps = history, rng, side, mishaps
        self.name = history.mark("process")
        self.alive = False
        self.failed = False
        self.feigns = None  # Its first request decides whether it pretends to be modern.
        self.offered = {}
        self.next_call = trio.Event()
        self.questions = {}  # by id
        self.inspector = Inspector(history, self)
        self._fault = None
        self._ids = itertools.count(1)  # the same numbers as the bridge's requests, and other processes'
        self._tools = {}
        self._to_stdin, self._stdin = trio.open_memory_channel(math.inf)
        self._to_stdout, self._stdout = trio.open_memory_channel(math.inf)
        self._life = trio.CancelScope()

    # The bridge's side

    def launch(self):
        """Returns whether the command started. If it did, call `run`."""
        earlier = [each for each in self.history.processes if each.side is self.side]
        chance = _RELAPSE if earlier and earlier[-1].failed else self.mishaps
        self._fault = self.rng.random() < chance and self.rng.choice(["launch", "exit", "hang"])
        self.failed = bool(self._fault)
        self.inspector.started()
        self.alive = self._fault != "launch"
        return self.alive

    async def run(self, on_line, on_exit):
        """Cancel this to kill the process."""
        try:
            async with trio.open_nursery() as pipes:
                pipes.start_soon(self._deliver, on_line)
                with self._life:
                    start_up = self.rng.choice([0, 0.01, 0.1, 0.5, 3])
                    await trio.sleep(math.inf if self._fault == "hang" else start_up)
                    if not self._fault:
                        await self._serve()
                self._to_stdout.close()
            await trio.sleep(self.rng.choice([0, 0.2]))
            on_exit()
        finally:
            self.inspector.stopped()
            with trio.CancelScope(shield=True):
                await trio.sleep(self.rng.choice([0, 0.01, 1]))
            self.alive = False

    def take_line(self, line):
        message = decode(line)
        if self.feigns is None:
            self.feigns = self.side.feigns_modern and message["method"] == "server/discover"
        self._to_stdin.send_nowait((message, self.inspector.written(message)))

    async def _deliver(self, on_line):
        async for first in self._stdout:
            for message in await self._chunk(first, self._stdout):
                self.inspector.read(message)
                on_line(encode({"jsonrpc": "2.0", **message}))

    async def _chunk(self, first, pipe):
        """One read of a pipe: its lines are taken with no task switch between them."""
        await trio.sleep(self.rng.choice(_PIPE_DELAYS))
        return [first, *(pipe.receive_nowait() for _ in range(pipe.statistics().current_buffer_used))]

    # The server's side

    def crash(self):
        self.history.note("crash", self.name)
        self.failed = True
        self._life.cancel()

    def write(self, **message):
        if not self._life.cancel_called:
            self._to_stdout.send_nowait(message)

    def ask(self, call, method, params):
        question = Question(call, next(self._ids), method, params)
        self.questions[question.id] = question
        self.write(id=question.id, method=method, params=params)
        return question

    async def _serve(self):
        async with trio.open_nursery() as tools:
            async for first in self._stdin:
                for message, attempt in await self._chunk(first, self._stdin):
                    self._take(message, attempt, tools)

    def _take(self, message, attempt, tools):
        id, params = message.get("id"), message.get("params", {})
        modern = self.side.era == "modern" or self.feigns
        complete = {"resultType": "complete"} if modern else {}
        match message.get("method"):
            case None:
                self.questions[id].heard.set()
            case "initialize" if not modern:
                self.offered = params["capabilities"]
                about = {"capabilities": {"tools": {}, "prompts": {}}, "serverInfo": {"name": "model"}}
                self.write(id=id, result={"protocolVersion": params["protocolVersion"], **about})
            case "ping" if not modern:
                self.history.note("server pinged", self.name)
                self.write(id=id, result={})
            case "server/discover" if modern:
                capabilities = {"tools": {"listChanged": True}, "prompts": {}}
                about = {"supportedVersions": [MODERN], "capabilities": capabilities}
                self.write(id=id, result=about | complete)
            case "subscriptions/listen" if modern:
                granted = params | {"_meta": {"io.modelcontextprotocol/subscriptionId": id}}
                self.write(method="notifications/subscriptions/acknowledged", params=granted)
            case "tools/list":
                listed = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
                self.write(id=id, result={"tools": listed} | complete)
            case "tools/call" | "prompts/get" if self.feigns:
                self.history.note("call refused before it ran", self.name)
                self.write(id=id, error=NOT_INITIALIZED)
            case "tools/call" | "prompts/get" if params["name"] not in TOOLS:
                self.history.note("a tool's error checked for a refusal", self.name)
                self.write(id=id, error={"code": -32602, "message": "There is no such tool."})
            case "tools/call" | "prompts/get":
                self._tools[id] = (ModernTool if modern else LegacyTool)(self, id, params, attempt)
                tools.start_soon(self._tools[id].run)
                self.next_call.set()
                self.next_call = trio.Event()
            case "notifications/cancelled":
                if tool := self._tools.get(params["requestId"]):
                    tool.work.cancel()
            case _ if id is not None:
                self.write(id=id, error={"code": -32601, "message": "Method not found"})
