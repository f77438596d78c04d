"""Prometheus metrics. No label takes its value from a client or a server, except a rollout's `tool`."""

from collections.abc import Callable, Iterable, Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from bridge.core.interface import Loss
from bridge.telemetry.carried_metrics import CarriedMetrics
from bridge.telemetry.log_writer import STDERR
from bridge.telemetry.rollout_metrics import rollout_metrics
from bridge.telemetry.snapshot import ServerSnapshot

_PREFIX = "mcp_bridge"
_BUCKETS = (0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10, 60, 300)


class Metrics:
    """The process's Prometheus registry, and the counters that are updated as things happen."""

    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self.carried = CarriedMetrics(self.registry)  # what a scrape is given
        ProcessCollector(namespace=_PREFIX, registry=self.registry)
        labels = ["server", "side", "method", "client_era", "outcome"]
        self._calls = self._counter("calls", "Calls that have ended.", labels)
        self._latency = Histogram(
            "call_duration_seconds",
            "The time that calls took, less waits for the client.",
            labels[:3],
            _PREFIX,
            registry=self.registry,
            buckets=_BUCKETS,
        )
        # Each series is kept, since looking it up with `labels()` is slow.
        self._series: dict[tuple[str, ...], tuple[Counter, Histogram]] = {}
        self.refusals = self._counter(
            "http_refusals", "Requests refused before they became calls.", ["status"]
        )
        self.forwards = self._counter(
            "forwards", "Requests passed to another replica.", ["server", "outcome"]
        )
        self.reloads = self._counter("reloads", "Reloads of the configuration.", ["outcome"])
        self.upgrades = self._counter("upgrades", "Upgrades in place.", ["outcome"])
        self.predecessors = self._counter(
            "predecessors", "Processes from before an upgrade that have ended.", ["outcome"]
        )

    def _counter(self, name: str, text: str, labels: list[str]) -> Counter:
        return Counter(name, text, labels, _PREFIX, registry=self.registry)

    def count_call(self, server: str, side: str, method: str, era: str, outcome: str, seconds: float) -> None:
        key = (server, side, method, era, outcome)
        if key not in self._series:
            self._series[key] = self._calls.labels(*key), self._latency.labels(server, side, method)
        calls, latency = self._series[key]
        calls.inc()
        latency.observe(seconds)


class SnapshotCollector(Collector):
    """Turns a new snapshot of each server into metrics at each scrape."""

    def __init__(self, servers: Callable[[], Iterable[ServerSnapshot]]) -> None:
        self._servers = servers

    def collect(self) -> Iterator[Metric]:
        def family(name: str, text: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            return kind(f"{_PREFIX}_{name}", text, labels=["server", *labels])

        up = family("server_up", "0 while the server is known to be down or failing.", "side")
        share = family("rollout_percent", "The share of calls that go to next.")
        sessions = family("sessions", "Upstream sessions. For a command, each is a process.")
        queued = family("queued_calls", "Calls that wait for a session.")
        parked = family("parked_calls", "Calls that wait for a client's answer.")
        refused = family("refused_questions_total", "Questions that reached no client.", "reason")
        restarts = family("restarts_total", "Times that the server exited, hung, or lost a session.")
        hung = family("hung_sessions_total", "Sessions that were replaced because they had hung.")
        failures = family("start_failures_total", "Times that a session could not be opened.")
        losses = family("state_losses_total", "Sessions that ended while they held state.", "cause")
        for server in (servers := list(self._servers())):
            name = [server.name]
            for side, is_up in server.up.items():
                up.add_metric([*name, side], is_up)
            share.add_metric(name, server.rollout_percent)
            sessions.add_metric(name, server.sessions)
            queued.add_metric(name, server.queued)
            parked.add_metric(name, server.parked)
            refused.add_metric([*name, "undeclared"], server.failure_counts["question_undeclared"])
            refused.add_metric([*name, "unowned"], server.failure_counts["question_unowned"])
            restarts.add_metric(name, server.failure_counts["restart"])
            hung.add_metric(name, server.failure_counts["hung_session"])
            failures.add_metric(name, server.failure_counts["start_failure"])
            for loss in get_args(Loss):
                losses.add_metric([*name, loss], server.failure_counts[loss])
        yield from (up, share, sessions, queued, parked, refused, restarts, hung, failures, losses)
        yield from rollout_metrics({each.name: each.evidence for each in servers if each.evidence})
        text = "Lines of the log that stderr did not take."
        yield CounterMetricFamily(f"{_PREFIX}_log_lines_dropped_total", text, STDERR.dropped)
