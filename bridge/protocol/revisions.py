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

# The `_meta` keys that replace the handshake.
REQUEST_META = (PROTOCOL_VERSION, CLIENT_CAPABILITIES, CLIENT_INFO, LOG_LEVEL)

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

LOG_LEVELS = ("debug", "info", "notice", "warning", "error", "critical", "alert", "emergency")
