"""Leases, and the rule for whose question it is.

Theory of operation
-------------------

A lease is one call's hold on an upstream session. A legacy server's question often says nothing of the call
that it is for, so the leases on a session are the list of its possible owners. `LeaseTable.owner` decides.

A lease is QUEUED until its pool places it on a session, and then ACTIVE. It is PARKED while a question of its
call is with the client; `call_timeout` stands still meanwhile. When the call ends, the lease has ENDED too,
unless the server may still be working on the call. Then it is CANCELLED, and stays a possible owner until the
server replies or the session gives up waiting. So a late question is refused, and does not reach the next
call. At first a cancelled call also *pauses* a session that is leased. After that it is *overdue*: other
calls may run, and it is a possible owner beside those of any other client.

A thousand calls may be parked on one session, so nothing here looks through the leases to find one.
"""

import itertools
import math
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from enum import Enum, auto

import trio

from bridge.core.interface import Call, CallPeer, Client
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.questions import Question, unanswered
from bridge.protocol.raw_json import Fields, member, read, value_of
from bridge.protocol.revisions import ASKING, KNOWN_REQUESTS, RELATED_TASK
from bridge.protocol.tasks import TaskState
from bridge.upstream.connection import PendingRequest

_NAMED = ("tools/call", "prompts/get")
_LONGEST_NAME = 1024  # bytes


class Purpose(Enum):
    """Why a lease is taken. Only a `CALL` sends a client's request."""

    CALL = auto()
    OPEN_HANDLE = auto()  # the only purpose for which a handle's upstream session is started
    SUBSCRIBE = auto()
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


def _fingerprint(client: Client) -> int:
    """Tells clients apart as far as that can be done. Modern ones differ only by caller and `clientInfo`."""
    own = client.client_session.nonce if client.client_session else bytes(client.info or b"")
    return hash((client.caller, own))


class Lease:
    """One call's hold on an upstream session. It may outlive the call, and so keeps none of its arguments."""

    def __init__(self, call: Call, peer: CallPeer | None, timeout: float, purpose: Purpose) -> None:
        self.state = LeaseState.QUEUED
        self.since = 0.0  # when it entered its present state
        self.purpose = purpose
        self.method = call.method[:128] or None
        name = call.params.get("name") if call.method in _NAMED else None
        self.name = name.copy() if name and len(name) <= _LONGEST_NAME else None  # of the tool or prompt
        self.table: LeaseTable | None = None  # from when it is placed until its call ends
        self.client: int | None = _fingerprint(call.client)  # None if it is to count as nobody's own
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
        self.listed_task: str | None = None  # the task id under which its table finds it
        self.lacking: set[str] = set()  # abilities that the server wanted and the client did not declare
        self.sent_at: float | None = None
        self.clock = trio.CancelScope()  # `call_timeout`, which stands still while the call is parked
        self._time_left = timeout
        self._left_at_task: float | None = None  # the time that it had left when it became a task
        self._extension = 0.0  # what its task's TTL has added to that
        self._open_questions = 0

    def advance(self, event: str) -> None:
        self.state, self.since = _TRANSITIONS[self.state][event], trio.current_time()
        if self.table:
            self.table.refile(self)
        if self.is_over:
            self.peer = self.table = None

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

    def discount(self, seconds: float) -> None:
        """Leave the last `seconds` out of `call_timeout`, or out of the time since the call was cancelled."""
        if self.state is LeaseState.CANCELLED:
            self.since = min(self.since + seconds, trio.current_time())  # its question may be waiting unread
        else:
            self.clock.deadline += seconds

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
        with self.parked():
            return await self.peer.ask(question)

    @contextmanager
    def parked(self) -> Iterator[None]:
        """Keep the call PARKED while inside. Several tasks may be inside at once."""
        if self.state is LeaseState.ACTIVE:
            self.advance("ask")
            self._time_left = self.clock.deadline - self.since
            self.clock.deadline = math.inf
        self._open_questions += 1
        try:
            yield
        finally:
            self._open_questions -= 1
            if not self._open_questions and self.state is LeaseState.PARKED:
                self.advance("answer")
                self.start_clock()


class LeaseTable:
    """The leases on one upstream session, and which of them a server's message belongs to."""

    def __init__(self, passes_tokens: bool = False) -> None:
        """With `passes_tokens`, the server is given each client's own progress token."""
        self._numbers = itertools.count(1)
        self.live: dict[int, Lease] = {}  # by number
        self.cancelled: dict[int, Lease] = {}  # ended, but perhaps still running; by request id, oldest first
        self.asking = 0  # how many of the live ones may ask
        self.working = 0  # how many of the live ones do work
        # These are ordered sets. A plain dict is slow to find its first key after many have been removed.
        self.active: OrderedDict[Lease, None] = OrderedDict()
        self.waiting: OrderedDict[Lease, None] = OrderedDict()  # those that have given up their turn
        self.overdue: set[Lease] = set()  # the cancelled ones that no longer pause the session
        self._parked: OrderedDict[Lease, None] = OrderedDict()
        self._at_work: OrderedDict[Lease, None] = OrderedDict()  # live possible owners, less those waiting
        self._by_request: dict[int, Lease] = {}
        self._by_task: dict[str, Lease] = {}
        self._by_token: dict[Hashable, dict[Lease, None]] = {}
        self._passes_tokens = passes_tokens

    def add(self, lease: Lease) -> None:
        lease.table = self
        lease.advance("place")
        lease.number = next(self._numbers)
        self.live[lease.number] = lease
        self.asking += lease.may_ask
        self.working += lease.does_work
        if (token := self._token_of(lease)) is not None:
            self._by_token.setdefault(token, {})[lease] = None

    def refile(self, lease: Lease) -> None:
        """A lease has changed its state."""
        self.active.pop(lease, None)
        self._parked.pop(lease, None)
        if not lease.is_over:
            (self._parked if lease.state is LeaseState.PARKED else self.active)[lease] = None

    def note_sent(self, lease: Lease, pending: PendingRequest) -> None:
        if lease.pending:
            self._by_request.pop(lease.pending.id, None)
        lease.pending = pending
        self._by_request[pending.id] = lease
        if (lease.may_ask or lease.is_unknown) and lease not in self.waiting:
            self._at_work[lease] = None

    def note_settled(self, pending: PendingRequest) -> None:
        if (lease := self._by_request.get(pending.id)) is None:
            return
        if pending is lease.creation and (task := lease.task_id) is not None:
            self._unlist_task(lease)
            if self.by_task(task) is None:
                self._by_task[task], lease.listed_task = lease, task
        else:
            self._at_work.pop(lease, None)

    def set_aside(self, lease: Lease) -> None:
        self._at_work.pop(lease, None)
        self.waiting[lease] = None

    def bring_back(self, lease: Lease) -> None:
        if lease in self.waiting:
            del self.waiting[lease]
            self._at_work[lease] = None

    def cancel(self, lease: Lease, request_id: int) -> None:
        self._remove(lease)
        lease.advance("cancel")
        self.cancelled[request_id] = lease

    def end(self, lease: Lease) -> None:
        if lease.state is LeaseState.CANCELLED:
            assert lease.pending
            del self.cancelled[lease.pending.id]
            self.overdue.discard(lease)
        else:
            self._remove(lease)
        if lease.pending:
            del self._by_request[lease.pending.id]
        self._unlist_task(lease)
        lease.advance("end")

    def _remove(self, lease: Lease) -> None:
        del self.live[lease.number]
        self.asking -= lease.may_ask
        self.working -= lease.does_work
        self._at_work.pop(lease, None)
        self.waiting.pop(lease, None)
        if (token := self._token_of(lease)) is not None:
            del self._by_token[token][lease]
            if not self._by_token[token]:
                del self._by_token[token]

    def _unlist_task(self, lease: Lease) -> None:
        if lease.listed_task is not None and self._by_task.get(lease.listed_task) is lease:
            del self._by_task[lease.listed_task]

    def _token_of(self, lease: Lease) -> Hashable:
        token = lease.progress_token if self._passes_tokens else None
        return _as_key(value_of(token)) if token else None

    @property
    def parked_since(self) -> float | None:
        """When the call that has waited longest for an answer was parked."""
        return next(iter(self._parked)).since if self._parked else None

    @property
    def is_paused(self) -> bool:
        return len(self.cancelled) > len(self.overdue)

    @property
    def nothing_runs(self) -> bool:
        """Whether no call could be asking, unless it is one that has given up its turn."""
        return not self.cancelled and not any(lease.running for lease in self._at_work)

    def by_request(self, id: int) -> Lease | None:
        return self._by_request.get(id)

    def by_task(self, id: str | None) -> Lease | None:
        lease = None if id is None else self._by_task.get(id)
        return lease if lease and lease.task_id == id else None

    def by_progress_token(self, token: object) -> Lease | None:
        """Find a lease by the client's own progress token, which only a dedicated session passes on."""
        return next(iter(self._by_token.get(_as_key(token), ())), None)

    def names_its_call(self, params: Fields, via_request: int | None) -> bool:
        return via_request is not None or _task_in(params) is not None

    def owner(self, params: Fields, via_request: int | None, may_be_waiting: bool = True) -> Lease | None:
        """The call that a question or log message belongs to, if that is certain.

        Unless it `may_be_waiting`, the calls that have given up their turn are ruled out.
        """
        if (task := _task_in(params)) is not None:
            return self.by_task(task)
        if via_request is not None:
            lease = self.by_request(via_request)
            return lease if lease and lease.running else None
        live = itertools.chain(self._at_work, self.waiting if may_be_waiting else ())
        candidates = list(itertools.islice((lease for lease in live if lease.running), 2))
        own = {lease.client for lease in candidates}
        cancelled = (x for x in self.cancelled.values() if x not in self.overdue or x.client not in own)
        candidates += itertools.islice(cancelled, 2)
        return candidates[0] if len(candidates) == 1 else None


def _task_in(params: Fields) -> str | None:
    return read(member(member(params, "_meta"), RELATED_TASK), "taskId", str)


def _as_key(token: object) -> Hashable:
    """A progress token should be a string or a number, but a peer may send any JSON."""
    return token if isinstance(token, Hashable) else (repr(token),)
