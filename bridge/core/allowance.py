"""A bound that callers share, which no named caller can use up."""

from collections import Counter

from bridge.core.interface import ANONYMOUS, Caller


class Allowance:
    def __init__(self) -> None:
        self.used = 0
        self._by_caller: Counter[Caller] = Counter()

    def take(self, caller: Caller, amount: int, limit: int) -> bool:
        """A named caller gets half of `limit`. The anonymous one is everybody, and so gets it all."""
        share = limit if caller == ANONYMOUS else limit // 2
        if self.used + amount > limit or self._by_caller[caller] + amount > max(share, amount):
            return False
        self.used += amount
        self._by_caller[caller] += amount
        return True

    def give_back(self, caller: Caller, amount: int) -> None:
        self.used -= amount
        self._by_caller[caller] -= amount
        if not self._by_caller[caller]:
            del self._by_caller[caller]
