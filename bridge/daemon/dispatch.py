"""The upstream that a server's fronts see: each call goes to a generation, and is recorded."""

import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio
from msgspec import Struct, structs

from bridge.core.backoff import Backoff
from bridge.core.interface import Call, CallPeer, Client, Origin, Outcome, Sink
from bridge.core.tasks import contained
from bridge.core.tokens import Sealer
from bridge.daemon.generation import Generation
from bridge.daemon.switch import Switch
from bridge.daemon.telemetry import Telemetry
from bridge.protocol.changes import LIST_CHANGES, Filter
from bridge.protocol.fields import fields, read
from bridge.protocol.identity import Identity
from bridge.protocol.jsonrpc import Notification, ProtocolError, Reply
from bridge.protocol.revisions import LISTS

_CURSOR = "mcp-bridge:"  # begins a cursor that was issued during a rollout, and is its token's purpose


class _Cursor(Struct, array_like=True, frozen=True):
    origin: Origin
    inner: str


class Dispatch:
    def __init__(self, switch: Switch, telemetry: Telemetry, sealer: Sealer, nursery: trio.Nursery) -> None:
        self._switch = switch
        self._telemetry = telemetry
        self._sealer = sealer
        self._nursery = nursery

    async def describe(self, client: Client) -> Identity:
        generation = await self._switch.for_new_work(client)
        method = "initialize" if client.resident else "server/discover"
        with generation.work, self._telemetry.watch(generation, Call(client, method, {})):
            return await generation.upstream.describe(client)

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        if call.method in LISTS:
            call = self._with_own_cursor(call)
        generation = await self._generation_for(call)
        with generation.work, self._telemetry.watch(generation, call, peer) as watch:
            watch.outcome = outcome = await generation.upstream.call(watch.call, watch)
        outcome = generation.stamp(call, outcome, self._switch.next is not None)
        return self._with_sealed_cursor(outcome) if self._switch.next and call.method in LISTS else outcome

    async def _generation_for(self, call: Call) -> Generation:
        switch = self._switch
        if call.origin is None:
            if call.method.startswith("tasks/"):
                for generation in switch.generations:
                    if generation.sequels.has_task(call) and not generation.upstream.pools.stopped:
                        return generation
            return await switch.for_new_work(call.client)
        found = switch.source(call.origin)
        if call.handle and not call.resumes and found not in switch.sides:
            raise switch.current.upstream.pools.no_handle()
        if found is None and call.method in LISTS:
            text = "The server that issued this cursor has been replaced. List from the start."
            raise switch.current.settings.error("invalid_state", "not_run", text)
        if found is None:
            text = "The server that began this call has been replaced or stopped."
            raise switch.current.settings.error("interrupted", "unknown", text)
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
        return structs.replace(call, origin=self._switch.current.origin) if self._switch.next else call

    async def tell(self, client: Client, notification: Notification) -> None:
        await (await self._switch.for_new_work(client)).upstream.tell(client, notification)

    def abandon(self, origin: Origin) -> None:
        for generation in self._switch.generations:
            if generation.origin.generation == origin.generation:
                generation.sequels.discard(origin.ticket)

    def forget(self, client: Client) -> None:
        for generation in self._switch.generations:
            generation.upstream.forget(client)

    @asynccontextmanager
    async def listen(self, client: Client, wanted: Filter, sink: Sink) -> AsyncIterator[Filter]:
        scope = trio.CancelScope()
        try:
            yield await self._nursery.start(_Feed(self._switch, client, sink).run, wanted, scope)
        finally:
            scope.cancel()


class _Feed:
    """One listener's, from whichever generation is its client's."""

    def __init__(self, switch: Switch, client: Client, sink: Sink) -> None:
        self._switch = switch
        self._client = client
        self._sink = sink
        self._lot = random.random()

    async def run(
        self, wanted: Filter, scope: trio.CancelScope, task_status: trio.TaskStatus[Filter]
    ) -> None:
        with scope:
            generation = await self._switch.for_new_work(self._client, self._lot)
            async with generation.upstream.listen(self._client, wanted, self._sink) as honoured:
                task_status.started(honoured)
                await self._left(generation)
            with contained("moving a listener"):
                await self._follow(wanted if self._client.resident else honoured)

    async def _follow(self, wanted: Filter) -> None:
        backoff = Backoff()
        while True:
            with suppress(ProtocolError):
                generation = await self._switch.for_new_work(self._client, self._lot)
                async with generation.upstream.listen(self._client, wanted, self._sink):
                    server = await generation.upstream.describe(self._client)
                    for method, capability in LIST_CHANGES.items():
                        if server.offers(capability) and wanted.admits(Notification(method)):
                            self._sink(Notification(method))
                    await self._left(generation)
                continue
            with trio.move_on_after(backoff.fail()):
                await self._switch.switched.wait()

    async def _left(self, generation: Generation) -> None:
        while self._switch.side_of(self._client, self._lot) is generation:
            await self._switch.switched.wait()
