"""What becomes of a legacy server's questions: each is relayed to its owner, answered here, or refused."""

from collections.abc import Callable

import trio
from msgspec import UNSET, Struct

from bridge.core import limits
from bridge.core.concurrency import log_exceptions
from bridge.core.interface import ClientSessionPeer
from bridge.protocol import jsonrpc, to_legacy
from bridge.protocol.capabilities import ROOTS, Profile, ServerDescription
from bridge.protocol.jsonrpc import Id, Notification, Reply, Request
from bridge.protocol.questions import ANSWERS, Question, unanswered
from bridge.protocol.raw_json import as_object
from bridge.upstream.connection import Connection
from bridge.upstream.context import UpstreamContext
from bridge.upstream.legacy.turns import Turns
from bridge.upstream.pool.lease import Lease

_START_UP = 1.0  # seconds in which a `roots/list` is taken to be part of starting


class _OpenQuestion(Struct):
    """A question that is being put to a client."""

    question: Question
    owner: Lease | None  # None only on a dedicated session
    scope: trio.CancelScope
    asked: trio.Event


class QuestionRouter:
    """Answers every request that a legacy server sends on one connection, itself or through a client."""

    def __init__(
        self,
        context: UpstreamContext,
        profile: Profile,
        client_session: ClientSessionPeer | None,
        connection: Connection,
        nursery: trio.Nursery,
    ) -> None:
        self.roots_asked = trio.Event()
        self.roots_answered = trio.Event()
        self.on_roots_given: Callable[[], None] = lambda: None  # a client has answered `roots/list`
        self.on_all_closed: Callable[[], None] = lambda: None  # the last open question has had its end
        self.turns: Turns | None = None  # a shared session sets this
        self._start_up_ends = float("inf")
        self._server: ServerDescription | None = None  # until the handshake is over
        self._context = context
        self._profile = profile
        self._client_session = client_session
        self._connection = connection
        self._nursery = nursery
        self._open: dict[Id, _OpenQuestion] = {}
        self._by_owner: dict[Lease | None, dict[Id, _OpenQuestion]] = {}
        self._latest_asked: trio.Event | None = None
        self._closed_at = connection.reading_time

    def __len__(self) -> int:
        return len(self._open)

    def __contains__(self, id: Id) -> bool:
        return id in self._open

    @property
    def owes_nothing_for(self) -> float:
        """For how many seconds of reading no question has been open."""
        return 0 if self._open else self._connection.reading_time - self._closed_at

    def session_began(self, server: ServerDescription) -> None:
        self._server = server
        self._start_up_ends = trio.current_time() + _START_UP

    def take(self, request: Request, owner: Lease | None) -> None:
        """Handle a server's request. `owner` is the call that it is certain to belong to, if there is one."""
        if request.method == "ping" or not (self._client_session or request.method in ANSWERS):
            self._connection.refuse(request)
            return
        if owner and not (owner.may_ask or self._client_session):
            owner = None
        if request.id in self._open:
            return  # a replay, and any reply to it would be taken for the first one's
        question = Question(request.method, request.params, self._server.info if self._server else UNSET)
        reply = self._own_answer(question, owner)
        if reply is None or not reply.failed:
            self._context.note_answerable(question.method)
        if reply is not None:
            self._connection.respond(request.id, reply)
        else:
            self._open[request.id] = entry = _OpenQuestion(question, owner, trio.CancelScope(), trio.Event())
            self._by_owner.setdefault(owner, {})[request.id] = entry
            if self.turns and owner:
                self.turns.note_question(owner, question.method)
            before, self._latest_asked = self._latest_asked, entry.asked
            self._nursery.start_soon(self._relay, request.id, entry, before)

    def _own_answer(self, question: Question, owner: Lease | None) -> Reply | None:
        """The bridge's reply to a question that is not to reach a client."""
        context, needs = self._context, question.needs
        if needs == ROOTS:
            self.roots_asked.set()
        if needs == ROOTS and self._profile.roots:
            self.roots_answered.set()
            return Reply(as_object(self._profile.roots) or {})
        if needs == ROOTS and context.settings.roots == "none":
            context.warn_once("refused roots/list", 'roots is "none"; set it to directories or "upfront"')
        # On a client's own session a question may outlive its call, so there they are counted together.
        others = self._open if self._client_session else self._by_owner.get(owner, ())
        if len(others) >= limits.OPEN_QUESTIONS:
            text = f"{limits.OPEN_QUESTIONS} requests are already unanswered."
            return jsonrpc.error(jsonrpc.INTERNAL_ERROR, text)
        if self._client_session:
            withheld = question.method in ANSWERS and needs not in context.offers.allowed
            return _unsupported(needs) if withheld else None
        was_interactive = context.interactive
        offered = needs in self._profile.abilities and needs in context.offers.relayed
        if offered and (needs != ROOTS or trio.current_time() > self._start_up_ends):
            context.note_question()
        if owner and needs in context.offers.relayed and needs not in owner.abilities:
            owner.lacking.add(needs)
        if not offered or (owner and needs not in owner.abilities):
            context.failure_counts["question_undeclared"] += 1
            context.server_log.log("refused a question that the client cannot answer", needs.encode())
            return _unsupported(needs)
        if owner is None or owner.peer is None:
            if context.interactive and not was_interactive:
                advice = "interactive = true leases from the start"
                context.warn_once("refused the server's first question, whose owner was not certain", advice)
            context.failure_counts["question_unowned"] += 1
            context.server_log.log("refused a question that no running call owns", needs.encode())
            return jsonrpc.error(jsonrpc.INTERNAL_ERROR, "No running call is certain to own this request.")
        return None

    async def _relay(self, id: Id, entry: _OpenQuestion, before: trio.Event | None) -> None:
        if before is not None and not before.is_set():
            # Trio starts tasks in any order, and a user should see questions in the server's order.
            await before.wait()
        if self.turns and entry.owner:
            await self.turns.give_up_when_quiet(entry.owner)
        entry.asked.set()
        reply = None
        with log_exceptions("a question"), entry.scope:
            reply = await self._ask(entry.question, entry.owner)
        if not entry.scope.cancel_called:
            self._remove(id)
            pending = entry.owner and entry.owner.pending
            reply = reply or unanswered(entry.question, "The question could not be put to the client.")
            if self._server:
                reply = to_legacy.answer(entry.question, reply, self._server.revision)
            self._connection.respond(id, reply, pending.id if pending else None)
            if entry.question.needs == ROOTS and not reply.failed:
                self.roots_answered.set()
                self.on_roots_given()
            if not self._open:
                self.on_all_closed()

    async def _ask(self, question: Question, owner: Lease | None) -> Reply | None:
        """Get the client's answer, and return it when the server may be given it."""
        if not (owner and owner.peer):
            return await self._client_session.ask(question) if self._client_session else None
        if self.turns is None:
            return await owner.ask(question)
        with owner.parked():
            reply = await owner.ask(question)
            await self.turns.wait_to_answer(owner)
        return reply

    def on_cancelled(self, notification: Notification) -> None:
        """The server has cancelled a question, and wants no answer."""
        if (id := jsonrpc.cancelled_among(self._open, notification)) is not None:
            self._remove(id).scope.cancel()
            if not self._open:
                self.on_all_closed()

    def _remove(self, id: Id) -> _OpenQuestion:
        """Forget a question that is over, for whatever reason. Its call is then running again."""
        entry, self._closed_at = self._open.pop(id), self._connection.reading_time
        del self._by_owner[entry.owner][id]
        if not self._by_owner[entry.owner]:
            del self._by_owner[entry.owner]
        if self.turns and entry.owner:
            self.turns.wake(entry.owner)
        return entry

    def take_back(self, owner: Lease) -> None:
        """Withdraw a call's questions from its client. The server gets no answer until `close`."""
        for entry in self._by_owner.get(owner, {}).values():
            entry.scope.cancel()

    def close(self, owner: Lease | None = None) -> None:
        """Answer the questions that are still open: those of `owner`, or else all."""
        for id in list(self._by_owner.get(owner, ()) if owner else self._open):
            entry = self._remove(id)
            entry.scope.cancel()
            self._connection.respond(id, unanswered(entry.question, "The call has ended."))


def _unsupported(needs: str) -> Reply:
    code = jsonrpc.INVALID_PARAMS if "." in needs else jsonrpc.METHOD_NOT_FOUND
    return jsonrpc.error(code, f"The client does not support {needs}.")
