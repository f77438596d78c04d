"""Each target takes any bytes, and raises if a parser breaks a promise over them."""

import errno
import functools
import hashlib
import ipaddress
import itertools
import json
import os
import re
import ssl
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from msgspec import Raw, Struct

from bridge.auth.origin import OriginGuard
from bridge.cli.diff.schemas import schema_changes
from bridge.config.load import load
from bridge.core.errors import ConfigError
from bridge.core.tokens import Sealer
from bridge.http.exchange import Exchange, HttpError
from bridge.protocol import headers, jsonrpc, raw_json
from bridge.protocol.envelope import is_modern, open_envelope
from bridge.protocol.framing import EDGE, EventReader, LineReader, Oversized
from bridge.protocol.raw_json import as_object, encode, value_of
from bridge.protocol.revisions import LAST_WITH_BATCHES

TARGETS = {}
# What mutation would seldom come upon.
WORDS = [
    *rb"\u0000 \ud83d \ude00 \u2028 \n \" 1e999 -0 1.10 nan inf null true false [] {} 1979-05-27".split(),
    *b'"id":1, "jsonrpc":"2.0", "$ref":"#", ${ ${file: ${A} :- ~/ ../ :// unix: fd:// [::1] ;q=0'.split(),
    *(text.encode() for text in ("\ufeff", "\u2028", "\x85", "²", "é", "\r\n", "9" * 20, "^9^9", "[" * 60)),
]


def target(*seeds):
    def register(check):
        TARGETS[check.__name__] = check, [seed.encode() for seed in seeds]
        return check

    return register


def stretched(data):
    """A short input reaches the size limits: the byte after a `^` is repeated."""
    return re.sub(rb"\^(.)", lambda found: found[1] * 4090, data, count=3)


def texts_in(data, count):
    """The first lines of an input, as text. Those that it lacks are empty."""
    return [*data.decode(errors="replace").split("\n"), *[""] * count][:count]


def finish(coroutine):
    """Run a coroutine that never has to wait, which is far quicker than to start Trio."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return end.value
    raise AssertionError("it waits")


_META = (
    '"_meta":{"io.modelcontextprotocol/protocolVersion":"2026-07-28","progressToken":1,'
    '"io.modelcontextprotocol/clientCapabilities":{},"io.modelcontextprotocol/clientInfo":{},'
    '"io.modelcontextprotocol/logLevel":"info"}'
)
_MESSAGES = (
    '{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"é\\ud83d",' + _META + "}}",
    '{"result":{"id":7,"a":[1.10,{"id":"b"}]},"jsonrpc":"2.0","id":"a-1"}',
    '{"jsonrpc":"2.0","error":{"code":-1,"message":"no","data":{"id":2}},"id":0}',
    '[{"jsonrpc":"2.0","method":"a","params":{}},\n{"jsonrpc":"2.0","id":null,"error":1},[]]',
)


@target(*_MESSAGES)
def messages(data):
    """What is read can be written on one line, which reads back the same. The rest is refused."""
    read = jsonrpc.from_server(data := stretched(data))
    try:
        for part in jsonrpc.unbatch(jsonrpc.from_client(data), LAST_WITH_BATCHES):
            read += part
    except jsonrpc.ProtocolError as refusal:
        read.append(jsonrpc.Response(refusal.id, refusal.reply))
    for message in read:
        line = jsonrpc.dump(message)
        assert len(line.decode().splitlines()) == 1
        assert [jsonrpc.dump(again) for again in jsonrpc.from_server(line)] == [line]
        if isinstance(message, jsonrpc.Request) and is_modern(message):
            with suppress(jsonrpc.ProtocolError):
                open_envelope(message, None)


@target(*_MESSAGES)
def identify(data):
    """The two ends of a message give its own id, or none."""
    data = stretched(data)
    found = jsonrpc.identify(data[:EDGE], data[-EDGE:])
    try:
        members = json.loads(data.decode(), object_pairs_hook=list)
    except (ValueError, RecursionError):
        return
    if found:
        assert ("id", found[1]) in members


@target(*_MESSAGES, r'{"b":["\\\",[{",{}],"a":"é😀\ud83d\ude00\u00e9\n and a longer text", "a":[1.0e1, "x"]}')
def in_pieces(data):
    """Working on JSON in pieces gives what working on it whole does."""
    text = data.decode(errors="replace").encode()
    whole = jsonrpc.from_server(data), hashlib.sha256(raw_json.canonical(Raw(text))).digest()
    with mock.patch.object(raw_json, "PIECE", 13), mock.patch.object(jsonrpc, "PIECE", 13):
        assert (jsonrpc.from_server(data), raw_json.exact_digest(text)) == whole


def _split(data):
    """The first three bytes give the sizes of the pieces, and the fourth gives the limit."""
    sizes, whole = itertools.cycle(data[:3]), stretched(data[4:])
    scale, pieces, start = 1 + len(whole) // 400, [], 0
    while start < len(whole):
        pieces.append(whole[start : start + (1 + next(sizes) % 16) * scale])
        start += len(pieces[-1])
    return 1 + sum(data[3:4]) ** 2, whole, pieces


def _kept(message, limit):
    return message if len(message) <= limit else Oversized(message[:EDGE], message[-EDGE:])


@target("012\x03a\r\n\nlonger than the limit\nrest", "012@^a\n^é123456789\n")
def lines(data):
    limit, whole, pieces = _split(data)
    reader = LineReader(limit)
    expected = [_kept(line, limit) for line in whole.split(b"\n")[:-1]]
    assert [line for piece in pieces for line in reader.feed(piece)] == expected


def _standard_events(stream, limit):
    """The HTML standard's steps, over the whole stream. Only `data` may be longer than 4096 bytes."""
    events, data, name, id, last_id, retry = [], [], b"", b"", b"", None
    for number, line in enumerate(re.split(rb"\r\n|\r|\n", stream)[:-1]):
        text = line if number else line.removeprefix("\ufeff".encode())
        field, _, value = text.partition(b":")
        value = value.removeprefix(b" ")
        if not text:
            events += [(name or b"message", _kept(b"\n".join(data), limit))] if data else []
            data, name, last_id = [], b"", id
        elif field == b"data":
            data.append(value)
        elif len(line) > 4096:
            continue
        elif field == b"event":
            name = value
        elif field == b"id" and b"\0" not in value:
            id = value
        elif field == b"retry" and value.isdigit():
            retry = float(value) / 1000
    return events, last_id, retry


@target(
    "012\x04\ufeffid: 1\r\nretry: 50\rdata:\n\n:c\nevent: e\ndata: a\ndata\r\rdata:over the limit here\n\n",
    "012@data: ^a\ndata:^b\n\nid: ^1\n:^c\ndata: x\r\n\r\n",
)
def events(data):
    limit, whole, pieces = _split(data)
    expected = _standard_events(whole, limit)
    for chunks in [whole], pieces:
        reader = EventReader(limit)
        read = [(event.name, event.data) for chunk in chunks for event in reader.feed(chunk)]
        assert (read, reader.last_id, reader.retry) == expected


@target(
    '=?base64?w6k=?=\n{"inputSchema":{"properties":{"a":{"type":"integer","x-mcp-header":"A"}}}}\n{"a":12}',
    '1.0e1\n{"inputSchema":{"properties":{"b":{"properties":{"c":{"type":"string","x-mcp-header":"A"}}}},'
    '"anyOf":[{}]}}\n{"b":{"c":" é"}}',
)
def header_values(data):
    """Lines: a header's value, a tool, and its arguments. What the bridge would send, it would accept."""
    value, tool, arguments, *_ = [*data.split(b"\n"), b"", b""]
    text = data.decode(errors="replace")
    assert headers.decode_value(headers.encode_value(text).encode()) == text
    params = as_object(b'{"arguments":%s}' % arguments.decode(errors="replace").encode()) or {}
    try:
        mirrors = headers.param_headers_of(as_object(tool.decode(errors="replace").encode()) or {})
    except ValueError as reason:
        assert "x-mcp-header" in str(reason)
        return
    with suppress(jsonrpc.ProtocolError):
        headers.check_params({b"mcp-param-a": value}, mirrors, params)
    with suppress(jsonrpc.ProtocolError):
        assert headers.forwarded_params({b"mcp-param-a": value})["mcp-param-a"].isascii()
    sent = {name.encode(): text.encode() for name, text in headers.param_headers(mirrors, params).items()}
    headers.check_params(sent, mirrors, params)


def _exchange(headers):
    scope = {"method": "OPTIONS", "path": "/mcp", "query_string": b"", "client": None}
    return Exchange(scope | {"headers": list(headers.items())}, None, None)


@target("application/json, text/event-stream", "text/*;a=b; q=0.0,\t*/*;q=0.5", "Application/*")
def accept(data):
    """Case does not matter, and a range that names the type outranks all before it."""
    one, other = _exchange({b"accept": data}), _exchange({b"accept": data.swapcase()})
    assert (one.accepts_json, one.accepts_stream) == (other.accepts_json, other.accepts_stream)
    named = _exchange({b"accept": data + b",application/json;q=0,text/event-stream"})
    assert (named.accepts_json, named.accepts_stream) == (False, True)


def _is_ours(authority):
    found = re.fullmatch(r"(?:\[(.*)\]|([^:]*))(:\d*)?", authority.decode("latin-1").lower())
    name = (found[1] or found[2]) if found else ""
    with suppress(ValueError):
        return ipaddress.ip_address(name).is_loopback
    return name in ("localhost", "localhost.", "mcp.example")


@target(
    "localhost:80\nhttp://127.0.0.1:1",
    "[::1]:1\nhttps://mcp.example",
    "MCP.example:1\nhttp://[::1]",
    "a.example",
)
def host_and_origin(data):
    """Lines: Host, and Origin. Only a name of this machine, or an allowed one, gets through."""
    given = dict(zip((b"host", b"origin"), data.split(b"\n"), strict=False))
    try:
        OriginGuard(["mcp.example"], ["https://mcp.example"], []).check(_exchange(given))
    except HttpError as refusal:
        assert refusal.status == 403
        return
    assert _is_ours(given[b"host"])
    assert b"origin" not in given or _is_ours(given[b"origin"].partition(b"://")[2])


class _Claims(Struct):
    data: bytes


_SEALER = Sealer([b"newer", b"older"])
with mock.patch("secrets.token_bytes", bytes):
    _TOKEN = _SEALER.seal("purpose", _Claims(b"claims"))


@target(_TOKEN, _TOKEN + "==", "")
def tokens(data):
    text = data.decode(errors="replace")
    assert _SEALER.open("purpose", text, _Claims) == (_Claims(b"claims") if text == _TOKEN else None)
    assert _SEALER.why_unopened(text).startswith("was ")
    assert _SEALER.open(text, _SEALER.seal(text, _Claims(data)), _Claims) == _Claims(data)


@functools.cache
def scratch():
    folder = tempfile.TemporaryDirectory(prefix="fuzz-config-")
    Path(folder.name, ".vscode").mkdir()
    Path(folder.name, "secret").write_text("0123456789\n")
    Path(folder.name, ".env").write_text("A=1\n")
    return folder


def _load(name, data):
    """Only `ConfigError` comes out. To the loader, no file exists outside a scratch directory."""
    home, read_text = Path(scratch().name), Path.read_text

    def confined(path):
        if not Path(os.path.normpath(path)).is_relative_to(home):
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return path

    def trusting(cafile):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(confined(cafile))

    (home / name).write_bytes(stretched(data))
    with (
        mock.patch.object(os, "environ", {"HOME": str(home), "A": "1"}),
        mock.patch.object(Path, "read_text", lambda path, *args: read_text(confined(path), *args)),
        mock.patch.object(ssl, "create_default_context", trusting),
        suppress(ConfigError),
    ):
        return load(home / name, {})


@target(
    '[servers.a]\ncommand="a"\nargs=["${A}",1]\nenv={B="${file:secret}"}\nenv_file=".env"\nroots=["~/a"]\n'
    'call_timeout=1.5\nhandle_names={open="o"}\nheader_params={t={a="A"}}\nnext={percent=5,command="b"}',
    '[servers.a]\nurl="unix:/s:/mcp"\nheaders={A="${B:-b}"}\nmax_sessions="2"\n'
    'oauth={token_url="https://a.example",client_id="a",client_secret="b",scopes=["a"]}',
    'servers.a={url="https://a.example:1/mcp",ca_file="secret"}',
    'servers={a={command="a"},"a_b"={command="b"},"c.d"={command="c"}}\ngroups={g={servers=["*","a"]}}',
    '[servers.a]\nurl="https://a.example"\nsign_in="shared"\nrevision="2025-06-18"\nlease="turn"\n'
    'sign_in_client={client_id="a",issuer="https://b",redirect_uri="http://127.0.0.1:1/",scopes=["a"]}\n'
    'tools={allow=["a*"],deny=["[b]"]}\nnext={url="http://b",mirror=["a"],mirror_ignore=["a[0].b"]}',
    'auth.tokens.a="b"\ncontrol_socket="c"\nupgrade_timeout=1\n[servers.a]\ncommand="a"\n'
    'per_caller.a={env={B="${A}"},tools={deny=["a"]}}\nnext={command="b",fallback=true,max_error_percent=5}',
    'listen=["[::1]:1","fd://3","unix:s"]\nadmin_listen="a:1"\npublic_url="https://a.example"\n'
    'allowed_origins=["http://a"]\nallowed_hosts=["a"]\nversion=1\nservers.a.command="a"',
    'secret_file="secret"\nfleet={advertise="http://a:1",directory="redis://a:1"}\n'
    'tracing={endpoint="http://a"}\nservers.a.command="a"',
    'auth.tokens.a="b"\nauth.jwt={issuer="https://a"}\nauth.header={name="A",trusted_proxies=["10.0.0.0/8"]}\n'
    'servers.a={command="a",allow=["a"]}',
)
def toml(data):
    _load("bridge.toml", data)


@target(
    '{"mcpServers":{"a b":{"command":"a \'b\'","env":{"A":1,"B":"$A"},"cwd":"a","envFile":".env"},}}',
    '{servers:{a:{type:"sse",url:"http://a/${env:A}",headers:{A:"${userHome}",B:null}}}}//',
    '{mcp:{servers:{a:{command:["cmd","/c","${input:a}"],tools:[]},b:{disabled:true}}},inputs:[1]}',
    '{mcpServers:{a:{httpUrl:"http://a",trust:true},é:{command:"a",args:["${workspaceFolder}"]}}}',
)
def clients_json(data):
    _load(".vscode/mcp.json", data)


@target(
    '{"type":"object","properties":{"a":{"enum":[1,"b"]},"b":{"$ref":"#"}},"required":["a"]}\n'
    '{"properties":{"a":{"const":1},"c":{"items":[]}},"additionalProperties":false}',
    '{"anyOf":[{"$ref":"#/$defs/a"},{"type":"null"}],"not":{"$ref":"#"},'
    '"$defs":{"a":{"minimum":1,"title":"a"}}}\n'
    '{"type":["number"],"minimum":2,"not":{"$ref":"#"},"items":{"oneOf":[true,{"$ref":"#"}]}}',
)
def schemas(data):
    """Lines: two schemas. Any two compare, and none differs from itself."""
    texts = [*data.decode(errors="replace").encode().split(b"\n"), b""]
    old, new = map(value_of, texts[:2])
    for is_input in True, False:
        assert all(encode(change.text) for change in schema_changes(old, new, is_input))
        assert schema_changes(old, value_of(texts[0]), is_input) == []
