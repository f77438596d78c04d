"""Long JSON is counted, mended and digested in pieces. Here the pieces are tiny."""

import hashlib
import json
from contextlib import contextmanager
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec import Raw

from bridge.protocol import jsonrpc, raw_json, to_legacy
from bridge.protocol.raw_json import MOST_ENTRIES, MOST_VALUES, Fields, TooManyValues
from bridge.protocol.revisions import LEGACY, NEWEST_MODERN

texts = st.text(st.sampled_from('\\",[{]} u\né€😀\u2028'), max_size=30)
values = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda each: st.lists(each, max_size=4) | st.dictionaries(texts, each, max_size=4),
    max_leaves=10,
)
spellings = st.fixed_dictionaries({"ensure_ascii": st.booleans(), "indent": st.sampled_from([None, "\t"])})
sizes = st.integers(12, 30)


@contextmanager
def pieces_of(size):
    with mock.patch.object(raw_json, "PIECE", size), mock.patch.object(jsonrpc, "PIECE", size):
        yield


def marks_in(value):
    """Its commas and opening brackets."""
    if not isinstance(value, list | dict):
        return 0
    return max(len(value), 1) + sum(map(marks_in, value.values() if isinstance(value, dict) else value))


@given(values, spellings, st.integers(1, 30))
def test_values_are_counted_outside_strings_only(value, spelling, size):
    text, count = json.dumps(value, **spelling).encode(), marks_in(value)
    with pieces_of(size):
        assert raw_json.has_many_values(text, count - 1)
        assert not raw_json.has_many_values(text, count)


@given(values, spellings, sizes)
def test_the_exact_digest_is_that_of_the_canonical_form(value, spelling, size):
    expected = hashlib.sha256(raw_json.canonical(value)).digest()
    with pieces_of(size):
        assert raw_json.exact_digest(json.dumps(value, **spelling).encode()) == expected


@given(st.dictionaries(texts, values, max_size=4))
def test_the_compact_form_ignores_spacing_and_the_order_of_fields(value):
    plain, respelt = json.dumps(value), json.dumps(dict(reversed(value.items())), indent=1)
    one, other = (raw_json.compact(raw_json.as_object(text.encode())) for text in (plain, respelt))
    assert one == other
    assert json.loads(one) == value


@given(st.text(st.sampled_from("\\ud8\ud83d\ude00a"), max_size=30), st.integers(1, 30))
def test_only_half_pairs_are_replaced_wherever_a_piece_ends(text, size):
    with pieces_of(size):
        [message] = jsonrpc.from_server(json.dumps({"jsonrpc": "2.0", "result": {"a": text}}).encode())
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(bytes(message.reply.body["a"])) == expected


@given(
    st.lists(st.sampled_from([b"a", b"\xff", b"\xf0\x9f", b"\x98\x80", "é€😀\ufeff".encode()])).map(b"".join),
    st.sampled_from([b"", "\ufeff".encode()]),
    st.integers(1, 30),
)
def test_bytes_that_are_not_utf8_are_replaced_or_refused_wherever_a_piece_ends(text, mark, size):
    line, expected = mark + b'{"jsonrpc":"2.0","result":{"a":"%s"}}' % text, text.decode(errors="replace")
    with pieces_of(size):
        [message] = jsonrpc.from_server(line)
        assert json.loads(bytes(message.reply.body["a"])) == expected
        if expected.encode() == text:
            assert jsonrpc.from_client(line) == message
        else:
            with pytest.raises(jsonrpc.ProtocolError, match="UTF-8"):
                jsonrpc.from_client(line)


@given(values, spellings, spellings, sizes)
def test_structured_output_becomes_text_once(value, spelling, other_spelling, size):
    def translated(content):
        reply = jsonrpc.result(content=content, structuredContent=Raw(text))
        with pieces_of(size):
            reply = to_legacy.reply("tools/call", reply, NEWEST_MODERN, LEGACY["2025-03-26"])
        return json.loads(bytes(reply.body["content"]))

    text = json.dumps(value, **spelling)
    assert translated([]) == [{"type": "text", "text": text}]
    repeated = [{"type": "text", "text": json.dumps(value, **other_spelling)}]
    assert translated(repeated) == repeated


def test_an_object_is_read_up_to_its_limit_and_one_member_is_picked_beyond_it():
    members = dict.fromkeys(map(str, range(MOST_VALUES)), 0)
    assert list(raw_json.as_object(raw_json.raw(members))) == list(members)
    wider = raw_json.raw(members | {"last": 1})
    with pytest.raises(TooManyValues):
        raw_json.as_object(wider)
    assert (raw_json.pick(wider, "last"), raw_json.pick(wider, "absent")) == (Raw(b"1"), None)


@pytest.mark.parametrize("kind", [list[Raw], list[Fields]])
def test_a_list_is_read_up_to_its_limit(kind):
    assert len(raw_json.read(raw_json.fields(a=[{"b": [1, 2]}] * MOST_ENTRIES), "a", kind)) == MOST_ENTRIES
    for entry in {}, 0:
        with pytest.raises(TooManyValues):
            raw_json.read(raw_json.fields(a=[entry] * (MOST_ENTRIES + 1)), "a", kind)
