"""The middleware that refuses new calls to a caller who is far behind in reading its responses."""

from collections.abc import Awaitable

from bridge.core.errors import BridgeError
from bridge.core.interface import Call, CallPeer, Outcome, Upstream, Wrapper
from bridge.core.memory import Account, Memory


class CallerShare(Wrapper):
    """Keeps one caller within its share of the memory.

    Back-pressure alone cannot: to stop reading an upstream session that callers share would stop them all.
    """

    def __init__(self, inner: Upstream, server: str, memory: Memory) -> None:
        super().__init__(inner)
        self._server = server
        self._memory = memory

    def call(self, call: Call, peer: CallPeer) -> Awaitable[Outcome]:
        responses, goes_on = self._memory.responses, call.resumes or call.method.startswith("tasks/")
        if (
            responses.used
            and not goes_on
            and Account(self._memory, self._server, call.client.caller).has_filled(responses)
        ):
            text = "This caller has its share of max_memory_bytes in responses that it has not read."
            raise BridgeError(self._server, "busy", text, may_have_run=False)
        return self.inner.call(call, peer)
