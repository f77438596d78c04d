"""What an operator can try, for each reason that a server is down or failing."""

from typing import NamedTuple

from bridge.admin.status import ServerStatus


class Remedy(NamedTuple):
    """One thing to try, with its command if it has one."""

    text: str
    command: str = ""  # after `mcp-bridge`, with {name} for the server's


_CHECK = Remedy("See how it starts, with a command's stderr:", "check --config FILE")
_REACH = Remedy("Try it from the bridge's machine:", "tools --config FILE --server {name}")
_TAP = Remedy("Watch its messages:", "tap {name}")
_SESSIONS = Remedy("See what each of its sessions is doing:", "status {name}")
_RESTART = Remedy("Replace its sessions:", "restart {name}")
_LOG = Remedy("Read the bridge's log, which also has a command's stderr.")
_ITS_LOG = Remedy("Read the server's own log, and that of any gateway in front of it.")
_RETRIED = Remedy("The bridge tries it again by itself. If you change the configuration:", "reload")

_BY_REASON: dict[str, tuple[Remedy, ...]] = {
    "start_failed": (_CHECK, _LOG, _RETRIED),
    "unreachable": (Remedy("Check that the server runs, and that its url is right."), _REACH, _RETRIED),
    "upstream_auth": (Remedy("Check its headers or oauth: a key may have expired."), _REACH, _RETRIED),
    "sign_in_required": (Remedy("Sign in:", "login --server {name}"),),
    "upstream_error": (_ITS_LOG, _TAP),
    "server_exited": (_LOG, _TAP),
    "bad_response": (_TAP, _RESTART),
    "interrupted": (_ITS_LOG, _TAP),
    "timeout": (_SESSIONS, _RESTART, Remedy("If its calls are only slow, raise call_timeout.")),
    "replacing": (Remedy("This ends by itself once the old process has finished its calls."), _SESSIONS),
}


def remedies_for(server: ServerStatus) -> list[Remedy]:
    """What to try for each side that is down or failing, with nothing said twice."""
    reasons = filter(None, (server.reason, server.next_reason))
    found = dict.fromkeys(each for reason in reasons for each in _BY_REASON.get(reason, (_CHECK, _LOG)))
    return [Remedy(text, command.format(name=server.name)) for text, command in found]
