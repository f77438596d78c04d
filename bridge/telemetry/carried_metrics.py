"""Metrics that go on counting through an upgrade, and that include what predecessors hold."""

from collections.abc import Callable, Iterable, Iterator

from prometheus_client.core import Metric
from prometheus_client.registry import Collector

Series = tuple[str, str, tuple[tuple[str, str], ...]]  # the family's name, the sample's name, and its labels
Samples = list[tuple[Series, float]]

_NOT_CARRIED = (
    "mcp_bridge_process_",  # these begin anew with each process, as its start time shows
    "mcp_bridge_rollout_",  # these are read from a rollout's evidence, which is passed on itself
)
_ADDITIVE_GAUGES = tuple(
    f"mcp_bridge_{name}"
    for name in ("sessions", "queued_calls", "parked_calls", "memory_bytes", "memory_waiting")
)


def _series_of(family: Metric) -> dict[Series, float]:
    return {(family.name, each.name, tuple(each.labels.items())): each.value for each in family.samples}


class CarriedMetrics(Collector):
    """Adds the counts and gauges of other processes to this one's, and gives its own to pass on."""

    def __init__(self, own: Collector) -> None:
        self.gauges_elsewhere: Callable[[], Iterable[Samples]] = list
        self._own = own
        self._carried: dict[Series, float] = {}

    def add(self, counts: Samples) -> None:
        for series, value in counts:
            self._carried[series] = self._carried.get(series, 0) + value

    def counts(self) -> dict[Series, float]:
        """Every counter and histogram, with what has been added to them."""
        return {
            series: value
            for family in self.collect()
            if family.type in ("counter", "histogram") and not family.name.startswith(_NOT_CARRIED)
            for series, value in _series_of(family).items()
        }

    def own_gauges(self) -> Samples:
        families = [family for family in self._own.collect() if family.name in _ADDITIVE_GAUGES]
        return [pair for family in families for pair in _series_of(family).items() if pair[1]]

    def collect(self) -> Iterator[Metric]:
        additions: dict[str, Samples] = {}
        for samples in [self._carried.items(), *self.gauges_elsewhere()]:
            for series, value in samples:
                additions.setdefault(series[0], []).append((series, value))
        for family in self._own.collect():
            if family.name in additions:
                totals, family.samples = _series_of(family), []
                for series, value in additions[family.name]:
                    totals[series] = totals.get(series, 0) + value
                for (_, name, labels), value in totals.items():
                    family.add_sample(name, dict(labels), value)
            yield family
