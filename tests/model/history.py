"""What the clients and the server did in one run. Each side is judged by what the other wrote here."""

from collections import Counter
from dataclasses import dataclass, field
from enum import Enum
from itertools import count

import trio


class Promise(Enum):
    OWN_CALL = "a question reaches only its call, and an answer only its question"
    LEASED = "a call that leases its session can be asked"
    ONCE = "no call runs twice, or at all if its error says not_run"
    ANSWERED = "every request is answered, and an error names its true cause"
    UNALTERED = "what the bridge need not change, it passes on"
    BOUNDED = "everything is bounded"


@dataclass
class Call:
    tag: str
    caller: str
    capabilities: dict
    method: str
    params: dict
    began: float
    process: object = None  # that it was written to
    reply: dict | None = None  # the server's `result` or `error`, under that key
    over_at: float | None = None  # when the bridge read the reply, or wrote a cancel
    cancelled: bool = False
    disconnected: bool = False
    said_not_run: bool = False
    asked_undeclared: bool = False


@dataclass
class Question:
    """Any request of the server's. A ping has no call."""

    call: Call | None
    id: int
    method: str
    params: dict
    read_at: float | None = None  # by the bridge
    withdrawn: bool = False
    answered: bool = False
    heard: trio.Event = field(default_factory=trio.Event)  # the server has read the answer
    offers: dict = field(default_factory=dict)  # the client's first answer under each state
    due: dict | None = None  # an answer that came first and in time, and so must be the one


class History:
    def __init__(self, seed):
        self.seed = seed
        self.calls = {}  # by tag
        self.questions = {}  # by mark
        self.processes = []
        self.asks_since = {}  # by generation: when the bridge read its first question
        self.events = Counter()
        self.trace = []
        self.breaches = []
        self._marks = count(1)

    def mark(self, kind):
        return f"{kind}-{next(self._marks)}"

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
