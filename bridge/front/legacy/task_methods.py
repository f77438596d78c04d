"""The tasks of 2025-11-25 that the bridge runs for one client session."""

from functools import partial

import trio
from msgspec import structs

from bridge.core import limits
from bridge.core.interface import Call, Caller, Sink
from bridge.front.context import FrontContext
from bridge.front.task_store import Task
from bridge.protocol import jsonrpc, tasks
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply, Request
from bridge.protocol.raw_json import member, read


class LegacyTaskMethods:
    """Serves `tasks/*` for the bridge's own tasks, and tells the client when their status changes."""

    def __init__(self, context: FrontContext, caller: Caller, send: Sink) -> None:
        self.running: dict[trio.CancelScope, Task] = {}
        self.ids: list[str] = []  # the ids of all its tasks that the store may still have
        self._tasks = context.tasks
        self._caller = caller
        self._account = context.account(caller)
        self._send = send

    def begin(self, call: Call, scope: trio.CancelScope, state: tasks.TaskState) -> Task:
        if "ttl" in (asked := member(call.params, "task")):
            state = structs.replace(state, ttl=tasks.state_of(asked).ttl)
        self.running[scope] = task = self._tasks.begin(self._caller, scope, state, None)
        self.ids = [*self.ids[1 - limits.LISTED_TASKS :], task.id]
        task.subscribers.add(partial(self._announce, task))
        return task

    def _announce(self, task: Task) -> None:
        self._send(Notification("notifications/tasks/status", task.for_legacy()))

    async def end(self, scope: trio.CancelScope, outcome: Reply) -> None:
        task = self.running.pop(scope)
        task.finish(outcome)
        task.subscribers.clear()  # it may be kept for longer than the client session
        await self._tasks.end(task, outcome)

    def _find(self, id: str) -> Task | None:
        """The task with this id, or None if the bridge did not issue the id and the server may have."""
        if (claims := self._tasks.open(self._caller, id)) is None:
            return None
        if claims.inner is not None or (task := self._tasks.find(claims)).questions is not None:
            raise self._tasks.refusal("invalid_state", "This task belongs to a modern client.")
        return task

    def kept(self) -> list[Task]:
        """The client session's tasks that have not expired. The others are forgotten."""
        found: list[Task] = []
        for id in self.ids:
            try:
                found += filter(None, [self._find(id)])
            except ProtocolError:
                continue
        self.ids = [task.id for task in found]
        return found

    async def serve(self, request: Request) -> Reply | None:
        """Answer a `tasks/*` request, or return None if it must go to the server."""
        if request.method == "tasks/list":
            listed = [task.for_legacy() for task in self.kept()]
            return jsonrpc.result(tasks=listed) if listed and "cursor" not in request.params else None
        if (task := self._find(read(request.params, "taskId", str) or "")) is None:
            return None
        if request.method == "tasks/cancel":
            if task.ended.is_set():
                raise ProtocolError(jsonrpc.INVALID_PARAMS, "The task has already ended.")
            task.cancel()
        if request.method != "tasks/result":
            return Reply(task.for_legacy())
        await task.ended.wait()
        await self._account.wait_to_copy(task.size)
        task.collect()
        if task.outcome is None:
            raise self._tasks.refusal("interrupted", "The task was cancelled, and so has no result.")
        return task.outcome if task.outcome.failed else Reply(tasks.related(task.outcome.body, task.id))
