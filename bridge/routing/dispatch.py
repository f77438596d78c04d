"""The upstream beneath a server's middleware, which hands each call to one generation."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import TypeVar

import trio
from msgspec import Struct, structs

from bridge.core.errors import BridgeError
from bridge.core.interface import (
    SILENT,
    Call,
    CallPeer,
    Client,
    Origin,
    Outcome,
    Run,
    SessionFilter,
    Sink,
    Stats,
    Subscription,
    Upstream,
)
from bridge.core.tokens import Sealer
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.notifications import Filter
from bridge.protocol.raw_json import fields, read
from bridge.protocol.revisions import LISTS, opening_method
from bridge.routing.generation import Generation
from bridge.routing.resubscribe import stay_subscribed
from bridge.routing.rollout import Rollout
from bridge.routing.trial import fallback
from bridge.telemetry.recorder import counted_as

T = TypeVar("T")

_CURSOR = "mcp-bridge:"  # begins a cursor that was issued during a rollout, and is its token's purpose


class _Cursor(Struct, array_like=True, frozen=True):
    """The claims of a sealed cursor: the generation that issued it, and the server's own cursor."""

    origin: Origin
    inner: str


class Dispatcher(Upstream):
    """Sends new work where the rollout says, and a retry, poll or cursor back to where it came from."""

    def __init__(self, rollout: Rollout, sealer: Sealer, nursery: trio.Nursery) -> None:
        self._rollout = rollout
        self._sealer = sealer
        self._nursery = nursery

    async def describe(self, client: Client, peer: CallPeer = SILENT) -> ServerDescription:
        if self._rollout.falls_back:
            method = opening_method(client.era)
            return await self._with_fallback(Call(client, method, {}), partial(self._describe, client, peer))
        return await self._describe(client, peer, await self._rollout.for_new_work(client))

    async def _describe(self, client: Client, peer: CallPeer, generation: Generation) -> ServerDescription:
        try:
            with generation.work:
                return await generation.upstream.describe(client, peer)
        finally:
            peer.served_by(generation.labels_for(client))

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        if call.method in LISTS:
            call = self._with_own_cursor(call)
        if self._rollout.falls_back and fallback.is_movable(call):
            outcome = await self._with_fallback(
                call, lambda side: self._run(side, side.upstream.call, call, peer)
            )
        else:
            generation = await self._generation_for(call)
            outcome = await self._run(generation, generation.upstream.call, call, peer)
        return (
            self._with_sealed_cursor(call, outcome)
            if self._rollout.next and call.method in LISTS
            else outcome
        )

    async def open_handle(self, call: Call, peer: CallPeer) -> Outcome:
        generation = await self._generation_for(call)
        return await self._run(generation, generation.upstream.open_handle, call, peer)

    async def close_handle(self, call: Call, peer: CallPeer) -> Outcome:
        generation = await self._generation_for(call)
        return await self._run(generation, generation.upstream.close_handle, call, peer)

    async def _run(self, generation: Generation, run: Run, call: Call, peer: CallPeer) -> Outcome:
        try:
            with generation.work:
                outcome = await run(call, peer)
        finally:
            peer.served_by(generation.labels_for(call.client))
        return generation.stamp(call, outcome, self._rollout.next is not None)

    async def _with_fallback(self, call: Call, run: Callable[[Generation], Awaitable[T]]) -> T:
        """Run new work on its client's side. If that is next, and next does not run it, current does."""
        rollout, client, began = self._rollout, call.client, trio.current_time()
        if (side := rollout.side_of(client)) is rollout.next:
            has_state = fallback.holds_state_of(side, client)
            try:
                await rollout.until_ready(side, client)
                return await run(side)
            except BridgeError as cause:
                has_state = has_state or fallback.holds_state_of(side, client)
                if has_state or not fallback.allows_another_try(cause) or side is rollout.current:
                    raise
                if side is rollout.next:  # or else a reload has replaced it meanwhile
                    if fallback.cannot_sign_in(client, rollout.current, side):
                        raise
                    rollout.note_fallback(client, counted_as(call), cause.reason, trio.current_time() - began)
                side.context.log.info("fell back to current", name=counted_as(call), reason=cause.reason)
        await rollout.until_ready(side := rollout.current, client)
        return await run(side)

    async def _generation_for(self, call: Call) -> Generation:
        rollout = self._rollout
        if call.origin is None:
            if call.method.startswith("tasks/"):
                for generation in rollout.generations:
                    if generation.follow_ups.has_task(call) and not generation.upstream.stopping:
                        return generation
            return await rollout.for_new_work(call.client)
        found = rollout.source(call.origin)
        if call.client.handle and not call.resumes and found not in rollout.sides:
            raise rollout.current.settings.no_such_handle()
        if found is None and call.method in LISTS:
            text = "The server that issued this cursor has been replaced. List from the start."
            raise rollout.current.settings.error("invalid_state", text, may_have_run=False)
        if found is None:
            text = "The server that began this call has been replaced or stopped."
            raise rollout.current.settings.error("interrupted", text, may_have_run=True)
        return found

    def _with_sealed_cursor(self, call: Call, outcome: Outcome) -> Outcome:
        """Seal a page's `nextCursor`, so that the next page is asked of the same side."""
        if outcome.reply.failed or (inner := read(outcome.reply.body, "nextCursor", str)) is None:
            return outcome
        if inner == "" and call.client.era == outcome.server.era == "legacy":
            return outcome  # such a pair may mean by it that the list has ended, which a seal would hide
        cursor = _CURSOR + self._sealer.seal(_CURSOR, _Cursor(outcome.origin, inner))
        return structs.replace(outcome, reply=Reply(outcome.reply.body | fields(nextCursor=cursor)))

    def _with_own_cursor(self, call: Call) -> Call:
        """Unseal a call's cursor, and address the call to the generation that issued it."""
        if (cursor := read(call.params, "cursor", str)) is None:
            return call
        token = cursor.removeprefix(_CURSOR)
        if cursor.startswith(_CURSOR) and (sealed := self._sealer.open(_CURSOR, token, _Cursor)):
            params = call.params | fields(cursor=sealed.inner)
            return structs.replace(call, params=params, origin=sealed.origin)
        # A cursor that is not sealed is from before the rollout, and so belongs to the current side.
        return structs.replace(call, origin=self._rollout.current.origin) if self._rollout.next else call

    async def tell(self, client: Client, notification: Notification) -> None:
        await (await self._rollout.for_new_work(client)).upstream.tell(client, notification)

    def abandon(self, origin: Origin) -> None:
        for generation in self._rollout.generations:
            if generation.origin.generation == origin.generation:
                generation.follow_ups.discard(origin.follow_up_id)
                generation.upstream.abandon(origin)

    def keep_alive(self, client: Client) -> None:
        for generation in self._rollout.generations:
            generation.upstream.keep_alive(client)

    def forget(self, client: Client) -> None:
        for generation in self._rollout.generations:
            generation.upstream.forget(client)

    def stats(self) -> Stats:
        parts = [generation.upstream.stats() for generation in self._rollout.generations]
        return Stats([each for part in parts for each in part.sessions], sum(part.queued for part in parts))

    def close_sessions(self, chosen: SessionFilter, interrupt: str | None = None) -> None:
        for generation in self._rollout.generations:
            generation.upstream.close_sessions(chosen, interrupt)

    def listen(self, client: Client, wanted: Filter, sink: Sink) -> AbstractAsyncContextManager[Subscription]:
        return stay_subscribed(self._rollout, self._nursery, client, wanted, sink)
