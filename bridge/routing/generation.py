"""One server under one set of settings. A reload that changes them makes another generation."""

import hashlib
import secrets
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Literal

import trio
from msgspec import Struct, field, structs

from bridge.core.concurrency import WaitGroup
from bridge.core.interface import ANONYMOUS, Call, Caller, Client, GenerationLabels, Origin, Outcome
from bridge.core.limits import Budget
from bridge.core.settings import ServerSettings
from bridge.core.tokens import Node, Sealer
from bridge.protocol.capabilities import profile_of
from bridge.protocol.jsonrpc import ProtocolError
from bridge.protocol.raw_json import encode, raw
from bridge.protocol.revisions import MODERN
from bridge.routing.follow_ups import FollowUps
from bridge.telemetry.usage import UsageStore
from bridge.upstream.connection import Tap
from bridge.upstream.context import LearnedFacts, UpstreamContext, target_of
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pooled import PooledUpstream
from bridge.upstream.server_log import ServerLog
from bridge.upstream.transports.base import Dialect, Transport
from bridge.upstream.transports.reaper import Reaper
from bridge.upstream.transports.stdio import StdioTransport, why_unlaunchable

if TYPE_CHECKING:
    from bridge.upstream.transports.http_client import HttpClient

_HEALTH_INTERVAL = 1  # seconds, however often health is asked for
_NOBODY = Client(ANONYMOUS, profile_of({}), MODERN, raw({}))


class ProcessContext(Struct, frozen=True):
    """What all the servers of a process have in common."""

    state_dir: str | None
    sealer: Sealer
    reaper: Reaper
    tap: Tap | None = None
    node: Node = field(default_factory=Node)
    large_requests: Budget = field(default_factory=lambda: Budget(sys.maxsize, "process"))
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
        self._reaper = process.reaper
        self._server_log = ServerLog(settings)
        self._http: HttpClient | None = None
        self._facts = facts = LearnedFacts(process.state_dir, settings)
        self.context = UpstreamContext(
            settings, self._new_transport, self._server_log, facts, usage_store, process.tap
        )
        if process.may_open:
            self.context.may_open = partial(process.may_open, settings)
        self.upstream = PooledUpstream(self.context)
        self.follow_ups = FollowUps(settings)
        self._looked_at = float("-inf")
        self._listening = True

    @property
    def era(self) -> str | None:
        context = self.context
        known = (
            context.has_opened
            or self._facts.dialect
            or "modern" not in context.dialects
            or len(context.dialects) == 1
        )
        return ("modern" if context.modern else "legacy") if known else None

    @property
    def labels(self) -> GenerationLabels:
        return GenerationLabels(self.side, self.key, self.era, self.context.dialect == "sse")

    @property
    def http(self) -> "HttpClient":
        # Imported here because httpx2 costs memory that a bridge for child processes need not pay.
        from bridge.upstream.transports.http_client import HttpClient

        self._http = self._http or HttpClient(self.settings)
        return self._http

    def _new_transport(self, dialect: Dialect, caller: Caller) -> Transport:
        if self.settings.url is None:
            return StdioTransport(self.settings, self._reaper, self._server_log)
        from bridge.upstream.transports.legacy_http import LegacyHttpTransport
        from bridge.upstream.transports.modern_http import ModernHttpTransport
        from bridge.upstream.transports.sse import SseTransport

        kinds: dict[Dialect, Callable[..., Transport]] = {
            "sse": SseTransport,
            "modern": ModernHttpTransport,
            "legacy": LegacyHttpTransport,
        }
        return kinds[dialect](self.settings, self.http, caller)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return after `stop`, when nothing is left of the server."""
        await self.upstream.pools.run(task_status)
        if self._http:
            await self._http.aclose()
        self.stopped.set()

    def stop(self, why: str) -> None:
        self.upstream.pools.stop(why)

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
        if self.upstream.pools.sessions:
            return Health("ok")
        if self.settings.command and why_unlaunchable(self.settings):
            return Health("down", "start_failed")
        return Health("idle")

    async def check_health(self) -> Health:
        """Look again. A server that is down gets no calls from a load balancer to show that it is back."""
        if trio.current_time() >= self._looked_at + _HEALTH_INTERVAL:
            self._looked_at = trio.current_time()
            with suppress(ProtocolError):
                self._listening = not self.settings.url or await self.http.is_listening()
                if self.upstream.trouble and self._listening:
                    with trio.move_on_after(1):  # a longer start goes on, and a later request reports it
                        await self.upstream.retry(_NOBODY)
        return self.health
