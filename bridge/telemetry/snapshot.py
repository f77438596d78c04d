"""What a server gives to the metrics. It is apart from them so that `stdio` need not import Prometheus."""

from collections.abc import Mapping

from msgspec import Struct

from bridge.core.interface import Failure
from bridge.telemetry.evidence import Evidence


class ServerSnapshot(Struct, frozen=True):
    """What the metrics show of one server at one moment."""

    name: str
    up: Mapping[str, bool]  # by side
    rollout_percent: float
    sessions: int
    queued: int
    parked: int
    failure_counts: Mapping[Failure, int]
    evidence: Evidence | None  # during a rollout
