"""How one JSON Schema differs from another, and whether that breaks those who rely on the old one.

An input schema breaks its callers by accepting less, and an output schema by promising less. A change that
cannot be judged counts as breaking.
"""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from bridge.protocol.raw_json import canonical, value_of

_ANNOTATIONS = ("description", "default", "examples", "deprecated", "x-mcp-header")
_IGNORED = ("title", "$schema", "$id", "$comment", "$defs", "definitions")
_FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_STRUCTURE = ("type", "enum", "properties", "required", "items", "additionalProperties")
_ANY_TYPE = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_REFERENCE = re.compile(rb'[{,]"\$ref":("#(?:[^"\\]|\\.)*")')
# Keywords with values that constrain nothing, which some SDKs write and others leave out.
_NEEDLESS = {"minimum": -(2**53) + 1, "maximum": 2**53 - 1, "propertyNames": {"type": "string"}}
_MAX_STEPS = 20_000
_MAX_DEPTH = 64


class Change(NamedTuple):
    """One change in a schema, in words, and whether it breaks callers."""

    breaking: bool
    text: str


def schema_changes(old: object, new: object, is_input: bool) -> list[Change]:
    return list(_Walk(old, new, is_input).compare(old, new, ()))


def _shown(value: object) -> str:
    return canonical(value).decode()[:60]


class _Walk:
    """Walks two schemas side by side, within bounds on steps and depth, and yields their changes."""

    def __init__(self, old: object, new: object, is_input: bool) -> None:
        self._roots = old, new
        self._is_input = is_input
        self._visiting: set[tuple[int, int]] = set()
        self._steps = 0

    def _change(self, path: tuple[str, ...], text: str, breaking: bool) -> Change:
        which = "input" if self._is_input else "output"
        place = f"{which} {dotted}" if (dotted := ".".join(path)) else which
        return Change(breaking, f"{place}: {text}")

    def _resized(self, path: tuple[str, ...], text: str, narrower: bool) -> Change:
        """A change to what a schema allows. Narrowing breaks an input, and widening an output."""
        return self._change(path, text, narrower == self._is_input)

    def compare(self, old: object, new: object, path: tuple[str, ...]) -> Iterator[Change]:
        if (pair := (id(old), id(new))) in self._visiting:
            return  # a recursive schema
        self._steps += 1
        if self._steps > _MAX_STEPS or len(path) > _MAX_DEPTH:
            if canonical(self._roots[0]) != canonical(self._roots[1]) and self._steps <= _MAX_STEPS + 1:
                yield self._change((), "is too intricate to compare", True)
            return
        self._visiting.add(pair)
        before, after = _normal(old, self._roots[0]), _normal(new, self._roots[1])
        yield from self._values(before, after, path)
        yield from self._members(before, after, path)
        for key in sorted((before.keys() | after.keys()) - {*_STRUCTURE, *_IGNORED}):
            yield from self._keyword(key, before.get(key), after.get(key), path)
        self._visiting.remove(pair)

    def _values(self, old: dict[str, Any], new: dict[str, Any], path: tuple[str, ...]) -> Iterator[Change]:
        before, after = _types(old), _types(new)
        if before != after:
            text = f"type was {_named(before)}, and is {_named(after)}"
            yield self._change(path, text, bool(before - after if self._is_input else after - before))
        choices = [
            {canonical(each): _shown(each) for each in schema["enum"]}
            if isinstance(schema.get("enum"), list)
            else None
            for schema in (old, new)
        ]
        match choices:
            case [None, dict()] | [dict(), None]:
                text = "is now an enum" if choices[1] else "is no longer an enum"
                yield self._resized(path, text, bool(choices[1]))
            case [dict(was), dict(now)]:
                for ours, theirs, verb in (was, now, "no longer"), (now, was, "now also"):
                    if only := [text for value, text in ours.items() if value not in theirs]:
                        yield self._resized(path, f"{verb} allows {', '.join(only)}", ours is was)

    def _members(self, old: dict[str, Any], new: dict[str, Any], path: tuple[str, ...]) -> Iterator[Change]:
        before, after = (mapping(schema.get("properties")) for schema in (old, new))
        needed, needs = (
            set(map(str, schema["required"])) if isinstance(schema.get("required"), list) else set()
            for schema in (old, new)
        )
        for name in dict.fromkeys([*before, *after, *sorted(needed | needs)]):
            at = (*path, name)
            if name in before and name not in after:
                yield self._change(at, "is gone", True)
            elif name in after and name not in before:
                text = "is new, and required" if name in needs else "is new"
                yield self._change(at, text, self._is_input and name in needs - needed)
            else:
                if (name in needed) != (name in needs):
                    text = "is now required" if name in needs else "is now optional"
                    yield self._resized(at, text, name in needs)
                yield from self.compare(before.get(name, True), after.get(name, True), at)
        for key, step in ("items", "[]"), ("additionalProperties", "*"):
            was, now = old.get(key, True), new.get(key, True)
            if (was is False) != (now is False):
                what = "other properties" if step == "*" else "items"
                # More properties than were promised harm no reader.
                text = f"{'no longer' if now is False else 'now'} allows {what}"
                yield self._change(path, text, self._is_input and now is False)
            elif isinstance(was, list) or isinstance(now, list):
                yield from self._keyword(key, was, now, path)
            elif isinstance(was, dict) or isinstance(now, dict):
                yield from self.compare(was, now, (*path, step))

    def _keyword(self, key: str, old: Any, new: Any, path: tuple[str, ...]) -> Iterator[Change]:
        if (
            key in ("anyOf", "oneOf", "allOf")
            and isinstance(old, list)
            and isinstance(new, list)
            and len(old) == len(new)
        ):
            if sorted(map(canonical, old)) == sorted(map(canonical, new)):
                old, new = sorted(old, key=canonical), sorted(new, key=canonical)
            for number, pair in enumerate(zip(old, new, strict=True)):
                yield from self.compare(*pair, (*path, f"{key}[{number}]"))
        elif canonical(old) == canonical(new) or (isinstance(old, int | float) and old == new):
            references = [] if key in _ANNOTATIONS or key.startswith("x-") else _references(old)
            targets = ([resolved(reference, root) for root in self._roots] for reference in references)
            if any(list(self.compare(was, now, (*path, key))) for was, now in targets):
                yield self._change(path, f"{key} refers to a schema that changed", True)
        elif key == "default" and self._is_input and old is not None and new is not None:
            yield self._change(path, f"default was {_shown(old)}, and is {_shown(new)}", True)
        elif key in _ANNOTATIONS or key.startswith("x-"):
            yield self._change(path, f"{key} changed", False)
        elif old is None or new is None:
            text = f"{key} {_shown(new)} is new" if old is None else f"{key} is gone"
            yield self._resized(path, text, old is None)
        elif key in _FLOORS + _CEILINGS and isinstance(old, int | float) and isinstance(new, int | float):
            yield self._resized(path, f"{key} was {old}, and is {new}", (new > old) == (key in _FLOORS))
        else:
            yield self._change(path, f"{key} was {_shown(old)}, and is {_shown(new)}", True)


def _references(value: object) -> list[str]:
    return [value_of(found) for found in _REFERENCE.findall(canonical(value))]


def mapping(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _types(schema: dict[str, Any]) -> frozenset[str]:
    declared = schema.get("type", list(_ANY_TYPE))
    types = frozenset(map(str, declared if isinstance(declared, list) else [declared]))
    return types | {"integer"} if "number" in types else types


def _named(types: frozenset[str]) -> str:
    if types == _ANY_TYPE:
        return "any"
    return " or ".join(sorted(types - {"integer"} if "number" in types else types)) or "none"


def _normal(schema: object, root: object) -> dict[str, Any]:
    """A schema without the differences of spelling that SDKs have: references, `const` and unions."""
    normal, nullable = {"type": []} if schema is False else dict(mapping(schema)), False
    for _ in range(_MAX_DEPTH):
        options = normal.get("anyOf")
        if (
            isinstance(reference := normal.get("$ref"), str)
            and (target := resolved(reference, root)) is not None
        ):
            normal = target | {key: value for key, value in normal.items() if key != "$ref"}
        elif (
            "type" not in normal
            and isinstance(options, list)
            and all(list(mapping(each)) == ["type"] for each in options)
        ):
            normal["type"] = [kind for each in normal.pop("anyOf") for kind in _types(each)]
        elif isinstance(options, list) and len(options) == 2 and {"type": "null"} in options:
            other = options[1 - options.index({"type": "null"})]
            normal, nullable = mapping(other) | {k: v for k, v in normal.items() if k != "anyOf"}, True
        else:
            break
    if "const" in normal:
        normal["enum"] = [normal.pop("const")]
    if nullable:
        normal["type"] = [*_types(normal), "null"]
    return {key: value for key, value in normal.items() if key not in _NEEDLESS or value != _NEEDLESS[key]}


def resolved(reference: str, root: object) -> dict[str, Any] | None:
    """The schema that a `$ref` names, if it is within `root`."""
    if reference != "#" and not reference.startswith("#/"):
        return None
    for step in reference.split("/")[1:]:
        root = mapping(root).get(step.replace("~1", "/").replace("~0", "~"))
    return root if isinstance(root, dict) else None
