"""The configuration of the simulated server, and the ways in which an operator changes it."""

import math
from dataclasses import dataclass, field, replace

import trio

from tests.model.mix import Timeouts

_SHARES = (0, 25, 50, 50, 75, 100)


@dataclass(frozen=True)
class Side:
    """A server under one set of settings. Each has a number of its own, and becomes one generation."""

    number: int
    command: str
    era: str
    era_is_given: bool  # Otherwise the bridge must find it.
    feigns_modern: bool  # It is legacy, but a process that is probed says yes, and then refuses each call.
    sessions: str
    lease: str
    interactive: object
    max_sessions: int
    timeouts: Timeouts = field(repr=False)


@dataclass
class Plan:
    """What the configuration file says, from one reload to the next."""

    current: Side
    next: Side | None = None
    percent: int = 0
    callers: tuple = ()
    until: float = math.inf

    @property
    def sides(self):
        return [self.current, self.next] if self.next else [self.current]


class Operator:
    """Writes each plan to the history, where it holds until the next one."""

    def __init__(self, history, rng, mix, timeouts):
        self._history, self._rng, self._mix, self._timeouts = history, rng, mix, timeouts

    def begin(self):
        plan = Plan(self._new_side())
        self._adopt(self._with_next(plan) if self._mix.rolls_out and self._rng.random() < 0.7 else plan)

    def edit(self):
        """Make the next plan, and return a name for the change."""
        rng, plan = self._rng, self._history.plan
        roll = rng.random()
        if roll < (0.05 if self._mix.rolls_out else 0.2):
            change, new = "nothing changed", replace(plan)
        elif roll < 0.2 or not self._mix.rolls_out:
            change, new = "server replaced", replace(plan, current=self._new_side())
        elif plan.next is None:
            change, new = "rollout begun", self._with_next(plan)
        elif roll < 0.55:
            change, new = "share changed", self._with_share(plan)
        elif roll < 0.78:
            change, new = "rolled back", Plan(plan.current)
        else:
            change, new = "promoted", Plan(plan.next)
        plan.until = trio.current_time()
        self._adopt(new)
        return change

    def _adopt(self, plan):
        self._history.plans.append(plan)
        self._history.log("plans", [side.number for side in plan.sides], plan.percent, plan.callers)
        if plan.next and plan.next.era != plan.current.era:
            self._history.note(f"rollout from {plan.current.era} to {plan.next.era}")
        if plan.next and plan.next.sessions != plan.current.sessions:
            self._history.note("rollout between session modes")

    def _with_next(self, plan):
        return replace(self._with_share(plan), next=self._new_side())

    def _with_share(self, plan):
        named = tuple(name for name in self._mix.callers if name and self._rng.random() < 0.25)
        return replace(
            plan,
            percent=self._rng.choice(
                [each for each in _SHARES if each != plan.percent] if plan.next else _SHARES
            ),
            callers=named,
        )

    def _new_side(self):
        """Sides often have the same command, so that only their settings tell them apart."""
        rng, sides = self._rng, self._history.sides
        era = "modern" if rng.random() < self._mix.modern_servers else "legacy"
        side = Side(
            number=len(sides),
            command=f"{era}-{rng.randint(1, 2)}",
            era=era,
            era_is_given=rng.random() < 0.2,
            feigns_modern=era == "legacy" and rng.random() < 0.2,
            sessions=rng.choice(self._mix.modes),
            lease="turn" if rng.random() < self._mix.turns else "call",
            interactive=rng.choice([True, "auto"]),
            max_sessions=rng.choice([1, 2, 2, 3, 8]),
            timeouts=self._timeouts,
        )
        sides.append(side)
        mode = f"interactive {side.interactive}" if era == "legacy" else "modern server"
        self._history.note(f"{side.sessions}, {mode}", side)
        if era == "legacy" and side.lease == "turn":
            self._history.note(f"{side.sessions}, in turns")
        return side
