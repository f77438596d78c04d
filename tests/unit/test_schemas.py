"""Which changes to a tool's JSON Schema break its callers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from bridge.cli.diff.schemas import schema_changes


def holding(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TEXT, WHOLE, NUMBER = ({"type": name} for name in ("string", "integer", "number"))


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (NUMBER, WHOLE),
        ({"anyOf": [TEXT, {"type": "null"}]}, TEXT),
        (TEXT, TEXT | {"enum": ["a"]}),
        ({"enum": ["a", "b"]}, {"const": "a"}),
        (WHOLE | {"minimum": 0}, WHOLE | {"minimum": 1}),
        (TEXT, TEXT | {"pattern": "^a"}),
        ({"items": NUMBER}, {"items": WHOLE}),
        (holding(a=holding(b=TEXT)), holding(a=holding(["b"], b=TEXT))),
    ],
)
def test_an_input_breaks_by_narrowing_and_an_output_by_widening(wide, narrow):
    def breaks(old, new, is_input):
        [change] = schema_changes(old, new, is_input)
        return change.breaking

    assert [breaks(wide, narrow, True), breaks(narrow, wide, True)] == [True, False]
    assert [breaks(wide, narrow, False), breaks(narrow, wide, False)] == [False, True]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (WHOLE | {"title": "Count"}, WHOLE | {"minimum": -(2**53) + 1, "maximum": 2**53 - 1}),
        ({"anyOf": [TEXT, NUMBER]}, {"type": ["number", "string"]}),
        ({"anyOf": [holding(), TEXT, WHOLE]}, {"anyOf": [WHOLE, holding(), TEXT]}),
        ({"type": "object"}, {"type": "object", "propertyNames": TEXT}),
    ],
)
def test_the_sdks_ways_to_say_the_same_are_no_change(one, other):
    assert schema_changes(one, other, True) == schema_changes(other, one, True) == []


def test_another_default_changes_what_old_calls_do():
    assert schema_changes({"default": True}, {"default": False}, True) == [
        (True, "input: default was true, and is false")
    ]


def test_references_are_followed_even_in_a_circle():
    def tree(leaf):
        return {"$ref": "#/$defs/node", "$defs": {"node": holding(leaf=leaf, child={"$ref": "#/$defs/node"})}}

    assert (
        schema_changes(holding(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": TEXT}}, holding(a=TEXT), True) == []
    )
    assert schema_changes(tree(TEXT), tree(WHOLE), True)[0] == (
        True,
        "input leaf: type was string, and is integer",
    )


SCALARS = [None, 0, 1, 1.5, "a", "bb"]


LEAVES = st.fixed_dictionaries(
    {},
    optional={
        "type": st.sampled_from(["string", "integer", "number", ["string", "null"]]),
        "enum": st.lists(st.sampled_from(SCALARS), min_size=1, max_size=2),
        "minimum": st.integers(0, 1),
        "maxLength": st.integers(1, 2),
    },
)


SCHEMAS = st.builds(
    lambda a, required: holding(required, a=a),
    LEAVES | st.builds(dict, items=LEAVES),
    st.sampled_from([[], ["a"]]),
)


@given(SCHEMAS, SCHEMAS)
def test_a_change_called_compatible_refuses_nothing_that_was_accepted(old, new):
    assert schema_changes(old, old, True) == []
    if not any(change.breaking for change in schema_changes(old, new, True)):
        values = [{}, *({"a": value} for scalar in SCALARS for value in (scalar, [scalar]))]
        assert all(
            map(Draft202012Validator(new).is_valid, filter(Draft202012Validator(old).is_valid, values))
        )


def test_a_lost_choice_is_breaking_though_it_begins_like_one_that_stays():
    choices = ["x" * 80 + end for end in "ab"]
    [change] = schema_changes({"enum": choices}, {"enum": choices[1:]}, is_input=True)
    assert change.breaking


def test_a_change_is_seen_behind_a_reference_under_any_keyword():
    old, new = (
        {"prefixItems": [{"$ref": "#/$defs/a"}], "$defs": {"a": {"type": kind}}}
        for kind in ("string", "integer")
    )
    assert schema_changes(old, new, is_input=True) == [
        (True, "input: prefixItems refers to a schema that changed")
    ]
