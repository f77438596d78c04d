"""A legacy server's replies, as a modern client must see them."""

from collections.abc import Collection

from msgspec import Raw

from bridge.protocol import jsonrpc, strictness, tasks
from bridge.protocol.capabilities import ServerDescription, capabilities_for
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import NULL, Fields, as_object, fields, member, raw, read, without
from bridge.protocol.revisions import (
    LISTS,
    MODERN,
    MODERN_CODES,
    RELATED_TASK,
    REQUIRED_ARRAY,
    SERVER_INFO,
    Revision,
)
from bridge.protocol.to_legacy import with_known_content

_COMPLETE = Raw(b'"complete"')
# The fields of a legacy result that may be absent, but not null.
_OPTIONAL = ("nextCursor", "isError", "description", "structuredContent")


def reply(
    method: str, params: Fields, legacy: Reply, server: ServerDescription, client: Revision, list_ttl: float
) -> Reply:
    """Translate a completed call's reply for a modern client.

    A modern server's reply is changed only if its revision is newer than the client's, or if a tool's
    `inputSchema` has no type.
    """
    if method == "tools/list" and not legacy.failed:
        legacy = Reply(strictness.with_typed_inputs(legacy.body))
    if server.era == "modern" and (legacy.failed or "resultType" in legacy.body):
        as_it_is = legacy.failed or server.revision <= client
        return legacy if as_it_is else Reply(with_known_content(method, legacy.body, client))
    if legacy.failed:
        return _error(params, legacy)
    if method == "tools/list":  # in the modern era the server alone decides on a task
        legacy = tasks.with_support(legacy, dict.fromkeys(["required", "optional", "forbidden"]))
    body = {key: value for key, value in legacy.body.items() if key not in _OPTIONAL or value != NULL}
    if method in client.requests:
        body = strictness.without_nulls(body)
    if (array := REQUIRED_ARRAY.get(method)) and body.get(array, NULL) == NULL:
        body[array] = Raw(b"[]")
    if method in LISTS or method == "server/discover":
        body |= fields(ttlMs=round(list_ttl * 1000), cacheScope="private")
    elif method == "resources/read":
        body |= fields(ttlMs=0, cacheScope="private")
    body["resultType"] = _COMPLETE
    body["_meta"] = raw(without(member(body, "_meta"), RELATED_TASK) | {SERVER_INFO: server.info})
    return Reply(body)


def with_server_info(own: Reply, info: Raw | None) -> Reply:
    """A result that the bridge made, naming its server as every result should (basic/index, `_meta`)."""
    if own.failed or info is None:
        return own
    return Reply(own.body | fields(_meta={SERVER_INFO: info} | member(own.body, "_meta")))


def discover(server: ServerDescription, client: Revision) -> Reply:
    capabilities = server.capabilities
    if server.era == "legacy":
        capabilities = tasks.with_extension(capabilities, tasks.runs_tasks(server))
    body = server.extra | fields(supportedVersions=list(MODERN), capabilities=capabilities)
    body["_meta"] = raw(member(body, "_meta") | {SERVER_INFO: server.info})
    return reply("server/discover", {}, Reply(body), server, client, server.list_ttl)


def _error(params: Fields, legacy: Reply) -> Reply:
    if legacy.code == jsonrpc.RESOURCE_NOT_FOUND:
        body = legacy.body | fields(code=jsonrpc.INVALID_PARAMS)
        if read(params, "uri", str) is not None:
            data = as_object(body.get("data"))
            if data is None:
                data = {"detail": body["data"]} if body.get("data", NULL) != NULL else {}
            body["data"] = raw({"uri": params["uri"]} | data)
        return Reply(body, failed=True)
    if legacy.code in MODERN_CODES:
        # These codes have fixed meanings in the modern era, and some tell a client to send the call again.
        message = read(legacy.body, "message", str) or ""
        return jsonrpc.error(jsonrpc.INTERNAL_ERROR, message, {"original": legacy.body})
    return legacy


def is_failure(reply: Reply) -> bool:
    """Whether a reply is an error, or a tool's result that is marked as one."""
    return reply.failed or read(reply.body, "isError", bool) is True


def missing_capability(abilities: Collection[str], original: Reply | None = None) -> jsonrpc.ProtocolError:
    data: dict[str, object] = {"requiredCapabilities": capabilities_for(abilities)}
    if original is not None:
        data["original"] = original.body
    names = ", ".join(sorted(abilities))
    message = f"The server needs a capability that the client did not declare: {names}."
    return jsonrpc.ProtocolError(jsonrpc.MISSING_CAPABILITY, message, data)
