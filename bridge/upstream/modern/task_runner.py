"""Following a modern server's task to its outcome, for a legacy client."""

from collections.abc import Callable

import trio

from bridge.core import limits
from bridge.core.concurrency import Wakeup
from bridge.core.errors import BridgeError
from bridge.core.settings import ServerSettings
from bridge.protocol import tasks
from bridge.protocol.jsonrpc import INTERNAL_ERROR, ProtocolError, Reply
from bridge.protocol.questions import Question, fault_in_answer
from bridge.protocol.raw_json import Fields, fields, member, raw, read
from bridge.upstream.connection import Connection
from bridge.upstream.pool.lease import Lease

_MAX_FAILURES = 5  # of polls in a row

# Returns a task's questions, each with the bridge's own answer if it has one. Raises if one may not be asked.
Screen = Callable[[Reply], dict[str, tuple[Question, Reply | None]]]


class TaskRunner:
    """Polls one task until it ends, and puts its questions to the client.

    A task that is left is cancelled.
    """

    def __init__(
        self, settings: ServerSettings, connection: Connection, lease: Lease, meta: Fields, screen: Screen
    ) -> None:
        self._settings = settings
        self._connection = connection
        self._lease = lease
        self._meta = meta
        self._screen = screen
        self._questions: dict[str, trio.CancelScope] = {}
        self._answered = Wakeup()
        self._ended = False
        self._outcome: Reply | ProtocolError | None = None

    async def follow(self, created: Reply) -> Reply:
        self._params = fields(taskId=read(created.body, "taskId", str), _meta=self._meta)
        state = tasks.state_of(created.body)
        self._lease.allow(state)
        try:
            async with trio.open_nursery() as self._nursery:
                try:
                    self._settle(await self._poll(state))
                except ProtocolError as cause:
                    self._settle(cause)
        finally:
            if not self._ended and not self._connection.closed:
                self._connection.start("tasks/cancel", self._params)
        if isinstance(self._outcome, BridgeError):
            raise self._outcome.as_maybe_run()  # and so is never taken for a call to send again
        if isinstance(self._outcome, ProtocolError):
            raise self._outcome
        assert self._outcome
        return self._outcome

    def _settle(self, outcome: Reply | ProtocolError) -> None:
        self._outcome = self._outcome or outcome
        self._nursery.cancel_scope.cancel()

    async def _poll(self, state: tasks.TaskState) -> Reply:
        while True:
            reply = await self._request("tasks/get", {}, state.poll)
            if reply.failed:
                return reply
            state = tasks.state_of(reply.body, earlier=state)
            self._lease.allow(state)
            if self._lease.shows_task:
                self._lease.show_task(state)
            if state.status in tasks.TERMINAL:
                self._ended = True
                return self._outcome_of(reply.body, state.status)
            self._take_questions(reply)
            with trio.move_on_after(state.poll):
                await self._answered.wait()

    async def _request(self, method: str, params: Fields, pause: float) -> Reply:
        """Send `tasks/get` or `tasks/update`, and retry after a failure, since both are safe to repeat."""
        for _ in range(_MAX_FAILURES - 1):
            try:
                reply = await self._connection.request(method, self._params | params)
                if reply.code != INTERNAL_ERROR:
                    return reply
            except BridgeError:
                if self._connection.closed:
                    raise
            await trio.sleep(pause)
        return await self._connection.request(method, self._params | params)

    def _outcome_of(self, task: Fields, status: str) -> Reply:
        if status == "cancelled":
            raise self._settings.error("interrupted", "The server cancelled the task.", may_have_run=True)
        body = member(task, "error" if status == "failed" else "result")
        if status == "failed" and (read(body, "code", int) is None or read(body, "message", str) is None):
            text = "The task failed, and the server gave no error."
            raise self._settings.error("bad_response", text, may_have_run=True)
        return Reply(body, failed=status == "failed")

    def _take_questions(self, task: Reply) -> None:
        questions = self._screen(task)
        for key in self._questions.keys() - questions.keys():
            self._questions[key].cancel()  # the server no longer wants it
        for key, (question, answer) in questions.items():
            if key not in self._questions:
                if len(self._questions) >= limits.QUESTIONS_IN_A_TASK:
                    raise self._settings.too_many_rounds()
                self._questions[key] = scope = trio.CancelScope()
                self._nursery.start_soon(self._ask, key, question, answer, scope)

    async def _ask(self, key: str, question: Question, answer: Reply | None, scope: trio.CancelScope) -> None:
        with scope:
            answer = answer or await self._lease.ask(question)
        if answer is None:
            return
        try:
            if answer.failed or fault_in_answer(question, raw(answer.body)):
                text = f"The task needs an answer to {question.method}, and the client did not give one."
                raise self._settings.error("unanswerable", text, may_have_run=True)
            taken = await self._request("tasks/update", fields(inputResponses={key: answer.body}), 1)
        except ProtocolError as cause:
            self._settle(cause)
            return
        if taken.failed:
            self._settle(taken)
        self._answered.wake()
