"""What a JSON Schema allows, as far as a command line needs to know: types, choices, items and properties.

SDKs spell one thing in many ways. A `Shape` is a schema with its references followed and its unions spread
out, so that it has at most one type. Whatever is not understood here allows anything, and the server judges.
"""

import json
from collections import deque
from typing import Any

from bridge.cli.diff.schemas import mapping, resolved

_MAX_STEPS = 2000  # to spread out one schema, which may refer to itself
_MAX_CHECKS = 50_000  # to check one value
_MAX_DEPTH = 32
_SHOWN_CHOICES = 12
_KINDS = {type(None): "null", bool: "boolean", int: "integer", float: "number", str: "string"}
_KINDS |= {list: "array", dict: "object"}


class Shape:
    """One of the alternatives that a schema allows."""

    def __init__(self, schema: dict[str, Any], root: object) -> None:
        self.schema = schema
        self._root = root
        choices = [schema["const"]] if "const" in schema else schema.get("enum")
        self.choices: list[Any] | None = choices if isinstance(choices, list) else None
        self.properties = mapping(schema.get("properties"))
        self.required = [each for each in _listed(schema.get("required")) if isinstance(each, str)]
        kind = schema.get("type", "object" if self.properties else None)
        self.kind: str | None = kind if kind in _KINDS.values() else None  # None: any

    def item(self, index: int | None = None) -> "list[Shape]":
        """What an array allows at `index`, or else beyond the places that have a schema of their own."""
        items = self.schema.get("items")
        places = _listed(self.schema.get("prefixItems", items))
        return shapes_of(places[index] if index is not None and index < len(places) else items, self._root)

    def member(self, name: str) -> "list[Shape] | None":
        """What an object allows under `name`. None if that is likely to be a slip."""
        if name in self.properties:
            return shapes_of(self.properties[name], self._root)
        others = self.schema.get("additionalProperties", not self.properties)
        if "patternProperties" in self.schema or name in self.required:
            others = others or True
        return None if others is False else shapes_of(others, self._root)


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def shapes_of(schema: object, root: object) -> list[Shape]:
    """The alternatives of a schema, of which there is at least one. References are looked up in `root`."""
    found: list[Shape] = []
    waiting = deque([mapping(schema)])
    for _ in range(_MAX_STEPS):
        if not waiting:
            return found
        rest = dict(waiting.popleft())
        if isinstance(reference := rest.pop("$ref", None), str):
            waiting.appendleft(_merged(resolved(reference, root) or {}, rest))
        elif parts := _listed(rest.pop("allOf", None)):
            waiting.appendleft(_merged(mapping(parts[0]), rest | {"allOf": parts[1:]}))
        elif options := _listed(rest.pop("anyOf", None)) or _listed(rest.pop("oneOf", None)):
            waiting.extendleft(_merged(rest, mapping(each)) for each in reversed(options[:_MAX_STEPS]))
        elif kinds := _listed(rest.get("type")):
            waiting.extendleft(rest | {"type": each} for each in reversed(kinds[: len(_KINDS)]))
        else:
            found.append(Shape(rest, root))
        if len(waiting) > _MAX_STEPS:
            break
    return [Shape({}, root)]


def _merged(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Two schemas that both apply. Where they set the same keyword, the second wins."""
    both = first | second
    if "properties" in first and "properties" in second:
        both["properties"] = mapping(first["properties"]) | mapping(second["properties"])
    for key in "required", "allOf":
        if key in first and key in second:
            both[key] = (_listed(first[key]) + _listed(second[key]))[:_MAX_STEPS]
    return both


def fits(value: object, shapes: list[Shape]) -> bool:
    """Whether a value, and all within it, has a type and a choice that the shapes allow."""
    checks = 0

    def fits_any(value: object, shapes: list[Shape] | None, depth: int) -> bool:
        nonlocal checks
        if shapes is None or depth > _MAX_DEPTH or (checks := checks + len(shapes)) > _MAX_CHECKS:
            return True
        return any(fits_one(value, shape, depth + 1) for shape in shapes)

    def fits_one(value: object, shape: Shape, depth: int) -> bool:
        kind = _KINDS[type(value)]
        if shape.kind not in (None, kind) and (shape.kind, kind) != ("number", "integer"):
            return False
        if shape.choices is not None:
            return any(
                each == value and (type(each) is bool) == (kind == "boolean") for each in shape.choices
            )
        if isinstance(value, list):
            return all(fits_any(each, shape.item(index), depth) for index, each in enumerate(value))
        return all(fits_any(each, shape.member(name), depth) for name, each in mapping(value).items())

    return fits_any(value, shapes, 0)


def spelling(value: object) -> str:
    """A value as one would type it."""
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def in_words(shapes: list[Shape], depth: int = 2) -> str:
    """Such as `integer | null`, `"asc" | "desc"` or `string[]`."""
    words = []
    for shape in shapes:
        if shape.choices is not None:
            words += [json.dumps(each, ensure_ascii=False) for each in shape.choices]
        elif shape.kind == "array" and depth and len(shapes) <= _SHOWN_CHOICES:
            item = in_words(shape.item(), depth - 1)
            words.append("array" if item == "any" else f"({item})[]" if " | " in item else f"{item}[]")
        else:
            words.append(shape.kind or "any")
    words = list(dict.fromkeys(words))
    more = [f"({len(words) - _SHOWN_CHOICES} more)"] if len(words) > _SHOWN_CHOICES else []
    return " | ".join(words[:_SHOWN_CHOICES] + more)
