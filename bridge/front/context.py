"""What all the fronts of one server share."""

import secrets
from collections.abc import Callable

import trio

from bridge.core.concurrency import CoarseTimers, WaitGroup
from bridge.core.errors import BridgeError
from bridge.core.interface import Client, Upstream
from bridge.core.limits import Budget
from bridge.core.settings import FrontSettings
from bridge.core.tokens import Node, Sealer
from bridge.front.task_store import TaskStore


class FrontContext:
    def __init__(
        self,
        settings: FrontSettings,
        upstream: Upstream,
        sealer: Sealer,
        node: Node,
        large_requests: Budget,
        nursery: trio.Nursery,
    ) -> None:
        self.settings = settings  # a reload replaces them, so no front keeps a copy
        self.upstream = upstream
        self.sealer = sealer
        self.node = node
        self.nursery = nursery  # owns the calls, which may outlive their requests
        self.work = WaitGroup()  # what a drain waits for
        self.large_requests = large_requests
        self.draining: str | None = None  # why no new call is taken
        self.note_presence: Callable[[Client], None] = lambda _: None  # of a legacy client between calls
        self.tasks = TaskStore(settings, sealer, node)
        self.timers = CoarseTimers()
        nursery.start_soon(self.timers.run)

    def new_id(self) -> str:
        """An unguessable id, from which another replica can tell that it is this one's."""
        return self.sealer.seal("id", self.node) if self.node.address else secrets.token_urlsafe(18)

    def owner_of(self, id: object) -> Node | None:
        return self.sealer.open("id", id, Node) if isinstance(id, str) else None

    @property
    def refusal(self) -> BridgeError | None:
        return self.settings.error("draining", self.draining, may_have_run=False) if self.draining else None

    def admit(self) -> None:
        """Raises `BridgeError` unless a new call may begin."""
        if self.draining:
            raise self.settings.error("draining", self.draining, may_have_run=False)
