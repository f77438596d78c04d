"""The metrics of the memory bound."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bridge.core.memory import Memory


class MemoryCollector(Collector):
    """Reads at each scrape what the process holds for messages, and who waits for room."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def collect(self) -> Iterator[Metric]:
        memory = self._memory
        yield GaugeMetricFamily("mcp_bridge_memory_limit_bytes", "The key max_memory_bytes.", memory.limit)
        used = GaugeMetricFamily("mcp_bridge_memory_bytes", "What counts against the limit.", labels=["use"])
        waiting = GaugeMetricFamily(
            "mcp_bridge_memory_waiting", "Messages that wait for room.", labels=["use"]
        )
        for use, region in memory.regions.items():
            used.add_metric([use], region.used)
            waiting.add_metric([use], len(region.waiting))
        used.add_metric(["kept"], memory.copies.size + memory.uncollected.size)
        yield from (used, waiting)
