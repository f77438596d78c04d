"""The calls on one session, and which of them a server's message belongs to."""

import itertools
from collections.abc import Iterator

from bridge.protocol.fields import Fields, member, read
from bridge.protocol.revisions import RELATED_TASK
from bridge.upstream.lease import Lease


class Leases:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.live: dict[int, Lease] = {}  # by number
        self.cancelled: dict[int, Lease] = {}  # ended, but perhaps still running; by request id, oldest first
        self.asking = 0  # how many of the live ones may ask

    def add(self, lease: Lease) -> None:
        lease.number = next(self._numbers)
        self.live[lease.number] = lease
        self.asking += lease.may_ask

    def remove(self, lease: Lease) -> None:
        del self.live[lease.number]
        self.asking -= lease.may_ask

    def __iter__(self) -> Iterator[Lease]:
        return itertools.chain(self.live.values(), self.cancelled.values())

    def by_request(self, id: int) -> Lease | None:
        return next((lease for lease in self if lease.pending and lease.pending.id == id), None)

    def by_task(self, id: str | None) -> Lease | None:
        return next((lease for lease in self if id is not None and lease.task_id == id), None)

    def owner(self, params: Fields, carrier: int | None) -> Lease | None:
        """The call that a question or log message belongs to, if that is certain."""
        task = read(member(member(params, "_meta"), RELATED_TASK), "taskId", str)
        if task is not None:
            return self.by_task(task)
        if carrier is not None:
            lease = self.by_request(carrier)
            return lease if lease and lease.running else None
        running = (
            lease for lease in self.live.values() if (lease.may_ask or lease.is_unknown) and lease.running
        )
        candidates = list(itertools.islice(itertools.chain(running, self.cancelled.values()), 2))
        return candidates[0] if len(candidates) == 1 else None
