"""The metrics that compare a rollout's sides for each tool. The evidence bounds their series."""

import re
from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from bridge.core.interface import SideName
from bridge.telemetry.evidence import Evidence
from bridge.telemetry.usage import OTHERS

_PREFIX = "mcp_bridge_rollout"
_is_plain_name = re.compile(r"(prompts/get )?[\w.:/-]{1,128}", re.ASCII).fullmatch


def _plainly_named(evidence: Evidence) -> Evidence:
    """The same counts, with the tools whose names could upset a dashboard among the others."""
    plain = Evidence(evidence.since)
    for name, compared in evidence.tools.items():
        plain.tool(name if _is_plain_name(name) else OTHERS)[1].include(compared)
    for name, mirrored in evidence.mirror.items():
        plain.mirrored(name if _is_plain_name(name) else OTHERS).include(mirrored)
    return plain


def rollout_metrics(rollouts: Mapping[str, Evidence]) -> Iterator[Metric]:
    def counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
        return CounterMetricFamily(f"{_PREFIX}_{name}_total", text, labels=["server", *labels])

    calls = counter("calls", "Calls that each side of a rollout has taken.", "side", "tool")
    errors = counter("errors", "Those calls that failed.", "side", "tool")
    seconds = counter("call_seconds", "The time that those calls took.", "side", "tool")
    copies = counter("copies", "Mirrored calls.", "tool", "result")
    fallbacks = counter("fallbacks", "Calls that went to current because next had not run them.")
    taken = GaugeMetricFamily(
        f"{_PREFIX}_real_percent",
        "The share of calls that next has served since its share was set.",
        labels=["server"],
    )
    rolled_back = GaugeMetricFamily(f"{_PREFIX}_rolled_back", "1 while a rollback holds.", labels=["server"])
    for server, evidence in rollouts.items():
        plain = _plainly_named(evidence)
        for tool, compared in plain.tools.items():
            for side in get_args(SideName):
                use = compared.of(side)
                for family, value in (calls, use.count), (errors, use.errors), (seconds, use.seconds):
                    family.add_metric([server, side, tool], value)
        for tool, mirrored in plain.mirror.items():
            for result in "same", "different", "failed", "dropped":
                copies.add_metric([server, tool, result], getattr(mirrored, result))
        fallbacks.add_metric([server], evidence.fallbacks.count)
        if (percent := evidence.real_percent("next")) is not None:
            taken.add_metric([server], percent)
        rolled_back.add_metric([server], evidence.rollback is not None)
    if rollouts:
        yield from (calls, errors, seconds, copies, fallbacks, taken, rolled_back)
