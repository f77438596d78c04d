"""A legacy server's process and its pipes, in place of a transport. Nothing says whose a question is."""

import itertools
import math

import trio

from bridge.protocol import jsonrpc
from tests.model.history import Question
from tests.model.inspector import Inspector
from tests.model.legacy_tool import TOOLS, Tool
from tests.model.wire import decode, encode

_PIPE_DELAYS = (0, 0, 0, 0.001, 0.025)


class Process:
    runs_server = may_stay_silent = True
    carries_headers = cancels_by_closing = False

    def __init__(self, history, rng, settings, mishaps):
        """`mishaps` is the chance that a start or a call goes wrong."""
        self.history, self.rng, self.settings, self.mishaps = history, rng, settings, mishaps
        self.name = history.mark("process")
        self.alive = False
        self.failed = False
        self.offered = {}
        self.next_call = trio.Event()
        self._inspector = Inspector(history, self)
        self._ids = itertools.count(1)  # the same numbers as the bridge's requests, and other processes'
        self._tools = {}
        self._questions = {}
        self._to_stdin, self._stdin = trio.open_memory_channel(math.inf)
        self._to_stdout, self._stdout = trio.open_memory_channel(math.inf)
        self._life = trio.CancelScope()

    # The bridge's side

    async def run(self, receiver, *, task_status):
        fault = self.rng.random() < self.mishaps and self.rng.choice(["launch", "exit", "hang"])
        self.failed = bool(fault)
        self._inspector.started()
        if fault == "launch":
            raise self.settings.error("start_failed", "The command failed.", may_have_run=False)
        self.alive = True
        try:
            task_status.started()
            async with trio.open_nursery() as pipes:
                pipes.start_soon(self._deliver, receiver)
                with self._life:
                    await trio.sleep(math.inf if fault == "hang" else self.rng.choice([0, 0.01, 0.1, 0.5, 3]))
                    if not fault:
                        await self._serve()
                self._to_stdout.close()
            await trio.sleep(self.rng.choice([0, 0.2]))
            receiver.close(self.settings.error("server_exited", "The server exited.", may_have_run=True))
        finally:
            self._inspector.stopped()
            with trio.CancelScope(shield=True):
                await trio.sleep(self.rng.choice([0, 0.01, 1]))
            self.alive = False

    def send(self, message, about, headers):
        message = decode(jsonrpc.dump(message))
        self._inspector.written(message, self._questions)
        self._to_stdin.send_nowait(message)

    async def begin(self, revision, initialized):
        self.send(initialized, None, {})

    def abandon(self, id):
        pass

    def stderr_tail(self):
        return ""

    async def _deliver(self, receiver):
        async for first in self._stdout:
            for message in await self._chunk(first, self._stdout):
                self._inspector.read(message, self._questions)
                receiver.receive(encode({"jsonrpc": "2.0", **message}))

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
        self._questions[question.id] = question
        self.write(id=question.id, method=method, params=params)
        return question

    async def _serve(self):
        async with trio.open_nursery() as tools:
            async for first in self._stdin:
                for message in await self._chunk(first, self._stdin):
                    self._take(message, tools)

    def _take(self, message, tools):
        id, params = message.get("id"), message.get("params", {})
        match message.get("method"):
            case None:
                self._questions[id].heard.set()
            case "initialize":
                self.offered = params["capabilities"]
                about = {"capabilities": {"tools": {}, "prompts": {}}, "serverInfo": {"name": "model"}}
                self.write(id=id, result={"protocolVersion": params["protocolVersion"], **about})
            case "tools/list":
                listed = [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]
                self.write(id=id, result={"tools": listed})
            case "tools/call" | "prompts/get":
                self._tools[id] = Tool(self, id, params)
                tools.start_soon(self._tools[id].run)
                self.next_call.set()
                self.next_call = trio.Event()
            case "notifications/cancelled":
                if tool := self._tools.get(params["requestId"]):
                    tool.work.cancel()
            case _ if id is not None:
                self.write(id=id, error={"code": -32601, "message": "Method not found"})
