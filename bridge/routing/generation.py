"""One server, reached and shared in one way. A reload that changes that way makes another generation."""

import hashlib
import secrets
from functools import partial
from typing import TYPE_CHECKING

import msgspec
import trio
from msgspec import structs

from bridge.core.concurrency import WaitGroup
from bridge.core.interface import Call, Client, GenerationLabels, Origin, Outcome, SideName
from bridge.core.settings import ServerSettings
from bridge.protocol.raw_json import canonical, encode
from bridge.protocol.revisions import Era
from bridge.routing.follow_ups import FollowUps
from bridge.routing.health import HealthMonitor
from bridge.routing.process_context import ProcessContext
from bridge.telemetry.usage_store import UsageStore
from bridge.upstream.context import UpstreamContext
from bridge.upstream.findings import FindingsFile, target_of
from bridge.upstream.pooled import PooledUpstream
from bridge.upstream.transports import Connector
from bridge.upstream.transports.base import TransportContext

if TYPE_CHECKING:
    from bridge.upstream.transports.http_credentials import UserAccounts

# The settings that a reload applies to a running server. The rest say how it is reached or shared.
_IN_PLACE = (
    *("start_timeout", "queue_timeout", "call_timeout", "answer_timeout", "idle_timeout", "list_ttl"),
    *("max_sessions", "max_concurrent_calls", "max_message_bytes", "handle_names", "header_params"),
    *("allow", "tools", "caller_tools", "per_caller", "next", "env_file", "secrets"),
)
# Keys that format 1 began without count only when they are set, so that stored digests stay good.
_ADDED = ("revision", "max_concurrent_calls", "sign_in", "sign_in_client", "per_caller")
_ADDED_TO_OAUTH = ("params", "issuer")


def _stored_form(settings: ServerSettings) -> object:
    values = msgspec.to_builtins(structs.replace(settings, allow=None, next=None))
    for table, keys in (values, _ADDED), (values["oauth"], _ADDED_TO_OAUTH):
        for key in keys:
            if table and not table[key]:
                del table[key]
    del values["tools"], values["caller_tools"]  # like `allow`, they do not change what the server runs with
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


def _accounts_in(context: TransportContext) -> "UserAccounts":
    from bridge.upstream.transports.http_credentials import UserAccounts  # only a server at a URL needs it

    return context.shared(UserAccounts)


class Generation:
    """Owns the upstream for one server, and knows when no call needs it any more.

    All its parts share its `settings`, which `adjust` updates. So they read a value each time they need it.
    """

    def __init__(self, settings: ServerSettings, process: ProcessContext, usage_store: UsageStore) -> None:
        self.side: SideName = "current"
        self.settings = settings = structs.replace(settings)  # a copy, for `adjust` to write to
        self.digest, self.identity = digest_of(settings), identity_of(settings)
        self.origin = Origin(target_of(settings)[:4], self.digest[:3], secrets.token_bytes(3))
        self.work = WaitGroup()
        self.comes_after: list[Generation] = []  # generations that must stop before this one gets work
        self.stopped = trio.Event()
        shared = TransportContext(
            settings, process.reaper, process.memory, process.descriptors, process.sign_ins, process.taps
        )
        self.accounts = _accounts_in(shared) if settings.sign_in else None
        self.connector = Connector(shared, process.transports)
        self.findings = FindingsFile(
            process.state_dir or process.findings_dir, settings, process.succession.findings
        )
        self.context = UpstreamContext(
            settings, self.connector, self.findings, usage_store, lambda: self.side
        )
        if process.may_open:
            self.context.may_open = partial(process.may_open, settings)
        self.upstream = PooledUpstream(self.context)
        self.follow_ups = FollowUps(settings)
        self.upstream.observer = self.monitor = HealthMonitor(self.context, self.upstream, self._is_held_up)
        self.time_to_finish = trio.CancelScope()  # once it is retired, a successor may give this a deadline

    def adjust(self, settings: ServerSettings) -> None:
        """Take settings of the same identity, and keep the upstream sessions."""
        old = self.settings
        tools_differ = (old.header_params, old.handle_names) != (
            settings.header_params,
            settings.handle_names,
        )
        before, after = old.per_caller, settings.per_caller
        rekeyed = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
        for key in _IN_PLACE:
            structs.force_setattr(self.settings, key, getattr(settings, key))
        self.digest = digest_of(settings)
        self.origin = structs.replace(self.origin, settings=self.digest[:3])
        self.upstream.drop_lists()
        self.upstream.forget_credentials(rekeyed)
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
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.monitor.run)
            await self.upstream.run(task_status)
        self.stopped.set()

    def stop(self, why: str) -> None:
        self.monitor.stop()
        self.upstream.stop(why)

    def stamp(self, call: Call, outcome: Outcome, in_rollout: bool) -> Outcome:
        """Record whether an outcome will be followed up, and give it the origin that leads back here."""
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

    @property
    def is_needed(self) -> bool:
        """Whether a call is running, or a client is likely to come back for one."""
        return bool(self.work.count) or self.follow_ups.expected

    @property
    def awaits_clients(self) -> bool:
        """Whether a client is likely to come back for a round or a task that would end with this generation.

        Those of a modern server at a URL go on without the bridge.
        """
        return (
            self.follow_ups.expected if self.connector.runs_server else bool(self.follow_ups.client_sessions)
        )

    async def finish(self) -> None:
        """Wait until it is not needed, or has been stopped."""
        while self.is_needed and not self.stopped.is_set():  # noqa: ASYNC110 (follow-ups just expire)
            await trio.sleep(0.1)

    async def finish_running(self) -> None:
        """Wait until the server is working on no call, for at most `call_timeout`."""
        with trio.move_on_after(self.settings.call_timeout):
            while any(session.leases.active for session in self.upstream.sessions):  # noqa: ASYNC110 (rare)
                await trio.sleep(0.1)

    def _is_held_up(self) -> bool:
        return any(old.is_needed and not old.stopped.is_set() for old in self.comes_after)
