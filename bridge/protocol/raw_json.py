"""JSON objects, decoded one level deep."""

from typing import Any, TypeVar

import msgspec
from msgspec import Raw

Fields = dict[str, Raw]
T = TypeVar("T")

NULL = Raw(b"null")
UNREADABLE = (msgspec.DecodeError, RecursionError)

_decode_fields = msgspec.json.Decoder(Fields).decode
_decode_any = msgspec.json.Decoder(float_hook=float).decode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
encode = msgspec.json.Encoder().encode


def raw(value: object) -> Raw:
    return Raw(encode(value))


def fields(**values: object) -> Fields:
    return {key: raw(value) for key, value in values.items()}


def as_object(value: Raw | bytes | None) -> Fields | None:
    """The members of `value`, or None if it is not an object."""
    if value is None:
        return None
    try:
        return _decode_fields(value)
    except UNREADABLE:
        return None


def members_of(value: Raw) -> Fields:
    """The members of `value`, or none if it is not an object. Raises if it is nested too deeply to read."""
    return _decode_fields(value) if value and memoryview(value)[0] in b"{" else {}


def member(parent: Fields, key: str) -> Fields:
    """The object at `key`; empty if there is none."""
    return as_object(parent.get(key)) or {}


def read(parent: Fields, key: str, kind: type[T]) -> T | None:
    """The value at `key`, or None if it is missing or of another kind."""
    if key not in parent:
        return None
    try:
        return msgspec.json.decode(parent[key], type=kind)
    except UNREADABLE:
        return None


def value_of(value: Raw | bytes | None) -> Any:
    """A whole value as Python objects, for inspection only: numbers may lose digits."""
    try:
        return None if value is None else _decode_any(value)
    except UNREADABLE:
        return None


def size_of(parent: Fields) -> int:
    return sum(map(len, parent.values()))


def without(parent: Fields, *keys: str) -> Fields:
    return {key: value for key, value in parent.items() if key not in keys}


def with_meta(parent: Fields, meta: Fields) -> Fields:
    """`parent` with `meta` as its whole `_meta`, which is left out when empty."""
    return parent | {"_meta": raw(meta)} if meta else without(parent, "_meta")


def canonical(value: object) -> bytes:
    """The same bytes for the same JSON, whatever its spacing, escapes and key order."""
    text = encode(value)
    try:
        return _encode_sorted(_decode_any(text))
    except UNREADABLE:
        return text
