"""The middleware that records each call in a log line, metrics, usage counts and a span."""

import functools
import random
import re
import time
from collections import defaultdict
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING

import structlog

from bridge.core.errors import BridgeError
from bridge.core.interface import (
    SILENT,
    Call,
    CallPeer,
    Client,
    GenerationLabels,
    Origin,
    Outcome,
    RelayingPeer,
    Run,
    Upstream,
    Wrapper,
    client_name,
)
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.envelope import BRIDGE_INFO
from bridge.protocol.jsonrpc import INTERNAL_ERROR, METHOD_NOT_FOUND, ProtocolError, Reply
from bridge.protocol.questions import Question, is_input_required
from bridge.protocol.raw_json import as_object, member, read
from bridge.protocol.revisions import ASKING, KNOWN_REQUESTS, opening_method
from bridge.protocol.tasks import is_task
from bridge.telemetry.usage import EndedCall, Program
from bridge.telemetry.usage_store import UsageStore
from bridge.telemetry.waiting_calls import WaitingCalls

if TYPE_CHECKING:
    from bridge.telemetry.metrics import Metrics
    from bridge.telemetry.tracing import Tracer

_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")
_SHOWN = 128  # characters of a name that a client chose
_CACHED_INFO_BYTES = 1024
_NOT_ERRORS = ("ok", "input_required", "task", "cancelled")  # the outcomes that do not count as errors
_SERVERS_ERRORS = (
    "error",
    "tool_error",
    "given_up",
    "broke_off",
    "bad_response",
    "server_exited",
    "timeout",
    "upstream_error",
)
# Seconds after which a cancelled call counts as failed. Clients give up on a hung server long before
# `call_timeout` does.
_GIVEN_UP_AFTER = 30
_OWN_NAME = client_name(BRIDGE_INFO)

# Is told of each call that a generation took: its tool, its outcome and its seconds.
Compare = Callable[[GenerationLabels, str, str, float], None]


def _program(info: bytes, revision: str) -> Program:
    name, version = ((read(as_object(info) or {}, key, str) or "")[:_SHOWN] for key in ("name", "version"))
    return Program(name, version, revision)


def counted_as(call: Call) -> str:
    """The name under which a call is counted: a tool's own, `prompts/get NAME`, or else its method."""
    return _counted_as(call.method, _name_in(call))


def _name_in(call: Call) -> str | None:
    name = read(call.params, "name", str) if call.method in ("tools/call", "prompts/get") else None
    return name and name[:_SHOWN]


def _counted_as(method: str, name: str | None) -> str:
    if name:
        return name if method == "tools/call" else f"{method} {name}"
    return method if method in KNOWN_REQUESTS else "other"


class Telemetry:
    """Where all the servers of a process record their calls."""

    def __init__(self, metrics: "Metrics | None" = None) -> None:
        self.metrics = metrics  # only a daemon has any
        self.tracer: Tracer | None = None
        self.waiting_calls: defaultdict[str, WaitingCalls] = defaultdict(WaitingCalls)  # by server
        self._known_program = functools.lru_cache(maxsize=256)(_program)
        self.log = structlog.get_logger().bind()

    def program_of(self, info: bytes, revision: str) -> Program:
        return (self._known_program if len(info) <= _CACHED_INFO_BYTES else _program)(info, revision)


class Recorder(Wrapper):
    """The middleware that records every request to one server."""

    def __init__(
        self, inner: Upstream, server: str, telemetry: Telemetry, usage: UsageStore, compare: Compare
    ) -> None:
        super().__init__(inner)
        self.compare = compare
        self.server = server
        self.telemetry = telemetry
        self.usage = usage
        self.waiting = telemetry.waiting_calls[server]

    async def describe(self, client: Client, peer: CallPeer = SILENT) -> ServerDescription:
        with CallRecorder(self, Call(client, opening_method(client.era), {}), peer) as record:
            return await self.inner.describe(client, record)

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        if call.resumes and call.origin:
            self.waiting.between_rounds.pop(call.origin, None)
        with CallRecorder(self, call, peer) as record:  # as `_record` does, with one coroutine fewer
            record.outcome = outcome = await self.inner.call(record.call, record)
        is_round = call.client.era == "legacy" and outcome.server.era == "modern"
        if is_round and is_input_required(outcome.reply) and member(outcome.reply.body, "inputRequests"):
            self.waiting.note_round(outcome.origin, call)
        return outcome

    def abandon(self, origin: Origin) -> None:
        self.waiting.between_rounds.pop(origin, None)
        self.inner.abandon(origin)

    async def open_handle(self, call: Call, peer: CallPeer) -> Outcome:
        return await self._record(self.inner.open_handle, call, peer)

    async def close_handle(self, call: Call, peer: CallPeer) -> Outcome:
        return await self._record(self.inner.close_handle, call, peer)

    async def _record(self, run: Run, call: Call, peer: CallPeer) -> Outcome:
        with CallRecorder(self, call, peer) as record:
            record.outcome = outcome = await run(record.call, record)
        return outcome


class CallRecorder(RelayingPeer):
    """Records one call when its `with` block ends.

    Meanwhile it stands in for the call's peer, so that time spent waiting for the client is left out.
    """

    def __init__(self, recorder: Recorder, call: Call, peer: CallPeer) -> None:
        super().__init__(peer)
        self.call = call  # as it should go upstream
        self.outcome: Outcome | None = None
        self._recorder = recorder
        self._telemetry = telemetry = recorder.telemetry
        self._generation: GenerationLabels | None = None  # stays None if no generation takes the call
        self._open_questions = 0
        self._waited = 0.0  # seconds spent waiting for the client
        self._method = call.method if call.method in KNOWN_REQUESTS else "other"
        self._name = _name_in(call)
        header = call.headers.get(b"traceparent", b"") if call.headers else b""
        parent = read(call.meta, "traceparent", str) or header.decode("latin-1")
        self._span = None
        if telemetry.tracer:
            self._span, self.call, parent = telemetry.tracer.start(call, self._method, self._name, parent)
        found = _TRACEPARENT.match(parent)
        self._trace_id = found[1] if found else f"{random.getrandbits(128):032x}"

    async def ask(self, question: Question) -> Reply:
        if not self._open_questions:
            self._waited -= time.monotonic()
            if self.call.client.era == "legacy":
                self._recorder.waiting.note_question(self, self.call)
        self._open_questions += 1
        try:
            return await super().ask(question)
        finally:
            self._answered(1)

    def _answered(self, count: int) -> None:
        if self._open_questions:
            self._open_questions -= count
            if not self._open_questions:
                self._waited += time.monotonic()
                self._recorder.waiting.in_call.pop(self, None)

    def served_by(self, generation: GenerationLabels) -> None:
        self._generation = generation
        self._peer.served_by(generation)

    def __enter__(self) -> "CallRecorder":
        self._began = time.monotonic()
        return self

    def __exit__(self, _: object, cause: BaseException | None, __: TracebackType | None) -> None:
        self._answered(self._open_questions)
        seconds = time.monotonic() - self._began - self._waited
        client, generation, outcome = self.call.client, self._generation, self._ending(cause)
        revision = client.relayed or client.revision
        side = generation.side if generation else "current"
        server, era, failed = self._recorder.server, revision.era, outcome not in _NOT_ERRORS
        if metrics := self._telemetry.metrics:
            metrics.count_call(server, side, self._method, era, outcome, seconds)
        program = self._telemetry.program_of(bytes(client.info or b""), revision.name)
        ended = cause if isinstance(cause, ProtocolError) else self.outcome
        code = ended.reply.code if ended else None
        # Another bridge, such as `stdio --url`, probes on its own behalf, whatever its client's era is.
        if not (program.name == _OWN_NAME and self._method == "server/discover"):
            broke_off = isinstance(cause, BridgeError) and cause.broke_off
            self._count_use(program, "broke_off" if broke_off else outcome, code, seconds)
        line: dict[str, object] = {"server": server, "method": self.call.method[:_SHOWN]}
        if self._name:
            line["name"] = self._name
        if client.caller.name:
            line["caller"] = client.caller.name[:_SHOWN]
        if program.name:
            line["client"] = program.name
        if side == "next":
            line["side"] = "next"
        line["era"], line["outcome"] = era, outcome
        if code is not None or outcome == "internal":
            line["code"] = INTERNAL_ERROR if code is None else code
        self._telemetry.log.info("call", **line, ms=round(seconds * 1000, 1), trace_id=self._trace_id)
        if self._span:
            self._span.end(server, outcome, failed, code)

    def _count_use(self, program: Program, outcome: str, code: int | None, seconds: float) -> None:
        usage, generation = self._recorder.usage, self._generation
        tool = _counted_as(self._method, self._name)
        if outcome == "cancelled" and seconds >= _GIVEN_UP_AFTER:
            outcome = "given_up"
        # Many clients ask for every list, whatever the server offers.
        is_unoffered = code == METHOD_NOT_FOUND and self._method not in ASKING
        failed = outcome not in _NOT_ERRORS and not is_unoffered
        if failed:
            usage.count_error(tool, outcome, bool(generation) and outcome in _SERVERS_ERRORS)
        elif outcome in ("ok", "task"):
            usage.note_success(tool)
        if generation is None:
            return
        served_in = self.outcome.server.era if self.outcome else generation.era
        translated, is_probe = served_in not in (program.era, None), tool == "server/discover"
        caller = self.call.client.caller.name
        usage.count_call(EndedCall(program, caller, generation.key, failed, seconds, translated, is_probe))
        if generation.over_sse:
            usage.count_use("HTTP+SSE")
        if not is_unoffered:
            self._recorder.compare(generation, tool, outcome, seconds)

    def _ending(self, cause: BaseException | None) -> str:
        if isinstance(cause, BridgeError):
            return cause.reason
        if isinstance(cause, ProtocolError):
            return "error"
        if cause is not None:
            return "internal" if isinstance(cause, Exception) else "cancelled"
        if self.outcome is None:
            return "ok"
        reply = self.outcome.reply
        if reply.failed:
            return "error"
        if is_input_required(reply):
            return "input_required"
        if is_task(reply):
            return "task"
        return "tool_error" if read(reply.body, "isError", bool) else "ok"
