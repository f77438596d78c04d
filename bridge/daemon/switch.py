"""The upstream that a server's fronts see. Behind it, one generation takes over from another."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import trio

from bridge.core.backoff import Backoff
from bridge.core.interface import Call, CallPeer, Client, Origin, Outcome, Sink
from bridge.core.settings import ServerSettings
from bridge.core.tasks import contained
from bridge.daemon.generation import Generation, Shared, digest_of
from bridge.daemon.telemetry import Telemetry
from bridge.protocol.changes import LIST_CHANGES, Filter
from bridge.protocol.identity import Identity
from bridge.protocol.jsonrpc import Notification, ProtocolError
from bridge.upstream.context import Mishap


class Switch:
    current: Generation

    def __init__(self, shared: Shared, telemetry: Telemetry, nursery: trio.Nursery) -> None:
        self.generations: list[Generation] = []  # oldest first
        self.mishaps: Counter[Mishap] = Counter()
        self._shared = shared
        self._telemetry = telemetry
        self._nursery = nursery
        self._switched = trio.Event()

    async def apply(self, settings: ServerSettings) -> bool:
        """Returns whether a new generation took over."""
        if self.generations and digest_of(settings) == self.current.digest:
            self.current.upstream.lists.drop()
            return False
        new = Generation(settings, self._shared, self.mishaps)
        await self._nursery.start(new.run)
        if self.generations:
            self.current.upstream.evict_residents(but=self.current.sequels.residents)
            self._nursery.start_soon(self._retire, self.current)
        self.generations.append(new)
        self.current = new
        self._switched.set()
        self._switched = trio.Event()
        return True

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

    async def _for_new_work(self) -> Generation:
        settings = self.current.settings
        if len(self.generations) > 1 and settings.sessions == "single":
            with trio.move_on_after(settings.queue_timeout) as wait:  # it cannot run beside its old self
                while running := [old for old in self.generations[:-1] if not old.stopped.is_set()]:
                    await running[0].stopped.wait()
            if wait.cancelled_caught:
                text = "The server is being replaced, and its old process still has calls to finish."
                raise settings.error("busy", "not_run", text)
        return self.current

    def _source(self, call: Call, origin: Origin) -> Generation:
        """The one that gave an outcome, or else the nearest to it that has the same command or URL."""
        live = [each for each in self.generations if not each.upstream.pools.stopped]
        found = max(
            (each for each in reversed(live) if each.origin.target == origin.target),
            key=lambda each: (
                each.origin.generation == origin.generation,
                each.origin.settings == origin.settings,
            ),
            default=None,
        )
        if call.handle and not call.resumes and found is not self.current:
            raise self.current.upstream.pools.no_handle()
        if found is None:
            text = "The server that began this call has been replaced or stopped."
            raise self.current.settings.error("interrupted", "unknown", text)
        return found

    async def _for_call(self, call: Call) -> Generation:
        if call.origin:
            return self._source(call, call.origin)
        if call.method.startswith("tasks/"):
            for generation in self.generations:
                if generation.sequels.has_task(call) and not generation.upstream.pools.stopped:
                    return generation
        return await self._for_new_work()

    # As an upstream

    async def describe(self, client: Client) -> Identity:
        generation = await self._for_new_work()
        method = "initialize" if client.resident else "server/discover"
        with generation.work, self._telemetry.watch(generation, Call(client, method, {})):
            return await generation.upstream.describe(client)

    async def call(self, call: Call, peer: CallPeer) -> Outcome:
        generation = await self._for_call(call)
        with generation.work, self._telemetry.watch(generation, call, peer) as watch:
            watch.outcome = outcome = await generation.upstream.call(watch.call, watch)
        return generation.stamp(call, outcome)

    async def tell(self, client: Client, notification: Notification) -> None:
        await (await self._for_new_work()).upstream.tell(client, notification)

    def abandon(self, origin: Origin) -> None:
        for generation in self.generations:
            if generation.origin.generation == origin.generation:
                generation.sequels.discard(origin.ticket)

    def forget(self, client: Client) -> None:
        for generation in self.generations:
            generation.upstream.forget(client)

    @asynccontextmanager
    async def listen(self, client: Client, wanted: Filter, sink: Sink) -> AsyncIterator[Filter]:
        scope = trio.CancelScope()
        try:
            yield await self._nursery.start(self._feed, client, wanted, sink, scope)
        finally:
            scope.cancel()

    async def _feed(
        self,
        client: Client,
        wanted: Filter,
        sink: Sink,
        scope: trio.CancelScope,
        task_status: trio.TaskStatus[Filter],
    ) -> None:
        with scope:
            generation = await self._for_new_work()
            async with generation.upstream.listen(client, wanted, sink) as honoured:
                task_status.started(honoured)
                await self._left(generation)
            with contained("moving a listener"):
                await self._follow(client, wanted if client.resident else honoured, sink)

    async def _follow(self, client: Client, wanted: Filter, sink: Sink) -> None:
        backoff = Backoff()
        while True:
            with suppress(ProtocolError):
                generation = await self._for_new_work()
                async with generation.upstream.listen(client, wanted, sink):
                    server = await generation.upstream.describe(client)
                    for method, capability in LIST_CHANGES.items():
                        if server.offers(capability) and wanted.admits(Notification(method)):
                            sink(Notification(method))
                    await self._left(generation)
                continue
            with trio.move_on_after(backoff.fail()):
                await self._switched.wait()

    async def _left(self, generation: Generation) -> None:
        while self.current is generation:
            await self._switched.wait()
