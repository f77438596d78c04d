"""Running a call on a legacy server."""

from functools import partial

import trio

from bridge.core.interface import Call
from bridge.protocol import jsonrpc, tasks, to_modern
from bridge.protocol.capabilities import URL
from bridge.protocol.headers import check_params
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import fields, member, read, with_meta, without
from bridge.upstream.context import UpstreamContext
from bridge.upstream.legacy import task_runner, url_elicitation
from bridge.upstream.pool.lease import Lease
from bridge.upstream.session import UpstreamSession
from bridge.upstream.subscriptions import LegacySubscriptions
from bridge.upstream.tool_catalog import PLAIN
from bridge.upstream.transports.base import SessionGone


async def run_on_own_session(
    context: UpstreamContext, session: UpstreamSession, lease: Lease, call: Call
) -> Reply:
    """For a legacy client, whose call passes as it came."""
    if call.log_level and session.log_level is None and call.method != "logging/setLevel":
        await session.lower_log_level(call.log_level)  # the session is a replacement
    meta = call.meta if call.progress_token is None else call.meta | {"progressToken": call.progress_token}
    params, needs_task = with_meta(call.params, meta), False
    if call.method == "tools/call" and not call.takes_task and tasks.runs_tasks(session.description):
        traits = await session.catalog.traits(read(params, "name", str) or "", {})
        needs_task = traits.task_support == "required"
    await trio.lowlevel.checkpoint_if_cancelled()
    if needs_task or (call.takes_task and tasks.runs_tasks(session.description)):
        context.count_use("experimental tasks")
    if needs_task:
        return await task_runner.run(session, lease, params, shown=False)
    reply = await session.request(lease, call.method, params)
    if call.takes_task and (task := member(reply.body, "task")):
        session.keep_for(tasks.state_of(task).ttl)
    if not reply.failed and isinstance(session.subscriptions, LegacySubscriptions):
        if call.method == "logging/setLevel":
            session.log_level = read(call.params, "level", str)
        elif call.method == "resources/subscribe":
            session.subscriptions.uris.add(read(call.params, "uri", str) or "")
        elif call.method == "resources/unsubscribe":
            session.subscriptions.unsubscribed(read(call.params, "uri", str) or "")
    return reply


async def run_on_shared_session(
    context: UpstreamContext, session: UpstreamSession, lease: Lease, call: Call
) -> Reply:
    traits = PLAIN
    if call.method == "tools/call" and session.description.offers("tools"):
        traits = await session.catalog.traits(read(call.params, "name", str) or "", {})
        if call.headers is not None:
            check_params(call.headers, traits.annotations, call.params)
    if call.log_level:
        await session.lower_log_level(call.log_level)
    meta = call.meta if call.progress_token is None else call.meta | fields(progressToken=lease.number)
    params = with_meta(without(call.params, "task") if lease.may_ask else call.params, meta)
    wants_task = traits.task_support == "required" or (traits.task_support == "optional" and call.takes_task)
    if wants_task and tasks.runs_tasks(session.description):
        context.count_use("experimental tasks")
        asked = fields(task=member(call.params, "task")) if call.client.client_session else {}
        send = partial(task_runner.run, session, lease, params | asked, call.takes_task)
    else:
        send = partial(session.request, lease, call.method, params)
    await trio.lowlevel.checkpoint_if_cancelled()
    reply = await send()
    if reply.code == jsonrpc.URL_ELICITATION_REQUIRED and lease.may_ask and URL in context.offers.relayed:
        if URL not in lease.abilities:
            raise to_modern.missing_capability([URL], reply)
        try:
            reply = await url_elicitation.resolve(session, lease, call.method, reply, send)
        except SessionGone as cause:
            # Only that session knew what the user did at the URL.
            raise cause.as_not_run() from None
    if lease.lacking and to_modern.is_failure(reply):
        raise to_modern.missing_capability(lease.lacking, reply)
    if call.method == "tools/list":
        session.catalog.learn(reply := session.catalog.annotate(reply))
    return reply
