"""Running a legacy server's tool as a task, to its result. The call keeps its lease throughout."""

from contextlib import suppress

import trio
from msgspec import structs

from bridge.core.errors import BridgeError
from bridge.protocol import tasks
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import Fields, fields, member
from bridge.upstream.connection import PendingRequest
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import UpstreamSession

_POLL_TIMEOUT = 5


async def run(session: UpstreamSession, lease: Lease, params: Fields, shown: bool) -> Reply:
    """Call a tool as a task, and return its result. If `shown`, the client is given the task meanwhile."""
    lease.creation = session.send(lease, "tools/call", params | fields(task=member(params, "task")))
    reply = await session.reply_to(lease.creation)
    if (id := lease.task_id) is not None:
        state = tasks.state_of(member(reply.body, "task"), member(reply.body, "_meta"))
        lease.allow(state)
        try:
            result = session.send(lease, "tasks/result", fields(taskId=id))
            if shown:
                lease.show_task(structs.replace(state, server_info=session.description.info))
            await _follow(session, lease, result, state)
            reply = await session.reply_to(result)
        except BridgeError as cause:
            raise cause.as_maybe_run() from None  # the task had started
    lease.creation = None
    return reply if reply.failed else Reply(tasks.related(reply.body, None))


async def _follow(
    session: UpstreamSession, lease: Lease, result: PendingRequest, state: tasks.TaskState
) -> None:
    """Poll until the result is in, since a server need not announce a change of status or of TTL."""
    while result.outcome is None:
        with trio.move_on_after(state.poll):
            await result.settled.wait()
        # A failure is looked into too: it is how `tasks/result` reports a cancel.
        if not isinstance(result.outcome, Reply) or result.outcome.failed:
            with suppress(BridgeError), trio.move_on_after(_POLL_TIMEOUT):
                if polled := await session.connection.try_request("tasks/get", fields(taskId=lease.task_id)):
                    state = tasks.state_of(polled.body, earlier=state)
                    lease.allow(state)
                    if lease.shows_task:
                        lease.show_task(state)
