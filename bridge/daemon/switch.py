"""Which generation of a server takes what. There is a current one, and during a rollout a next one."""

import hashlib
import random

import trio

from bridge.core.interface import Client, Origin
from bridge.core.settings import Rollout, ServerSettings
from bridge.daemon.generation import Generation, Shared, digest_of
from bridge.daemon.ledger import Ledger


class Switch:
    current: Generation

    def __init__(self, shared: Shared, ledger: Ledger, nursery: trio.Nursery) -> None:
        self.generations: list[Generation] = []  # oldest first, with those that are finishing their calls
        self.next: Generation | None = None
        self.rollout: Rollout | None = None
        self.switched = trio.Event()
        self._shared = shared
        self._ledger = ledger
        self._nursery = nursery

    @property
    def sides(self) -> list[Generation]:
        return [self.current, self.next] if self.next else [self.current]

    @property
    def leading(self) -> Generation:
        """The side that stands for the server."""
        return self.next if self.next and self.rollout and self.rollout.percent == 100 else self.current

    async def apply(self, settings: ServerSettings) -> bool:
        """Returns whether anything changed. A side keeps its sessions, also if it changes places."""
        before, rollout = self.sides if self.generations else [], settings.next
        spare = list(before)

        async def generation_for(wanted: ServerSettings) -> Generation:
            if kept := next((each for each in spare if each.digest == digest_of(wanted)), None):
                spare.remove(kept)
                kept.upstream.lists.drop()
                return kept
            new = Generation(wanted, self._shared, self._ledger)
            await self._nursery.start(new.run)
            return new

        sides = [await generation_for(wanted) for wanted in settings.sides]
        if (sides, rollout) == (before, self.rollout):
            return False
        leaving = [old for old in self.generations if old not in sides]
        for new in [side for side in sides if side not in before]:
            self.generations.append(new)
            if new.settings.sessions == "single":  # which cannot run beside its old self
                new.comes_after = leaving
        self.current, self.next, self.rollout = sides[0], sides[1] if rollout else None, rollout
        for side in sides:
            side.side = "current" if side is self.current else "next"
        for old in before:
            self._evict_strangers(old)
        for old in spare:
            self._nursery.start_soon(self._retire, old)
        self.switched.set()
        self.switched = trio.Event()
        return True

    def _evict_strangers(self, generation: Generation) -> None:
        """Legacy clients who now belong elsewhere finish their calls and tasks, and lose their sessions."""
        with_tasks = generation.sequels.residents
        for session in generation.upstream.pools.sessions:
            resident = session.resident
            if (
                resident
                and resident.nonce not in with_tasks
                and self.side_of(resident.client) is not generation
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
        if self.next is None or self.rollout is None:
            return self.current
        if client.caller.name in self.rollout.callers:
            return self.next
        if who := client.caller.name.encode() or (client.resident and client.resident.nonce):
            digest = hashlib.sha256(self.current.settings.name.encode() + b" " + who).digest()
            lot = int.from_bytes(digest[:4]) / 2**32
        return (
            self.next
            if 100 * (random.random() if lot is None else lot) < self.rollout.percent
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
        raise side.settings.error("busy", "not_run", text)

    def source(self, origin: Origin) -> Generation | None:
        """The one that gave an outcome, or else the nearest to it that has the same command or URL."""

        def likeness(each: Generation) -> tuple[bool, bool]:
            return each.origin.generation == origin.generation, each.origin.settings == origin.settings

        live = (each for each in reversed(self.generations) if not each.upstream.pools.stopped)
        found = max(
            (each for each in live if each.origin.target == origin.target), key=likeness, default=None
        )
        return None if found and origin.in_rollout and found.origin.settings != origin.settings else found
