"""Which generation of a server takes what. There is a current one, and during a rollout a next one."""

import hashlib
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio
from msgspec import Struct, structs

from bridge.core.concurrency import Backoff, log_exceptions
from bridge.core.interface import Call, CallPeer, Client, Origin, Outcome, Sink
from bridge.core.settings import RolloutSettings, ServerSettings
from bridge.core.tokens import Sealer
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply
from bridge.protocol.notifications import LIST_CHANGES, Filter
from bridge.protocol.raw_json import fields, read
from bridge.protocol.revisions import LISTS
from bridge.routing.generation import Generation, ProcessContext, digest_of
from bridge.telemetry.recorder import Telemetry
from bridge.telemetry.usage import UsageStore


class Rollout:
    current: Generation

    def __init__(self, process: ProcessContext, usage_store: UsageStore, nursery: trio.Nursery) -> None:
        self.generations: list[Generation] = []  # oldest first, with those that are finishing their calls
        self.next: Generation | None = None
        self.share: RolloutSettings | None = None
        self.changed = trio.Event()
        self._process = process
        self._usage_store = usage_store
        self._nursery = nursery

    @property
    def sides(self) -> list[Generation]:
        return [self.current, self.next] if self.next else [self.current]

    @property
    def leading(self) -> Generation:
        """The side that stands for the server."""
        return self.next if self.next and self.share and self.share.percent == 100 else self.current

    async def apply(self, settings: ServerSettings) -> bool:
        """Returns whether anything changed. A side keeps its sessions, also if it changes places."""
        before, share = self.sides if self.generations else [], settings.next
        spare = list(before)

        async def generation_for(wanted: ServerSettings) -> Generation:
            if kept := next((each for each in spare if each.digest == digest_of(wanted)), None):
                spare.remove(kept)
                kept.upstream.lists.drop()
                return kept
            new = Generation(wanted, self._process, self._usage_store)
            await self._nursery.start(new.run)
            return new

        sides = [await generation_for(wanted) for wanted in settings.sides]
        if (sides, share) == (before, self.share):
            return False
        leaving = [old for old in self.generations if old not in sides]
        for new in [side for side in sides if side not in before]:
            self.generations.append(new)
            if new.settings.sessions == "single":  # which cannot run beside its old self
                new.comes_after = leaving
        self.current, self.next, self.share = sides[0], sides[1] if share else None, share
        for side in sides:
            side.side = "current" if side is self.current else "next"
        for old in before:
            self._evict_strangers(old)
        for old in spare:
            self._nursery.start_soon(self._retire, old)
        self.changed.set()
        self.changed = trio.Event()
        return True

    def _evict_strangers(self, generation: Generation) -> None:
        """Legacy clients who now belong elsewhere finish their calls and tasks, and lose their sessions."""
        with_tasks = generation.follow_ups.client_sessions
        for session in generation.upstream.pools.sessions:
            client_session = session.client_session
            if (
                client_session
                and client_session.nonce not in with_tasks
                and self.side_of(client_session.client) is not generation
            ):
                session.retire()

    async def _retire(self, old: Generation) -> None:
        await old.finish()
        old.stop("The server was replaced.")
        await old.stopped.wait()
        self.generations.remove(old)

    async def stop(self, why: str) -> None:
        for generation in self.generations:
            generation.stop(why)
        for generation in list(self.generations):
            await generation.stopped.wait()

    def side_of(self, client: Client, lot: float | None = None) -> Generation:
        """An anonymous modern client goes by its `lot`, from 0 to 1. Without one, each call draws its own."""
        if self.next is None or self.share is None:
            return self.current
        if client.caller.name in self.share.callers:
            return self.next
        if who := client.caller.name.encode() or (client.client_session and client.client_session.nonce):
            digest = hashlib.sha256(self.current.settings.name.encode() + b" " + who).digest()
            lot = int.from_bytes(digest[:4]) / 2**32
        return (
            self.next
            if 100 * (random.random() if lot is None else lot) < self.share.percent
            else self.current
        )

    async def for_new_work(self, client: Client, lot: float | None = None) -> Generation:
        side = self.side_of(client, lot)
        if not side.comes_after:
            return side
        with trio.move_on_after(side.settings.queue_timeout):
            for old in side.comes_after:
                await old.stopped.wait()
            side.comes_after = []
            return await self.for_new_work(client, lot)
        text = "The server is being replaced, and its old process still has calls to finish."
        raise side.settings.error("busy", text, may_have_run=False)

    def source(self, origin: Origin) -> Generation | None:
        """The one that gave an outcome, or else the nearest to it that has the same command or URL."""

        def likeness(each: Generation) -> tuple[bool, bool]:
            return each.origin.generation == origin.generation, each.origin.settings == origin.settings

        live = (each for each in reversed(self.generations) if not each.upstream.pools.stopped)
        found = max(
            (each for each in live if each.origin.target == origin.target), key=likeness, default=None
        )
        return None if found and origin.in_rollout and found.origin.settings != origin.settings else found


_CURSOR = "mcp-bridge:"  # begins a cursor that was issued during a rollout, and is its token's purpose


class _Cursor(Struct, array_like=True, frozen=True):
    origin: Origin
    inner: str


class RolloutUpstream:
    def __init__(self, rollout: Rollout, telemetry: Telemetry, sealer: Sealer, nursery: trio.Nursery) -> None:
        self._rollout = rollout
        self._telemetry = telemetry
        self._sealer = sealer
        self._nursery = nursery

    async def describe(self, client: Client) -> ServerDescription:
        generation = await self._rollout.for_new_work(client)
        method = "initialize" if client.client_session else "server/discover"
        with generation.work, self._telemetry.record(generation, Call(client, method, {})):
            return await generation.upstream.describe(client)

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        if call.method in LISTS:
            call = self._with_own_cursor(call)
        generation = await self._generation_for(call)
        with generation.work, self._telemetry.record(generation, call, peer) as recorder:
            recorder.outcome = outcome = await generation.upstream.call(recorder.call, recorder)
        outcome = generation.stamp(call, outcome, self._rollout.next is not None)
        return self._with_sealed_cursor(outcome) if self._rollout.next and call.method in LISTS else outcome

    async def _generation_for(self, call: Call) -> Generation:
        rollout = self._rollout
        if call.origin is None:
            if call.method.startswith("tasks/"):
                for generation in rollout.generations:
                    if generation.follow_ups.has_task(call) and not generation.upstream.pools.stopped:
                        return generation
            return await rollout.for_new_work(call.client)
        found = rollout.source(call.origin)
        if call.handle and not call.resumes and found not in rollout.sides:
            raise rollout.current.upstream.pools.no_handle()
        if found is None and call.method in LISTS:
            text = "The server that issued this cursor has been replaced. List from the start."
            raise rollout.current.settings.error("invalid_state", text, may_have_run=False)
        if found is None:
            text = "The server that began this call has been replaced or stopped."
            raise rollout.current.settings.error("interrupted", text, may_have_run=True)
        return found

    def _with_sealed_cursor(self, outcome: Outcome) -> Outcome:
        if outcome.reply.failed or (inner := read(outcome.reply.body, "nextCursor", str)) is None:
            return outcome
        cursor = _CURSOR + self._sealer.seal(_CURSOR, _Cursor(outcome.origin, inner))
        return structs.replace(outcome, reply=Reply(outcome.reply.body | fields(nextCursor=cursor)))

    def _with_own_cursor(self, call: Call) -> Call:
        if (cursor := read(call.params, "cursor", str)) is None:
            return call
        if cursor.startswith(_CURSOR) and (
            sealed := self._sealer.open(_CURSOR, cursor.removeprefix(_CURSOR), _Cursor)
        ):
            return structs.replace(
                call, params=call.params | fields(cursor=sealed.inner), origin=sealed.origin
            )
        # It is from before the rollout.
        return structs.replace(call, origin=self._rollout.current.origin) if self._rollout.next else call

    async def tell(self, client: Client, notification: Notification) -> None:
        await (await self._rollout.for_new_work(client)).upstream.tell(client, notification)

    def abandon(self, origin: Origin) -> None:
        for generation in self._rollout.generations:
            if generation.origin.generation == origin.generation:
                generation.follow_ups.discard(origin.follow_up_id)

    def forget(self, client: Client) -> None:
        for generation in self._rollout.generations:
            generation.upstream.forget(client)

    @asynccontextmanager
    async def listen(self, client: Client, wanted: Filter, sink: Sink) -> AsyncIterator[Filter]:
        scope = trio.CancelScope()
        try:
            yield await self._nursery.start(_Feed(self._rollout, client, sink).run, wanted, scope)
        finally:
            scope.cancel()


class _Feed:
    """One listener's, from whichever generation is its client's."""

    def __init__(self, rollout: Rollout, client: Client, sink: Sink) -> None:
        self._rollout = rollout
        self._client = client
        self._sink = sink
        self._lot = random.random()

    async def run(
        self, wanted: Filter, scope: trio.CancelScope, task_status: trio.TaskStatus[Filter]
    ) -> None:
        with scope:
            generation = await self._rollout.for_new_work(self._client, self._lot)
            async with generation.upstream.listen(self._client, wanted, self._sink) as honoured:
                task_status.started(honoured)
                await self._left(generation)
            with log_exceptions("moving a listener"):
                await self._follow(wanted if self._client.client_session else honoured)

    async def _follow(self, wanted: Filter) -> None:
        backoff = Backoff()
        while True:
            with suppress(ProtocolError):
                generation = await self._rollout.for_new_work(self._client, self._lot)
                async with generation.upstream.listen(self._client, wanted, self._sink):
                    server = await generation.upstream.describe(self._client)
                    for method, capability in LIST_CHANGES.items():
                        if server.offers(capability) and wanted.admits(Notification(method)):
                            self._sink(Notification(method))
                    await self._left(generation)
                continue
            with trio.move_on_after(backoff.fail()):
                await self._rollout.changed.wait()

    async def _left(self, generation: Generation) -> None:
        while self._rollout.side_of(self._client, self._lot) is generation:
            await self._rollout.changed.wait()
