"""A call's arguments, from the words of a command line and the tool's `inputSchema`."""

from typing import NamedTuple

from msgspec import Raw

from bridge.cli.client.shapes import Shape, shapes_of
from bridge.cli.client.values import BadValue, as_raw, nearest, typed
from bridge.core.errors import ConfigError
from bridge.protocol.raw_json import Fields, raw

_MAX_DOTS = 32


class Pair(NamedTuple):
    """One `KEY=VALUE`, whose value is text that has yet to be typed, or one `KEY:=JSON`."""

    key: str
    value: str | Raw


def parse(words: list[str]) -> list[Pair] | Raw:
    """The pairs, or else the one JSON object. It needs no server. Raises `ConfigError`."""
    try:
        "".join(words).encode()
    except UnicodeEncodeError:
        raise ConfigError("An argument is not UTF-8 text.") from None
    if not any(word.lstrip().startswith("{") for word in words):
        return list(map(_pair, words))
    if len(words) > 1:
        raise ConfigError("Give either KEY=VALUE words or one JSON object, in quotes.")
    try:
        return as_raw(words[0])
    except BadValue as why:
        raise ConfigError(f"The arguments: {why}") from None


def _pair(word: str) -> Pair:
    key, found, text = word.partition("=")
    if not (found and key.removesuffix(":")) or key.count(".") > _MAX_DOTS:
        raise ConfigError(
            f"{word[:60]!r} is not KEY=VALUE or a JSON object. A server's command goes after --."
        )
    try:
        return Pair(key[:-1], as_raw(text)) if key.endswith(":") else Pair(key, text)
    except BadValue as why:
        raise ConfigError(f"{key[:-1]}: {why}") from None


def build(pairs: list[Pair], schema: object) -> Raw:
    """The arguments as an object. Raises `ConfigError`."""
    return _object(pairs, shapes_of(schema, schema), "")


def _object(pairs: list[Pair], shapes: list[Shape], prefix: str) -> Raw:
    """The object of the first alternative that takes the pairs. Else the likeliest one's error is raised."""
    heads = {pair.key.partition(".")[0] for pair in pairs}
    objects = [shape for shape in shapes if shape.kind in ("object", None)] or shapes_of({}, None)
    errors = []
    for shape in sorted(objects, key=lambda shape: len(heads - shape.properties.keys())):
        try:
            return raw(_members(pairs, shape, prefix))
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _members(pairs: list[Pair], shape: Shape, prefix: str) -> Fields:
    grouped: dict[str, list[Pair]] = {}  # by member, each with the rest of its key
    for key, value in pairs:
        head, _, rest = key.partition(".")
        holds_object = head in shape.properties and any(s.kind == "object" for s in shape.member(head) or ())
        name, rest = (head, rest) if rest and holds_object and key not in shape.properties else (key, "")
        grouped.setdefault(name, []).append(Pair(rest, value))
    members = {name: _member(given, shape, name, prefix) for name, given in grouped.items()}
    if missing := [prefix + name for name in shape.required if name not in members]:
        text = f"The tool requires {', '.join(missing)}. To call it regardless, give the arguments as JSON."
        raise ConfigError(text)
    return members


def _member(given: list[Pair], parent: Shape, name: str, prefix: str) -> Raw:
    path, shapes = prefix + name, parent.member(name)
    if len(given) == 1 and not given[0].key and isinstance(given[0].value, Raw):
        return given[0].value
    if shapes is None:
        hint = nearest(name, parent.properties) or f" It has {', '.join(parent.properties) or 'none'}."
        raise ConfigError(f"The tool has no argument {path!r}.{hint} To send it regardless, use KEY:=JSON.")
    if all(pair.key for pair in given):
        return _object(given, shapes, f"{path}.")
    texts = [pair.value for pair in given if not pair.key and isinstance(pair.value, str)]
    if len(texts) < len(given):
        raise ConfigError(f"{path}: this is given more than once.")
    try:
        return typed(texts, shapes)
    except BadValue as why:
        raise ConfigError(f"{path}: {why}") from None
