"""The revisions of MCP, one row each, and the methods and reserved names that they use.

No other package compares a revision with a date: it asks the row for its era, or for a feature.
"""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct, structs

Era = Literal["legacy", "modern"]

_RESERVED = "io.modelcontextprotocol/"
PROTOCOL_VERSION = _RESERVED + "protocolVersion"
CLIENT_CAPABILITIES = _RESERVED + "clientCapabilities"
CLIENT_INFO = _RESERVED + "clientInfo"
LOG_LEVEL = _RESERVED + "logLevel"
SERVER_INFO = _RESERVED + "serverInfo"
SUBSCRIPTION_ID = _RESERVED + "subscriptionId"
RELATED_TASK = _RESERVED + "related-task"
TASKS_EXTENSION = _RESERVED + "tasks"

# The bridge puts a legacy client's revision here, so that a second bridge on the way can count it as legacy.
CLIENT_REVISION = "mcp-bridge/clientRevision"

# A group relays a legacy client's rounds to a parked call with these, for what a modern client cannot say.
ABANDONED = "mcp-bridge/abandoned"  # in a retry's `_meta`: cancel the call
REFUSED = "mcp-bridge/refused"  # in place of an answer's fields: the error with which the client answered

# The `_meta` keys that replace the handshake.
REQUEST_META = (PROTOCOL_VERSION, CLIENT_CAPABILITIES, CLIENT_INFO, LOG_LEVEL)

TRACE_CONTEXT = ("traceparent", "tracestate", "baggage")

# The methods that may ask questions, each with the parameter that the `Mcp-Name` header repeats.
ASKING = {"tools/call": "name", "prompts/get": "name", "resources/read": "uri"}

# The paginated methods, each with the array that it returns.
LISTS = {
    "tools/list": "tools",
    "prompts/list": "prompts",
    "resources/list": "resources",
    "resources/templates/list": "resourceTemplates",
}

# The array that a method's result must have.
REQUIRED_ARRAY = LISTS | {"tools/call": "content", "prompts/get": "messages", "resources/read": "contents"}

MODERN_TASK_REQUESTS = ("tasks/get", "tasks/update", "tasks/cancel")
LEGACY_TASK_REQUESTS = ("tasks/get", "tasks/result", "tasks/list", "tasks/cancel")

# The parameter that the `Mcp-Name` header repeats, by method.
NAMED_BY = ASKING | dict.fromkeys(MODERN_TASK_REQUESTS, "taskId")

# Client notifications that mean something only inside one legacy session.
SESSION_NOTIFICATIONS = frozenset(
    {
        "notifications/initialized",
        "notifications/cancelled",
        "notifications/progress",
        "notifications/roots/list_changed",
        "notifications/tasks/status",
    }
)

# Legacy requests that change the state of a session, each with the capability that offers it.
SESSION_REQUESTS = {
    "logging/setLevel": ("logging", None),
    "resources/subscribe": ("resources", "subscribe"),
    "resources/unsubscribe": ("resources", "subscribe"),
}

# How often the bridge itself will retry one call with answers.
MAX_ROUNDS = 32

# The error codes that the modern era reserves.
MODERN_CODES = range(-32099, -32019)

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")


def is_logged(level: str | None, least: str | None) -> bool:
    """Whether a log message of `level` goes to a client that asked for `least` and above."""
    return least in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(least) :]


class Revision(Struct, frozen=True, order=True, kw_only=True):
    """What the bridge must know of one revision. Names are dates, so an older one compares as less."""

    name: str
    era: Era
    requests: frozenset[str]  # the methods that its clients may send
    content_types: frozenset[str]
    batches: bool = False
    elicitation: bool = False
    structured_content: bool = False
    content_arrays: bool = False  # one sampling message may have several blocks of content
    priming_events: bool = False  # a stream may start with an SSE event that has an id and no data
    experimental_tasks: bool = False

    def lacks(self, method: str) -> bool:
        """Whether a method belongs to other revisions only. A vendor's own method belongs to them all."""
        return method in KNOWN_REQUESTS and method not in self.requests


_COMMON_REQUESTS = frozenset({*ASKING, *LISTS, "completion/complete"})

# Oldest first. Each row is the one before it, with what changed.
_ROWS = [
    Revision(
        name="2024-11-05",
        era="legacy",
        # Tasks came later, but a legacy server is left to refuse them itself.
        requests=_COMMON_REQUESTS | {"initialize", "ping", *SESSION_REQUESTS, *LEGACY_TASK_REQUESTS},
        content_types=frozenset({"text", "image", "resource"}),
        batches=True,
    )
]


def _add(name: str, new_content: tuple[str, ...] = (), **changes: object) -> None:
    content_types = _ROWS[-1].content_types.union(new_content)
    _ROWS.append(structs.replace(_ROWS[-1], name=name, content_types=content_types, **changes))


_add("2025-03-26", new_content=("audio",))
_add("2025-06-18", new_content=("resource_link",), batches=False, elicitation=True, structured_content=True)
_add("2025-11-25", content_arrays=True, priming_events=True, experimental_tasks=True)
_add(
    "2026-07-28",
    era="modern",
    requests=_COMMON_REQUESTS | {"server/discover", "subscriptions/listen", *MODERN_TASK_REQUESTS},
    priming_events=False,
    experimental_tasks=False,
)

# The revisions of each era by name, newest first.
LEGACY = {row.name: row for row in reversed(_ROWS) if row.era == "legacy"}
MODERN = {row.name: row for row in reversed(_ROWS) if row.era == "modern"}
NEWEST_LEGACY, NEWEST_MODERN = max(LEGACY.values()), max(MODERN.values())
# Early servers name a draft, which the TypeScript client still accepts. Each has the revision that it became.
DRAFTS = {"2024-10-07": "2024-11-05"}
LAST_WITH_BATCHES = max(row for row in _ROWS if row.batches)

KNOWN_REQUESTS = frozenset(method for row in _ROWS for method in row.requests)
CONTENT_TYPES = frozenset(kind for row in _ROWS for kind in row.content_types)


def era_of(name: str) -> Era:
    """The era of a revision that was stored or reported, perhaps by a later release."""
    return "legacy" if name in LEGACY else "modern"


def opening_method(era: Era) -> str:
    """The request with which a client of this era learns what a server is."""
    return "initialize" if era == "legacy" else "server/discover"


def newest_modern(names: Collection[str]) -> Revision | None:
    """The newest modern revision that both the bridge and a server with these `names` speak."""
    return next((row for name, row in MODERN.items() if name in names), None)
