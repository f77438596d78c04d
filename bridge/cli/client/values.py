"""From the text that a person typed to the JSON that a schema wants. Numbers keep their digits."""

import difflib
import re
from collections.abc import Iterable
from contextlib import suppress

import msgspec
from msgspec import Raw

from bridge.cli.client.shapes import Shape, fits, in_words
from bridge.protocol.raw_json import NULL, UNREADABLE, compact, raw, value_of

# A number as people write it, such as 08, +5 or .5, none of which is JSON.
_LOOSE_NUMBER = re.compile(r"(?:\+|(-))?(?=\.?\d)0*(\d*)(\.\d+)?", re.ASCII)
_QUOTED = 60  # characters of a value, in an error


class BadValue(Exception):
    """What was typed cannot be sent. The message says what is wanted."""


def as_raw(text: str) -> Raw:
    """JSON on one line, and otherwise as it was written. Raises `BadValue`."""
    try:
        return Raw(compact(msgspec.json.decode(text, type=Raw)))
    except UNREADABLE as cause:
        raise BadValue(f"{cause}.") from None


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest of the known words, or nothing."""
    by_case = {each.casefold(): each for each in known}
    found = difflib.get_close_matches(word.casefold(), by_case, 1)
    return f" The nearest is {by_case[found[0]]}." if found else ""


def typed(texts: list[str], shapes: list[Shape]) -> Raw:
    """The value for a key that was given once or, for an array, several times. Raises `BadValue`."""
    if len(texts) == 1 and (value := _single(texts[0], shapes)) is not None:
        return value
    arrays = [shape for shape in shapes if shape.kind == "array" or (len(texts) > 1 and _is_any(shape))]
    # A lone `[a,b]` is a slip in writing the whole array, and not its only item.
    is_bracketed = len(texts) == 1 and texts[0].startswith("[") and texts[0].endswith("]")
    wrong = texts[0]
    for shape in arrays:
        items = [_single(text, shape.item(index)) for index, text in enumerate(texts)]
        if missing := [text for text, item in zip(texts, items, strict=True) if item is None]:
            wrong = missing[0]
        elif not (is_bracketed and isinstance(value_of(items[0]), str)):
            return raw(items)
    if len(texts) > 1 and not arrays:
        raise BadValue(f"this is given {len(texts)} times, and takes one {in_words(shapes)}.")
    hint = " Give the key once for each item, or one JSON array." if arrays else ""
    if any(shape.kind == "object" for shape in shapes):
        hint = " Write it as JSON, with the types that `mcp-bridge tools` shows."
    raise BadValue(f"expected {in_words(shapes)}, but got {wrong[:_QUOTED]!r}.{hint}")


def _is_any(shape: Shape) -> bool:
    return shape.kind is None and shape.choices is None


def _single(text: str, shapes: list[Shape]) -> Raw | None:
    """One text as one value. It is a string unless the schema names another type that it can be."""
    if fits(text, [shape for shape in shapes if shape.choices is not None]):
        return raw(text)
    named = [shape for shape in shapes if not _is_any(shape)]
    if (value := _other_than_string(text, named)) is not None:
        return value
    if fits(text, shapes):
        return raw(text)
    if number := _LOOSE_NUMBER.fullmatch(text):
        return _other_than_string(f"{number[1] or ''}{number[2] or 0}{number[3] or ''}", named)
    return _other_than_string(text.lower(), named) if text.lower() in ("true", "false") else None


def _other_than_string(text: str, shapes: list[Shape]) -> Raw | None:
    with suppress(BadValue):
        value = value_of(written := as_raw(text))
        is_readable = value is not None or written == NULL
        if is_readable and not isinstance(value, str) and fits(value, shapes):
            return written
    return None
