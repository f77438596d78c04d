"""Whether a server's calls keep failing in transport, and whether that is more than one caller's trouble."""

import math
from collections.abc import Hashable

import trio

from bridge.core.errors import BridgeError
from bridge.core.interface import Client

_IN_A_ROW = 3  # failures that make a streak, and callers that make it everybody's
MEMORY = 300  # seconds for which a failure or a success counts as evidence
_RECENT = 30  # seconds for which a failure keeps load balancers away
_IN_TRANSPORT = ("bad_response", "interrupted", "server_exited", "timeout", "upstream_auth", "upstream_error")


def _who(client: Client) -> Hashable:
    """The caller, or for an anonymous one whatever gives it an upstream session of its own."""
    return client.caller.name or (client.client_session.nonce if client.client_session else client.handle)


class FailureStreak:
    """The calls that have failed in transport since one last got a reply.

    A reply to a list or a ping does not end a streak of tool calls, since a server may give those and still
    crash at every tool. The exception is a ping that had been failing too.
    """

    def __init__(self) -> None:
        self.cause: BridgeError | None = None  # the latest
        self._served: dict[Hashable, float] = {}  # when the last few callers got a reply, the latest last
        self.end()

    def end(self) -> None:
        self.cause = None
        self._count = 0
        self._callers: set[Hashable] = set()
        self._has_work = False
        self._failed_at = -math.inf
        self._is_checked = False  # a check has been made since the latest failure
        self._check_fails = False

    def note_reply(self, client: Client, does_work: bool) -> None:
        if self.cause and (does_work or not self._has_work):
            self.end()
        if does_work:
            self._served.pop(who := _who(client), None)
            self._served[who] = trio.current_time()
            if len(self._served) > _IN_A_ROW:
                del self._served[next(iter(self._served))]

    def note_failure(self, client: Client, does_work: bool, cause: BridgeError) -> None:
        # One crash fails all its calls with the same error.
        if cause.reason not in _IN_TRANSPORT or cause.is_about_caller or cause is self.cause:
            return
        self.cause, self._failed_at, self._is_checked = cause, trio.current_time(), False
        self._count += 1
        self._has_work |= does_work
        if len(self._callers) < _IN_A_ROW:
            self._callers.add(_who(client))

    def note_check(self, failure: BridgeError | None) -> None:
        self._is_checked = True
        if failure and self.is_long:
            self.cause, self._failed_at, self._check_fails = failure, trio.current_time(), True
        elif self._check_fails:
            self.end()

    @property
    def is_new(self) -> bool:
        """Whether the latest failure is the one that has made it long."""
        return self._count == _IN_A_ROW and not self._is_checked

    @property
    def is_long(self) -> bool:
        return self._count >= _IN_A_ROW and trio.current_time() < self._failed_at + MEMORY

    @property
    def needs_check(self) -> bool:
        return self.is_long and (self._check_fails or not self._is_checked)

    @property
    def is_the_servers(self) -> bool:
        """Whether the server is failing, and not just the callers who happen to have called last."""
        if not self.is_long:
            return False
        if self._check_fails or len(self._callers) == _IN_A_ROW:
            return True
        cutoff = trio.current_time() - MEMORY
        return all(who in self._callers or when < cutoff for who, when in self._served.items())

    @property
    def is_recent(self) -> bool:
        return self._check_fails or trio.current_time() < self._failed_at + _RECENT
