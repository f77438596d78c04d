"""The explicit-handle pattern of SEP-2567, added to a server's tools from outside."""

from typing import NamedTuple

from bridge.protocol.raw_json import Fields, fields, member, raw, read


class Names(NamedTuple):
    """The names of the two tools that handles add, and of the argument that they add to every other tool."""

    open: str
    close: str
    argument: str


def clash(tool: Fields, names: Names) -> str | None:
    """Which of `names` a server's tool also uses: "open", "close", "argument" or None."""
    name = read(tool, "name", str)
    if name in (names.open, names.close):
        return "open" if name == names.open else "close"
    return "argument" if names.argument in member(member(tool, "inputSchema"), "properties") else None


def _argument(names: Names) -> Fields:
    text = f"The handle that {names.open} returned, exactly as given."
    return {names.argument: raw({"type": "string", "description": text})}


def with_handle(tool: Fields, names: Names) -> Fields:
    """A server's tool, with the handle added as a required argument."""
    schema = member(tool, "inputSchema")
    properties = _argument(names) | member(schema, "properties")
    required = [names.argument, *(read(schema, "required", list[str]) or [])]
    return tool | fields(
        inputSchema=fields(type="object") | schema | fields(properties=properties, required=required)
    )


def own_tools(names: Names, idle_timeout: float) -> list[Fields]:
    """The two tools that open and close a handle."""
    holding = {"type": "object", "properties": _argument(names), "required": [names.argument]}
    idle = f"{idle_timeout / 60:.0f} minutes" if idle_timeout >= 120 else f"{idle_timeout:g} seconds"
    opening = (
        f"Start a private session on this server, and return its handle. Call this first: every other tool "
        f"here needs the handle as its `{names.argument}` argument. Calls with the same handle share state, "
        f"so keep using one handle for a whole job, and open another only for work that must be kept apart. "
        f"A session ends after {idle} without a call. Call {names.close} when you are done."
    )
    closing = (
        f"End a session that {names.open} started, and discard its state. Call this when the job is done, "
        f"since only a few sessions can be open at once. The handle stops working."
    )
    return [
        fields(
            name=names.open,
            description=opening,
            inputSchema={"type": "object", "properties": {}},
            outputSchema=holding,
            annotations={"destructiveHint": False, "openWorldHint": False},
        ),
        fields(
            name=names.close, description=closing, inputSchema=holding, annotations={"openWorldHint": False}
        ),
    ]
