"""Results that lenient clients take and strict ones refuse whole: how to find them, and how to mend them.

The Python SDK 1.x takes any object for a schema, and null for an optional field. The TypeScript SDK takes
neither, and one such tool costs it the whole list. Only what has one clear meaning is mended.
"""

import re
from contextlib import suppress
from typing import Literal

import msgspec
from msgspec import UNSET, Raw, Struct, UnsetType

from bridge.protocol.raw_json import (
    MOST_VALUES,
    NULL,
    UNREADABLE,
    Fields,
    TooManyValues,
    as_object,
    encode,
    fields,
    has_many_values,
    member,
    raw,
    read,
)
from bridge.protocol.revisions import Era

# The protocol's fields that hold its own objects. All others, such as schemas, hold the server's data.
_CONTAINERS = frozenset(
    {
        *("tools", "prompts", "resources", "resourceTemplates", "arguments", "icons", "annotations"),
        *("content", "contents", "messages", "resource", "completion"),
    }
)
# The fields of those objects that may be absent, but not null.
_OPTIONAL = frozenset(
    {
        *("_meta", "title", "description", "annotations", "icons", "mimeType", "size", "sizes", "theme"),
        *("outputSchema", "execution", "arguments", "required", "text", "blob", "total", "hasMore"),
        *("audience", "priority", "lastModified"),
        *("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"),
    }
)
_DEPTH = 3  # of the deepest of them: a prompt's message, its content, and that content's resource
_MOST_MENDED = 5 * MOST_VALUES  # values at any depth, which is enough for 10,000 tools

# An escaped quote cannot match, so a large text that holds JSON is not taken apart for nothing.
_has_null_member = re.compile(rb'"(?<!\\")\s*:\s*null').search


def without_nulls(result: Fields) -> Fields:
    """A result without the optional fields that are null in its tools, content and the like.

    One with too many values to take apart is left as it is, which a lenient client still takes.
    """
    containers = [result[key] for key in result.keys() & _CONTAINERS]
    if not any(map(_has_null_member, containers)):
        return result
    if any(has_many_values(each, _MOST_MENDED) for each in containers):
        return result
    with suppress(TooManyValues):
        return _without_nulls(result, _DEPTH)
    return result


def _without_nulls(holder: Fields, depth: int) -> Fields:
    def mended(value: Raw) -> Raw:
        if not _has_null_member(value) or (members := as_object(value)) is None:
            return value
        kept = {key: each for key, each in members.items() if key not in _OPTIONAL or each != NULL}
        return raw(_without_nulls(kept, depth - 1))

    changes: Fields = {}
    for key in holder.keys() & _CONTAINERS if depth else ():
        if _has_null_member(holder[key]):
            items = read(holder, key, list[Raw])
            changes[key] = mended(holder[key]) if items is None else raw(list(map(mended, items)))
    return holder | changes


class _ObjectSchema(Struct):
    type: Literal["object"]


class _TypedTool(Struct, rename="camel"):
    input_schema: _ObjectSchema


_OBJECT = raw("object")
_decode_typed_tool = msgspec.json.Decoder(_TypedTool).decode


def _is_typed(tool: Raw) -> bool:
    try:
        _decode_typed_tool(tool)
    except UNREADABLE:
        return False
    return True


def with_typed_inputs(page: Fields) -> Fields:
    """A page of `tools/list` in which each `inputSchema` that allows an object has `"type": "object"`.

    Arguments are always an object, so this changes nothing of what a tool accepts.
    """
    with suppress(TooManyValues):  # as for nulls
        return _with_typed_inputs(page)
    return page


def _with_typed_inputs(page: Fields) -> Fields:
    if not (entries := read(page, "tools", list[Raw])) or all(map(_is_typed, entries)):
        return page
    if not (tools := read(page, "tools", list[Fields])):
        return page
    for tool in tools:
        schema = member(tool, "inputSchema")
        if schema.get("type", NULL) == NULL or _OBJECT in (read(schema, "type", list[Raw]) or ()):
            tool["inputSchema"] = raw(schema | fields(type="object"))
    return page | fields(tools=tools)


# What each era's schema demands of a tool.


class _Hints(Struct, rename="camel"):
    title: str = ""
    read_only_hint: bool = False
    destructive_hint: bool = False
    idempotent_hint: bool = False
    open_world_hint: bool = False


class _Icon(Struct, rename="camel"):
    src: str
    mime_type: str = ""
    sizes: list[str] = []
    theme: Literal["light", "dark"] = "light"


class _Execution(Struct, rename="camel"):
    task_support: Literal["required", "optional", "forbidden"] = "forbidden"


class _LegacySchema(_ObjectSchema):
    properties: dict[str, Fields] = {}
    required: list[str] = []


class _Tool(Struct, rename="camel", kw_only=True):
    name: str
    title: str = ""
    description: str = ""
    annotations: _Hints | UnsetType = UNSET
    icons: list[_Icon] = []
    meta: Fields = msgspec.field(default={}, name="_meta")


class _LegacyTool(_Tool, kw_only=True):
    input_schema: _LegacySchema
    output_schema: _LegacySchema | UnsetType = UNSET
    execution: _Execution | UnsetType = UNSET


class _ModernTool(_Tool, kw_only=True):
    input_schema: _ObjectSchema
    output_schema: Fields = {}


def tool_faults(tools: list[Fields], era: Era) -> dict[str, str]:
    """The tools for which a strict client would refuse the whole list, by name, each with its first fault.

    `tools` are as a server of `era` listed them. A tool with no name is given by its position, such as "#3".
    """
    faults = {}
    for position, tool in enumerate(tools, 1):
        try:
            msgspec.json.decode(encode(tool), type=_ModernTool if era == "modern" else _LegacyTool)
        except UNREADABLE as cause:
            faults[read(tool, "name", str) or f"#{position}"] = str(cause).replace("`$.", "`")[:200]
    return faults
