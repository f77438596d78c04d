"""One server, reached and shared in one way. A reload that changes that way makes another generation."""

import hashlib
import secrets
from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec
import trio
from msgspec import Struct, structs

from bridge.core.concurrency import WaitGroup
from bridge.core.interface import ANONYMOUS, Call, Client, GenerationLabels, Origin, Outcome
from bridge.core.settings import ServerSettings
from bridge.protocol.capabilities import profile_of
from bridge.protocol.jsonrpc import ProtocolError
from bridge.protocol.raw_json import canonical, encode, raw
from bridge.protocol.revisions import NEWEST_MODERN, Era
from bridge.routing.follow_ups import FollowUps
from bridge.routing.process_context import ProcessContext
from bridge.telemetry.usage import UsageStore
from bridge.upstream.context import UpstreamContext
from bridge.upstream.findings import FindingsFile, target_of
from bridge.upstream.pooled import PooledUpstream
from bridge.upstream.transports import Connector
from bridge.upstream.transports.base import TransportContext

_HEALTH_INTERVAL = 1  # the fewest seconds between checks, however often health is asked for
_NOBODY = Client(ANONYMOUS, profile_of({}), NEWEST_MODERN, raw({}))
# The settings that a reload applies to a running server. The rest say how it is reached or shared.
_IN_PLACE = (
    *("start_timeout", "queue_timeout", "call_timeout", "answer_timeout", "idle_timeout", "list_ttl"),
    *("max_sessions", "max_concurrent_calls", "max_message_bytes", "handle_names", "header_params"),
    *("allow", "next", "env_file", "secrets"),
)


class Health(Struct, frozen=True, omit_defaults=True):
    """Whether a generation has upstream sessions open, has none, or cannot serve, and if so why."""

    status: Literal["ok", "idle", "down"]
    reason: str | None = None


def _stored_form(settings: ServerSettings) -> object:
    values = msgspec.to_builtins(structs.replace(settings, allow=None, next=None))
    # Keys that format 1 began without count only when they are set, so that stored digests stay good.
    for table, key in (values, "revision"), (values, "max_concurrent_calls"), (values["oauth"], "params"):
        if table and not table[key]:
            del table[key]
    if values["lease"] == "call":
        del values["lease"]
    return values


def digest_of(settings: ServerSettings) -> bytes:
    """A digest of all that the server runs with. It is the same in every run and replica."""
    return hashlib.sha256(encode(_stored_form(settings))).digest()


def identity_of(settings: ServerSettings) -> bytes:
    """A digest of the settings that only a new generation can change."""
    defaults = ServerSettings()
    fixed = structs.replace(settings, **{key: getattr(defaults, key) for key in _IN_PLACE})
    return hashlib.sha256(canonical(_stored_form(fixed))).digest()


class Generation:
    """Owns the upstream for one server, and knows when no call needs it any more.

    All its parts share its `settings`, which `adjust` updates. So they read a value each time they need it.
    """

    def __init__(self, settings: ServerSettings, process: ProcessContext, usage_store: UsageStore) -> None:
        self.side: Literal["current", "next"] = "current"
        self.settings = settings = structs.replace(settings)  # a copy, for `adjust` to write to
        self.digest, self.identity = digest_of(settings), identity_of(settings)
        self.origin = Origin(target_of(settings)[:4], self.digest[:3], secrets.token_bytes(3))
        self.work = WaitGroup()
        self.comes_after: list[Generation] = []  # generations that must stop before this one gets work
        self.stopped = trio.Event()
        shared = TransportContext(settings, process.reaper, process.memory, process.descriptors)
        self.connector = Connector(shared, process.transports)
        findings = FindingsFile(process.state_dir or process.findings_dir, settings)
        self.context = UpstreamContext(settings, self.connector, findings, usage_store, process.tap)
        if process.may_open:
            self.context.may_open = partial(process.may_open, settings)
        self.upstream = PooledUpstream(self.context)
        self.follow_ups = FollowUps(settings)
        self._checked_at = float("-inf")
        self._reachable = True

    def adjust(self, settings: ServerSettings) -> None:
        """Take settings of the same identity, and keep the upstream sessions."""
        old = self.settings
        tools_differ = (old.header_params, old.handle_names) != (
            settings.header_params,
            settings.handle_names,
        )
        for key in _IN_PLACE:
            structs.force_setattr(self.settings, key, getattr(settings, key))
        self.digest = digest_of(settings)
        self.origin = structs.replace(self.origin, settings=self.digest[:3])
        self.upstream.drop_lists()
        for session in self.upstream.sessions:
            session.on_settings_changed(tools_differ)

    @property
    def key(self) -> str:
        """The name under which its use is counted."""
        return self.digest[:6].hex()

    @property
    def era(self) -> Era | None:
        return self.context.eras.reached_in("modern")

    @property
    def both(self) -> bool:
        """Whether the server is known to speak both eras."""
        return self.context.eras.both

    def labels_for(self, client: Client) -> GenerationLabels:
        return GenerationLabels(self.side, self.key, *self.context.way_to(client))

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Return after `stop`, when nothing is left of the server."""
        await self.upstream.run(task_status)
        self.stopped.set()

    def stop(self, why: str) -> None:
        self.upstream.stop(why)

    def stamp(self, call: Call, outcome: Outcome, in_rollout: bool) -> Outcome:
        """Record whether an outcome will be followed up, and give it the origin that leads back here."""
        self._reachable = True
        own = call.origin and call.origin.generation == self.origin.generation
        earlier_id = call.origin.follow_up_id if call.origin and own else 0
        follow_up_id = self.follow_ups.note(call, outcome, earlier_id)
        origin = self.origin
        if follow_up_id or in_rollout:
            origin = structs.replace(
                origin,
                session=outcome.origin.session if follow_up_id else b"",
                follow_up_id=follow_up_id,
                in_rollout=in_rollout,
                identity=self.identity[:3] if in_rollout else b"",
            )
        return structs.replace(outcome, origin=origin)

    async def finish(self) -> None:
        """Wait until no call is running, and no client is likely to come back for one."""
        while self.work.count or self.follow_ups.expected:  # noqa: ASYNC110 (follow-ups just expire)
            await trio.sleep(0.1)

    @property
    def health(self) -> Health:
        """The health as far as it is known, without contacting the server."""
        if trouble := self.upstream.trouble:
            return Health("down", trouble.reason)
        if not self._reachable:
            return Health("down", "unreachable")
        if self.upstream.stats().sessions:
            return Health("ok")
        if self.connector.why_unusable():
            return Health("down", "start_failed")
        return Health("idle")

    async def check_health(self) -> Health:
        """Contact the server, and return its health.

        A load balancer sends no calls to a server that is down, so nothing else would show that it is back.
        """
        if trio.current_time() >= self._checked_at + _HEALTH_INTERVAL:
            self._checked_at = trio.current_time()
            with suppress(ProtocolError):
                self._reachable = await self.connector.is_reachable()
                if self.upstream.trouble and self._reachable:
                    with trio.move_on_after(1):  # a longer start goes on, and a later request reports it
                        await self.upstream.retry(_NOBODY)
        return self.health
