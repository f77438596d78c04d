"""JSON objects, decoded one level deep.

A decoded value takes up to 100 bytes, where its JSON may take two. So a function here that would build more
than `MOST_VALUES` stops early and raises `TooManyValues`. What stays undecoded is never counted.
"""

import itertools
import re
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from bridge.protocol.replies import INTERNAL_ERROR, ProtocolError

Fields = dict[str, Raw]
T = TypeVar("T")

NULL = Raw(b"null")
UNREADABLE = (msgspec.DecodeError, RecursionError)

MOST_VALUES = 100_000
SHORT = 2 * MOST_VALUES  # bytes of JSON that cannot hold more values than that
PIECE = 2**16  # bytes of a long text that are worked on at a time
_MEMBERS_AN_ENTRY = 5  # on average, in a list of objects that has `MOST_VALUES` entries

_ALL_BUT_MARKS = bytes(set(range(256)) - set(b'",[{'))
_first_mark = re.compile(rb"[ \t\r\n]*(.?)").match

_decode_fields = msgspec.json.Decoder(Fields).decode
_decode_any = msgspec.json.Decoder(float_hook=float).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
encode = msgspec.json.Encoder().encode


class TooManyValues(ProtocolError):
    """A part of a message that the bridge must read is too large to decode."""

    def __init__(self, may_have_run: bool = True) -> None:
        text = f"A part of a message that the bridge must read has over {MOST_VALUES:,} values."
        outcome = "unknown" if may_have_run else "not_run"
        super().__init__(INTERNAL_ERROR, text, {"reason": "too_large", "outcome": outcome})


def opens_with(value: Raw | bytes | None, marks: bytes) -> bool:
    """Whether JSON begins with one of `marks`, such as `{` for an object."""
    found = _first_mark(value or b"")
    return found is not None and found[1] != b"" and found[1] in marks


def has_many_values(value: Raw | bytes, most: int = MOST_VALUES) -> bool:
    """Whether JSON has over `most` commas and opening brackets outside its strings. It decodes nothing."""
    if len(value) <= most:
        return False
    view, count, in_string, escape = memoryview(value), 0, 0, b""
    for start in range(0, len(view), PIECE):
        piece = escape + view[start : start + PIECE]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if piece.endswith(b"\\") else b""
        parts = piece.translate(None, _ALL_BUT_MARKS).split(b'"')  # by turns outside a string and inside
        count += sum(map(len, parts[in_string::2]))
        in_string = (in_string + len(parts) - 1) % 2
        if count > most:
            return True
    return False


def _counter(most: int) -> Callable[[object, object], object]:
    """A decoding hook that changes nothing, and raises once it has been called more than `most` times."""
    calls = itertools.count(1)

    def count(_: object, value: object) -> object:
        if next(calls) > most:
            raise TooManyValues
        return value

    return count


def _decode_counting_keys(value: Raw | bytes, kind: object, most: int) -> Any:
    """Decode as `kind`, whose keys are `Hashable`: msgspec calls the hook for a type that it lacks."""
    return msgspec.json.decode(value, type=kind, dec_hook=_counter(most))


def _members(value: Raw | bytes) -> Fields:
    if len(value) <= SHORT:
        return _decode_fields(value)
    members: Fields = _decode_counting_keys(value, dict[Hashable, Raw], MOST_VALUES)
    return members


def check_entries(array: Raw | bytes, most: int = MOST_VALUES) -> None:
    """Raise if an array has over `most` values, unless its own entries are at most that many objects."""
    if not has_many_values(array, most):
        return
    count = _counter(most)

    class Entry(Struct, gc=False):
        def __post_init__(self) -> None:
            count(None, None)

    try:
        msgspec.json.decode(array, type=list[Entry])
    except msgspec.ValidationError:
        raise TooManyValues from None


def _read_long(value: Raw, kind: object) -> Any:
    if kind in (list[Raw], list[Fields]) and opens_with(value, b"["):
        check_entries(value)
        if kind == list[Fields]:
            return _decode_counting_keys(value, list[dict[Hashable, Raw]], _MEMBERS_AN_ENTRY * MOST_VALUES)
    elif kind not in (str, int, float, bool, list[Raw], list[Fields]) and has_many_values(value):
        raise TooManyValues
    return msgspec.json.decode(value, type=kind)


def raw(value: object) -> Raw:
    return Raw(encode(value))


def fields(**values: object) -> Fields:
    return {key: raw(value) for key, value in values.items()}


def as_object(value: Raw | bytes | None) -> Fields | None:
    """The members of `value`, or None if it is not an object."""
    if value is None:
        return None
    try:
        return _members(value)
    except UNREADABLE:
        return None


def members_of(value: Raw) -> Fields:
    """The members of `value`, or none if it is not an object. Raises if it is nested too deeply to read."""
    return _members(value) if value and memoryview(value)[0] in b"{" else {}


def member(parent: Fields, key: str) -> Fields:
    """The object at `key`; empty if there is none."""
    return as_object(parent.get(key)) or {}


def pick(value: Raw | bytes | None, key: str) -> Raw | None:
    """One member of an object, however many it has."""
    try:
        return (as_object(value) or {}).get(key)
    except TooManyValues as refusal:
        try:
            one = msgspec.defstruct("One", [("value", Raw, None)], rename={"value": key})
        except ValueError:  # msgspec takes no name that needs an escape
            raise refusal from None
    try:
        return msgspec.structs.astuple(msgspec.json.decode(value or b"", type=one))[0] or None
    except UNREADABLE:
        return None


def read(parent: Fields, key: str, kind: type[T]) -> T | None:
    """The value at `key`, or None if it is missing or of another kind."""
    if (value := parent.get(key)) is None:
        return None
    try:
        return msgspec.json.decode(value, type=kind) if len(value) <= SHORT else _read_long(value, kind)
    except UNREADABLE:
        return None


def value_of(value: Raw | bytes | None) -> Any:
    """A whole value as Python objects, for inspection only: numbers may lose digits.

    This has no limit. It is for a value that is known to be small, and for commands other than `serve`.
    """
    try:
        return None if value is None else _decode_any(value)
    except UNREADABLE:
        return None


def scalar_of(value: Raw | None) -> str | float | None:
    """A string, number or boolean, or None for any other value."""
    return None if opens_with(value, b"[{") else value_of(value)


def size_of(parent: Fields) -> int:
    return sum(map(len, parent.values()))


def without(parent: Fields, *keys: str) -> Fields:
    kept = parent.copy()
    for key in keys:
        kept.pop(key, None)
    return kept


def with_meta(parent: Fields, meta: Fields) -> Fields:
    """`parent` with `meta` as its whole `_meta`, which is left out when empty."""
    return parent | {"_meta": raw(meta)} if meta else without(parent, "_meta")


def canonical(value: object) -> bytes:
    """The same bytes for the same JSON, whatever its spacing, escapes and key order.

    In JSON of very many values, whatever is undecoded keeps its escapes and key order.
    """
    text = encode(value)
    if not has_many_values(text):
        return exactly_canonical(text)
    del text
    return compact(value)


def exactly_canonical(text: bytes) -> bytes:
    """The canonical form of any JSON, at the cost of decoding all of it."""
    try:
        return _encode_sorted(_decode_any(text))
    except UNREADABLE:
        return text


def compact(value: object) -> bytes:
    """JSON without spacing, and with the keys of each `dict` in order. It decodes nothing."""
    text = _encode_sorted(value)
    try:
        return msgspec.json.format(text, indent=-1)
    except UNREADABLE:
        return text
