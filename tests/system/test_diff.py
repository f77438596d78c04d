"""`diff`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from bridge.cli.diff.schemas import schema_changes
from tests.support.puppet import CAPABILITIES
from tests.support.real.daemon import run


def holding(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


TEXT, WHOLE, NUMBER = ({"type": name} for name in ("string", "integer", "number"))


def test_changes_that_break_callers_are_set_apart_and_no_tool_is_called(site):
    def tool(name, schema, **more):
        return {"name": name, "inputSchema": schema, **more}

    old = site.add(
        "a",
        tools=[tool("gone", holding()), tool("edit", holding(path=TEXT), annotations={"readOnlyHint": True})],
        prompts=[{"name": "review", "arguments": [{"name": "code"}]}],
        resources=[{"uri": "x://a", "name": "a", "mimeType": "text/plain"}],
    )
    new = site.puppet(
        era="modern",
        capabilities={key: value for key, value in CAPABILITIES.items() if key != "completions"},
        tools=[
            tool("new\x1b[2J", holding()),
            tool("edit", holding(["path"], path=TEXT, dry=TEXT), description="Edits"),
        ],
        prompts=[{"name": "review", "arguments": [{"name": "code", "required": True}]}],
        resources=[{"uri": "x://a", "name": "a", "mimeType": "text/html"}],
    )
    site.config["servers"]["a"]["next"] = new.table
    done = run("diff", "--config", site.write(), "a")
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "a: current speaks 2025-11-25, and next speaks 2026-07-28.",
        "",
        "Changes that break callers:",
        "  capability completions: is gone",
        "  tool edit: readOnlyHint is now false",
        "  tool edit: input path: is now required",
        "  tool gone: is gone",
        "  prompt review: input code: is now required",
        "  resource x://a: mimeType changed",
        "",
        "Changes that do not:",
        "  server instructions: changed",
        "  tool edit: description changed",
        "  tool edit: input dry: is new",
        "  tool new\\x1b[2J: is new",
    ]
    assert old.runs == new.runs == 0


def test_the_same_offer_is_status_0_and_a_side_that_fails_is_named(site):
    site.add("a", {"next": site.puppet(prompts=[]).table}, prompts=[])
    site.add("b", {"next": site.puppet(at_start=[["stderr", "no licence"], ["exit"]]).table}, prompts=[])
    site.add("c")
    same, failed, alone = (run("diff", "--json", "--config", site.write(), name) for name in "abc")
    assert (same.returncode, json.loads(same.stdout)["breaking"]) == (0, [])
    assert (failed.returncode, "next: The server exited with status 3.\n  | no licence" in failed.stderr) == (
        1,
        True,
    )
    assert (alone.returncode, "add a [servers.c.next] table" in alone.stderr) == (2, True)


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
