"""Moves counts, and notes about clients, from one process to another.

Each count is in one process at a time. A predecessor gives up what it has counted, and takes it back if the
main process did not acknowledge it. The main process adds it to its own, and alone writes the files.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

from bridge.core.interface import Loss
from bridge.front.legacy.session_store import ClientSettings
from bridge.routing.registry import Registry
from bridge.telemetry.carried_metrics import CarriedMetrics, Series
from bridge.upgrade.formats import Counts

T = TypeVar("T")
Notes = dict[str, dict[bytes, T]]  # by server, and then by client


class Ledger:
    """Gives up this process's counts, and adds those of others."""

    def __init__(self, servers: Registry, metrics: CarriedMetrics) -> None:
        self._servers = servers.named
        self._mounts = servers.mounts
        self._metrics = metrics
        self._given: dict[Series, float] | None = None  # the metrics as they were when last given up
        self._losses: Notes[Loss] = {}  # these two likewise
        self._settings: Notes[ClientSettings] = {}

    @contextmanager
    def giving(self) -> Iterator[Counts]:
        """Give up the counts since the last time. If the block raises, they are this process's again."""
        servers, given, now = dict(self._servers), self._given or {}, self._metrics.counts()
        mounts = dict(self._mounts)
        losses = {name: server.latest_states.losses for name, server in servers.items()}
        settings = {name: dict(mount.legacy.sessions.moving) for name, mount in mounts.items()}
        counts = Counts(
            {name: server.usage_store.take() for name, server in servers.items()},
            {name: mount.revoked.take(everything=self._given is None) for name, mount in mounts.items()},
            [
                (series, value - given.get(series, 0))
                for series, value in now.items()
                if value > given.get(series, -1)
            ],
            _news(losses, self._losses),
            _news(settings, self._settings),
            {name: server.trial.take() for name, server in servers.items() if server.rollout.next},
        )
        try:
            yield counts
        except BaseException:
            for name, server in servers.items():
                server.usage_store.add(counts.usage[name])
            for name, taken in counts.evidence.items():
                servers[name].trial.add(taken)
            for name, mount in mounts.items():
                mount.revoked.put_back(counts.ended[name])
            raise
        self._given, self._losses, self._settings = given | now, losses, settings

    def add(self, counts: Counts, replaces_files: bool = False) -> None:
        """With `replaces_files`, the counts are a whole process's, and include what its files held."""
        self._metrics.add(counts.metrics)
        for name, server in self._servers.items():
            if usage := counts.usage.get(name):
                (server.usage_store.replace if replaces_files else server.usage_store.add)(usage)
            if evidence := counts.evidence.get(name):
                (server.trial.replace if replaces_files else server.trial.add)(evidence)
            server.latest_states.add_losses(counts.losses.get(name, {}))
        for name, mount in self._mounts.items():
            if ended := counts.ended.get(name):
                mount.revoked.add_all(ended)
            mount.legacy.sessions.add_moving(counts.settings.get(name, {}))


def _news(now: Notes[T], earlier: Notes[T]) -> Notes[T]:
    return {
        name: {key: note for key, note in notes.items() if earlier.get(name, {}).get(key) != note}
        for name, notes in now.items()
    }
