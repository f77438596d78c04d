"""Inputs that once broke a parser, and the fuzzer's targets over their seeds."""

import json

import pytest

from bridge.cli.diff.schemas import schema_changes
from bridge.config.load import load
from bridge.core.errors import ConfigError
from bridge.protocol.framing import LineReader, Oversized
from tests.fuzz import targets

COMMAND = 'servers.a.command = "a"\n'


@pytest.mark.parametrize("name", targets.TARGETS)
def test_each_parser_keeps_its_promises_over_the_seeds(name):
    check, seeds = targets.TARGETS[name]
    assert seeds
    for seed in seeds:
        check(seed)


def test_a_line_over_a_small_limit_keeps_its_whole_head_however_it_arrives():
    line, reader = b'{"jsonrpc":"2.0","id":1,"result":{}}', LineReader(10)
    assert [each for byte in line + b"\n" for each in reader.feed(bytes([byte]))] == [Oversized(line, line)]


MISTAKES = [
    ('{"servers": {"a": {"command": "a", "envFile": "\\u0000"}}}', "servers.a.env_file: remove the NUL"),
    ('servers.a = { url = "https://a.example", ca_file = "\\u0000" }', "servers.a.ca_file: remove the NUL"),
    (COMMAND + 'fleet.ca_file = "\\u0000"', "fleet.ca_file: remove the NUL"),
    (COMMAND + 'state_dir = "\\u0000"', "state_dir: remove the NUL"),
    ('{"servers": {"a": {"command": "a", "envFile": "\\ud83d"}}}', "env_file: this holds half a surrogate"),
    ('{"servers": {"a": {"command": "a", "env": {"\\ud83d": "b"}}}}', "this holds half a surrogate"),
    (COMMAND + "version = " + "9" * 5000, "this is not valid TOML"),
    (COMMAND + "listen = 0x" + "9" * 5000, "listen: this number is too long"),
    (COMMAND + "a." * 1500 + "a = 1", "its tables are nested too deeply|more than the allowed"),
]


@pytest.mark.parametrize(("text", "says"), MISTAKES, ids=[says for _, says in MISTAKES])
def test_a_value_that_nothing_can_use_is_a_mistake_in_the_file(tmp_path, text, says):
    (path := tmp_path / "config").write_text(text)
    with pytest.raises(ConfigError, match=says):
        load(path, {})


def test_an_escaped_emoji_in_a_clients_file_is_one_character_and_half_of_one_elsewhere_is_harmless(tmp_path):
    document = {"mcpServers": {"a": {"command": "a", "args": ["/srv/😀"]}}, "history": ["\ud83d"]}
    (path := tmp_path / "mcp.json").write_text(json.dumps(document))
    assert load(path, {}).servers[0].args == ("/srv/😀",)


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


@pytest.mark.parametrize("number", [b"1e23", b"121e999"])
def test_a_number_of_any_size_matches_the_header_that_the_bridge_makes_of_it(number):
    tool = b'{"inputSchema":{"properties":{"a":{"type":"integer","x-mcp-header":"A"}}}}'
    targets.header_values(b'\n%s\n{"a":%s}' % (tool, number))


@pytest.mark.parametrize("given", [b"other.example[::1]", b"localhost\nhttp://[::1].other.example"])
def test_a_loopback_address_in_brackets_does_not_vouch_for_the_name_around_it(given):
    targets.host_and_origin(given)
