"""Finding out whether a server asks questions, without a second process if it never does.

The first call of each tool or prompt is a trial. Other calls wait a moment for it, so that a question that it
asks has only one possible owner.
"""

import trio

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.interface import Call
from bridge.protocol.raw_json import read
from bridge.upstream.pool.lease import Lease

# Seconds that a trial holds up calls of the same tool, and calls of other tools.
_SAME_TOOL_WAIT = 5.0
_OTHER_CALL_WAIT = 1.0


class Candidate:
    """An askable call that may have to wait for a trial, or become one."""

    def __init__(self, call: Call) -> None:
        # All resources share one trial: a trial per URI would make parallel reads take turns.
        self.key = hash((call.method, read(call.params, "name", str)))
        self.waits_until: float | None = None  # when it stops waiting for the trials of other tools


class Trials:
    """The trials that are running in one pool, and the tools that have had theirs."""

    def __init__(self) -> None:
        self._tried: BoundedDict[int, None] = BoundedDict(limits.TRIED_TOOLS)
        self._running: dict[int, Lease] = {}

    def must_wait(self, call: Candidate) -> bool:
        """Whether `call` must wait for a trial."""
        if not self._running:
            return False
        now = trio.current_time()
        for key, lease in list(self._running.items()):
            overdue = lease.sent_at is not None and now >= lease.sent_at + _SAME_TOOL_WAIT
            if overdue or lease.is_over:
                self._conclude(key, overdue or not lease.running)
        if call.key in self._running:
            return True
        if call.waits_until is None:
            sent = [lease.sent_at for lease in self._running.values() if lease.sent_at is not None]
            if len(sent) < len(self._running):
                return True
            if not sent or now >= max(sent) + _OTHER_CALL_WAIT:
                return False
            call.waits_until = max(sent) + _OTHER_CALL_WAIT
        return bool(self._running) and now < call.waits_until

    def admit(self, call: Candidate, lease: Lease) -> None:
        """Note that a call has been placed. It is a trial if its tool has not had one."""
        if call.key not in self._tried:
            self._running[call.key] = lease

    def conclude_answered(self) -> None:
        """Let go of the trials that have had their replies, which may be large."""
        for key in [key for key, lease in self._running.items() if lease.is_over and not lease.running]:
            self._conclude(key, tried=True)

    def _conclude(self, key: int, tried: bool) -> None:
        if self._running.pop(key).sent_at is not None and tried:
            self._tried[key] = None
