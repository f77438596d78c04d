"""What all the fronts of one server share."""

import math
from collections.abc import Callable

import trio
from msgspec import Struct

from bridge.core.concurrency import CoarseTimers, TimedWaitGroup
from bridge.core.errors import BridgeError
from bridge.core.interface import Caller, Client, Upstream
from bridge.core.memory import Account, Memory
from bridge.core.settings import FrontSettings
from bridge.core.taps import Taps
from bridge.core.tokens import Node, Sealer
from bridge.front.task_store import TaskStore


class Affinity(Struct, frozen=True):
    """Where a request belongs, for a bridge that has replicas or predecessors."""

    owner: Node | None = None  # the process that holds its state, as a verified token says
    only_there: bool = False  # no other replica could serve it, if its owner is gone
    follows_up: bool = False  # it starts nothing, so a draining replica still takes it


class FrontContext:
    """Gives the fronts of one server their settings, their upstream and the state that they share."""

    def __init__(
        self,
        settings: FrontSettings,
        upstream: Upstream,
        sealer: Sealer,
        node: Node,
        memory: Memory,
        taps: Taps,
        nursery: trio.Nursery,
    ) -> None:
        self.settings = settings  # a reload replaces them, so no front keeps a copy
        self.upstream = upstream
        self.sealer = sealer
        self.node = node
        self.nursery = nursery  # owns the calls, which may outlive their requests
        self.work = TimedWaitGroup()  # counts the running calls, which a drain waits for
        self.memory = memory
        self.taps = taps
        self.draining: str | None = None  # while the server takes no new call, the reason
        # Tells the usage counts that a legacy client is still connected, though it makes no call.
        self.note_presence: Callable[[Client], None] = lambda _: None
        # The `idle_timeout` of the side of a rollout that a client is now on.
        self.idle_timeout_of: Callable[[Client], float] = lambda _: math.inf
        self.tasks = TaskStore(settings, sealer, node, memory)
        self.timers = CoarseTimers()
        nursery.start_soon(self.timers.run)

    def account(self, caller: Caller) -> Account:
        return Account(self.memory, self.settings.name, caller)

    def new_id(self) -> str:
        """Make an unguessable id, from which another process can tell that this one issued it."""
        return self.sealer.seal("id", self.node)

    def owner_of(self, id: object) -> Node | None:
        """The process that issued an id from `new_id`, or None if the id names none."""
        return self.sealer.open("id", id, Node) if isinstance(id, str) else None

    @property
    def refusal(self) -> BridgeError | None:
        """The error that a new call would get now, or None if it may begin."""
        return self.settings.error("draining", self.draining, may_have_run=False) if self.draining else None

    def admit(self) -> None:
        """Raises `BridgeError` unless a new call may begin."""
        if refusal := self.refusal:
            raise refusal
