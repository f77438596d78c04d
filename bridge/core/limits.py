"""Every bound on what the bridge holds, and the budgets that share a bound among callers.

docs/errors.md says what a client sees past each one. A bound that the operator sets is in `settings`,
and one that belongs to a message's syntax is in `protocol`.
"""

from collections import Counter
from typing import Literal

from bridge.core.interface import ANONYMOUS, Caller
from bridge.core.settings import MAX_MESSAGE_BYTES

KIB, MIB = 2**10, 2**20

# A message up to this size counts against no budget, so that small calls always get through.
SMALL_MESSAGE_BYTES = 64 * KIB

# For the process
LARGE_REQUESTS_IN_ALL = 2  # times the largest server's budget, so that no one server can use it up
UNSENT_RESPONSE_BYTES = 128 * MIB  # past it, the response that has waited longest is dropped
STREAM_SHARE = 0.8  # the share of all connections that endless responses may take
REFUSING_CONNECTIONS = 128  # connections past `max_connections` that get an error; more are just closed
VERIFIED_JWTS = 4096
DIRECTORY_LOCKS = 16_384
IDLE_REPLICA_CONNECTIONS = 64
FETCHED_DOCUMENT_BYTES = 1 * MIB

# For a server, in bytes
LARGE_REQUESTS = 4  # times `max_message_bytes`, for requests that are arriving or running
PARKED_REQUEST_BYTES = 256 * MIB  # of parked calls and modern clients' tasks
REPEATABLE_RESPONSE_BYTES = 64 * MIB  # kept so that a repeated retry runs nothing
TASK_OUTCOME_BYTES = 64 * MIB
FINISHED_STREAM_BYTES = 64 * MIB  # kept so that a legacy client can resume
CACHED_LIST_BYTES = 16 * MIB

# The sum of those, with the default `max_message_bytes`. Streams and upstream sessions add theirs to it.
BYTES_PER_SERVER = (
    LARGE_REQUESTS * MAX_MESSAGE_BYTES
    + PARKED_REQUEST_BYTES
    + REPEATABLE_RESPONSE_BYTES
    + TASK_OUTCOME_BYTES
    + FINISHED_STREAM_BYTES
    + CACHED_LIST_BYTES
)

# For a server, in items
LIVE_CLIENT_SESSIONS = 16_384
REVOKED_CLIENT_SESSIONS = 100_000
RUNNING_TASKS = 4096
REPORTED_NAME_CLASHES = 256
COUNTED_CLIENTS = 200
COUNTED_SIDES = 8
LISTED_PARKED_CALLS = 50  # that its status shows

# For a generation
STARTING_SESSIONS = 8
FOLLOW_UPS = 16_384
KNOWN_DESCRIPTIONS = 256
KNOWN_LIST_ORDERS = 256
KNOWN_NEEDS = 256  # tools that need the other era, for each era of client
KNOWN_HOMES = 16_384  # clients whose era is kept for the sake of their state
KNOWN_USERS = 32  # of one upstream session
IDLE_SERVER_CONNECTIONS = 32
SESSION_COOKIE_BYTES = 16 * 2**10  # that one upstream session keeps

# For a pool
QUEUED_CALLS = 4096
KNOWN_CURSORS = 1024
TRIED_TOOLS = 4096

# For an upstream session
UNSENT_TO_SERVER_BYTES = 64 * MIB
OPEN_QUESTIONS = 64
CANCELLED_LEASES = 256
CATALOG_TOOLS = 10_000
CATALOG_PAGES = 100

# For a client session
RUNNING_REQUESTS = 1024
WAITING_NOTIFICATIONS = 256  # that have no stream to go on yet
LISTED_TASKS = 1024

# For a client session, or a modern client's listen stream
RESOURCE_SUBSCRIPTIONS = 1024

# For a stream to a client
UNREAD_NOTIFICATION_BYTES = 4 * MIB
UNREAD_RESPONSE_BYTES = 64 * MIB
REPLAY_BYTES = 256 * KIB  # of events that were sent, or that wait for a client that is not connected
EARLY_NOTIFICATIONS = 256  # that wait for the stream's acknowledgement
WATCHED_TASKS = 256

# For a call
QUESTIONS_IN_A_ROUND = 64
QUESTIONS_IN_A_TASK = 1024
ELICITATION_URLS = 16

BudgetScope = Literal["server", "process"]


class OverBudget(Exception):
    """A budget has no room.

    `scope` says which budget is used up, or "caller" if only the caller's share is.
    """

    def __init__(self, scope: BudgetScope | Literal["caller"]) -> None:
        self.scope = scope


class Budget:
    """A bound that callers share, and that no named caller can use up.

    A named caller may hold half of it, or one item of any size that fits. The anonymous caller stands for
    everybody, and so may hold it all. Whatever is taken is also taken from the budget that this is `within`.
    """

    def __init__(self, limit: int, scope: BudgetScope, within: "Budget | None" = None) -> None:
        self.limit = limit  # a reload may change it
        self._scope = scope
        self._within = within
        self._used = 0
        self._by_caller: Counter[Caller] = Counter()

    def take(self, caller: Caller, amount: int) -> None:
        """Take all of `amount`, or raise `OverBudget` and take nothing."""
        if self._used + amount > self.limit:
            raise OverBudget(self._scope)
        if caller != ANONYMOUS and self._by_caller[caller] + amount > max(self.limit // 2, amount):
            raise OverBudget("caller")
        if self._within:
            self._within.take(caller, amount)
        self._used += amount
        self._by_caller[caller] += amount

    def give_back(self, caller: Caller, amount: int) -> None:
        if self._within:
            self._within.give_back(caller, amount)
        self._used -= amount
        self._by_caller[caller] -= amount
        if not self._by_caller[caller]:
            del self._by_caller[caller]


class Reservation:
    """The room that one large request takes in a budget, until the last of its holders releases it.

    Its first holder is whoever reads the request. A legacy client's call goes on when its HTTP request has
    ended, and so becomes a holder too.
    """

    __slots__ = ("_budget", "_caller", "_holders", "_payer", "_size")

    def __init__(self, budget: Budget, caller: Caller) -> None:
        self._budget = budget
        self._caller = self._payer = caller
        self._size = 0
        self._holders = 1

    def grow_to(self, size: int, is_answer: bool = False) -> None:
        """Reserve `size` bytes in all. On `OverBudget` it gives all back, so that other requests can finish.

        An answer to a question does not count against its caller's share, which may be full of the very
        calls that wait for it.
        """
        if (payer := ANONYMOUS if is_answer else self._caller) is not self._payer:
            self._empty()
            self._payer = payer
        if size > max(self._size, SMALL_MESSAGE_BYTES):
            try:
                self._budget.take(payer, size - self._size)
            except OverBudget:
                self._empty()
                raise
            self._size = size

    def hold(self) -> "Reservation":
        """Add a holder, which must call `release`."""
        self._holders += 1
        return self

    def release(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._empty()

    def _empty(self) -> None:
        if self._size:
            self._budget.give_back(self._payer, self._size)
            self._size = 0
