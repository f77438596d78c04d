"""Which calls may go to the current side when the next one has not run them."""

from bridge.core.errors import CLIENT_FAULTS, BridgeError
from bridge.core.interface import Call, Client
from bridge.routing.generation import Generation


def is_movable(call: Call) -> bool:
    """Whether a call begins new work, and would have the same form on either side.

    A legacy client that asks for a task may have been given one before the server was reached.
    """
    follows_up = call.origin or call.resumes or call.method.startswith("tasks/")
    return not (follows_up or call.client.handle or (call.client.era == "legacy" and call.takes_task))


def allows_another_try(cause: BridgeError) -> bool:
    """Whether a failure is the server's, and has left the call certainly unrun."""
    return not cause.may_have_run and cause.reason not in CLIENT_FAULTS


def cannot_sign_in(client: Client, current: Generation, following: Generation) -> bool:
    """Whether current would only tell a caller on next to run `login`, which signs them in to next."""
    if not (current.accounts and current.settings.sign_in == following.settings.sign_in == "caller"):
        return False
    return current.accounts.of(client.caller).tokens is None


def holds_state_of(side: Generation, client: Client) -> bool:
    """Whether a legacy client has an upstream session of its own there, on which its calls have run."""
    own = client.client_session
    return own is not None and any(
        session.client_session is own and session.is_open and session.holds_state
        for session in side.upstream.sessions
    )
