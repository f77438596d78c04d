"""What an upstream session does when it serves many clients, whatever the server's era."""

from bridge.core.interface import Call, Outcome
from bridge.protocol import jsonrpc
from bridge.protocol.jsonrpc import Notification
from bridge.protocol.notifications import LIST_CHANGES, RESOURCE_UPDATED
from bridge.protocol.raw_json import read, value_of
from bridge.protocol.revisions import SESSION_REQUESTS, is_logged
from bridge.protocol.tasks import runs_tasks
from bridge.upstream.pool.lease import LeaseTable
from bridge.upstream.session import Opened

# These concern the session itself, so no call's client should get them.
_FOR_THE_SESSION = (
    "notifications/tasks",
    "notifications/subscriptions/acknowledged",
    "notifications/elicitation/complete",
)


class Multiplexer:
    """Keeps the clients of one upstream session apart.

    It answers the requests that would change or show what other clients have, and finds the one client
    that each notification is for.
    """

    def __init__(self, opened: Opened, leases: LeaseTable) -> None:
        self._context = opened.context
        self._server = opened.description
        self._observer = opened.observer
        self._leases = leases

    def acknowledge(self, call: Call) -> Outcome:
        """Answer one of the `SESSION_REQUESTS`. The front keeps the state that it sets."""
        if not self._server.offers(*SESSION_REQUESTS[call.method]) and call.method != "logging/setLevel":
            raise jsonrpc.method_not_found()
        return Outcome(jsonrpc.result(), self._server)

    def no_such_task(self, call: Call) -> Outcome:
        """Answer for a task that the front does not know. The server would show other clients' tasks."""
        if not runs_tasks(self._server) and not call.resumes:
            raise jsonrpc.method_not_found()
        if call.method == "tasks/list" and "cursor" not in call.params:
            return Outcome(jsonrpc.result(tasks=[]), self._server)
        text = "This caller has no such task."
        raise self._context.settings.error("invalid_state", text, may_have_run=True)

    def route(self, message: Notification, via_request: int | None) -> None:
        """Give a notification to the subscribers, or to the one call that it is for."""
        method, params = message.method, message.params
        if method in LIST_CHANGES or method == RESOURCE_UPDATED:
            if method in LIST_CHANGES:
                self._context.list_changes[LIST_CHANGES[method]] += 1
            self._observer.on_change(message)
        elif method == "notifications/progress":
            lease = self._leases.live.get(jsonrpc.as_number(value_of(params.get("progressToken"))) or 0)
            if lease and lease.peer and lease.running:
                lease.peer.notify(message)
        elif not method.startswith(_FOR_THE_SESSION):
            self._to_owner(message, via_request)

    def _to_owner(self, message: Notification, via_request: int | None) -> None:
        lease = self._leases.owner(message.params, via_request)
        level = read(message.params, "level", str) if message.method == "notifications/message" else None
        if lease is None:
            self._context.server_log.log_message(message)
        elif lease.peer and (level is None or lease.log_level is None or is_logged(level, lease.log_level)):
            if level and (lease.log_level or lease.hears_all_logs):
                self._context.count_use("logging")
            lease.peer.notify(message)
