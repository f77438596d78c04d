"""Stops a call that waits for a session or an answer, when a reload withdraws its caller's access."""

from collections.abc import Callable

from bridge.core.errors import BridgeError
from bridge.core.interface import CallPeer, RelayingPeer
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.questions import Question, unanswered


class AccessGuard(RelayingPeer):
    """Stands in for a call's peer. After the withdrawal, nothing of the client's reaches the server."""

    def __init__(
        self, peer: CallPeer, is_withdrawn: Callable[[], bool], error: Callable[[], BridgeError]
    ) -> None:
        super().__init__(peer)
        self.has_kept_answer = False  # if so, the call's outcome is not what its client asked for
        self._is_withdrawn = is_withdrawn
        self._error = error

    def before_sending(self) -> None:
        if self._is_withdrawn():
            raise self._error().as_not_run()
        self._peer.before_sending()

    async def ask(self, question: Question) -> Reply:
        self.has_asked = True
        if not self._is_withdrawn():
            answer = await self._peer.ask(question)
            if not self._is_withdrawn():
                return answer
        self.has_kept_answer = True
        return unanswered(question, "The caller may no longer make this call.")
