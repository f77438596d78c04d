"""How `call` types its arguments by a tool's schema."""

import json
from contextlib import suppress

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.cli.client.arguments import build, parse
from bridge.cli.client.shapes import in_words, shapes_of
from bridge.core.errors import ConfigError

TEXT, WHOLE, NUMBER, FLAG, NULL = ({"type": t} for t in ("string", "integer", "number", "boolean", "null"))
POINT = {"type": "object", "properties": {"x": WHOLE, "label": TEXT}, "required": ["x"]}


def array(items):
    return {"type": "array", "items": items}


def holding(schema):
    definitions = {"Point": POINT, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}] * 2}}
    return {"type": "object", "properties": {"k": schema}, "$defs": definitions}


def built(schema, *words):
    return bytes(build(parse(list(words)), schema)).decode()


@pytest.mark.parametrize(
    ("schema", "words", "expected"),
    [
        (TEXT, ["k=5"], '"5"'),
        (TEXT, ["k=a=b"], '"a=b"'),
        (TEXT, ['k="a"'], r'"\"a\""'),
        ({}, ["k=5"], '"5"'),
        (WHOLE, ["k=08"], "8"),
        (WHOLE, [f"k=-{10**40}"], f"-{10**40}"),
        (NUMBER, ["k=0.1000000000000000000001"], "0.1000000000000000000001"),
        (NUMBER, ["k=-.5"], "-0.5"),
        (FLAG, ["k=True"], "true"),
        ({"anyOf": [TEXT, NULL]}, ["k=null"], "null"),
        ({"type": ["string", "integer"]}, ["k=5"], "5"),
        ({"type": ["string", "integer"]}, ["k=01234"], '"01234"'),
        ({"enum": [1, "2"]}, ["k=1"], "1"),
        ({"enum": [1, "2"]}, ["k=2"], '"2"'),
        (array(WHOLE), ["k=1"], "[1]"),
        (array(WHOLE), ["k=[1,\n2]"], "[1,2]"),
        (array(TEXT), ["k=a,b", "k=2"], '["a,b","2"]'),
        (array(array(WHOLE)), ["k=[1]"], "[[1]]"),
        ({"anyOf": [TEXT, array(TEXT)]}, ["k=a"], '"a"'),
        ({"type": "array", "prefixItems": [TEXT, WHOLE]}, ["k=1", "k=1"], '["1",1]'),
        (array({"$ref": "#/$defs/Point"}), ['k={"x":1}', 'k={"x":2}'], '[{"x":1},{"x":2}]'),
        ({"allOf": [{"$ref": "#/$defs/Point"}]}, ["k.x=1", "k.label=1"], '{"x":1,"label":"1"}'),
        ({"type": "object", "additionalProperties": WHOLE}, ["k.a.b=1"], '{"a.b":1}'),
        ({"oneOf": [POINT, {"properties": {"on": FLAG}}]}, ["k.on=true"], '{"on":true}'),
        ({"$ref": "#/$defs/Loop"}, ["k=5"], '"5"'),
        (TEXT, ["k:=5"], "5"),
    ],
)
def test_a_value_gets_the_type_that_the_schema_names(schema, words, expected):
    assert built(holding(schema), *words) == f'{{"k":{expected}}}'


@pytest.mark.parametrize(
    ("schema", "words", "advice"),
    [
        (WHOLE, ["k=1.5"], "k: expected integer, but got '1.5'"),
        (WHOLE, ["k="], "expected integer"),
        (NUMBER, ["k=NaN"], "expected number"),
        (FLAG, ["k=1"], "expected boolean"),
        ({"enum": [1]}, ["k=true"], "expected 1,"),
        (TEXT | {"enum": ["up", "down"]}, ["k=left"], 'expected "up" | "down"'),
        (array(WHOLE), ["k=1", "k=x"], "expected integer[], but got 'x'"),
        (array(WHOLE), ['k=["1"]'], "expected integer[]"),
        (array(TEXT), ["k=[a,b]"], "one JSON array"),
        (POINT, ['k={"x":"1"}'], "Write it as JSON"),
        (POINT, ["k.label=a"], "requires k.x"),
        (POINT, ["k.x=1", "k.lable=a"], "The nearest is label"),
        (POINT, ["k.x=1", "k={}"], "more than once"),
        (TEXT, ["k=a", "k=b"], "given 2 times"),
        (TEXT, ["k=\udcff"], "not UTF-8"),
    ],
)
def test_a_slip_is_named(schema, words, advice):
    with pytest.raises(ConfigError) as caught:
        built(holding(schema), *words)
    assert advice in str(caught.value)


def spellings(schema):
    """The ways in which SDKs write one schema, some of which also allow null."""
    return st.sampled_from(
        [schema, {"allOf": [schema]}, {"anyOf": [schema, NULL]}, {"oneOf": [NULL, schema]}]
    )


SCALARS = [
    (TEXT, st.text().filter(lambda text: text.strip() != "null" and not text.strip().startswith("["))),
    (WHOLE, st.integers(-(10**40), 10**40)),
    (NUMBER, st.floats(allow_nan=False, allow_infinity=False)),
    (FLAG, st.booleans()),
    ({"enum": ["1", 2, "true", False]}, st.sampled_from(["1", 2, "true", False])),
]


@given(st.data())
def test_any_value_of_the_schemas_type_arrives_as_it_was_meant(data):
    schema, values = data.draw(st.sampled_from(SCALARS))
    schema, items = data.draw(spellings(schema)), data.draw(st.lists(values, min_size=1, max_size=3))
    texts = [each if isinstance(each, str) else json.dumps(each) for each in items]
    root = {"properties": {"k": {"$ref": "#/$defs/K"}}}
    for allowed, given_texts, meant in [
        (schema, texts[:1], items[0]),
        (data.draw(spellings(array(schema))), texts, items),
        (array(schema), [json.dumps(items)], items),
    ]:
        sent = json.loads(built(root | {"$defs": {"K": allowed}}, *(f"k={text}" for text in given_texts)))
        assert json.dumps(sent) == json.dumps({"k": meant})


TEXTS = st.text('0159.-e[]{}",: xnul') | st.sampled_from(["true", "null", "[1]", '["a"]', '{"x":1}', "[[]]"])
SCHEMAS = st.recursive(
    st.sampled_from([POINT, NULL, *(schema for schema, _ in SCALARS)]),
    lambda inner: (
        inner.map(array) | st.lists(inner, min_size=1, max_size=3).map(lambda each: {"anyOf": each})
    ),
    max_leaves=4,
)


@given(SCHEMAS, st.lists(TEXTS, min_size=1, max_size=2))
def test_whatever_is_not_refused_has_a_type_that_the_schema_allows(schema, texts):
    with suppress(ConfigError):
        sent = json.loads(built(holding(schema), *(f"k={text}" for text in texts)))
        errors = jsonschema.Draft202012Validator(holding(schema)).iter_errors(sent)
        assert [
            error for error in errors if "{}" not in json.dumps(sent["k"])
        ] == []  # `required` is not checked


KEYWORDS = (
    "type enum const items prefixItems properties required additionalProperties anyOf oneOf allOf $ref k"
)
NONSENSE = st.recursive(
    st.sampled_from([None, True, False, 1, "#", "#/properties/k", "array", "object", "integer", "k"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner),
)


@given(NONSENSE, st.lists(st.tuples(st.sampled_from(["k", "k.k"]), TEXTS), max_size=3))
def test_a_schema_that_makes_no_sense_gives_an_object_or_a_clear_error(schema, pairs):
    for root in schema, holding(schema):
        assert isinstance(in_words(shapes_of(schema, root)), str)
        with suppress(ConfigError):
            assert isinstance(json.loads(built(root, *map("=".join, pairs))), dict)
