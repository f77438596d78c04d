"""Values kept for a while, within a budget of bytes."""

import heapq
import itertools
from collections.abc import Hashable
from typing import Generic, TypeVar

import trio

V = TypeVar("V")

_BUDGET = 64 * 2**20
_OVERHEAD = 1024


class Keep(Generic[V]):
    def __init__(self) -> None:
        self._kept: dict[Hashable, V] = {}
        self._expiries: list[tuple[float, int, Hashable, int]] = []
        self._order = itertools.count()
        self._size = 0

    def put(self, key: Hashable, value: V, size: int, until: float) -> None:
        self._kept[key] = value
        self._size += size + _OVERHEAD
        heapq.heappush(self._expiries, (until, next(self._order), key, size + _OVERHEAD))
        self.sweep()

    def get(self, key: Hashable) -> V | None:
        self.sweep()
        return self._kept.get(key)

    def sweep(self) -> None:
        now = trio.current_time()
        while self._expiries and (self._expiries[0][0] <= now or self._size > _BUDGET):
            _, _, key, size = heapq.heappop(self._expiries)
            self._kept.pop(key, None)
            self._size -= size
