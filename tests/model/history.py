"""What the clients, the servers and the operator did in one run. Each is judged by what the others wrote."""

import math
from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from itertools import count

import trio

from tests.model.wire import unknown_fields


class Promise(Enum):
    OWN_CALL = "a question reaches only its call, and an answer only its question"
    OWN_SESSION = "a legacy client has its upstream session to itself"
    LEASED = "a call that leases its session can be asked"
    ONCE = "no call runs twice, or at all if its error says not_run"
    ANSWERED = "every request is answered, and an error names its true cause"
    UNALTERED = "what the bridge need not change, it passes on"
    BOUNDED = "everything is bounded"
    SIDE = "a caller keeps its side of a rollout, and a retry stays with the side that issued it"


@dataclass(eq=False)
class ClientSession:
    """A legacy client's session."""

    name: str
    caller: str
    capabilities: dict
    revision: str
    began: float = field(default_factory=trio.current_time)
    greeted_at: float = math.inf  # Its `initialize` was answered then.
    id: str | None = None
    deleted: bool = False
    dropped_a_stream: bool = False  # So it may have missed what was sent to it.
    processes: list = field(default_factory=list)  # These were opened in its name.

    @property
    def kind(self):
        return self.caller, self.revision, self.capabilities


@dataclass(eq=False)
class Call:
    tag: str
    caller: str
    capabilities: dict
    method: str
    params: dict
    began: float
    session: ClientSession | None = None  # A modern client has none.
    attempts: list = field(default_factory=list)
    process: object = None  # The call was first written to this one.
    disconnected: bool = False
    given_up: bool = False  # Its legacy client has sent a cancel.
    asked_undeclared: bool = False

    @property
    def pairing(self):
        return f"{'legacy' if self.session else 'modern'} client, {self.process.side.era} server"

    @property
    def run(self):
        """The attempt that a legacy server got. Such a server never sees a retry."""
        return self.attempts[0]

    def attempt(self, round=None, responses=None):
        self.attempts.append(attempt := Attempt(self, trio.current_time(), round, responses))
        return attempt


@dataclass(eq=False)
class Attempt:
    """Leave for the bridge to write a call to a server, once.

    Each request of a client is one. So is each round that a modern server opens for a legacy client.
    """

    call: Call
    began: float
    round: "Round | None"  # The attempt is a retry of this.
    responses: dict | None  # A modern client sent these as `inputResponses`.
    process: object = None  # It was written to this one.
    reply: dict | None = None  # The server's `result` or `error`, under that key.
    over_at: float | None = None  # The bridge read the reply then, or wrote a cancel.
    reply_read_at: float | None = None  # by the bridge, even after a cancel
    leaves_at: float = math.inf  # Its modern client disconnects then, if it is still waiting.
    cancelled: bool = False
    out_of_turn: bool = False  # It has had a good reason to run beside another call that takes turns.
    said_not_run: bool = False


@dataclass(eq=False)
class Round:
    """A modern server's `input_required`."""

    call: Call
    side: object
    depth: int
    state: str | None
    questions: dict  # by key
    read_at: float | None = None  # by the bridge
    in_rollout: bool = False

    @property
    def retries(self):
        return [attempt for attempt in self.call.attempts if attempt.round is self]


@dataclass(eq=False)
class Question:
    """Any request of a server's. A ping has no call, and a modern server's question has no id."""

    call: Call | None
    id: int | None
    method: str
    params: dict
    read_at: float | None = None  # by the bridge
    shown: bool = False  # to a legacy client
    withdrawn: bool = False
    answered: bool = False
    heard: trio.Event = field(default_factory=trio.Event)  # The server has read the answer.
    offers: dict = field(default_factory=dict)  # A modern client's first answer under each state.
    due: dict | None = None  # A `result` or `error` that came first and in time, and so must be the one.

    @property
    def kind(self):
        return self.method.partition("/")[0]


class History:
    def __init__(self, seed):
        self.seed = seed
        self.calls = {}  # by tag
        self.attempts = {}  # of modern clients, by request id
        self.rounds = {}  # by mark
        self.questions = {}  # by mark
        self.sessions = {}  # by name
        self.processes = []
        self.sides = []  # by number
        self.plans = []
        self.asks_since = {}  # by side: when the bridge read its first question on a shared session
        self.lots = {}  # by caller: the percentages between which it changes sides
        self.events = Counter()
        self.trace = []
        self.breaches = []
        self._marks = count(1)

    @property
    def plan(self):
        return self.plans[-1]

    def plans_since(self, time):
        return [plan for plan in self.plans if plan.until >= time]

    def mark(self, kind):
        return f"{kind}-{next(self._marks)}"

    def new_call(self, caller, capabilities, method, name, session=None):
        tag = self.mark("call")
        params = {"name": name, "arguments": {"tag": tag}, **unknown_fields(tag)}
        self.calls[tag] = Call(tag, caller, capabilities, method, params, trio.current_time(), session)
        self.log("begins", tag, repr(caller), session.name if session else "", list(capabilities), name)
        return self.calls[tag]

    def note(self, event, *details):
        self.events[event] += 1
        self.log(event, *details)

    def log(self, *details):
        self.trace.append((trio.current_time(), *details))

    def require(self, holds, promise, what, *details):
        """Record a breach. An exception could be caught by the bridge, which calls into the model."""
        if not holds:
            self.breaches.append((promise, f"at {trio.current_time():.3f} s, {what}: {details}"))
            self.log("BREACH", what, *details)

    @property
    def broken(self):
        return {promise for promise, _ in self.breaches}

    def report(self):
        steps = (f"{when:9.3f} {' '.join(map(str, details))}" for when, *details in self.trace)
        breaches = (f"seed {self.seed} breaks '{promise.value}' {text}" for promise, text in self.breaches)
        return "\n".join([*steps, *breaches])
