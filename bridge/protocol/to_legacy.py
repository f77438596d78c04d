"""A server's messages, as a client of an older revision must see them."""

import re

from msgspec import Raw

from bridge.protocol import jsonrpc, tasks
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.jsonrpc import Notification, Reply
from bridge.protocol.questions import SAMPLE, Question
from bridge.protocol.raw_json import (
    NULL,
    Fields,
    as_object,
    canonical,
    encode,
    fields,
    member,
    raw,
    read,
    with_meta,
    without,
)
from bridge.protocol.revisions import (
    CONTENT_SINCE,
    MODERN,
    MODERN_CODES,
    SERVER_INFO,
    SINCE_CONTENT_ARRAYS,
    SINCE_STRUCTURED_CONTENT,
    SUBSCRIPTION_ID,
)

# A reference into the schema's own document. An escaped quote cannot match, so strings are safe.
_LOCAL_REFERENCE = re.compile(rb'(?<!\\)("\$ref"\s*:\s*"#)(?="|\\?/)')
_BOOLEAN_SCHEMAS = {b"true": Raw(b"{}"), b"false": Raw(b'{"not":{}}')}


def initialize(server: ServerDescription, revision: str) -> Reply:
    capabilities, extra = server.capabilities, server.extra
    if server.revision == MODERN or server.shared:
        capabilities = tasks.legacy_capabilities(server, revision)
    if server.revision == MODERN:
        extra = _without_modern_fields(extra)
    return Reply(fields(protocolVersion=revision, capabilities=capabilities, serverInfo=server.info) | extra)


def reply(method: str, newer: Reply, server: str, client: str, wraps_output: bool = False) -> Reply:
    """A final reply from a server of revision `server`, for a client of revision `client`."""
    if server <= client:
        return newer
    if newer.failed:
        return error(method, newer) if server == MODERN else newer
    body = _without_modern_fields(newer.body) if server == MODERN else newer.body
    if method == "tools/list" and server == MODERN and (tools := read(body, "tools", list[Fields])):
        body = body | fields(tools=[_tool(tool) for tool in tools])
    elif method == "tools/call":
        body = _tool_result(body, server, client, wraps_output)
    elif method == "prompts/get":
        body = _with_messages(body, client)
    return Reply(body)


def error(method: str, modern: Reply) -> Reply:
    data = member(modern.body, "data")
    if modern.code == jsonrpc.INVALID_PARAMS and method.startswith("resources/") and "uri" in data:
        return Reply(modern.body | fields(code=jsonrpc.RESOURCE_NOT_FOUND), failed=True)
    if modern.code in MODERN_CODES:
        return Reply(modern.body | fields(code=jsonrpc.INTERNAL_ERROR), failed=True)
    return modern


def question(newer: Question, client: str) -> Question:
    return Question(SAMPLE, _with_messages(newer.params, client)) if newer.method == SAMPLE else newer


def untagged(change: Notification) -> Notification:
    meta = without(member(change.params, "_meta"), SUBSCRIPTION_ID)
    return Notification(change.method, with_meta(change.params, meta))


def _without_modern_fields(result: Fields) -> Fields:
    meta = without(member(result, "_meta"), SERVER_INFO)
    return with_meta(without(result, "resultType", "ttlMs", "cacheScope"), meta)


def wraps_output(tool: Fields) -> bool:
    """Whether a tool's output must be put in an object, the only kind that the legacy era allows."""
    declared = tool.get("outputSchema", NULL) != NULL
    return declared and read(member(tool, "outputSchema"), "type", str) != "object"


def _tool(tool: Fields) -> Fields:
    if wraps_output(tool):
        schema = member(tool, "outputSchema")
        inner = encode(without(schema, "$schema"))
        if "$id" not in schema:  # with one, its references are relative to itself wherever it stands
            inner = _LOCAL_REFERENCE.sub(rb"\1/properties/result", inner)
        wrapper = fields(type="object", properties={"result": Raw(inner)}, required=["result"])
        tool = tool | fields(outputSchema={key: schema[key] for key in schema.keys() & {"$schema"}} | wrapper)
    for key in ("inputSchema", "outputSchema"):
        # The legacy era wants an object for each property, where JSON Schema also allows a boolean.
        schema = member(tool, key)
        properties = member(schema, "properties")
        spelt_out = {name: _BOOLEAN_SCHEMAS.get(bytes(value), value) for name, value in properties.items()}
        if spelt_out != properties:
            tool = tool | {key: raw(schema | fields(properties=spelt_out))}
    return tool


def _tool_result(result: Fields, server: str, client: str, wraps_output: bool) -> Fields:
    structured = result.get("structuredContent")
    if server != MODERN:
        structured = None if structured == NULL else structured
    elif structured is not None and (wraps_output or bytes(memoryview(structured)[:1]) != b"{"):
        result = result | fields(structuredContent={"result": structured})
    if client >= SINCE_STRUCTURED_CONTENT or (blocks := read(result, "content", list[Raw])) is None:
        return result
    blocks = [_block(block, client) for block in blocks]
    if structured is not None:
        # Such a client ignores `structuredContent`, and a server need not repeat it as text.
        texts = (read(as_object(block) or {}, "text", str) or "" for block in blocks)
        if canonical(structured) not in (canonical(Raw(text)) for text in texts if text):
            blocks.append(_as_text(structured))
    return result | fields(content=blocks)


def _with_messages(holder: Fields, client: str) -> Fields:
    if client >= SINCE_CONTENT_ARRAYS or (messages := read(holder, "messages", list[Fields])) is None:
        return holder
    return holder | fields(
        messages=[
            message | {"content": _block(block, client)}
            for message in messages
            for block in read(message, "content", list[Raw]) or [message.get("content", NULL)]
        ]
    )


def _block(block: Raw, client: str) -> Raw:
    kind = read(as_object(block) or {}, "type", str) or ""
    return _as_text(block) if client < CONTENT_SINCE.get(kind, "") else block


def _as_text(value: Raw) -> Raw:
    return raw({"type": "text", "text": bytes(value).decode()})
