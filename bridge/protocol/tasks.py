"""Tasks in each era: the extension of SEP-2663, and the experimental ones of 2025-11-25."""

from msgspec import Raw, Struct

from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.jsonrpc import MISSING_CAPABILITY, ProtocolError, Reply
from bridge.protocol.raw_json import Fields, fields, member, raw, read, with_meta, without
from bridge.protocol.revisions import RELATED_TASK, TASKS_EXTENSION, Revision

TERMINAL = ("completed", "failed", "cancelled")
LONGEST_TTL = 24 * 3600.0  # seconds; a task with an unlimited TTL gets this too
_POLL, _SHORTEST_POLL, _LONGEST_POLL = 1.0, 0.05, 60.0
_LEGACY_CAPABILITY = raw({"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}})


class TaskState(Struct, frozen=True):
    """What a server of either era says of a task. Times are seconds."""

    status: str = "working"
    message: str | None = None
    ttl: float | None = None  # None if the server did not say
    poll: float = _POLL
    meta: Fields = {}
    server_info: Raw | None = None  # only where a legacy server's task is first shown


def state_of(task: Fields, meta: Fields | None = None, earlier: TaskState | None = None) -> TaskState:
    """Read a report of a task. Its TTL replaces the `earlier` one, unless it leaves the TTL out."""
    ttl, poll = (read(task, f"{key}Ms", float) or read(task, key, float) for key in ("ttl", "pollInterval"))
    ttl = min(ttl / 1000, LONGEST_TTL) if ttl and ttl > 0 else LONGEST_TTL
    return TaskState(
        read(task, "status", str) or "working",
        read(task, "statusMessage", str),
        ttl if earlier is None or "ttlMs" in task or "ttl" in task else earlier.ttl,
        min(max(poll / 1000, _SHORTEST_POLL), _LONGEST_POLL) if poll else _POLL,
        without(meta or {}, RELATED_TASK),
    )


def may_run_for(polled: Reply) -> float | None:
    """The latest TTL of the task in a reply to `tasks/get`, or None if the task has ended or gives none."""
    state = state_of(polled.body, earlier=TaskState())
    return None if polled.failed or state.status in TERMINAL else state.ttl


def is_task(reply: Reply) -> bool:
    """Whether a modern server's reply is a `CreateTaskResult`."""
    return not reply.failed and read(reply.body, "resultType", str) == "task"


def runs_tasks(server: ServerDescription) -> bool:
    if server.era == "modern":
        return TASKS_EXTENSION in member(server.capabilities, "extensions")
    return "call" in member(member(member(server.capabilities, "tasks"), "requests"), "tools")


def missing_extension() -> ProtocolError:
    required: object = {"requiredCapabilities": {"extensions": {TASKS_EXTENSION: {}}}}
    return ProtocolError(MISSING_CAPABILITY, f"This needs the client to declare {TASKS_EXTENSION}.", required)


def with_extension(capabilities: Fields, wanted: bool) -> Fields:
    """Either side's capabilities without legacy tasks, and with the extension only if it is `wanted`."""
    extensions = without(member(capabilities, "extensions"), TASKS_EXTENSION)
    if wanted:
        extensions[TASKS_EXTENSION] = Raw(b"{}")
    rest = without(capabilities, "tasks", "extensions")
    return rest | fields(extensions=extensions) if extensions else rest


def legacy_capabilities(server: ServerDescription, client: Revision) -> Fields:
    """A server's capabilities, as they are shown to a legacy client whose tasks the bridge keeps."""
    capabilities = with_extension(server.capabilities, False)
    return (
        capabilities | {"tasks": _LEGACY_CAPABILITY}
        if runs_tasks(server) and client.experimental_tasks
        else capabilities
    )


def support_of(tool: Fields) -> str | None:
    return read(member(tool, "execution"), "taskSupport", str)


def with_support(page: Reply, changes: dict[str | None, str | None]) -> Reply:
    """A page of `tools/list`, with each `taskSupport` that is in `changes` replaced. None means absent."""
    if page.failed or (None not in changes and b"taskSupport" not in bytes(page.body.get("tools", b""))):
        return page

    def changed(tool: Fields) -> Fields:
        if (support := support_of(tool)) not in changes:
            return tool
        execution = without(member(tool, "execution"), "taskSupport")
        if changes[support]:
            execution |= fields(taskSupport=changes[support])
        return tool | fields(execution=execution) if execution else without(tool, "execution")

    tools = read(page.body, "tools", list[Fields])
    return Reply(page.body | fields(tools=list(map(changed, tools)))) if tools else page


def related(params: Fields, id: str | None) -> Fields:
    """`params` or a result, marked as belonging to the task `id`. If `id` is None, the mark is removed."""
    meta = without(member(params, "_meta"), RELATED_TASK)
    return with_meta(params, meta if id is None else meta | {RELATED_TASK: raw({"taskId": id})})
