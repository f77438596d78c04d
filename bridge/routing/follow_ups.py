"""What clients are expected to come back for, though no call is running: a server's own rounds and tasks."""

from collections.abc import Hashable

import trio

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.interface import Call, Client, Outcome
from bridge.core.settings import ServerSettings
from bridge.protocol import tasks
from bridge.protocol.questions import is_input_required
from bridge.protocol.raw_json import member, read


class FollowUps:
    """Tracks the retries and polls that one generation expects, so that it is not stopped too soon."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        # Until when each is expected, by follow-up id, or by a client session's nonce and a task id.
        self._due: BoundedDict[Hashable, float] = BoundedDict(limits.FOLLOW_UPS)
        self.newest = 0.0  # when the latest began to be expected, by Trio's clock

    @property
    def expected(self) -> bool:
        return trio.current_time() < max(self._due.values(), default=0)

    @property
    def client_sessions(self) -> set[bytes]:
        """The nonces of the client sessions that have a task on an upstream session of their own."""
        now = trio.current_time()
        return {key[0] for key, until in self._due.items() if isinstance(key, tuple) and now < until}

    def has_task(self, call: Call) -> bool:
        return _legacy_task_key(call.client, read(call.params, "taskId", str)) in self._due

    def discard(self, key: Hashable) -> None:
        self._due.pop(key, None)

    def _expect(self, key: Hashable, seconds: float) -> None:
        if key not in self._due:
            self.newest = trio.current_time()
        self._due[key] = trio.current_time() + seconds

    def _expect_poll(self, key: Hashable, state: tasks.TaskState) -> None:
        self._expect(key, min(state.ttl or 0, self._settings.idle_timeout))

    def note(self, call: Call, outcome: Outcome, follow_up_id: int) -> int:
        """Record what will follow an outcome, and return its new follow-up id, or 0 if it needs none.

        `follow_up_id` is that of the earlier outcome which `call` follows up, or 0.
        """
        reply = outcome.reply
        if outcome.server.era == "legacy":
            if call.client.era == "legacy":
                self._note_legacy(call, outcome)
        elif (
            call.method == "tasks/get"
            and not reply.failed
            and (state := tasks.state_of(reply.body)).status not in tasks.TERMINAL
        ):
            if follow_up_id:
                self._expect_poll(follow_up_id, state)
        elif call.method != "tasks/update":
            self.discard(follow_up_id)
            new_id = outcome.origin.follow_up_id
            if is_input_required(reply):
                self._expect(new_id, self._settings.answer_timeout)
                return new_id
            if tasks.is_task(reply):
                self._expect_poll(new_id, tasks.state_of(reply.body))
                return new_id
        return 0

    def _note_legacy(self, call: Call, outcome: Outcome) -> None:
        if call.takes_task and (task := member(outcome.reply.body, "task")):
            self._expect_poll(_legacy_task_key(call.client, read(task, "taskId", str)), tasks.state_of(task))
        elif call.method.startswith("tasks/") and self.has_task(call):
            key = _legacy_task_key(call.client, read(call.params, "taskId", str))
            state = tasks.state_of(outcome.reply.body)
            # A task that has ended still has a result to fetch, unless it was cancelled.
            if call.method == "tasks/get" and not outcome.reply.failed and state.status != "cancelled":
                self._expect_poll(key, state)
            else:
                self.discard(key)


def _legacy_task_key(client: Client, id: str | None) -> Hashable:
    return (client.client_session.nonce, id) if client.client_session else None
