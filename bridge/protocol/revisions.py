"""What each revision has: versions, methods and reserved names."""

MODERN = "2026-07-28"
LEGACY = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")  # newest first

_RESERVED = "io.modelcontextprotocol/"
PROTOCOL_VERSION = _RESERVED + "protocolVersion"
CLIENT_CAPABILITIES = _RESERVED + "clientCapabilities"
CLIENT_INFO = _RESERVED + "clientInfo"
LOG_LEVEL = _RESERVED + "logLevel"
SERVER_INFO = _RESERVED + "serverInfo"
SUBSCRIPTION_ID = _RESERVED + "subscriptionId"
RELATED_TASK = _RESERVED + "related-task"
TASKS_EXTENSION = _RESERVED + "tasks"

# The bridge's own: a legacy client's revision, so that a second bridge on the way can count it as legacy.
CLIENT_REVISION = "mcp-bridge/clientRevision"

# The `_meta` keys that replace the handshake.
REQUEST_META = (PROTOCOL_VERSION, CLIENT_CAPABILITIES, CLIENT_INFO, LOG_LEVEL)

TRACE_CONTEXT = ("traceparent", "tracestate", "baggage")

# The methods that may ask questions, each with the parameter that `Mcp-Name` mirrors.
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

# Requests that only the legacy era has.
REMOVED = frozenset(
    {
        "initialize",
        "ping",
        "logging/setLevel",
        "resources/subscribe",
        "resources/unsubscribe",
        "tasks/list",
        "tasks/result",
    }
)

MODERN_ONLY = frozenset({"server/discover", "subscriptions/listen", "tasks/update"})

MODERN_TASK_REQUESTS = ("tasks/get", "tasks/update", "tasks/cancel")
LEGACY_TASK_REQUESTS = ("tasks/get", "tasks/result", "tasks/list", "tasks/cancel")

# The parameter that `Mcp-Name` mirrors, by method.
NAMED_BY = ASKING | dict.fromkeys(MODERN_TASK_REQUESTS, "taskId")

KNOWN_REQUESTS = frozenset({*NAMED_BY, *LISTS, *REMOVED, *MODERN_ONLY, "completion/complete"})

# Client notifications that mean something only inside one session.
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

# The revision that brought each thing. Revisions are dates, so they compare as strings.
CONTENT_SINCE = {"audio": "2025-03-26", "resource_link": "2025-06-18"}
SINCE_STRUCTURED_CONTENT = "2025-06-18"
SINCE_CONTENT_ARRAYS = "2025-11-25"
SINCE_PRIMING_EVENTS = "2025-11-25"
SINCE_TASKS = "2025-11-25"
LAST_WITH_BATCHES = "2025-03-26"

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")


def is_logged(level: str | None, least: str | None) -> bool:
    """Whether a message of `level` is wanted by one who asked for `least` and above."""
    return least in LOG_LEVELS and level in LOG_LEVELS[LOG_LEVELS.index(least) :]
