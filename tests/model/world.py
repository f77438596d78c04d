"""One seed's scenario: the real bridge between simulated clients and servers, with crashes and reloads.

A seed first draws its mix: how many clients are legacy, how many servers are modern, whether there are
rollouts, and how often things go wrong. So some runs dwell on one pairing, and others mix all four.
"""

import random

import trio

from tests.model.history import Promise
from tests.model.legacy_client import LegacyClient
from tests.model.modern_client import ModernClient
from tests.model.plan import Operator, Timeouts
from tests.model.process import Process
from tests.model.wiring import run_bridge

_STEPS = 30
_CALLERS = ("ann", "bob", "cyd", "")  # The last is anonymous.
_PROFILES = ({"elicitation": {}, "sampling": {}}, {"elicitation": {}}, {})


class World:
    def __init__(self, history):
        self._history = history
        self._rng = rng = random.Random(history.seed)
        self._mishaps = rng.choice([0, 0.03, 0.15])
        self._callers = rng.sample(_CALLERS, rng.randint(1, 3))
        self._profiles = (_PROFILES[0], *_PROFILES[: rng.randint(1, 3)])
        self._pace = rng.choice([0.1, 1, 1, 4])
        self._fickleness = rng.choice([0.1, 0.2, 0.5])
        self._legacy_share = rng.choice([0, 0, 0.15, 0.3, 0.6])
        self._timeouts = Timeouts(
            queue=rng.choice([0.5, 0.5, 1, 2.5, 2.5, 11]),
            call=rng.choice([12, 30]),
            answer=rng.choice([4, 15, 90]),
            idle=rng.choice([3, 40]),
        )

    async def run(self):
        history, timeouts = self._history, self._timeouts
        operator = Operator(history, self._rng, timeouts, self._callers)
        operator.begin()
        async with run_bridge(history.plan, self._new_process) as bridge:
            async with trio.open_nursery() as clients:
                await trio.sleep(1)
                for _ in range(_STEPS):
                    await self._step(bridge, operator, clients)
            await trio.sleep(2 * (timeouts.answer + timeouts.call + timeouts.idle))
            left = bridge.holdings() | {"processes": sum(process.alive for process in history.processes)}
            tasks = bridge.count_tasks()
        async with run_bridge(history.plan, self._new_process) as unused:
            await trio.sleep(1)
            left["tasks"] = tasks - unused.count_tasks()
        history.require(not any(left.values()), Promise.BOUNDED, "something is left after quiet", left)

    def _new_process(self, number):
        return Process(self._history, self._rng, self._history.sides[number], self._mishaps)

    async def _step(self, bridge, operator, clients):
        rng, history = self._rng, self._history
        lull = self._timeouts.answer > 60 and rng.random() < 0.1  # parked calls may be reclaimed
        await trio.sleep(61 if lull else self._pace * rng.choice([0, 0, 0.025, 0.25, 1, 3]))
        roll, reloads = rng.random(), 0.12 if operator.rolls_out else 0.04
        if history.plan.next and any(round.call.session for round in self._open_rounds()):
            reloads = 0.4  # A legacy client's rounds are few and short, so the operator aims at them.
        if roll < reloads:
            await self._reload(bridge, operator)
        elif roll < reloads + self._mishaps / 2 and (alive := [x for x in history.processes if x.alive]):
            rng.choice(alive).crash()
        else:
            kind = LegacyClient if rng.random() < self._legacy_share else ModernClient
            who = rng.choice(self._callers), rng.choice(self._profiles)
            clients.start_soon(kind(history, rng, bridge, self._timeouts, self._fickleness, *who).run)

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
