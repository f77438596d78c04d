"""The two kinds of upstream session with a legacy server."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import trio

from bridge.core.concurrency import log_exceptions
from bridge.core.errors import BridgeError
from bridge.core.interface import Call, Client, ClientSessionPeer, Loss, Outcome, Sink
from bridge.protocol import jsonrpc, tasks, to_modern
from bridge.protocol.capabilities import URL
from bridge.protocol.headers import check_params
from bridge.protocol.jsonrpc import Notification, Reply, Request
from bridge.protocol.notifications import TOOLS_CHANGED, Filter
from bridge.protocol.questions import ELICIT
from bridge.protocol.raw_json import fields, member, read, value_of, with_meta, without
from bridge.protocol.revisions import LISTS, SESSION_REQUESTS, is_logged
from bridge.upstream.legacy import paging, task_runner, url_elicitation
from bridge.upstream.legacy.question_router import QuestionRouter
from bridge.upstream.legacy.turns import Turns
from bridge.upstream.multiplexer import Multiplexer
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import STATEFUL_CANCEL_GRACE, CacheTerms, Opened, UpstreamSession
from bridge.upstream.subscriptions import LegacySubscriptions, Subscriber
from bridge.upstream.tool_catalog import PLAIN
from bridge.upstream.transports.base import SessionGone

_PING_WAIT = 10  # seconds for the reply to a client's ping, before the next is passed on without it
_PING_GAP = 0.1  # the fewest seconds between two


class _LegacySession(UpstreamSession):
    """What both kinds of legacy upstream session share: questions, a log level and roots."""

    subscriptions: LegacySubscriptions

    def __init__(self, opened: Opened, questions: QuestionRouter, awaits_roots: bool) -> None:
        super().__init__(
            opened, LegacySubscriptions(opened.context.settings, opened.connection, opened.nursery)
        )
        self._questions = questions
        self._awaits_roots = awaits_roots
        self._settling = trio.Lock()
        self._log_level: str | None = None
        self._nursery = opened.nursery
        self._is_pinging = self._owes_ping = False
        questions.session_began(opened.description)

    @abstractmethod
    async def _send_call(self, lease: Lease, call: Call) -> Reply: ...

    @abstractmethod
    def _on_notification(self, message: Notification, via_request: int | None) -> None: ...

    def _own_outcome(self, call: Call) -> Outcome | None:
        """The outcome of a call that is not for the server to see, if this is one."""
        return None

    async def run(self, lease: Lease, call: Call) -> Outcome:
        if own := self._own_outcome(call):
            return own
        if call.resumes:
            text = "The server went back to the legacy era while the call waited for this answer."
            raise self._settings.error("interrupted", text, may_have_run=True)
        if call.method == "server/discover":  # the handshake has told all that there is to tell
            return Outcome(jsonrpc.result(), self.description)
        if self._awaits_roots:
            await self._let_roots_settle()
        reply = await self._send_call(lease, call)
        return Outcome(reply, self.description, state=self._state_used_by(lease))

    def on_message(self, message: Request | Notification, via_request: int | None) -> None:
        if isinstance(message, Request):
            is_replay = message.id in self._questions
            self._questions.take(message, None if is_replay else self._owner_of(message, via_request))
        elif message.method == "notifications/cancelled":
            self._questions.on_cancelled(message)
        elif message.method == "notifications/tasks/status" and (
            lease := self.leases.by_task(read(message.params, "taskId", str))
        ):
            if lease.shows_task:
                lease.show_task(tasks.state_of(message.params))
        else:
            if message.method == TOOLS_CHANGED:
                self.catalog.invalidate()
            self._on_notification(message, via_request)

    def _owner_of(self, request: Request, via_request: int | None) -> Lease | None:
        return self.leases.owner(request.params, via_request)

    @property
    def silent_for(self) -> float:
        """A server that handles one request at a time replies to nothing while it waits for an answer.

        Where calls take turns, the operator has asserted that it is not such a server.
        """
        if self._questions.turns and self._questions.turns.in_force:
            return super().silent_for
        return min(super().silent_for, self._questions.owes_nothing_for)

    async def _ping(self) -> None:
        await self.connection.try_request("ping", {})

    def keep_alive(self) -> None:
        """Ping the server too, which may end a session that it finds idle."""
        super().keep_alive()
        self._owes_ping = True
        if not self._is_pinging:
            self._is_pinging = True
            self._nursery.start_soon(self._pass_pings_on)

    async def _pass_pings_on(self) -> None:
        """Send one ping at a time, for all those that clients have sent since the last."""
        while self._owes_ping and self.is_open:
            self._owes_ping = False
            with suppress(BridgeError), trio.move_on_after(_PING_WAIT):
                await self._ping()
            await trio.sleep(_PING_GAP)
        self._is_pinging = False

    def tell(self, client: Client, notification: Notification) -> None:
        self.connection.send(notification)

    def cache_terms(self, page: Reply) -> CacheTerms:
        return CacheTerms(self._settings.list_ttl, keep_order=True)

    async def _let_roots_settle(self) -> None:
        """Delay the first calls until a server that asks for roots as it starts has had time to apply them.

        The protocol has no signal for that. The pings make the waits count from when the server got there.
        """
        async with self._settling:
            if self._awaits_roots:
                with trio.move_on_after(5):
                    await self._ping()
                    with trio.move_on_after(0.5):
                        await self._questions.roots_asked.wait()
                    if self._questions.roots_asked.is_set():
                        await self._questions.roots_answered.wait()
                        await self._ping()
                        await trio.sleep(0.1)
                self._awaits_roots = False

    async def _lower_log_level(self, level: str) -> None:
        """Have the server send at least this much. Each call's own level is applied on the way back."""
        if self.description.offers("logging") and not is_logged(level, self._log_level):
            with trio.move_on_after(5):
                await self.connection.try_request("logging/setLevel", fields(level=level))
            if not is_logged(level, self._log_level):
                self._log_level = level


class SharedSession(_LegacySession):
    """Serves the calls of many clients, so each question, log line and progress report must find its call.

    Once the server is known to ask questions, a call that may ask has the session to itself: until it ends,
    or under `lease = "turn"` until it waits for an answer.
    """

    def __init__(self, opened: Opened, questions: QuestionRouter) -> None:
        super().__init__(opened, questions, awaits_roots=bool(opened.key.profile.roots))
        self._multiplexer = Multiplexer(opened, self.leases)
        self._askable = opened.context.offers.can_ask(opened.key)
        self._completions: dict[str, trio.Event] = {}  # URL elicitations that a call waits on, by id
        self._turns = Turns(opened.context, opened.connection, self.leases, self._askable, self._on_free)
        questions.turns = self._turns
        questions.on_all_closed = self._on_free
        if self._settings.sessions == "pooled":
            questions.on_roots_given = self.retire  # or the next client would get this one's directories

    @property
    def _exclusive(self) -> bool:
        """Whether the lease of a call that may ask keeps all other such calls out."""
        return self._askable and self._context.interactive

    @property
    def available(self) -> bool:
        return self.is_open and not self.stalled and not (self._exclusive and self._turns.is_taken)

    @property
    def stalled(self) -> bool:
        if self._exclusive and self.leases.is_paused:
            return True
        if self._turns.in_force:
            return False
        return bool(len(self._questions)) or (self._exclusive and self.leases.parked_since is not None)

    def _owner_of(self, request: Request, via_request: int | None) -> Lease | None:
        return self._turns.owner_of(request, via_request)

    def _on_free(self) -> None:
        self._turns.hand_on()
        super()._on_free()

    def release(self, lease: Lease) -> None:
        if self._turns.holds_up_cancel(lease) and lease.running:
            lease.peer = None
            self._questions.take_back(lease)
            self._nursery.start_soon(self._release_in_turn, lease)
        else:
            self._turns.wake(lease)
            super().release(lease)

    async def _release_in_turn(self, lease: Lease) -> None:
        with log_exceptions("a cancel"):
            await self._turns.wait_to_cancel(lease)
            self._turns.wake(lease)
            super().release(lease)

    @property
    def _outlasts_cancels(self) -> bool:
        """Whether the session must go on taking calls, though a cancelled one may yet ask."""
        others_wait = self._turns.in_force and self.leases.asking > 0
        return self._settings.keeps_state or (self._settings.sessions == "single" and others_wait)

    def _cancel_wait(self, lease: Lease) -> float:
        if not self._exclusive or lease in self.leases.overdue:
            return super()._cancel_wait(lease)
        return STATEFUL_CANCEL_GRACE if self._outlasts_cancels else self._cancel_grace

    def _on_cancel_overdue(self, lease: Lease) -> None:
        """The server may yet ask, so the session is given up, unless what it holds matters more than that."""
        # Where calls take turns, one cancel must not cost all who wait their next question.
        is_forgiven = self._outlasts_cancels and self._turns.in_force
        if not self._exclusive or lease in self.leases.overdue or is_forgiven:
            super()._on_cancel_overdue(lease)
            return
        self.leases.overdue.add(lease)
        if not self._outlasts_cancels:
            lease.client = None
            self.retire("cancel")
        self.review()
        self._on_free()

    def _close_questions(self, owner: Lease | None = None) -> None:
        self._questions.close(owner)

    def _on_notification(self, message: Notification, via_request: int | None) -> None:
        if message.method != "notifications/elicitation/complete":
            self._multiplexer.route(message, via_request)
        elif (id := read(message.params, "elicitationId", str)) in self._completions:
            self._completions[id].set()

    def _own_outcome(self, call: Call) -> Outcome | None:
        if call.method.startswith("tasks/"):
            return self._multiplexer.no_such_task(call)
        return self._multiplexer.acknowledge(call) if call.method in SESSION_REQUESTS else None

    async def _send_call(self, lease: Lease, call: Call) -> Reply:
        traits = PLAIN
        if call.method == "tools/call" and self.description.offers("tools"):
            traits = await self.catalog.traits(read(call.params, "name", str) or "", {})
            if call.headers is not None:
                check_params(call.headers, traits.annotations, call.params)
        if call.log_level:
            await self._lower_log_level(call.log_level)
        meta = call.meta if call.progress_token is None else call.meta | fields(progressToken=lease.number)
        params = with_meta(without(call.params, "task") if lease.may_ask else call.params, meta)
        send: Callable[[], Awaitable[Reply]]
        support = traits.task_support
        wants_task = support == "required" or (support == "optional" and call.takes_task)
        if wants_task and tasks.runs_tasks(self.description):
            self._context.count_use("experimental tasks")
            asked = fields(task=member(call.params, "task")) if call.client.era == "legacy" else {}
            send = partial(task_runner.run, self, lease, params | asked, call.takes_task)
        else:
            send = partial(self.request, lease, call.method, params)
        await trio.lowlevel.checkpoint_if_cancelled()
        reply = await send()
        needs_url = reply.code == jsonrpc.URL_ELICITATION_REQUIRED
        if needs_url and lease.may_ask and URL in self._context.offers.relayed:
            if URL not in lease.abilities:
                raise to_modern.missing_capability([URL], reply)
            self._step_aside(lease)
            send_again = partial(self._send_in_turn, lease, send)
            try:
                reply = await url_elicitation.resolve(
                    self._completions, self.description.info, lease, call.method, reply, send_again
                )
            except SessionGone as cause:
                # Only this session knew what the user did at the URL, so no other may take the call.
                raise cause.as_not_run() from None
        if lease.lacking and to_modern.is_failure(reply):
            raise to_modern.missing_capability(lease.lacking, reply)
        if call.method in LISTS:
            reply = await paging.with_true_end(
                self.connection, call.method, with_meta(call.params, call.meta), reply
            )
        if call.method == "tools/list":
            self.catalog.learn(reply := self.catalog.annotate(reply))
        return reply

    def _step_aside(self, lease: Lease) -> None:
        """The server has refused a call until its user has visited a URL, which is as good as a question."""
        self._turns.note_question(lease, ELICIT)
        self._turns.give_up(lease)

    async def _send_in_turn(self, lease: Lease, send: Callable[[], Awaitable[Reply]]) -> Reply:
        if lease in self.leases.waiting:
            with lease.parked():
                await self._turns.wait_to_answer(lease)
        reply = await send()
        if reply.code == jsonrpc.URL_ELICITATION_REQUIRED:
            self._step_aside(lease)
        return reply


class DedicatedSession(_LegacySession):
    """Serves one client session.

    Calls pass as they came, and all that the server sends is for that client.
    """

    client_session: ClientSessionPeer

    def __init__(self, opened: Opened, questions: QuestionRouter, client_session: ClientSessionPeer) -> None:
        upfront = opened.context.offers.asks_upfront(client_session.client)
        super().__init__(opened, questions, awaits_roots=upfront or bool(opened.key.profile.roots))
        self.client_session = client_session
        client_session.on_upstream_opened()

    def subscriber_for(self, wanted: Filter, sink: Sink) -> Subscriber:
        """The client hears every change anyway. This only keeps its resources subscribed."""
        return Subscriber(Filter(resource_subscriptions=wanted.resource_subscriptions), lambda _: None)

    def _on_left_pool(self, loss: Loss | None) -> None:
        held_state = self.holds_state
        super()._on_left_pool(loss or self.client_session.dropped_for)
        self.client_session.on_upstream_closed(self._settings.name, self.description, held_state)

    def _close_questions(self, owner: Lease | None = None) -> None:
        if owner is None:  # a question may outlive the call that it only seemed to be from
            self._questions.close()

    def _on_notification(self, message: Notification, via_request: int | None) -> None:
        """Pass a notification to the client, through its call's peer if the call is known."""
        lease, is_log = None, message.method == "notifications/message"
        if is_log:
            self._context.count_use("logging")
        if message.method == "notifications/progress":
            lease = self.leases.by_progress_token(value_of(message.params.get("progressToken")))
        elif via_request is not None or is_log:
            lease = self.leases.owner(message.params, via_request)
        (lease.peer if lease and lease.peer else self.client_session).notify(message)

    async def _send_call(self, lease: Lease, call: Call) -> Reply:
        if lease.does_work:
            self.client_session.report_loss(self._settings.name)
        if call.log_level and self._log_level is None and call.method != "logging/setLevel":
            await self._lower_log_level(call.log_level)  # the client set it on an earlier upstream session
        token = call.progress_token
        params = with_meta(call.params, call.meta if token is None else call.meta | {"progressToken": token})
        runs_tasks = tasks.runs_tasks(self.description)
        # The members of a group may give the same ids to their tasks, so there the bridge gives its own.
        needs_task = call.takes_task and runs_tasks and self.client_session.group is not None
        if call.method == "tools/call" and not call.takes_task and runs_tasks:
            traits = await self.catalog.traits(read(params, "name", str) or "", {})
            needs_task = traits.task_support == "required"
        elif call.takes_task and not runs_tasks and self.client_session.group:
            params = without(params, "task")  # it is the group that has offered tasks
        await trio.lowlevel.checkpoint_if_cancelled()
        if needs_task or (call.takes_task and runs_tasks):
            self._context.count_use("experimental tasks")
        if needs_task:
            return await task_runner.run(self, lease, params, shown=call.takes_task)
        reply = await self.request(lease, call.method, params)
        if call.takes_task and (task := member(reply.body, "task")):
            self.keep_for(tasks.state_of(task).ttl)
        elif call.method == "tasks/get":
            self.keep_for(tasks.may_run_for(reply))
        if not reply.failed:
            if call.method == "logging/setLevel":
                self._log_level = read(call.params, "level", str)
            elif call.method == "resources/subscribe":
                self.subscriptions.uris.add(read(call.params, "uri", str) or "")
            elif call.method == "resources/unsubscribe":
                self.subscriptions.unsubscribed(read(call.params, "uri", str) or "")
        return reply
