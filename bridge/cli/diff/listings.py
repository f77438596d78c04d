"""Compares what two servers offer: their capabilities, instructions and lists."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from bridge.cli.diff.schemas import Change, schema_changes
from bridge.protocol import tasks
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.raw_json import Fields, canonical, encode, value_of

# For each list: what its entries are called, and the field that names one.
KINDS = {
    "tools/list": ("tool", "name"),
    "prompts/list": ("prompt", "name"),
    "resources/list": ("resource", "uri"),
    "resources/templates/list": ("resource template", "uriTemplate"),
}
# The less safe value of each tool annotation, which is also its default.
_HINTS = {"readOnlyHint": False, "destructiveHint": True, "idempotentHint": False, "openWorldHint": True}
_ABOUT_WRITES = ("destructiveHint", "idempotentHint")  # which mean nothing for a read-only tool


class Offer(NamedTuple):
    """All that one server offers: its description, and the entries of each list by method."""

    description: ServerDescription
    lists: Mapping[str, list[Fields]]


class Difference(NamedTuple):
    """One change in a tool, prompt, resource or capability, and whether it breaks callers."""

    breaking: bool
    kind: str
    name: str
    text: str


def differences(old: Offer, new: Offer) -> list[Difference]:
    """Every difference between two offers, except a change of era, which the bridge hides."""
    found = list(_capabilities(old.description, new.description))
    was, now = (value_of(offer.description.extra.get("instructions")) for offer in (old, new))
    if was != now:
        found.append(Difference(False, "server", "instructions", "changed"))
    for method, (kind, key) in KINDS.items():
        before, after = (
            {str(entry.get(key)): entry for entry in value_of(encode(offer.lists[method])) or []}
            for offer in (old, new)
        )
        for name in sorted(before.keys() | after.keys()):
            if name in before and name in after:
                changes = list(_entry_changes(kind, before[name], after[name]))
            else:
                changes = [Change(True, "is gone") if name in before else Change(False, "is new")]
            found += [Difference(change.breaking, kind, name, change.text) for change in changes]
    return found


def _capabilities(old: ServerDescription, new: ServerDescription) -> Iterator[Difference]:
    def names(server: ServerDescription) -> set[str]:
        found = {"tasks"} if tasks.runs_tasks(server) else set()
        for name, value in tasks.with_extension(server.capabilities, False).items():
            parts = {
                f"{name}.{part}" for part, on in (value_of(value) or {}).items() if on not in (False, None)
            }
            found |= parts if name in ("extensions", "experimental") else {name, *parts}
        return found

    before, after = names(old), names(new)
    for name in sorted(before ^ after):
        yield Difference(name in before, "capability", name, "is gone" if name in before else "is new")


def _entry_changes(kind: str, old: dict[str, Any], new: dict[str, Any]) -> Iterator[Change]:
    for key in sorted(old.keys() | new.keys()):
        before, after = old.get(key), new.get(key)
        if key == "execution" or canonical(before) == canonical(after):
            continue
        if key == "inputSchema":
            yield from schema_changes(before, after, is_input=True)
        elif key == "outputSchema" and before and after:
            yield from schema_changes(before, after, is_input=False)
        elif key == "outputSchema":
            text = "no longer has an output schema" if before else "now has an output schema"
            yield Change(bool(before), text)
        elif key == "arguments":
            yield from schema_changes(_as_schema(before), _as_schema(after), is_input=True)
        elif key == "annotations" and kind == "tool":
            yield from _hint_changes(*(each if isinstance(each, dict) else {} for each in (before, after)))
        elif before or after:
            yield Change(key == "mimeType" and bool(before and after), f"{key} changed")


def _as_schema(arguments: object) -> dict[str, object]:
    listed = [each for each in arguments if isinstance(each, dict)] if isinstance(arguments, list) else []
    return {
        "properties": {str(each.get("name")): {"description": each.get("description")} for each in listed},
        "required": [each.get("name") for each in listed if each.get("required")],
    }


def _hint_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[Change]:
    """Compare a tool's annotations.

    Clients approve calls by them, so a tool that becomes less safe breaks what they relied on.
    """
    for hint, unsafe in _HINTS.items():
        before, after = (bool(unsafe if each.get(hint) is None else each[hint]) for each in (old, new))
        if before != after and not (hint in _ABOUT_WRITES and new.get("readOnlyHint")):
            yield Change(after == unsafe, f"{hint} is now {str(after).lower()}")
    if old.get("title") != new.get("title"):
        yield Change(False, "annotations.title changed")
