"""Properties of the parsers and translations."""

import base64
import json

from hypothesis import given
from hypothesis import strategies as st
from msgspec import Struct

from bridge.core.tokens import Sealer
from bridge.protocol import jsonrpc, to_modern
from bridge.protocol.capabilities import from_initialize, offer, profile_of
from bridge.protocol.framing import EDGE, EventReader, LineReader, Oversized
from bridge.protocol.headers import decode_value, param_headers_of
from bridge.protocol.raw_json import as_object, canonical, encode
from bridge.protocol.revisions import NEWEST_LEGACY, NEWEST_MODERN

scalars = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text()
)


def json_values(keys):
    return st.recursive(
        scalars, lambda v: st.lists(v, max_size=3) | st.dictionaries(keys, v, max_size=4), max_leaves=8
    )


def json_objects(*likely_keys):
    keys = st.sampled_from(likely_keys) if likely_keys else st.text()
    return st.dictionaries(keys, json_values(keys), max_size=5)


ids = st.integers() | st.text()
sizes = st.integers(1, 50)


def feed(reader, data, size):
    return [item for start in range(0, len(data), size) for item in reader.feed(data[start : start + size])]


@given(ids, st.text(), json_objects(), st.booleans(), st.sampled_from([None, 2]))
def test_a_request_survives_reading_and_writing_on_one_line(id, method, params, ascii, indent):
    request = {"jsonrpc": "2.0", "id": id, "method": method} | ({"params": params} if params else {})
    line = jsonrpc.dump(jsonrpc.from_client(json.dumps(request, ensure_ascii=ascii, indent=indent).encode()))
    assert json.loads(line) == request
    assert len(line.decode().splitlines()) == 1


envelopes = json_objects("id", "method", "params", "result", "error", "code", "message")


@given(st.binary() | envelopes.map(lambda value: json.dumps({"jsonrpc": "2.0"} | value).encode()))
def test_any_bytes_give_valid_messages_or_a_protocol_error(data):
    messages = jsonrpc.from_server(data)
    try:
        if not isinstance(message := jsonrpc.from_client(data), list):
            messages.append(message)
    except jsonrpc.ProtocolError as refusal:
        messages.append(jsonrpc.Response(refusal.id, refusal.reply))
    for message in messages:
        written = json.loads(jsonrpc.dump(message))
        assert isinstance(written.get("result", written.get("params", {})), dict)
        assert "error" not in written or type(written["error"]["code"]) is int


@given(st.text(st.characters(categories=["Cs", "So"]) | st.sampled_from("\\ud83")))
def test_only_half_pairs_are_replaced(text):
    [message] = jsonrpc.from_server(
        json.dumps({"jsonrpc": "2.0", "id": 1, "result": {"text": text}}).encode()
    )
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert json.loads(bytes(message.reply.body["text"])) == expected


@given(
    st.integers(0, 10**9),
    json_objects("id", "result", "jsonrpc"),
    st.permutations(["jsonrpc", "id", "result"]),
)
def test_a_reply_is_identified_by_its_own_id_and_never_by_one_inside_it(id, result, order):
    members = {"jsonrpc": "2.0", "id": id, "result": {"pad": "x" * 600} | result}
    line = json.dumps({key: members[key] for key in order}).encode()
    assert jsonrpc.identify(line[:EDGE], line[-EDGE:]) == ("response", id)


@given(st.lists(st.binary(max_size=700).map(lambda line: line.replace(b"\n", b""))), sizes)
def test_lines_do_not_depend_on_how_they_arrive(lines, size):
    expected = [line if len(line) <= 300 else Oversized(line[:EDGE], line[-EDGE:]) for line in lines]
    assert feed(LineReader(300), b"".join(line + b"\n" for line in lines), size) == expected


data_lines = st.builds(
    lambda text, n: text * n,
    st.text(st.characters(exclude_characters="\r\n", codec="utf-8")),
    st.sampled_from([1, 1, 900]),
)


@given(
    st.lists(st.lists(data_lines, min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r", "\r\n"]),
    st.sampled_from([1, 7, 5000]),
)
def test_events_do_not_depend_on_line_ends_or_on_how_they_arrive(events, end, size):
    stream = "\ufeff" + "".join(
        f"id: {number}{end}: comment{end}" + "".join(f"data: {line}{end}" for line in lines) + end
        for number, lines in enumerate(events)
    )
    reader = EventReader(10**7)
    read = feed(reader, (stream + f"id: unfinished{end}data: x").encode(), size + len(stream) // 500)
    assert [event.data.decode() for event in read] == ["\n".join(lines) for lines in events]
    assert reader.last_id == (b"%d" % (len(events) - 1) if events else b"")


@given(st.text())
def test_any_text_can_be_sent_in_a_header(text):
    assert decode_value(b"=?base64?%s?=" % base64.b64encode(text.encode())) == text


@given(json_objects("properties", "x-mcp-header", "type", "items", "a"))
def test_any_schema_gives_reachable_annotations_or_a_reason(schema):
    try:
        mirrors = param_headers_of(as_object(encode({"inputSchema": schema})))
    except ValueError as reason:
        assert "x-mcp-header" in str(reason)
        return
    for name, path in mirrors.items():
        node = schema
        for key in path:
            node = node["properties"][key]
        assert node["x-mcp-header"] == name


@given(json_objects("elicitation", "sampling", "roots", "extensions", "form", "url", "tools", "context"))
def test_offering_a_profile_declares_that_profile(capabilities):
    profile = profile_of(as_object(encode(capabilities)))
    assert profile_of(as_object(encode(offer(profile)))) == profile


@given(json_objects())
def test_canonical_form_ignores_spelling(value):
    respelt = json.dumps(dict(reversed(value.items())), indent=1).encode()
    assert canonical(as_object(respelt)) == canonical(value)


@given(json_objects(), st.sampled_from(["tools/call", "tools/list", "resources/read", "vendor/x"]))
def test_a_result_keeps_every_member_that_the_protocol_does_not_own(extra, method):
    result = {f"x-{key}": value for key, value in extra.items()}
    server = from_initialize(NEWEST_LEGACY, {}, "s")
    modern = to_modern.reply(method, {}, jsonrpc.result(**result), server, NEWEST_MODERN, 1)
    translated = json.loads(encode(modern.body))
    assert {key: translated[key] for key in result} == result
    assert translated["resultType"] == "complete"


class Claims(Struct):
    text: str


@given(st.text(), st.data())
def test_a_token_opens_only_unchanged_for_its_purpose_and_secret(text, data):
    sealer = Sealer([b"secret"])
    token = sealer.seal("purpose", Claims(text))
    assert Sealer([b"newer", b"secret"]).open("purpose", token, Claims) == Claims(text)
    assert sealer.open("other", token, Claims) is None
    assert Sealer([b"other"]).open("purpose", token, Claims) is None
    at = data.draw(st.integers(0, len(token)))
    changed = token[:at] + data.draw(st.text(max_size=2)) + token[at + 1 :]
    assert changed == token or sealer.open("purpose", changed, Claims) is None
