"""The tasks extension, for modern clients. A modern server's tasks stay its own, under sealed ids."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import trio
from msgspec import structs

from bridge.core import limits
from bridge.core.concurrency import log_exceptions
from bridge.core.interface import SILENT, Call, Client, Outcome
from bridge.front.context import FrontContext
from bridge.front.task_store import Task, TaskId
from bridge.protocol import jsonrpc, tasks, to_modern
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply
from bridge.protocol.raw_json import Fields, as_object, canonical, fields, read, without

_MAX_POLL_FAILURES = 30


class ModernTaskMethods:
    """Serves `tasks/*` from the task store, or relays it to the modern server that has the task."""

    def __init__(self, context: FrontContext) -> None:
        self._context = context
        self._tasks = context.tasks

    def wrap(self, call: Call, outcome: Outcome) -> Reply:
        """A modern server's `CreateTaskResult`, with a sealed id in place of the server's own."""
        inner = read(outcome.reply.body, "taskId", str) or ""
        claims = TaskId(self._context.node, 0, inner, outcome.origin, call.client.handle)
        return Reply(outcome.reply.body | fields(taskId=self._tasks.seal(call.client.caller, claims)))

    async def serve(self, call: Call) -> Reply:
        if not call.client.profile.tasks:
            raise tasks.missing_extension()
        id = read(call.params, "taskId", str) or ""
        if (claims := self._tasks.open(call.client.caller, id)) is None:
            raise self._tasks.unknown(id)
        if claims.inner is not None:
            with self._context.work:
                return await self._relay(call, claims)
        task = self._own(claims)
        if call.method == "tasks/get":
            await self._context.account(call.client.caller).wait_to_copy(task.size)
        return to_modern.with_server_info(self._serve_hosted(call, task), task.server_info)

    def _serve_hosted(self, call: Call, task: Task) -> Reply:
        if call.method == "tasks/get":
            return Reply(fields(resultType="complete") | task.for_modern())
        if call.method == "tasks/cancel":
            task.cancel()
        elif (answers := as_object(call.params.get("inputResponses"))) is None:
            text = "inputResponses must be an object."
            raise self._context.settings.error("invalid_answer", text, may_have_run=True)
        elif task.questions:
            task.questions.answer(answers, task.shown)
        return jsonrpc.result(resultType="complete")

    def _own(self, claims: TaskId) -> Task:
        """Find a task that the bridge itself runs for a modern client."""
        task = self._tasks.find(claims)
        if task.questions is None:
            raise self._tasks.refusal("invalid_state", "This task belongs to a legacy session.")
        return task

    async def _relay(self, call: Call, claims: TaskId) -> Reply:
        params = call.params | fields(taskId=claims.inner)
        client = structs.replace(call.client, handle=claims.handle)
        inner = structs.replace(call, client=client, params=params, resumes=True, origin=claims.origin)
        reply = (await self._context.upstream.call(inner, SILENT)).reply
        if reply.failed or "taskId" not in reply.body:
            return reply
        return Reply(reply.body | {"taskId": call.params["taskId"]})

    @contextmanager
    def watch(
        self, client: Client, ids: list[str], send: Callable[[Notification], None]
    ) -> Iterator[list[str]]:
        """Send each task as it is, and then its changes, while inside. Yields the ids that are known."""

        def announce(task: Task) -> None:
            send(Notification("notifications/tasks", task.for_modern()))

        honoured = []
        with ExitStack() as stack:
            for id in list(dict.fromkeys(ids))[: limits.WATCHED_TASKS]:
                if (claims := self._tasks.open(client.caller, id)) is None:
                    continue
                if claims.inner is not None:
                    stack.callback((scope := trio.CancelScope()).cancel)
                    self._context.nursery.start_soon(self._poll, client, id, claims, send, scope)
                else:
                    try:
                        task = self._own(claims)
                    except ProtocolError:
                        continue
                    task.subscribers.add(subscriber := partial(announce, task))
                    stack.callback(task.subscribers.discard, subscriber)
                    subscriber()
                honoured.append(id)
            yield honoured

    async def _poll(
        self,
        client: Client,
        id: str,
        claims: TaskId,
        send: Callable[[Notification], None],
        scope: trio.CancelScope,
    ) -> None:
        """Poll a modern server's task, and notify the client of each change.

        Polling finds the server that has the task, and works whether or not that server sends notifications.
        """
        call, seen, failures = Call(client, "tasks/get", fields(taskId=id)), b"", 0
        with log_exceptions("watching a task"), scope:
            while failures < _MAX_POLL_FAILURES:
                task: Fields = {}
                try:
                    reply = await self._relay(call, claims)
                    task = {} if reply.failed else without(reply.body, "resultType", "_meta")
                except ProtocolError:
                    pass
                failures = 0 if task else failures + 1
                if task and canonical(task) != seen:
                    seen = canonical(task)
                    send(Notification("notifications/tasks", task))
                if (state := tasks.state_of(task)).status in tasks.TERMINAL:
                    return
                await trio.sleep(state.poll)
