"""JSON as the model's peers read and write it, with every digit of a number kept."""

from decimal import Decimal

import msgspec

encode = msgspec.json.Encoder(decimal_format="number").encode
decode = msgspec.json.Decoder(float_hook=Decimal).decode


def unknown_fields(mark):
    """Members that no revision defines, which must arrive as they were sent."""
    return {
        "x-future": {"mark": mark, "nothing": None, "exact": Decimal("0.12345678901234567890123456789")},
        "_meta": {"example.com/mark": mark},
    }


def is_intact(received, sent):
    """Whether all that was sent arrived. The bridge may add members, to `_meta` as well."""
    return all(
        value.items() <= received.get(key, {}).items() if key == "_meta" else received.get(key) == value
        for key, value in sent.items()
    )
