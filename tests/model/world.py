"""One seed's scenario: a real `Server` between simulated clients and processes, with crashes and reloads."""

import random
from unittest.mock import patch

import trio
from msgspec import structs

from bridge.core.settings import ServerSettings
from bridge.core.tokens import Sealer
from bridge.routing.generation import ProcessContext
from bridge.routing.server import Server
from bridge.telemetry.recorder import Telemetry
from bridge.upstream.transports import Connector
from bridge.upstream.transports.reaper import Reaper
from tests.model.history import Promise
from tests.model.modern_client import Client
from tests.model.process import Process

_STEPS = 30
_CALLERS = ("ann", "bob", "cyd")
_PROFILES = ({"elicitation": {}, "sampling": {}}, {"elicitation": {}}, {})


class World:
    def __init__(self, history):
        self._history = history
        self._rng = rng = random.Random(history.seed)
        self._mishaps = rng.choice([0, 0.03, 0.15])
        self._callers = _CALLERS[: rng.randint(1, 3)]
        self._profiles = (_PROFILES[0], *_PROFILES[: rng.randint(1, 3)])
        self._pace = rng.choice([0.1, 1, 1, 4])
        self._fickleness = rng.choice([0.1, 0.2, 0.5])
        self._generations = 0
        self._settings = ServerSettings(
            command="simulated",
            start_timeout=5,
            queue_timeout=rng.choice([0.5, 0.5, 1, 2.5, 2.5, 11]),
            call_timeout=rng.choice([12, 30]),
            answer_timeout=rng.choice([4, 15, 90]),
            idle_timeout=rng.choice([3, 40]),
        )

    async def run(self):
        def new_process(connector, dialect, caller):
            return Process(self._history, self._rng, connector.context.settings, self._mishaps)

        self._change_settings()
        server = Server(self._settings, ProcessContext(None, Sealer([bytes(32)]), Reaper()), Telemetry())
        with patch.object(Connector, "new_transport", new_process):
            async with trio.open_nursery() as nursery:
                await nursery.start(server.run)
                await trio.sleep(1)
                at_rest = _count_tasks(nursery)
                async with trio.open_nursery() as clients:
                    for _ in range(_STEPS):
                        await self._step(server, clients)
                settings = self._settings
                await trio.sleep(
                    2 * (settings.answer_timeout + settings.call_timeout + settings.idle_timeout)
                )
                self._check_rest(server, _count_tasks(nursery) - at_rest)
                nursery.cancel_scope.cancel()

    def _change_settings(self):
        """`args` numbers the generations, so that a process can tell whose it is."""
        rng, self._generations = self._rng, self._generations + 1
        self._settings = settings = structs.replace(
            self._settings,
            args=(f"{self._generations:03}",),
            sessions=rng.choice(["pooled", "pooled", "sticky", "single"]),
            interactive=rng.choice([True, "auto"]),
            max_sessions=rng.choice([1, 2, 2, 3, 8]),
        )
        self._history.note(f"{settings.sessions}, interactive {settings.interactive}", settings)

    async def _step(self, server, clients):
        rng, history = self._rng, self._history
        lull = self._settings.answer_timeout > 60 and rng.random() < 0.1  # parked calls may be reclaimed
        await trio.sleep(61 if lull else self._pace * rng.choice([0, 0, 0.025, 0.25, 1, 3]))
        roll = rng.random()
        if roll < 0.04:
            if rng.random() < 0.8:
                self._change_settings()
            history.note("reload with parked calls" if server.modern.parking.waiting else "reload")
            await server.apply(self._settings)
        elif roll < 0.04 + self._mishaps / 2 and (alive := [x for x in history.processes if x.alive]):
            rng.choice(alive).crash()
        else:
            who = rng.choice(self._callers), rng.choice(self._profiles)
            clients.start_soon(Client(history, rng, server, self._settings, self._fickleness, *who).run)

    def _check_rest(self, server, tasks):
        history, pools = self._history, server.fronts.upstream.stats()
        left = {
            "processes": sum(process.alive for process in history.processes),
            "sessions": len(pools.sessions),
            "queued calls": pools.queued,
            "parked calls": len(server.modern.parking.waiting),
            "running calls": server.fronts.work.count,
            "old generations": len(server.rollout.generations) - 1,
            "tasks": tasks,
        }
        history.require(not any(left.values()), Promise.BOUNDED, "something is left after quiet", left)


def _count_tasks(nursery):
    return sum(1 + sum(map(_count_tasks, task.child_nurseries)) for task in nursery.child_tasks)
