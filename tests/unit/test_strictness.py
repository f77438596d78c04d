"""Which tools a strict client refuses, and the repair of sloppy results."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.protocol.raw_json import encode, fields
from bridge.protocol.strictness import tool_faults, with_typed_inputs, without_nulls

GOOD = {"name": "a", "inputSchema": {"type": "object"}, "vendor": None}


@pytest.mark.parametrize(
    ("change", "fault", "in_modern_too"),
    [
        ({"inputSchema": {}}, "missing required field `type` - at `inputSchema`", True),
        ({"inputSchema": {"type": "string"}}, "at `inputSchema.type`", True),
        ({"description": None}, "got `null` - at `description`", True),
        ({"annotations": {"readOnlyHint": "yes"}}, "at `annotations.readOnlyHint`", True),
        ({"icons": [{}]}, "missing required field `src`", True),
        ({"_meta": []}, "at `_meta`", True),
        ({"outputSchema": None}, "at `outputSchema`", True),
        ({"outputSchema": {"type": "array"}}, "at `outputSchema.type`", False),
        ({"inputSchema": {"type": "object", "properties": {"a": True}}}, "at `inputSchema.properties", False),
        ({"inputSchema": {"type": "object", "required": True}}, "at `inputSchema.required`", False),
        ({"execution": {"taskSupport": "never"}}, "at `execution.taskSupport`", False),
    ],
)
def test_a_faulty_tool_is_named_with_its_fault(change, fault, in_modern_too):
    tools = [fields(**GOOD), fields(**GOOD | {"name": "b"} | change)]
    [(name, why)] = tool_faults(tools, "legacy").items()
    assert (name, fault in why) == ("b", True), why
    assert list(tool_faults(tools, "modern")) == ["b"] * in_modern_too


def test_a_tool_with_no_name_is_given_by_its_position():
    assert list(tool_faults([fields(**GOOD), fields(inputSchema={"type": "object"})], "modern")) == ["#2"]


KEYS = st.sampled_from(["tools", "content", "annotations", "title", "inputSchema", "type", "_meta", "vendor"])
VALUES = st.recursive(
    st.none() | st.integers() | st.sampled_from(["object", '"title": null']),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


def denulled(value):
    if isinstance(value, dict):
        return {key: denulled(each) for key, each in value.items() if each is not None}
    return list(map(denulled, value)) if isinstance(value, list) else value


@given(st.dictionaries(KEYS, VALUES))
def test_only_null_members_are_ever_dropped(result):
    assert denulled(json.loads(encode(without_nulls(fields(**result))))) == denulled(result)


@given(st.dictionaries(KEYS, VALUES))
def test_typing_any_page_twice_changes_no_more_than_once(page):
    once = with_typed_inputs(fields(**page))
    assert (with_typed_inputs(once), once.keys()) == (once, page.keys())
