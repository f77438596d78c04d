"""Leases, and the rule for whose question it is.

Theory of operation
-------------------

A lease is one call's hold on an upstream session. A legacy server's question often says nothing of the call
that it is for, so the leases on a session are the list of its possible owners. `LeaseTable.owner` decides.

A lease is QUEUED until its pool places it on a session, and then ACTIVE. It is PARKED while a question of its
call is with the client; `call_timeout` stands still meanwhile. When the call ends, the lease has ENDED too,
unless the server may still be working on the call. Then it is CANCELLED, and stays a possible owner until the
server replies or the session gives up waiting. So a late question is refused, and does not reach the next
call.
"""

import itertools
import math
from collections.abc import Iterator
from enum import Enum, auto

import trio

from bridge.core.interface import Call, CallPeer
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.questions import Question, unanswered
from bridge.protocol.raw_json import Fields, member, read, value_of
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


class LeaseState(Enum):
    """Where a lease is in its life."""

    QUEUED = auto()
    ACTIVE = auto()
    PARKED = auto()
    CANCELLED = auto()
    ENDED = auto()


# The state that each event leads to. An event that a state does not list is a bug.
_TRANSITIONS: dict[LeaseState, dict[str, LeaseState]] = {
    LeaseState.QUEUED: {"place": LeaseState.ACTIVE},
    LeaseState.ACTIVE: {"ask": LeaseState.PARKED, "cancel": LeaseState.CANCELLED, "end": LeaseState.ENDED},
    LeaseState.PARKED: {"answer": LeaseState.ACTIVE, "cancel": LeaseState.CANCELLED, "end": LeaseState.ENDED},
    LeaseState.CANCELLED: {"end": LeaseState.ENDED},
    LeaseState.ENDED: {},
}


class Lease:
    """One call's hold on an upstream session. It may outlive the call, and so keeps none of its arguments."""

    def __init__(self, call: Call, peer: CallPeer | None, timeout: float, purpose: Purpose) -> None:
        self.state = LeaseState.QUEUED
        self.since = 0.0  # when it entered its present state
        self.purpose = purpose
        self.peer = peer  # None once the call has ended, and for the bridge's own calls
        self.may_ask = purpose is Purpose.CALL and call.method in ASKING
        self.shows_task = False
        self.is_unknown = call.method not in KNOWN_REQUESTS  # an unknown method may ask too
        # It may use or change the server's state, as a list, a completion or a poll does not.
        self.does_work = self.may_ask or (self.is_unknown and purpose is Purpose.CALL)
        self.abilities = call.client.profile.abilities
        self.log_level = call.log_level
        self.hears_all_logs = call.client.era == "legacy"  # until the client sets a level
        self.progress_token = call.progress_token and call.progress_token.copy()  # as the client sent it
        self.number = 0  # replaces the client's progress token on a shared session
        self.pending: PendingRequest | None = None  # its latest request
        self.requests = 0  # how many it has sent
        self.creation: PendingRequest | None = None  # the request that made it a task, until that is over
        self.lacking: set[str] = set()  # abilities that the server wanted and the client did not declare
        self.sent_at: float | None = None
        self.clock = trio.CancelScope()  # `call_timeout`, which stands still while the call is parked
        self._time_left = timeout
        self._left_at_task: float | None = None  # the time that it had left when it became a task
        self._extension = 0.0  # what its task's TTL has added to that
        self._open_questions = 0

    def advance(self, event: str) -> None:
        self.state, self.since = _TRANSITIONS[self.state][event], trio.current_time()
        if self.is_over:
            self.peer = None

    @property
    def is_over(self) -> bool:
        """Whether the call has ended for its client."""
        return self.state is LeaseState.CANCELLED or self.state is LeaseState.ENDED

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

    def allow(self, task: TaskState) -> None:
        """Let the call run for its task's latest TTL, if that is more than it had left as the task began."""
        parked = self.state is LeaseState.PARKED
        if self._left_at_task is None:
            self._left_at_task = self._time_left if parked else self.clock.deadline - trio.current_time()
        # Two more polls leave time to learn that the TTL grew at the last moment.
        extension = max(0, (task.ttl or 0) + 2 * task.poll - self._left_at_task)
        change, self._extension = extension - self._extension, extension
        if parked:
            self._time_left += change
        else:
            self.clock.deadline += change

    def show_task(self, state: TaskState) -> None:
        if self.peer:
            self.peer.show_task(state)
            self.shows_task = True

    async def ask(self, question: Question) -> Reply:
        if self.peer is None:
            return unanswered(question, "The call has ended.")
        if self.state is LeaseState.ACTIVE:
            self.advance("ask")
            self._time_left = self.clock.deadline - self.since
            self.clock.deadline = math.inf
        self._open_questions += 1
        try:
            return await self.peer.ask(question)
        finally:
            self._open_questions -= 1
            if not self._open_questions and self.state is LeaseState.PARKED:
                self.advance("answer")
                self.start_clock()


class LeaseTable:
    """The leases on one upstream session, and which of them a server's message belongs to."""

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self.live: dict[int, Lease] = {}  # by number
        self.cancelled: dict[int, Lease] = {}  # ended, but perhaps still running; by request id, oldest first
        self.asking = 0  # how many of the live ones may ask
        self.working = 0  # how many of the live ones do work

    def add(self, lease: Lease) -> None:
        lease.advance("place")
        lease.number = next(self._numbers)
        self.live[lease.number] = lease
        self.asking += lease.may_ask
        self.working += lease.does_work

    def cancel(self, lease: Lease, request_id: int) -> None:
        self._remove(lease)
        lease.advance("cancel")
        self.cancelled[request_id] = lease

    def end(self, lease: Lease) -> None:
        if lease.state is LeaseState.CANCELLED:
            assert lease.pending
            del self.cancelled[lease.pending.id]
        else:
            self._remove(lease)
        lease.advance("end")

    def _remove(self, lease: Lease) -> None:
        del self.live[lease.number]
        self.asking -= lease.may_ask
        self.working -= lease.does_work

    @property
    def parked_since(self) -> float | None:
        """When the call that has waited longest for an answer was parked."""
        return min((x.since for x in self.live.values() if x.state is LeaseState.PARKED), default=None)

    def __iter__(self) -> Iterator[Lease]:
        return itertools.chain(self.live.values(), self.cancelled.values())

    def by_request(self, id: int) -> Lease | None:
        return next((lease for lease in self if lease.pending and lease.pending.id == id), None)

    def by_task(self, id: str | None) -> Lease | None:
        return next((lease for lease in self if id is not None and lease.task_id == id), None)

    def by_progress_token(self, token: object) -> Lease | None:
        """Find a lease by the client's own progress token, which only a dedicated session passes on."""
        leases = self.live.values()
        return next((x for x in leases if x.progress_token and value_of(x.progress_token) == token), None)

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
