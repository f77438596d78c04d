"""Reading a configuration file, and what is said of each mistake in one."""

import json
import sys
import tomllib

import pytest

from bridge.cli.main import main
from bridge.config.load import load
from bridge.core.errors import ConfigError

COMMAND = f'[servers.a]\ncommand = "{sys.executable}"\n'
URL = '[servers.a]\nurl = "http://127.0.0.1:1/mcp"\n'
NEXT = COMMAND + '[servers.a.next]\ncommand = "b"\n'
GROUP = "[groups.g]\nservers = "
OAUTH = 'oauth = { token_url = "http://127.0.0.1:1", client_id = "a", client_secret = "hush" }\n'


MISTAKES = [
    ("", "servers: add a table"),
    ("listen = ", "not valid TOML: Invalid value (at end of document)"),
    ("listen = “x”", "Replace the left double quotation mark there."),
    ("version = 2\n" + COMMAND, "version: this release reads only format 1"),
    ('version = "1"\n' + COMMAND, "version: write a number, without quotation marks."),
    ('[server.a]\ncommand = "x"', "server: there is no such key here. The nearest is servers."),
    ('[[servers]]\ncommand = "x"', "servers: write each server as a table"),
    ('[servers."my files"]\ncommand = "x"', 'servers."my files": a name is part of a URL'),
    (
        COMMAND + "max_session = 1",
        "servers.a.max_session: there is no such key here. The nearest is max_sessions.",
    ),
    (
        COMMAND + 'listen = "127.0.0.1:1"',
        "servers.a.listen: there is no such key here. Put it above the first",
    ),
    (COMMAND + 'tools = ["hush"]', "servers.a.tools: this must be a table, like { allow"),
    (COMMAND + 'tools = { deny = "hush" }', "servers.a.tools.deny: this must be a list of strings"),
    (
        COMMAND + "tools = { alow = [] }",
        "servers.a.tools.alow: there is no such key here. The nearest is allow.",
    ),
    (COMMAND + "per_caller.b.tools.allow = []", "servers.a.per_caller: no caller has a name"),
    (COMMAND + "fallback = true", "fallback: there is no such key here. Put it under [servers.NAME.next]."),
    (NEXT + "mirrors = true", "next.mirrors: there is no such key here. The nearest is mirror."),
    (NEXT + 'mirror = "search"', "next.mirror: this must be true or false, or a list of strings"),
    (NEXT + 'mirror = ["get_*"]', "next.mirror: name each tool in full"),
    (NEXT + 'mirror_ignore = ["$.time"]', "next.mirror_ignore: write each path with dots"),
    (NEXT + 'mirror_ignore = [""]', "next.mirror_ignore: write each path with dots"),
    (NEXT + 'max_error_percent = "5%"', "next.max_error_percent: this must be a number from 0 up to 100"),
    (NEXT + "max_error_percent = 100", "next.max_error_percent: no side can have more errors than that"),
    (COMMAND + 'next = { command = "b", tools = {} }', "servers.a.next.tools: both sides have the same"),
    (
        COMMAND + 'next = { command = "b", per_caller.c.tools = {} }',
        "next.per_caller.c.tools: both sides have",
    ),
    (COMMAND + GROUP + '["ab"]', "groups.g.servers: no server is named 'ab'. The nearest is a."),
    (COMMAND + GROUP + '["a", "a"]', "groups.g.servers: 'a' is there twice"),
    (COMMAND + GROUP + "[]", "groups.g.servers: this must be a list of one or more strings"),
    (COMMAND + "[groups.g]", "groups.g.servers: add this key"),
    (
        COMMAND + GROUP + '["a"]\nallow = []',
        "groups.g.allow: there is no such key here. Put it under each member",
    ),
    (COMMAND + '[groups.a]\nservers = ["a"]', "groups.a: a server has this name too"),
    (COMMAND + '[groups."a/b"]\nservers = ["a"]', 'groups."a/b": a name is part of a URL'),
    (COMMAND + COMMAND.replace(".a]", ".a__b]") + GROUP + '["*"]', "the names a and a__b clash"),
    (COMMAND + COMMAND.replace(".a]", ".a_]") + GROUP + '["*"]', "the names a and a_ clash"),
    (URL + "forward_auth = true\n" + GROUP + '["a"]', "a has forward_auth, so it cannot join"),
    (URL + "forward_auth = true\n" + GROUP + '["*"]', "none can join"),
    (COMMAND + 'name = "b"', "servers.a.name: there is no such key"),
    (COMMAND + 'sessions = "stiky"', 'servers.a.sessions: this must be "'),
    (COMMAND + 'call_timeout = "10s"', "servers.a.call_timeout: this must be a number above 0"),
    (COMMAND + "max_sessions = 1.5", "servers.a.max_sessions: this must be a whole number, 1 or more"),
    (COMMAND + 'args = "-y hush"', "servers.a.args: this must be a list of strings"),
    (COMMAND + 'env = { A = "\\u0000" }', "servers.a.env: remove the NUL"),
    (COMMAND + 'env = { A = "${UNSET_HERE}" }', "servers.a.env.A: the variable UNSET_HERE is not set"),
    (COMMAND + 'env = { A = "${hush hush" }', "servers.a.env.A: write ${VAR}"),
    (COMMAND + 'env = { A = "${file:missing}" }', "missing: No such file"),
    (COMMAND + 'url = "http://127.0.0.1:1"', "servers.a: give the server either a command or a url"),
    (COMMAND + 'allow = ["ada"]', "servers.a.allow: no caller has a name. Add tokens"),
    (URL.replace("0.1", "0.256"), "servers.a.url: this must look like"),
    (URL + 'oauth = { token_url = "https://a" }', "servers.a.oauth.client_id: add this key"),
    (URL + OAUTH.replace("127.0.0.1", "id.example"), "servers.a.oauth.token_url: use https"),
    (
        URL + OAUTH.replace(" }", ', params = { client_id = "b" } }'),
        "oauth.params.client_id: the bridge sets",
    ),
    (URL + OAUTH + 'headers = { authorization = "hush" }', "both set Authorization"),
    (URL + 'forward_auth = true\n[auth]\ntokens = { a = "hush" }', "servers.a.forward_auth: the server then"),
    (URL + "forward_auth = true\nisolate_callers = false", "callers cannot share sessions"),
    ('listen = "localhost"\n' + URL, "listen: this must be HOST:PORT"),
    ('listen = "0.0.0.0:1"\n' + URL, "listen: anyone who can reach this address"),
    ('admin_listen = "0.0.0.0:1"\n' + URL, "admin_listen: off loopback this needs tokens"),
    ("anonymous = true\n" + URL, "anonymous: there is no such key here. Put it under [auth]."),
    ('public_url = "mcp.example.com"\n' + URL, "public_url: this must look like"),
    ('allowed_origins = ["https://a.example/app"]\n' + URL, "allowed_origins: give only the scheme"),
    ('tls_cert = "cert.pem"\n' + URL, "tls_key: add this key"),
    ('tls_cert = "bridge.toml"\ntls_key = "bridge.toml"\n' + URL, "tls_cert: cannot load"),
    (URL + '[auth]\ntokens = { a = "hush", b = "hush" }', "auth.tokens.b: a has the same token"),
    (URL + '[auth]\ntokens = { a = "" }', "auth.tokens.a: give a name and a token"),
    (
        URL + '[auth]\nheader = { name = "X", trusted_proxies = ["nginx"] }',
        "trusted_proxies: give IP addresses",
    ),
    (URL + '[auth.jwt]\nissuer = "https://a"\nscopes = ["a b"]', "auth.jwt.scopes: give each scope"),
]


@pytest.mark.parametrize(("text", "says"), MISTAKES, ids=[says[:40] for _, says in MISTAKES])
def test_a_mistake_names_the_file_the_key_and_the_fix_but_no_value(tmp_path, capsys, text, says):
    (path := tmp_path / "bridge.toml").write_text(text)
    assert main(["check", "--offline", "--config", str(path)]) == 2
    stderr = capsys.readouterr().err
    assert stderr.startswith(f"mcp-bridge: {path}: ")
    assert says in stderr
    assert "hush" not in stderr


DOTTED = 'servers.a.command = "a"\n'
UNUSABLE = [
    ('{"servers": {"a": {"command": "a", "envFile": "\\u0000"}}}', "servers.a.env_file: remove the NUL"),
    ('servers.a = { url = "https://a.example", ca_file = "\\u0000" }', "servers.a.ca_file: remove the NUL"),
    (DOTTED + 'fleet.ca_file = "\\u0000"', "fleet.ca_file: remove the NUL"),
    (DOTTED + 'state_dir = "\\u0000"', "state_dir: remove the NUL"),
    ('{"servers": {"a": {"command": "a", "envFile": "\\ud83d"}}}', "env_file: this holds half a surrogate"),
    ('{"servers": {"a": {"command": "a", "env": {"\\ud83d": "b"}}}}', "this holds half a surrogate"),
    (DOTTED + "version = " + "9" * 5000, "this is not valid TOML"),
    (DOTTED + "listen = 0x" + "9" * 5000, "listen: this number is too long"),
]


@pytest.mark.parametrize(("text", "says"), UNUSABLE, ids=[says for _, says in UNUSABLE])
def test_a_value_that_nothing_can_use_is_a_mistake_in_the_file(tmp_path, text, says):
    (path := tmp_path / "config").write_text(text)
    with pytest.raises(ConfigError, match=says):
        load(path, {})


def test_an_escaped_emoji_in_a_clients_file_is_one_character_and_half_of_one_elsewhere_is_harmless(tmp_path):
    document = {"mcpServers": {"a": {"command": "a", "args": ["/srv/😀"]}}, "history": ["\ud83d"]}
    (path := tmp_path / "mcp.json").write_text(json.dumps(document))
    assert load(path, {}).servers[0].args == ("/srv/😀",)


@pytest.mark.parametrize(
    ("depth", "says"), [(50, "a: there is no such key here"), (900, "its tables are nested too deeply")]
)
def test_tables_that_are_nested_too_deeply_are_a_mistake_of_their_own(tmp_path, depth, says):
    # A header and a key each give half of the depth, since tomllib may itself refuse a key of 1,000 parts.
    key = ".".join("a" * depth)
    (path := tmp_path / "config").write_text(f"{DOTTED}[{key}]\n{key} = 1")
    with pytest.raises(ConfigError, match=says):
        load(path, {})


def test_one_key_of_very_many_parts_is_refused_by_the_bridge_if_not_by_tomllib(tmp_path):
    (path := tmp_path / "config").write_text(text := DOTTED + "a." * 1500 + "a = 1")
    try:
        tomllib.loads(text)
        says = "its tables are nested too deeply"
    except RecursionError:
        says = "this is not valid TOML: .*more than the allowed"
    with pytest.raises(ConfigError, match=says):
        load(path, {})
