"""Targets for what the commands read: `call`'s arguments, forms and results, and the files of `import`."""

import argparse
import io
import os
import tomllib
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from unittest import mock

from bridge.cli import import_, terminal
from bridge.cli.client import listing
from bridge.cli.client.arguments import build, parse
from bridge.cli.client.console import NoAnswer
from bridge.cli.client.content import result_text
from bridge.cli.client.forms import fill_in
from bridge.config.client_files.formats import FORMATS
from bridge.core.errors import ConfigError
from bridge.protocol.raw_json import as_object, encode, value_of
from tests.fuzz.targets import finish, scratch, stretched, target, texts_in

_SCHEMA = (
    '{"properties":{"a":{"type":["integer","null"],"default":1},"b":{"type":"array","items":{"enum":["x",2]},'
    '"prefixItems":[{"const":true}]},"c":{"$ref":"#/$defs/c"},"d":{"anyOf":[{"type":"number"},{"$ref":"#"}]}},'
    '"$defs":{"c":{"allOf":[{"type":"object"}],"additionalProperties":{"type":"boolean"}}},"required":["a"]}'
)


def _is_harmless(text):
    """Whether a terminal can be given it."""
    return terminal.prose(text) == text and bool(text.encode() or not text)


@target(
    f"{_SCHEMA}\na=08 b=true b=x c.e=TRUE d=.5", f'{_SCHEMA}\na:=1 d.a=1 c={{"e":true}}', '{}\n{"a":1.10}'
)
def call_arguments(data):
    """Lines: a schema, and words. They give a JSON object on one line, or a `ConfigError`."""
    schema, words = texts_in(stretched(data), 2)
    with suppress(ConfigError):
        given = parse(words.split(" "))
        sent = bytes(build(given, value_of(schema.encode())) if isinstance(given, list) else given)
        assert as_object(sent) is not None
        assert b"\n" not in sent


class _Person:
    """Stands in for the console."""

    is_terminal = True

    def __init__(self, answers):
        self._answers = iter(answers)

    def say(self, text):
        terminal.prose(text).encode()

    async def ask(self, prompt):
        if (answer := next(self._answers, None)) is None:
            raise NoAnswer("cancel")
        return answer


@target(
    '{"properties":{"a":{"type":"string","format":"date-time","minLength":1,"title":"A"},"b":{"type":"number",'
    '"maximum":5,"default":1},"c":{"type":"boolean"}},"required":["a"]}\n1999-12-31T23:59:00Z|2|y|y',
    '{"properties":{"a":{"enum":["x","y"],"enumNames":["X","Y"],"description":"d"},"b":{"type":"array",'
    '"minItems":1,"default":["z"],"items":{"anyOf":[{"const":"z","title":"Z"}]}}}}\n2|Z,1|n|X|["z"]|',
)
def forms(data):
    """Lines: a form, and answers between bars. Any form can be asked, and only its own fields are sent."""
    schema, answers = texts_in(stretched(data), 2)
    with suppress(NoAnswer):
        content = finish(fill_in(_Person(answers.split("|")), value_of(schema.encode())))
        assert as_object(encode(content)).keys() == content.keys()


@target(
    f'{{"name":"a","description":" b\\n  c","annotations":{{"readOnlyHint":true}},"inputSchema":{_SCHEMA}}}',
    '{"content":[{"type":"text","text":"a\\r\\n"},{"type":"image","data":"AA==","mimeType":"a"},'
    '{"type":"resource","resource":{"uri":"a","text":"b"}}],"structuredContent":{"a":1.10}}',
)
def printed(data):
    """Any object can be printed as a tool or as a result, and cannot drive the terminal."""
    if (found := as_object(stretched(data).decode(errors="replace").encode())) is None:
        return
    server = mock.Mock(tools=mock.AsyncMock(return_value=[found]), name="a", revision="b")
    with redirect_stdout(io.StringIO()) as listed:
        for wants_json in True, False:
            finish(listing.show_tools(wants_json, server))
    assert _is_harmless(listed.getvalue())
    assert _is_harmless(result_text(found))


@target(
    '0{"mcpServers":{"a b":{"command":"npx","args":["-y","@modelcontextprotocol/server-memory"],'
    '"env":{"A":"${A:-1}"},"disabledTools":["a*"],"timeout":5,"autoApprove":["b"]},"c":{"url":"http://a"}}}',
    '3[mcp_servers.a]\ncommand="a"\nenv_vars=["A"]\nenabled_tools=["a"]\ntool_timeout_sec=1.5\n'
    '[mcp_servers.b]\nurl="https://a"\nbearer_token_env_var="A"\nenv_http_headers={B="A"}',
    '8{"mcp":{"a":{"type":"local","command":["a","{env:A}"],"environment":{"B":"{file:b}"}},'
    '"b":{"type":"remote","url":"https://a","oauth":{"clientId":"a"}}},"tools":{"a_b*":false}}',
    '9{"context_servers":{"a":{"command":{"path":"a","args":["b"],"env":{}}}},/* c */}',
    '6{"mcpServers":{"a":{"httpUrl":"http://a","includeTools":["a(b)"],"headers":{"A":"$A"}}},'
    '"mcp":{"excluded":["b"]}}',
)
def imported(data):
    """The first byte chooses the client, and the rest is its file. `import` refuses it, or prints TOML."""
    (path := Path(scratch().name, "config")).write_bytes(stretched(data[1:]))
    client = [None, *FORMATS][sum(data[:1]) % (len(FORMATS) + 1)]
    flags = {"offline": True, "address": "http://localhost", "token_env": "A", "client": client}
    out, err = io.TextIOWrapper(io.BytesIO()), io.StringIO()
    with mock.patch.object(os, "environ", {}), redirect_stdout(out), redirect_stderr(err):
        try:
            import_.run(argparse.Namespace(file=path, group="g" if len(data) % 2 else None, **flags))
        except ConfigError:
            return
    assert tomllib.loads(out.buffer.getvalue().decode())["servers"]
    assert _is_harmless(err.getvalue())
