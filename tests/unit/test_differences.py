"""Where the mirror finds two results to differ."""

import json

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st

from bridge.core.interface import Outcome
from bridge.protocol import to_modern
from bridge.protocol.capabilities import ServerDescription
from bridge.protocol.jsonrpc import Reply
from bridge.protocol.raw_json import as_object, raw
from bridge.protocol.revisions import LEGACY, MODERN, NEWEST_MODERN
from bridge.routing.mirror.differences import differences as find_differences
from tests.support.waiting import background

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3),
    max_leaves=10,
)


def differences(*arguments):
    return trio.run(find_differences, *arguments)


def outcome(result, revision="2025-11-25"):
    server = ServerDescription((LEGACY | MODERN)[revision], raw({"name": revision, "version": "1"}), {}, {})
    return Outcome(Reply(as_object(json.dumps(result).encode())), server)


def block(text):
    return {"content": [{"type": "text", "text": text}]}


def structured(value):
    return {"content": [], "structuredContent": value}


@pytest.mark.parametrize(
    ("one", "other", "ignored", "paths"),
    [
        (block("a"), block("a") | {"isError": False, "_meta": {}, "structuredContent": None}, [], []),
        (block("a"), {"content": [{"text": "a", "type": "text", "annotations": None}]}, [], []),
        (block("a"), {"content": []}, [], ["content"]),
        (block("a"), {}, [], ["content"]),
        (block('{"a":1,"b":[2]}'), block('{\n "b": [2.0],\n "a": 1\n}'), [], []),
        (block('{"a":1}'), block('{"a":2}'), [], ["content.*.text.a"]),
        (block('{"a":1}'), block("{broken"), [], ["content.*.text"]),
        (structured({"a": True}), structured({"a": 1}), [], ["structuredContent.a"]),
        (structured({"a": None}), structured({}), [], ["structuredContent.a"]),
        (structured({"a": 2**70}), structured({"a": 2**70 + 1}), [], ["structuredContent.a"]),
        (
            structured({"ada@example.com": 1, "48213": 1, "T-48213": 1}),
            structured({}),
            [],
            ["structuredContent.*"],
        ),
        (
            structured({"a": {"b": 1}, "c": 1}),
            structured({"c": 2}),
            ["structuredContent.a"],
            ["structuredContent.c"],
        ),
        (structured({"a": [{"t": 1}]}), structured({"a": [{"t": 2}]}), ["structuredContent.a.*.t"], []),
        (structured({"a": [{"t": 1}]}), structured({"a": [{"t": 2}]}), ["structuredContent.a[].t"], []),
        (
            structured({"a": [1, 1]}),
            structured({"a": [2, 2]}),
            ["structuredContent.a[0]"],
            ["structuredContent.a.*"],
        ),
        (
            structured({"time": 1}),
            structured({"time": 2}),
            ["structuredContent.t"],
            ["structuredContent.time"],
        ),
        (block("a") | {"_meta": {"example.com/id": 1}}, block("a"), ["_meta.example.com/id"], []),
        (block("a") | {"_meta": {"cost": 1}}, block("a"), [], ["_meta.cost"]),
    ],
)
def test_the_paths(one, other, ignored, paths):
    assert differences("tools/call", outcome(one), outcome(other), ignored) == paths


def test_what_an_older_revision_cannot_say_is_no_difference():
    newer = outcome(block("5") | {"structuredContent": 5, "resultType": "complete"}, "2026-07-28")
    assert differences("tools/call", outcome(block("5"), "2025-03-26"), newer, []) == []
    wrapped = outcome(block("5") | {"structuredContent": {"result": 5}})
    assert differences("tools/call", wrapped, newer, []) == []
    assert differences("tools/call", outcome(block("5")), newer, []) == ["structuredContent"]


def test_many_and_deep_differences_are_bounded():
    keys = [a + b for a in "abcdefgh" for b in "abcdefgh"]
    wide = [outcome(structured(dict.fromkeys(keys, value))) for value in (1, 2)]
    assert len(differences("tools/call", *wide, [])) == 10
    deep = [outcome(structured(json.loads('{"a":' * 300 + leaf + "}" * 300))) for leaf in "12"]
    assert differences("tools/call", *deep, []) == ["structuredContent" + ".a" * 15]


@given(st.sampled_from(["tools/call", "resources/read"]), st.dictionaries(st.text(), JSON, max_size=3))
def test_a_result_is_the_same_as_its_translation(method, value):
    legacy = outcome(
        structured(value) if method == "tools/call" else {"contents": [{"uri": "a:", "text": str(value)}]}
    )
    translated = to_modern.reply(method, {}, legacy.reply, legacy.server, NEWEST_MODERN, 0)
    assert differences(method, legacy, Outcome(translated, outcome({}, "2026-07-28").server), []) == []


@given(JSON, JSON)
def test_unequal_values_differ_unless_their_path_is_ignored(one, other):
    pair = outcome(structured({"a": one})), outcome(structured({"a": other}))
    found = differences("tools/call", *pair, [])
    assert found or one == other
    assert all(path.startswith("structuredContent.a") for path in found)
    assert differences("tools/call", *pair, ["structuredContent.a"]) == []


async def test_a_long_comparison_lets_other_tasks_run():
    async def count_turns():
        while True:
            turns.append(await trio.lowlevel.checkpoint())

    turns, rows = [], [outcome(structured({"rows": [{"time": time}] * 5000})) for time in (1, 2)]
    async with background(count_turns()):
        assert await find_differences("tools/call", *rows, ["structuredContent.rows.*.time"]) == []
    assert len(turns) > 50
