"""Running a call on a modern server."""

import trio
from msgspec import Raw, Struct

from bridge.core.errors import BridgeError
from bridge.core.interface import Call, Client, Outcome
from bridge.protocol import jsonrpc, tasks, to_modern
from bridge.protocol.capabilities import ROOTS, ServerDescription
from bridge.protocol.headers import check_params, forwarded_params, is_sendable, param_headers
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.questions import LIST_ROOTS, Question, input_requests, is_input_required
from bridge.protocol.raw_json import Fields, as_object, encode, fields, member, raw, read, with_meta, without
from bridge.protocol.revisions import (
    CLIENT_CAPABILITIES,
    CLIENT_INFO,
    CLIENT_REVISION,
    LOG_LEVEL,
    MAX_ROUNDS,
    PROTOCOL_VERSION,
)
from bridge.upstream.context import UpstreamContext
from bridge.upstream.modern.task_runner import TaskRunner
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import UpstreamSession
from bridge.upstream.tool_catalog import PLAIN

_SPLIT_KEY = "mcp-bridge/held"  # marks a `requestState` in which the bridge has wrapped the server's


class _SplitRound(Struct):
    """The state of a round in which the bridge answers some questions, and the client the others."""

    state: str | None  # the server's own `requestState`
    keys: list[str]  # of the questions that the bridge answers


def request_meta(
    context: UpstreamContext, server: ServerDescription, client: Client, takes_tasks: bool = False
) -> Fields:
    """The `_meta` with which a request on behalf of `client` introduces that client to a modern server."""
    capabilities = context.offers.declared_to_modern(client, takes_tasks)
    meta = {PROTOCOL_VERSION: raw(server.revision.name), CLIENT_CAPABILITIES: raw(capabilities)}
    if (revision := client.relayed or client.revision).era == "legacy" and not context.connector.runs_server:
        meta[CLIENT_REVISION] = raw(revision.name)
    if client.info is not None:
        meta[CLIENT_INFO] = client.info
    return meta


class ModernCall:
    """Runs one call on a modern server, until it has a result or a question that the client must answer.

    The bridge answers `roots/list` itself if the settings give directories.
    """

    def __init__(self, context: UpstreamContext, session: UpstreamSession, lease: Lease, call: Call) -> None:
        self._context = context
        self._settings = context.settings
        self._session = session
        self._transport = session.connection.transport
        self._lease = lease
        self._call = call
        # The bridge follows a task itself for a legacy client, whether or not that knows of tasks.
        self._follows_tasks = call.client.era == "legacy" and tasks.runs_tasks(session.description)
        self._meta = request_meta(context, session.description, call.client, self._follows_tasks)
        self._traits = PLAIN

    async def run(self) -> Outcome:
        call = self._call
        if not is_sendable(call.method):
            raise jsonrpc.method_not_found()
        if call.takes_task and self._follows_tasks and not call.resumes:
            self._context.count_use("experimental tasks")
            # The client must get a task, even if the server makes none.
            self._lease.show_task(tasks.TaskState())
        retry = self._with_own_answers(call.retry)
        for earlier_rounds in range(MAX_ROUNDS):
            try:
                reply = await self._send(retry)
            except BridgeError as cause:  # to send the call again would repeat the earlier rounds
                raise cause.as_maybe_run() if earlier_rounds and not cause.may_have_run else cause from None
            if tasks.is_task(reply) and self._follows_tasks:
                task = TaskRunner(
                    self._settings, self._session.connection, self._lease, self._meta, self._screen
                )
                return Outcome(await task.follow(reply), self._session.description, self._traits.wraps_output)
            if not is_input_required(reply):
                return Outcome(self._finish(reply), self._session.description, self._traits.wraps_output)
            reply = self._without_own_questions(reply)
            if member(reply.body, "inputRequests") or _split_round_in(reply.body) is None:
                return Outcome(reply, self._session.description)
            retry = self._with_own_answers({"requestState": reply.body["requestState"]})
        raise self._settings.too_many_rounds()

    async def _send(self, retry: Fields) -> Reply:
        call = self._call
        meta = call.meta | self._meta
        if call.log_level:
            meta[LOG_LEVEL] = raw(call.log_level)
        if call.progress_token is not None:
            meta["progressToken"] = raw(self._lease.number)
        params = call.params
        if call.client.era == "legacy" and call.takes_task:
            params = without(params, "task")
        if call.method == "tasks/update":
            params = self._with_own_answers(params)
        params = with_meta(params | retry, meta)
        reply = await self._session.request(self._lease, call.method, params, await self._headers())
        if reply.code == jsonrpc.HEADER_MISMATCH and call.headers is None:
            self._session.catalog.invalidate()  # the tool's schema may have changed
            reply = await self._session.request(self._lease, call.method, params, await self._headers())
        return reply

    async def _headers(self) -> dict[str, str]:
        call = self._call
        if call.headers is not None and self._transport.carries_headers:
            return forwarded_params(call.headers)  # the server checks them itself
        if call.method == "tools/call" and self._session.description.offers("tools"):
            name = read(call.params, "name", str) or ""
            self._traits = await self._session.catalog.traits(name, fields(_meta=self._meta))
            await trio.lowlevel.checkpoint_if_cancelled()
        if call.headers is not None:
            check_params(call.headers, self._traits.annotations, call.params)
        return param_headers(self._traits.annotations, call.params)

    def _finish(self, reply: Reply) -> Reply:
        """Act on a reply that ends the call, and return it as the client should get it."""
        looks_legacy = not reply.failed and "resultType" not in reply.body
        if looks_legacy and not self._transport.runs_server and self._settings.finds_era:
            self._session.retire()  # a stateless legacy server may have replaced the modern one
        if self._transport.runs_server and tasks.is_task(reply):
            self._session.keep_for(tasks.state_of(reply.body).ttl)
        elif self._transport.runs_server and self._call.method == "tasks/get":
            self._session.keep_for(tasks.may_run_for(reply))
        if self._call.method == "tasks/get" and "inputRequests" in reply.body:
            return self._answer_for_task(reply)
        if self._call.method != "tools/list" or reply.failed:
            return reply
        invalid = self._session.catalog.learn(reply)
        if not invalid or not self._transport.carries_headers:
            return reply
        for name, why in invalid.items():
            self._context.server_log.log("dropped a tool", why.encode(), tool=name[:200])
        tools = read(reply.body, "tools", list[Fields]) or []
        return Reply(reply.body | fields(tools=[t for t in tools if read(t, "name", str) not in invalid]))

    def _answer_for_task(self, task: Reply) -> Reply:
        """Take out of a task's questions those that the bridge answers, and answer them."""
        roots, requests = self._context.offers.configured_roots, member(task.body, "inputRequests")
        own = [key for key in requests if roots and read(member(requests, key), "method", str) == LIST_ROOTS]
        if not own:
            return task
        answers = fields(inputResponses=dict.fromkeys(own, Raw(roots)), _meta=self._meta)
        self._session.connection.start("tasks/update", {"taskId": self._call.params["taskId"]} | answers)
        if rest := without(requests, *own):
            return Reply(task.body | fields(inputRequests=rest))
        return Reply(without(task.body, "inputRequests") | fields(status="working"))

    def _screen(self, reply: Reply) -> dict[str, tuple[Question, Reply | None]]:
        """Check the questions in a reply, and pair each with the bridge's own answer if it has one."""
        offers = self._context.offers
        try:
            questions = input_requests(reply)
        except ValueError:
            text = "The server's inputRequests holds something that is not a question."
            raise self._settings.error("bad_response", text, may_have_run=True) from None
        own = [
            key for key, question in questions.items() if question.needs == ROOTS and offers.configured_roots
        ]
        needs = {question.needs for key, question in questions.items() if key not in own}
        if withheld := needs - offers.allowed:
            text = f"The server asked for {min(withheld)[:40]}, which roots or interactive withholds."
            raise self._settings.error("unanswerable", text, may_have_run=True)
        if lacking := needs - self._call.client.profile.abilities:
            raise to_modern.missing_capability(lacking)
        roots = Reply(as_object(offers.configured_roots) or {})
        return {key: (question, roots if key in own else None) for key, question in questions.items()}

    def _without_own_questions(self, reply: Reply) -> Reply:
        """Take out of a round the questions that the bridge answers."""
        questions = self._screen(reply)
        for question, _ in questions.values():
            self._context.note_answerable(question.method)
        own = [key for key, (_, answer) in questions.items() if answer]
        if not own:
            return reply
        state = encode({_SPLIT_KEY: _SplitRound(read(reply.body, "requestState", str), own)}).decode()
        requests = without(member(reply.body, "inputRequests"), *own)
        return Reply(reply.body | fields(inputRequests=requests, requestState=state))

    def _with_own_answers(self, retry: Fields) -> Fields:
        """A retry as the server should get it: with the bridge's own answers, and the server's own state."""
        roots = self._context.offers.configured_roots
        if self._settings.roots not in ("client", "upfront") and "inputResponses" in retry:
            # A client could otherwise hand a server roots that it never asked this client for.
            answers = member(retry, "inputResponses")
            given = [key for key in answers if "roots" in member(answers, key)]
            retry = retry | fields(inputResponses=without(answers, *given)) if given else retry
        if (split := _split_round_in(retry)) is None:
            return retry
        answers = member(retry, "inputResponses") | dict.fromkeys(split.keys if roots else (), Raw(roots))
        state = {} if split.state is None else fields(requestState=split.state)
        return fields(inputResponses=answers) | state


def _split_round_in(holder: Fields) -> _SplitRound | None:
    return read(as_object((read(holder, "requestState", str) or "").encode()) or {}, _SPLIT_KEY, _SplitRound)
