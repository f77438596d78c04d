"""Every fixed bound on what the bridge holds, and the budgets that share a count among callers.

docs/reference/limits.md says what a client sees past each. A bound that the operator sets is in `settings`,
and one that belongs to a message's syntax is in `protocol`.
"""

from collections import Counter

from bridge.core import net
from bridge.core.interface import ANONYMOUS, Caller

KIB, MIB = 2**10, 2**20

# A message up to this size takes no room in `memory`, so that small calls always get through.
SMALL_MESSAGE_BYTES = 64 * KIB

# For the process
STREAM_SHARE = 0.8  # the share of all connections that endless responses may take
REFUSING_CONNECTIONS = 128  # connections past `max_connections` that get an error; more are just closed
VERIFIED_JWTS = 4096
DIRECTORY_LOCKS = 16_384
IDLE_REPLICA_CONNECTIONS = 64
PREDECESSORS = 16
ANCESTORS = 1024  # earlier processes whose client sessions are still honoured
FETCHED_DOCUMENT_BYTES = 1 * MIB
TAPS = 8
MASKED_TOKENS = 1024  # the latest that were sent to servers at URLs
MASKED_TOKEN_LENGTH = 4 * KIB  # of a longer one, only this much is kept
MASKED_SECRETS = 16_384

# For a tap
TAPPED_MESSAGE_BYTES = 16 * KIB  # the rest of a message is not shown
TAP_QUEUE = 4096  # messages that wait for its reader
TAP_QUEUE_BYTES = 4 * MIB

# For a server
LIVE_CLIENT_SESSIONS = 16_384
REVOKED_CLIENT_SESSIONS = 100_000
RUNNING_TASKS = 4096
REPORTED_NAME_CLASHES = 256
COUNTED_CLIENTS = 200
COUNTED_CALLERS = 100  # of one client
COUNTED_SIDES = 8
COUNTED_TOOLS = 100  # whose errors are counted by name, and likewise that a rollout compares
MIRRORED_PATHS = 10  # that are kept of one tool
KNOWN_READ_ONLY_LISTS = 256
WAITING_COPIES = 64  # of mirrored calls
RUNNING_COPIES = 4
COPY_BYTES = 1 * MIB  # of a mirrored call and its result
WAITING_COPY_BYTES = 8 * MIB
LISTED_PARKED_CALLS = 50  # that its status shows
LISTED_SESSIONS = 200
LISTED_SESSION_CALLS = 5  # of each of those

# For a group
MERGING_LISTS = 64  # that are being put together for one caller at once; more wait their turn
MERGED_PAGE_BYTES = 8 * MIB  # unless one member's share alone is larger
BATCH_ENTRIES = 5000  # past these three, a member is asked for no further page in the same round
BATCH_BYTES = 4 * MIB
BATCH_PAGES = 500
KNOWN_ABSENCES = 16_384
KNOWN_OFFERS = 4096

# For a generation
CACHED_LIST_BYTES = 16 * MIB  # of one page
STARTING_SESSIONS = 8
FOLLOW_UPS = 16_384
KNOWN_DESCRIPTIONS = 256
KNOWN_LIST_ORDERS = 256
KNOWN_NEEDS = 256  # tools that need the other era, for each era of client
KNOWN_HOMES = 16_384  # clients whose era is kept for the sake of their state
KNOWN_ACCOUNTS = 4096  # that are kept in memory; their sign-ins are in the store
PENDING_SIGN_INS = 4  # of one account
KNOWN_USERS = 32  # of one upstream session
IDLE_SERVER_CONNECTIONS = 32
SESSION_COOKIE_BYTES = 16 * 2**10  # that one upstream session keeps

# For a pool
QUEUED_CALLS = 4096
KNOWN_CURSORS = 1024
TRIED_TOOLS = 4096

# For an upstream session
UNSENT_TO_SERVER_BYTES = 64 * MIB  # or twice `max_message_bytes`, for a command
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
REPLAY_BYTES = 256 * KIB  # of events that were sent, or that wait for a client that is not connected
EARLY_NOTIFICATIONS = 256  # that wait for the stream's acknowledgement
WATCHED_TASKS = 256

# For a call
QUESTIONS_IN_A_ROUND = 64
QUESTIONS_IN_A_TASK = 1024
ELICITATION_URLS = 16


class OverBudget(Exception):
    """A budget has no room. If `is_share`, it is only the caller's share that is used up."""

    def __init__(self, is_share: bool) -> None:
        self.is_share = is_share


class Budget:
    """A bound that callers share, and that no named caller can use up.

    A named caller may hold half of it. The anonymous caller stands for everybody, and so may hold it all.
    """

    def __init__(self) -> None:
        self.used = 0
        self._by_caller: Counter[Caller] = Counter()

    def take(self, caller: Caller, limit: int) -> None:
        """Take one place of `limit`, or raise `OverBudget`."""
        if self.used >= limit:
            raise OverBudget(is_share=False)
        if caller != ANONYMOUS and self._by_caller[caller] >= max(limit // 2, 1):
            raise OverBudget(is_share=True)
        self.used += 1
        self._by_caller[caller] += 1

    def give_back(self, caller: Caller) -> None:
        self.used -= 1
        self._by_caller[caller] -= 1
        if not self._by_caller[caller]:
            del self._by_caller[caller]


class Descriptors:
    """Counts the connections that requests and streams hold open to all the servers at URLs.

    They may take a quarter of the process's descriptors, since clients' connections need the rest.
    """

    def __init__(self) -> None:
        self._used = 0
        self._by_server: dict[str, Budget] = {}

    def take(self, server: str, caller: Caller) -> None:
        """Take one, or raise `OverBudget`. A server leaves an eighth of what the others have left to it."""
        own = self._by_server.setdefault(server, Budget())
        left = net.descriptor_limit() // 4 - (self._used - own.used)
        own.take(caller, left - left // 8)
        self._used += 1

    def give_back(self, server: str, caller: Caller) -> None:
        self._by_server[server].give_back(caller)
        self._used -= 1
