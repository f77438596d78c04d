"""Which of a server's requests belong to a predecessor. Both it and the main process go by this."""

from typing import Literal

from msgspec import Struct

from bridge.front.endpoint import ClassifiedRequest

Callers = frozenset[str] | Literal["all"]


class Holdings(Struct, frozen=True):
    """What a predecessor holds of one server, besides what tokens name. It only ever shrinks.

    So the main process, whose copy may be a little old, forwards too much and never too little. The
    predecessor declines what it has let go of.
    """

    has_sessions: bool = False  # it has, or may yet have, a process or a legacy session of the server
    is_single: bool = False
    # The callers whose `sticky` or `single` upstream session it has, by the era of the clients that use that
    modern_callers: Callers = frozenset()
    legacy_callers: Callers = frozenset()
    # These are the nonces of client sessions.
    client_sessions: frozenset[bytes] = frozenset()  # those that have state there
    finishing: frozenset[bytes] = frozenset()  # those that only have calls there, which they may cancel
    stateful: dict[bytes, int] = {}  # those whose ids must be revoked if it dies, with when they were issued
    is_initializing: bool = False  # a client session is beginning there, whose nonce is not known yet

    def covers(self, request: ClassifiedRequest, run: bytes) -> bool:
        """Whether the predecessor with this `run` is to serve a request."""
        owner, session = request.affinity.owner, request.session
        if owner and request.affinity.only_there:
            return owner.run == run
        if owner and owner.run == run and self.has_sessions:
            return True  # a modern server's own round or task, which its process may keep to itself
        if session:
            if session.nonce in self.client_sessions or (self.is_initializing and session.home.run == run):
                return True
            if session.nonce in self.finishing and request.affinity.follows_up:
                return True
            if session.stateful:
                return False  # it shares no upstream session
        return self.has_caller(request)

    def has_caller(self, request: ClassifiedRequest) -> bool:
        callers = self.modern_callers if request.is_modern else self.legacy_callers
        return callers == "all" or request.caller.name in callers
