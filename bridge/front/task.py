"""A call that its client sees as a task. The bridge holds its state and, for a time, its outcome."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

import trio

from bridge.front.open_questions import OpenQuestions
from bridge.protocol.fields import Fields, fields, read, with_meta
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.tasks import LONGEST_TTL, TaskState

_DEFAULT_TTL = 3600.0


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Task:
    def __init__(
        self, id: str, scope: trio.CancelScope, state: TaskState, questions: OpenQuestions | None
    ) -> None:
        """`scope` is around its upstream call. A legacy client gets requests, so it has no `questions`."""
        self.id = id
        self.state = state
        self.questions = questions
        self.shown: set[str] = set()  # the keys of the questions that the client has seen
        self._asking = 0
        self.outcome: Reply | None = None
        self.cancelled = False
        self.ended = trio.Event()
        self.collected = trio.Event()  # the client has seen how it ended
        self.watchers: set[Callable[[], None]] = set()
        self._scope = scope
        self._ttl = state.ttl or _DEFAULT_TTL
        self._created = self._updated = time.time()

    @property
    def ttl(self) -> float:
        """It grows as the task runs, so that there is always time to collect the outcome."""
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
        for watcher in list(self.watchers):
            watcher()

    @contextmanager
    def waiting_for_input(self) -> Iterator[None]:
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
            if state.message != before.message:
                self.changed()

    def finish(self, outcome: Reply) -> None:
        self._end(outcome, outcome.failed and self.state.status == "cancelled")

    def cancel(self) -> None:
        self._scope.cancel()
        self._end(None, True)
        self.collected.set()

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
        """Its `CreateTaskResult`."""
        if self.questions is None:
            return Reply(with_meta(fields(task=self._described("working", "")), self.state.meta))
        return Reply(with_meta(fields(resultType="task") | self._described("working", "Ms"), self.state.meta))

    def for_modern(self) -> Fields:
        """Its `DetailedTask`, which the client is then taken to have seen."""
        task = self._described(status := self._status(tool_errors_fail=False), "Ms")
        if status == "input_required" and self.questions:
            self.shown = set(requests := self.questions.requests)
            return task | fields(inputRequests=requests)
        if self.ended.is_set():
            self.collected.set()
        if self.outcome and not self.cancelled:
            return task | fields(**{"error" if self.outcome.failed else "result": self.outcome.body})
        return task
