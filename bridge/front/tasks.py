"""One server's tasks, and the sealed ids by which clients name them."""

import itertools
from typing import TYPE_CHECKING

import trio
from msgspec import Struct

from bridge.core import limits
from bridge.core.errors import BridgeError, Reason
from bridge.core.interface import Caller, Origin
from bridge.core.node import Node
from bridge.front.keep import Keep
from bridge.front.open_questions import OpenQuestions
from bridge.front.task import Task
from bridge.protocol.fields import size_of
from bridge.protocol.jsonrpc import INVALID_PARAMS, Reply
from bridge.protocol.tasks import TaskState

if TYPE_CHECKING:
    from bridge.front.host import Host

_COLLECTION = 5  # seconds, besides two polls, for which a drain waits for an outcome to be collected


class TaskId(Struct, array_like=True, frozen=True):
    """Positional, so new claims go at the end, with defaults."""

    node: Node
    number: int = 0  # of a task that the bridge hosts
    inner: str | None = None  # or a modern server's own id
    origin: Origin | None = None
    handle: bytes = b""


class Tasks:
    def __init__(self, host: "Host") -> None:
        self._host = host
        self._numbers = itertools.count(1)
        self._running: dict[int, Task] = {}
        self._numbered: dict[Task, tuple[int, Caller]] = {}
        self._finished: Keep[Task] = Keep(limits.TASK_OUTCOME_BYTES)

    def __len__(self) -> int:
        return len(self._running)

    def sweep(self) -> None:
        self._finished.sweep()

    def seal(self, caller: Caller, claims: TaskId) -> str:
        return self._host.sealer.seal(self._host.purpose("taskId", caller), claims)

    def open(self, caller: Caller, id: str) -> TaskId | None:
        return self._host.sealer.open(self._host.purpose("taskId", caller), id, TaskId)

    def refusal(self, reason: Reason, text: str) -> BridgeError:
        """Both eras want -32602 for a task that cannot be found, whatever the reason."""
        return self._host.settings.error(reason, "unknown", text).with_code(INVALID_PARAMS)

    def unknown(self, id: str) -> BridgeError:
        return self.refusal("invalid_state", f"The task id {self._host.sealer.why_unopened(id)}")

    def begin(
        self, caller: Caller, scope: trio.CancelScope, state: TaskState, questions: OpenQuestions | None
    ) -> Task:
        if len(self._running) >= limits.RUNNING_TASKS:
            raise self._host.settings.error("busy", "unknown", "Too many tasks are running.")
        number = next(self._numbers)
        task = Task(self.seal(caller, TaskId(self._host.node, number)), scope, state, questions)
        self._running[number], self._numbered[task] = task, (number, caller)
        return task

    async def end(self, task: Task, outcome: Reply) -> None:
        """Its upstream call is over. Returns when the client has had its chance to learn that."""
        task.finish(outcome)
        number, caller = self._numbered.pop(task)
        del self._running[number]
        size = size_of(outcome.body)
        self._finished.put(number, task, caller.name, size, trio.current_time() + task.time_left)
        with trio.move_on_after(2 * task.state.poll + _COLLECTION):
            await task.collected.wait()

    def find(self, claims: TaskId) -> Task:
        """Raises `BridgeError`."""
        if claims.node != self._host.node:
            raise self.refusal(
                "interrupted", "The bridge that ran this task has stopped. It was not run again."
            )
        task = self._running.get(claims.number) or self._finished.get(claims.number)
        if task is None:
            raise self.refusal("expired", "The task has expired, and its outcome is no longer kept.")
        return task
