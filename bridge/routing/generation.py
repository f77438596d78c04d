"""One server under one set of settings. A reload that changes them makes another generation."""

import hashlib
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal

import trio
from msgspec import Struct, field, structs

from bridge.core.concurrency import WaitGroup
from bridge.core.interface import ANONYMOUS, Call, Client, GenerationLabels, Origin, Outcome
from bridge.core.limits import Budget
from bridge.core.settings import ServerSettings
from bridge.core.tokens import Node, Sealer
from bridge.protocol.capabilities import profile_of
from bridge.protocol.jsonrpc import ProtocolError
from bridge.protocol.raw_json import encode, raw
from bridge.protocol.revisions import NEWEST_MODERN, Era
from bridge.routing.follow_ups import FollowUps
from bridge.telemetry.usage import UsageStore
from bridge.upstream.connection import Tap
from bridge.upstream.context import LearnedFacts, UpstreamContext, target_of
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pooled import PooledUpstream
from bridge.upstream.transports import TRANSPORTS, Connector, TransportRow
from bridge.upstream.transports.base import TransportContext
from bridge.upstream.transports.reaper import Reaper

_HEALTH_INTERVAL = 1  # seconds, however often health is asked for
_NOBODY = Client(ANONYMOUS, profile_of({}), NEWEST_MODERN, raw({}))


class ProcessContext(Struct, frozen=True):
    """What all the servers of a process have in common."""

    state_dir: str | None
    sealer: Sealer
    reaper: Reaper
    tap: Tap | None = None
    node: Node = field(default_factory=Node)
    large_requests: Budget = field(default_factory=lambda: Budget(sys.maxsize, "process"))
    transports: Sequence[TransportRow] = TRANSPORTS
    keeps_usage: bool = False
    may_open: Callable[[ServerSettings, PoolKey], bool] | None = None  # a session, where replicas must agree


class Health(Struct, frozen=True, omit_defaults=True):
    status: Literal["ok", "idle", "down"]
    reason: str | None = None


def digest_of(settings: ServerSettings) -> bytes:
    """Of all that the server runs with. It is the same in every run and replica."""
    return hashlib.sha256(encode(structs.replace(settings, allow=None, next=None))).digest()


class Generation:
    def __init__(self, settings: ServerSettings, process: ProcessContext, usage_store: UsageStore) -> None:
        self.side: Literal["current", "next"] = "current"
        self.settings = settings
        self.digest = digest_of(settings)
        self.key = self.digest[:6].hex()
        self.origin = Origin(target_of(settings)[:4], self.digest[:3], secrets.token_bytes(3))
        self.work = WaitGroup()
        self.comes_after: list[Generation] = []  # which must have stopped before it starts
        self.stopped = trio.Event()
        self.connector = Connector(TransportContext(settings, process.reaper), process.transports)
        facts = LearnedFacts(process.state_dir, settings)
        self.context = UpstreamContext(settings, self.connector, facts, usage_store, process.tap)
        if process.may_open:
            self.context.may_open = partial(process.may_open, settings)
        self.upstream = PooledUpstream(self.context)
        self.follow_ups = FollowUps(settings)
        self._looked_at = float("-inf")
        self._listening = True

    @property
    def era(self) -> Era | None:
        return self.context.era

    @property
    def labels(self) -> GenerationLabels:
        return GenerationLabels(self.side, self.key, self.era, self.context.dialect == "sse")

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return after `stop`, when nothing is left of the server."""
        await self.upstream.run(task_status)
        self.stopped.set()

    def stop(self, why: str) -> None:
        self.upstream.stop(why)

    def stamp(self, call: Call, outcome: Outcome, in_rollout: bool) -> Outcome:
        """Take note of an outcome, and give it its origin."""
        self._listening = True
        own = call.origin and call.origin.generation == self.origin.generation
        follow_up_id = self.follow_ups.note(
            call, outcome, call.origin.follow_up_id if call.origin and own else 0
        )
        origin = self.origin
        if follow_up_id or in_rollout:
            origin = structs.replace(
                origin,
                session=outcome.origin.session if follow_up_id else b"",
                follow_up_id=follow_up_id,
                in_rollout=in_rollout,
            )
        return structs.replace(outcome, origin=origin)

    async def finish(self) -> None:
        """Wait until no call is running, and no client is likely to come back for one."""
        while self.work.count or self.follow_ups.expected:  # noqa: ASYNC110 (sequels expire by themselves)
            await trio.sleep(0.1)

    @property
    def health(self) -> Health:
        """As far as is known."""
        if trouble := self.upstream.trouble:
            return Health("down", trouble.reason)
        if not self._listening:
            return Health("down", "unreachable")
        if self.upstream.stats().sessions:
            return Health("ok")
        if self.connector.why_unusable():
            return Health("down", "start_failed")
        return Health("idle")

    async def check_health(self) -> Health:
        """Look again. A server that is down gets no calls from a load balancer to show that it is back."""
        if trio.current_time() >= self._looked_at + _HEALTH_INTERVAL:
            self._looked_at = trio.current_time()
            with suppress(ProtocolError):
                self._listening = await self.connector.is_reachable()
                if self.upstream.trouble and self._listening:
                    with trio.move_on_after(1):  # a longer start goes on, and a later request reports it
                        await self.upstream.retry(_NOBODY)
        return self.health
