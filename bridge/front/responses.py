"""Responses to retries, kept so that a repeated retry gets the same one and runs nothing."""

import heapq

import trio
from msgspec import Struct

from bridge.protocol.jsonrpc import ProtocolError, Reply

_BUDGET = 64 * 2**20
_OVERHEAD = 1024


class Final(Struct, frozen=True):
    """What ends one request."""

    reply: Reply
    refused: bool = False  # the error is the bridge's own, not the server's
    needs: frozenset[str] = frozenset()  # the abilities that its `inputRequests` rely on

    @classmethod
    def refusal(cls, cause: ProtocolError) -> "Final":
        return cls(cause.reply, refused=True)


Key = tuple[int, int]  # call and round


class KeptResponses:
    def __init__(self) -> None:
        self._kept: dict[Key, Final] = {}
        self._expiries: list[tuple[float, Key, int]] = []
        self._size = 0

    def keep(self, key: Key, final: Final, until: float) -> None:
        size = _OVERHEAD + sum(map(len, final.reply.body.values()))
        self._kept[key] = final
        self._size += size
        heapq.heappush(self._expiries, (until, key, size))
        self.sweep()

    def get(self, key: Key) -> Final | None:
        self.sweep()
        return self._kept.get(key)

    def sweep(self) -> None:
        now = trio.current_time()
        while self._expiries and (self._expiries[0][0] <= now or self._size > _BUDGET):
            _, key, size = heapq.heappop(self._expiries)
            self._kept.pop(key, None)
            self._size -= size
