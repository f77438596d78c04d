"""One seed's scenario: the real bridge between simulated clients and servers, with crashes and reloads."""

import random

import trio

from tests.model.clients.legacy_client import LegacyClient
from tests.model.clients.modern_client import ModernClient
from tests.model.history import Promise
from tests.model.mix import draw
from tests.model.plan import Operator
from tests.model.servers.process import Process
from tests.model.wiring import run_bridge

_STEPS = 30


class World:
    def __init__(self, history):
        self._history, self._rng = history, random.Random(history.seed)
        self._mix, self._timeouts = draw(history.seed, self._rng)

    async def run(self):
        history, timeouts = self._history, self._timeouts
        history.log(self._mix, timeouts)
        operator = Operator(history, self._rng, self._mix, timeouts)
        operator.begin()
        async with run_bridge(history.plan, self._new_process) as bridge:
            async with trio.open_nursery() as clients:
                await trio.sleep(1)
                for _ in range(_STEPS):
                    await self._step(bridge, operator, clients)
            await trio.sleep(2 * (timeouts.answer + timeouts.call + timeouts.idle))
            left = bridge.holdings() | {"processes": sum(process.alive for process in history.processes)}
            tasks = bridge.count_tasks()
        # A bridge that has served nobody shows how many tasks belong to the last plan itself.
        async with run_bridge(history.plan, self._new_process) as unused:
            await trio.sleep(1)
            left["tasks"] = tasks - unused.count_tasks()
        history.require(not any(left.values()), Promise.BOUNDED, "something is left after quiet", left)

    def _new_process(self, number):
        return Process(self._history, self._rng, self._history.sides[number], self._mix.mishaps)

    async def _step(self, bridge, operator, clients):
        rng, history, mix = self._rng, self._history, self._mix
        lull = self._timeouts.answer > 60 and rng.random() < 0.1  # parked calls may be reclaimed
        await trio.sleep(61 if lull else mix.pace * rng.choice([0, 0, 0.025, 0.25, 1, 3]))
        roll, reloads = rng.random(), 0.12 if mix.rolls_out else 0.04
        if history.plan.next and any(round.call.session for round in self._open_rounds()):
            reloads = 0.4  # A legacy client's rounds are few and short, so the operator aims at them.
        if roll < reloads:
            await self._reload(bridge, operator)
        elif roll < reloads + mix.mishaps / 2 and (alive := [x for x in history.processes if x.alive]):
            rng.choice(alive).crash()
        else:
            kind = LegacyClient if rng.random() < mix.legacy_clients else ModernClient
            who = rng.choice(mix.callers), rng.choice(mix.profiles)
            clients.start_soon(kind(history, rng, bridge, self._timeouts, mix.fickleness, *who).run)

    async def _reload(self, bridge, operator):
        history, change = self._history, operator.edit()
        history.note("reload with parked calls" if bridge.parked_calls else "reload", change)
        if bridge.parked_calls:
            history.note(f"{change} with parked calls")
        if self._open_rounds():
            history.note(f"{change} with a modern server's round open")
        await bridge.reload(history.plan)

    def _open_rounds(self):
        since = trio.current_time() - self._timeouts.answer
        fresh = (each for each in self._history.rounds.values() if each.read_at and each.read_at > since)
        return [round for round in fresh if not any(retry.process for retry in round.retries)]
