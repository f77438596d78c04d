"""One server's tasks, and the sealed ids by which clients name them."""

import itertools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial

import trio
from msgspec import Struct

from bridge.core import limits
from bridge.core.errors import BridgeError, Reason
from bridge.core.interface import Caller, Origin
from bridge.core.memory import Account, Kept, Memory
from bridge.core.settings import FrontSettings
from bridge.core.tokens import Node, Sealer
from bridge.front.open_questions import OpenQuestions
from bridge.protocol.jsonrpc import INVALID_PARAMS, Reply
from bridge.protocol.raw_json import Fields, fields, read, size_of, with_meta
from bridge.protocol.tasks import LONGEST_TTL, TaskState

_DEFAULT_TTL = 3600.0
_COLLECTION = 5  # seconds, besides two polls, for which a drain waits for an outcome to be collected


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Task:
    """A call that its client follows by polling, with its status and outcome in the form of each era."""

    def __init__(
        self, id: str, scope: trio.CancelScope, state: TaskState, questions: OpenQuestions | None
    ) -> None:
        """Cancelling `scope` cancels the task's upstream call.

        `questions` is None for a legacy client, which is sent its questions as requests.
        """
        self.id = id
        self.state = state
        self.server_info = state.server_info
        self.questions = questions
        self.shown: set[str] = set()  # the keys of the questions that the client has seen
        self._asking = 0
        self.outcome: Reply | None = None
        self.cancelled = False
        self.ended = trio.Event()
        self.collected = trio.Event()  # the client has seen how it ended
        self.on_collected: Callable[[], None] | None = None
        self.size = 0  # of its outcome
        self.subscribers: set[Callable[[], None]] = set()
        self._scope = scope
        self._ttl = state.ttl or _DEFAULT_TTL
        self._created = self._updated = time.time()

    @property
    def ttl(self) -> float:
        """The task's lifetime. It grows as the task runs, so there is always time to collect the outcome."""
        age = (self._updated if self.ended.is_set() else time.time()) - self._created
        return max(self._ttl, age + min(age, LONGEST_TTL / 24))

    @property
    def time_left(self) -> float:
        return self._created + self.ttl - time.time()

    def changed(self) -> None:
        if not self.ended.is_set():
            self._updated = time.time()
            self._announce()

    def _announce(self) -> None:
        for subscriber in list(self.subscribers):
            subscriber()

    @contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        """Show the task as `input_required` while a legacy client is being asked a question."""
        self._asking += 1
        self.changed()
        try:
            yield
        finally:
            self._asking -= 1
            self.changed()

    def update(self, state: TaskState) -> None:
        if not self.ended.is_set():
            before, self.state = self.state, state
            if state.ttl and before.ttl and state.ttl != before.ttl:
                self._ttl = state.ttl
            if state.message != before.message:
                self.changed()

    def finish(self, outcome: Reply) -> None:
        self._end(outcome, outcome.failed and self.state.status == "cancelled")

    def cancel(self) -> None:
        self._scope.cancel()
        self._end(None, True)
        self.collect()

    def collect(self) -> None:
        self.collected.set()
        notify, self.on_collected = self.on_collected, None
        if notify:
            notify()

    def _end(self, outcome: Reply | None, cancelled: bool) -> None:
        if not self.ended.is_set():
            self.outcome, self.cancelled, self._updated = outcome, cancelled, time.time()
            self.ended.set()
            self._announce()

    def _status(self, tool_errors_fail: bool) -> str:
        if self.cancelled:
            return "cancelled"
        if self.outcome is None:
            return "input_required" if self._asking or self.questions else "working"
        failed = self.outcome.failed or (tool_errors_fail and read(self.outcome.body, "isError", bool))
        return "failed" if failed else "completed"

    def _described(self, status: str, suffix: str) -> Fields:
        """The fields that both eras share. `suffix` ends the names of durations: "Ms" if modern."""
        failure = read(self.outcome.body, "message", str) if self.outcome and self.outcome.failed else None
        # A message from while it ran would mislead once it has ended.
        current = not self.ended.is_set() or self.state.status not in ("working", "input_required")
        message = failure or (self.state.message if current else None)
        times = {f"ttl{suffix}": self.ttl, f"pollInterval{suffix}": self.state.poll}
        return fields(
            taskId=self.id,
            status=status,
            **({"statusMessage": message} if message else {}),
            createdAt=_timestamp(self._created),
            lastUpdatedAt=_timestamp(self._updated),
            **{key: round(seconds * 1000) for key, seconds in times.items()},
        )

    def for_legacy(self) -> Fields:
        return self._described(self._status(tool_errors_fail=True), "")

    def created(self) -> Reply:
        """The `CreateTaskResult` that tells the client of the task."""
        if self.questions is None:
            return Reply(with_meta(fields(task=self._described("working", "")), self.state.meta))
        return Reply(with_meta(fields(resultType="task") | self._described("working", "Ms"), self.state.meta))

    def for_modern(self) -> Fields:
        """The task as a `DetailedTask`, which the client is then taken to have seen."""
        task = self._described(status := self._status(tool_errors_fail=False), "Ms")
        if status == "input_required" and self.questions:
            self.shown = set(requests := self.questions.requests)
            return task | fields(inputRequests=requests)
        if self.ended.is_set():
            self.collect()
        if self.outcome and not self.cancelled:
            return task | fields(**{"error" if self.outcome.failed else "result": self.outcome.body})
        return task


class TaskId(Struct, array_like=True, frozen=True):
    """The claims of a task id. They are encoded by position, so new ones go at the end, with defaults."""

    node: Node
    number: int = 0  # set if the bridge itself runs the task
    inner: str | None = None  # set if a modern server runs it: that server's own id
    origin: Origin | None = None
    handle: bytes = b""


class TaskStore:
    """Holds a server's running tasks and, until they expire, its finished ones."""

    def __init__(self, settings: FrontSettings, sealer: Sealer, node: Node, memory: Memory) -> None:
        self._settings = settings  # only for the server's name, which no reload changes
        self._sealer = sealer
        self._node = node
        self._numbers = itertools.count(1)
        self._running: dict[int, Task] = {}
        self._numbered: dict[Task, tuple[int, Caller]] = {}
        self._memory = memory
        self._finished: Kept[Task] = Kept(memory)
        self.awaited: dict[
            Task, float
        ] = {}  # those whose clients are yet to collect them, with when each began

    def __len__(self) -> int:
        return len(self._running)

    def seal(self, caller: Caller, claims: TaskId) -> str:
        return self._sealer.seal(self._settings.purpose("taskId", caller.name), claims)

    def open(self, caller: Caller, id: str) -> TaskId | None:
        return self._sealer.open(self._settings.purpose("taskId", caller.name), id, TaskId)

    def refusal(self, reason: Reason, text: str) -> BridgeError:
        """The error for a task that cannot be found. Both eras want code -32602, whatever the reason."""
        return self._settings.error(reason, text, may_have_run=True).with_code(INVALID_PARAMS)

    def unknown(self, id: str) -> BridgeError:
        return self.refusal("invalid_state", f"The task id {self._sealer.why_unopened(id)}")

    def begin(
        self, caller: Caller, scope: trio.CancelScope, state: TaskState, questions: OpenQuestions | None
    ) -> Task:
        if len(self._running) >= limits.RUNNING_TASKS:
            raise self._settings.error("busy", "Too many tasks are running.", may_have_run=True)
        number = next(self._numbers)
        task = Task(self.seal(caller, TaskId(self._node, number)), scope, state, questions)
        self._running[number], self._numbered[task] = task, (number, caller)
        self.awaited[task] = trio.current_time()
        return task

    async def end(self, task: Task, outcome: Reply) -> None:
        """Record that a task's call is over, and wait a while for the client to collect the outcome."""
        task.finish(outcome)
        number, caller = self._numbered.pop(task)
        del self._running[number]
        task.size, holder = size_of(outcome.body), Account(self._memory, self._settings.name, caller).holder
        until = trio.current_time() + task.time_left
        self._finished.put(number, task, holder, task.size, until, is_copy=task.collected.is_set())
        task.on_collected = partial(self._finished.mark_as_copy, number)
        with trio.move_on_after(2 * task.state.poll + _COLLECTION):
            await task.collected.wait()
        del self.awaited[task]

    def find(self, claims: TaskId) -> Task:
        """The task that an id names. Raises `BridgeError` if it has expired or is another process's."""
        if claims.node != self._node:
            raise self.refusal(
                "interrupted", "The bridge that ran this task has stopped. It was not run again."
            )
        task = self._running.get(claims.number) or self._finished.get(claims.number)
        if task is None:
            raise self.refusal("expired", "The task has expired, and its outcome is no longer kept.")
        return task
