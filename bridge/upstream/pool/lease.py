"""One call's stay on a session."""

import itertools
import math
from collections.abc import Iterator
from enum import Enum, auto

import trio

from bridge.core.interface import Call, CallPeer
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.questions import Question, unanswered
from bridge.protocol.raw_json import Fields, member, read
from bridge.protocol.revisions import ASKING, KNOWN_REQUESTS, RELATED_TASK
from bridge.protocol.tasks import TaskState
from bridge.upstream.connection import PendingRequest


class Purpose(Enum):
    """Why a lease is taken. Only a `CALL` sends a client's request."""

    CALL = auto()
    OPEN_HANDLE = auto()  # the only purpose for which a handle's upstream session is started
    SUBSCRIBE = auto()
    CHECK_HEALTH = auto()
    OTHER = auto()


class Lease:
    """It outlives a cancelled call, for as long as the server may still be running it, and so holds
    none of the call's data."""

    def __init__(self, call: Call, peer: CallPeer | None, timeout: float, purpose: Purpose) -> None:
        self.purpose = purpose
        self.peer = peer  # None once the call has ended, and for the bridge's own calls
        self.may_ask = purpose is Purpose.CALL and call.method in ASKING
        self.shows_task = False
        self.is_unknown = call.method not in KNOWN_REQUESTS  # and so may ask too, for all we know
        self.abilities = call.client.profile.abilities
        self.log_level = call.log_level
        self.hears_all_logs = call.client.client_session is not None  # until it sets a level
        self.progress_token = call.progress_token and call.progress_token.copy()  # the client's
        self.number = 0  # the progress token that stands for it on a shared session
        self.pending: PendingRequest | None = None  # its latest request
        self.creation: PendingRequest | None = None  # the request that made it a task, until that is over
        self.lacking: set[str] = set()  # abilities that the server wanted and the client did not declare
        self.sent_at: float | None = None
        self.parked_at: float | None = None
        self.ended_at: float | None = None
        self.clock = trio.CancelScope()  # `call_timeout`, which stands still while the call is parked
        self._time_left = timeout
        self._open_questions = 0

    @property
    def running(self) -> bool:
        """Whether the server may be working on the call."""
        if self.pending is None:
            return False
        return self.pending.outcome is None or (self.pending is self.creation and self.task_id is not None)

    @property
    def task_id(self) -> str | None:
        if self.creation and isinstance(self.creation.outcome, Reply):
            return read(member(self.creation.outcome.body, "task"), "taskId", str)
        return None

    def start_clock(self) -> trio.CancelScope:
        self.clock.deadline = trio.current_time() + self._time_left
        return self.clock

    def allow(self, seconds: float | None) -> None:
        """Let it run for as long as its task's TTL, if that is more than is left."""
        if self._open_questions:
            self._time_left = max(self._time_left, seconds or 0)
        else:
            self.clock.deadline = max(self.clock.deadline, trio.current_time() + (seconds or 0))

    def show_task(self, state: TaskState) -> None:
        if self.peer:
            self.peer.show_task(state)
            self.shows_task = True

    async def ask(self, question: Question) -> Reply:
        if self.peer is None:
            return unanswered(question, "The call has ended.")
        if not self._open_questions:
            self.parked_at = trio.current_time()
            self._time_left = self.clock.deadline - self.parked_at
            self.clock.deadline = math.inf
        self._open_questions += 1
        try:
            return await self.peer.ask(question)
        finally:
            self._open_questions -= 1
            if not self._open_questions:
                self.parked_at = None
                self.start_clock()


class LeaseTable:
    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.live: dict[int, Lease] = {}  # by number
        self.cancelled: dict[int, Lease] = {}  # ended, but perhaps still running; by request id, oldest first
        self.asking = 0  # how many of the live ones may ask

    def add(self, lease: Lease) -> None:
        lease.number = next(self._numbers)
        self.live[lease.number] = lease
        self.asking += lease.may_ask

    def remove(self, lease: Lease) -> None:
        del self.live[lease.number]
        self.asking -= lease.may_ask

    def __iter__(self) -> Iterator[Lease]:
        return itertools.chain(self.live.values(), self.cancelled.values())

    def by_request(self, id: int) -> Lease | None:
        return next((lease for lease in self if lease.pending and lease.pending.id == id), None)

    def by_task(self, id: str | None) -> Lease | None:
        return next((lease for lease in self if id is not None and lease.task_id == id), None)

    def owner(self, params: Fields, via_request: int | None) -> Lease | None:
        """The call that a question or log message belongs to, if that is certain."""
        task = read(member(member(params, "_meta"), RELATED_TASK), "taskId", str)
        if task is not None:
            return self.by_task(task)
        if via_request is not None:
            lease = self.by_request(via_request)
            return lease if lease and lease.running else None
        running = (
            lease for lease in self.live.values() if (lease.may_ask or lease.is_unknown) and lease.running
        )
        candidates = list(itertools.islice(itertools.chain(running, self.cancelled.values()), 2))
        return candidates[0] if len(candidates) == 1 else None
