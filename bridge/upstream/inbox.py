"""Where the requests and notifications that a server sends on a session go."""

from typing import TYPE_CHECKING

from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Notification, Request
from bridge.protocol.notifications import LIST_CHANGES, RESOURCE_UPDATED, TOOLS_CHANGED
from bridge.protocol.questions import ANSWERS
from bridge.protocol.raw_json import read, value_of
from bridge.protocol.revisions import is_logged
from bridge.protocol.tasks import state_of
from bridge.upstream.context import UpstreamContext
from bridge.upstream.subscriptions import ModernSubscriptions

if TYPE_CHECKING:
    from bridge.upstream.session import UpstreamSession


def take_request(session: "UpstreamSession", request: Request, via_request: int | None) -> None:
    if request.method == "ping":
        session.connection.respond(request.id, jsonrpc.result())
    elif session.client_session or (request.method in ANSWERS and not session.modern):
        owner = session.leases.owner(request.params, via_request)
        session.questions.take(
            request, owner if owner and (owner.may_ask or session.client_session) else None
        )
    else:
        session.connection.respond(request.id, jsonrpc.error(jsonrpc.METHOD_NOT_FOUND, "Method not found"))


def take_notification(
    session: "UpstreamSession", message: Notification, via_request: int | None, context: UpstreamContext
) -> None:
    method, params, subscriptions = message.method, message.params, session.subscriptions
    if method == TOOLS_CHANGED:
        session.catalog.invalidate()
    if method == "notifications/tasks/status" and (
        lease := session.leases.by_task(read(params, "taskId", str))
    ):
        if lease.shows_task:
            lease.show_task(state_of(params))
    elif method == "notifications/cancelled":
        if jsonrpc.is_id(id := value_of(params.get("requestId"))):
            session.questions.withdraw(id)
            if isinstance(subscriptions, ModernSubscriptions):
                subscriptions.on_ended(id)
    elif session.client_session:
        if method == "notifications/message":
            context.count_use("logging")
        _to_client_session(session, message, via_request)
    elif method in LIST_CHANGES or method == RESOURCE_UPDATED:
        if method in LIST_CHANGES:
            context.list_changes[LIST_CHANGES[method]] += 1
        session.observer.on_change(message)
    elif method == "notifications/subscriptions/acknowledged":
        if isinstance(subscriptions, ModernSubscriptions):
            subscriptions.on_acknowledged(message, via_request)
    elif method == "notifications/elicitation/complete":
        if (elicitation := read(params, "elicitationId", str)) in session.completions:
            session.completions[elicitation].set()
    elif method == "notifications/progress":
        lease = session.leases.live.get(read(params, "progressToken", int) or 0)
        if lease and lease.peer and lease.running:
            lease.peer.notify(message)
    elif not method.startswith("notifications/tasks"):
        _to_owner(session, message, via_request, context)


def _to_owner(
    session: "UpstreamSession", message: Notification, via_request: int | None, context: UpstreamContext
) -> None:
    lease = session.leases.owner(message.params, via_request)
    level = read(message.params, "level", str) if message.method == "notifications/message" else None
    if lease and lease.peer:
        if level is None or lease.log_level is None or is_logged(level, lease.log_level):
            if level and (lease.log_level or lease.hears_all_logs):
                context.count_use("logging")
            lease.peer.notify(message)
    elif lease is None and level is not None:
        context.server_log.log("server log", bytes(message.params.get("data", b"")), severity=level[:20])


def _to_client_session(session: "UpstreamSession", message: Notification, via_request: int | None) -> None:
    """Everything is for the one client. It goes with its call where that is known."""
    assert session.client_session
    if message.method == "notifications/progress":
        token = value_of(message.params.get("progressToken"))
        leases = session.leases.live.values()
        lease = next((x for x in leases if x.progress_token and value_of(x.progress_token) == token), None)
    elif via_request is not None or message.method == "notifications/message":
        lease = session.leases.owner(message.params, via_request)
    else:
        lease = None
    (lease.peer if lease and lease.peer else session.client_session).notify(message)
