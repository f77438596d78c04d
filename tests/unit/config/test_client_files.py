"""Reading the files in which MCP clients list their servers."""

import json

import json5
import pytest
import tomli_w

from bridge.cli.main import main
from bridge.config.load import load
from bridge.core.errors import ConfigError

URL = "http://127.0.0.1:1/mcp"


def written(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    dump = tomli_w.dumps if path.suffix == ".toml" else json.dumps
    path.write_text(dump(document))
    return path


def saved(path, entry, top="mcpServers", **others):
    return written(path, {top: {"a": entry}, **others})


def server_of(*args, **others):
    [server] = load(saved(*args, **others), {}).servers
    return server


@pytest.mark.parametrize(
    ("name", "entry", "variable"),
    [
        (".cursor/mcp.json", {"url": URL}, "${env:KEY}"),
        (".roo/mcp.json", {"type": "streamable-http", "url": URL}, "${env:KEY}"),
        (".gemini/settings.json", {"httpUrl": URL}, "${KEY}"),
    ],
)
def test_each_clients_way_to_name_a_url_and_a_variable_is_read(tmp_path, monkeypatch, name, entry, variable):
    monkeypatch.setenv("KEY", "filled")
    settings = load(saved(tmp_path / name, entry | {"headers": {"Key": variable}}), {})
    [server] = settings.servers
    assert (server.url, server.headers, server.transport) == (URL, {"Key": "filled"}, "auto")
    assert settings.notes == ()


@pytest.mark.parametrize("restriction", [{"sandboxEnabled": True}, {"includeTools": {"x": True}}], ids=str)
def test_a_restriction_in_a_clients_file_is_never_dropped_silently(tmp_path, restriction):
    path = saved(tmp_path / "mcp.json", {"command": "a"} | restriction, sandbox={"network": {}})
    whole, own = load(path, {}).notes
    assert whole.startswith("sandbox: not carried over. It confines")
    assert own.startswith(f"mcpServers.a.{next(iter(restriction))}: not carried over. I")


# Projects


@pytest.mark.parametrize(
    ("name", "top"),
    [
        (".mcp.json", "mcpServers"),
        (".codex/config.toml", "mcp_servers"),
        (".github/mcp.json", "mcpServers"),
        (".kiro/settings/mcp.json", "mcpServers"),
        (".opencode/opencode.json", "mcp"),
        (".zed/settings.json", "context_servers"),
        ("opencode.jsonc", "mcp"),
    ],
)
def test_a_projects_server_starts_in_the_project(tmp_path, name, top):
    project = tmp_path / "odd ${name}"
    assert server_of(project / name, {"command": "a"}, top).cwd == str(project)
    assert server_of(project / name, {"command": "a", "cwd": "b"}, top).cwd == str(project / "b")


@pytest.mark.parametrize(
    ("name", "top"),
    [
        (".claude.json", "mcpServers"),
        (".codex/config.toml", "mcp_servers"),
        (".config/opencode/opencode.json", "mcp"),
        (".kiro/settings/mcp.json", "mcpServers"),
    ],
)
def test_a_users_own_file_has_no_project(tmp_path, monkeypatch, name, top):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert server_of(tmp_path / name, {"command": "a"}, top).cwd is None


@pytest.mark.parametrize("name", ["db", "mcp", "servers"])
def test_a_plugins_file_needs_no_wrapper_and_knows_its_root(tmp_path, name):
    (path := tmp_path / ".mcp.json").write_text(json.dumps({name: {"command": "${CLAUDE_PLUGIN_ROOT}/run"}}))
    [server] = load(path, {}).servers
    assert (server.name, server.command) == (name, f"{tmp_path}/run")


def test_a_plugin_is_not_taken_for_the_project_that_it_serves(tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_PROJECT_DIR", "/elsewhere")
    entry = {"command": "${CLAUDE_PROJECT_DIR}"}
    assert server_of(tmp_path / ".mcp.json", entry).command == str(tmp_path)
    (tmp_path / ".claude-plugin").mkdir()
    assert server_of(tmp_path / ".mcp.json", entry).command == "/elsewhere"


# Codex, opencode and Zed


def test_codex_names_its_variables_in_keys_and_fills_in_no_others(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "filled")
    path = tmp_path / "config.toml"
    env = {"env": {"A": "${KEY}", "B": "$KEY"}, "env_vars": ["KEY", {"name": "A"}]}
    local = server_of(path, {"command": "a", "startup_timeout_sec": 2.5, **env}, "mcp_servers", model="m")
    assert (local.env, local.start_timeout) == ({"KEY": "filled", "A": "${KEY}", "B": "$KEY"}, 2.5)
    headers = {"http_headers": {"A": "a"}, "env_http_headers": {"B": "KEY"}, "bearer_token_env_var": "KEY"}
    remote = server_of(path, {"url": URL, "tool_timeout_sec": 90, **headers}, "mcp_servers")
    assert remote.headers == {"A": "a", "B": "filled", "Authorization": "Bearer filled"}
    assert remote.call_timeout == 90


def test_the_name_of_a_variable_cannot_become_a_file_to_read(tmp_path):
    (tmp_path / "key").write_text("hush")
    with pytest.raises(ConfigError, match="the variable FILE_KEY is not set"):
        server_of(tmp_path / "config.toml", {"url": URL, "bearer_token_env_var": "file:key"}, "mcp_servers")


def test_our_own_file_with_codexs_word_for_servers_is_refused_and_not_served_without_its_auth(tmp_path):
    with pytest.raises(ConfigError, match=r"mcp_servers: .* The nearest is servers"):
        server_of(tmp_path / "bridge.toml", {"command": "a"}, "mcp_servers", auth={"tokens": {"a": "b"}})


def test_opencodes_variables_and_files_are_filled_in(tmp_path, monkeypatch):
    monkeypatch.setenv("KEY", "filled")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "key").write_text("read\n")
    env = {"A": "{env:KEY}", "B": "{file:./key}", "C": "{file:~/key}", "D": "${KEY}"}
    entry = {"type": "local", "command": ["a", "b c"], "environment": env}
    server = server_of(tmp_path / "opencode.json", entry, "mcp")
    assert (server.command, server.args) == ("a", ("b c",))
    assert server.env == {"A": "filled", "B": "read", "C": "read", "D": "${KEY}"}


COMMAND = {"args": ["${b}"], "env": {"C": "d"}}


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "a", **COMMAND},
        {"source": "custom", "enabled": True, "command": "a", **COMMAND},
        {"command": {"path": "a", **COMMAND}, "settings": {}},
    ],
)
def test_each_of_zeds_ways_to_write_a_command_is_read(tmp_path, entry):
    settings = load(
        saved(tmp_path / "settings.json", entry, "context_servers", theme="One", vim_mode=True), {}
    )
    [server] = settings.servers
    assert (server.command, server.args, server.env) == ("a", ("${b}",), {"C": "d"})
    assert settings.notes == ("theme, vim_mode: not carried over.",)


# Variables and syntax


@pytest.mark.parametrize(("name", "top"), [("bridge.toml", "servers"), ("mcp.json", "mcpServers")])
def test_all_unset_variables_are_named_at_once(tmp_path, name, top):
    servers = {
        "a": {"command": "a", "args": ["${UNSET_1}${UNSET_2}", "${UNSET_3:-}"]},
        "b": {"url": URL, "headers": {"A": "${UNSET_1}", "B": "${UNSET_4}"}},
    }
    with pytest.raises(ConfigError) as caught:
        load(written(tmp_path / name, {top: servers}), {})
    assert str(caught.value).endswith(
        "servers.a.args: the variable UNSET_1 is not set, nor is UNSET_2 (servers.a.args), "
        "nor is UNSET_4 (servers.b.headers.B). Set them, or write ${UNSET_1:-default}."
    )


def test_json_with_comments_or_a_slip_never_goes_to_the_slow_parser(tmp_path, monkeypatch):
    monkeypatch.delattr(json5, "loads")
    text = (
        '/* a\n"b */ {"mcpServers": {"a": { // c\n"command": "a", "args": ["//,]", "\\"/*", 1.10, /**/],},}}'
    )
    (path := tmp_path / ".claude.json").write_text(text)
    assert load(path, {}).servers[0].args == ("//,]", '"/*', "1.10")
    for slip in text[:-1], text.replace('"a",', '"a"'):
        path.write_text(slip)
        with pytest.raises(ConfigError, match="not valid JSON: line 3"):
            load(path, {})


def test_json5_is_read_too(tmp_path):
    (path := tmp_path / "mcp.json").write_text("{mcpServers: {a: {command: 'a//b'}}}")
    assert load(path, {}).servers[0].command == "a//b"


# Tool filters

TOOLS = ["read", "read_all", "write", "r*", "[w]rite"]


def offered(server):
    return [tool for tool in TOOLS if not server.tools or server.tools.admits(tool)]


@pytest.mark.parametrize(
    ("keys", "tools"),
    [
        ({"includeTools": ["read(a)", "write"], "excludeTools": ["write"]}, ["read"]),
        ({"enabled_tools": ["read", "write"], "disabled_tools": ["read"]}, ["write"]),
        ({"disabledTools": ["r*", "[w]rite", "rea?"]}, ["read", "read_all", "write"]),
        ({"disabledTools": ["*"]}, []),
        ({"disabledTools": []}, TOOLS),
        ({"tools": ["r*"]}, ["r*"]),
        ({"tools": "read, write"}, ["read", "write"]),
        ({"tools": ["*"]}, TOOLS),
        ({"tools": []}, []),
        ({"tools": ["read", "write"], "enabledTools": ["read", "read_all"]}, ["read"]),
        ({"autoApprove": ["read"], "alwaysAllow": ["read"]}, TOOLS),
        ({"tools": {"read": {"approval_mode": "approve"}}}, TOOLS),
    ],
    ids=str,
)
def test_an_entrys_lists_hide_the_same_tools_in_the_bridge(tmp_path, keys, tools):
    assert offered(server_of(tmp_path / "mcp.json", {"command": "a"} | keys)) == tools


@pytest.mark.parametrize(
    ("keys", "tools"),
    [
        ({"tools": {"write": False, "b_*": False}}, TOOLS),
        ({"tools": {"a*": False}}, []),
        ({"tools": {"?_read*": False, "a_[w]rite": False}}, ["write", "r*"]),
        ({"tools": {"*_read": False, "*_all": False}}, ["write", "r*", "[w]rite"]),
        ({"tools": {"*": False, "a_read*": True, "a_read_all": False}}, ["read"]),
        (
            {"tools": {"a_read": False, "a_write": False, "a_rea*": True}},
            ["read", "read_all", "r*", "[w]rite"],
        ),
        ({"tools": {"a_read": False, "*": True}}, TOOLS),
        ({"tools": {"a_*": False}, "permission": {"a_write": "ask"}}, ["write"]),
        ({"permission": {"a_r*": {"*": "deny"}, "bash": {"rm *": "deny"}}}, ["write", "[w]rite"]),
        ({"permission": "deny"}, []),
    ],
    ids=str,
)
def test_opencodes_rules_hide_the_same_tools_in_the_bridge(tmp_path, keys, tools):
    settings = load(saved(tmp_path / "opencode.json", {"command": ["a"]}, "mcp", **keys), {})
    assert (offered(settings.servers[0]), settings.notes) == (tools, ())


@pytest.mark.parametrize("exception", ["a_read", "a_read*"])
def test_rules_that_the_bridge_cannot_express_stay_strict_and_are_named(tmp_path, exception):
    keys = {"tools": {"a_r*": False, exception: True}, "agent": {"plan": {"tools": {"a_write": False}}}}
    settings = load(saved(tmp_path / "opencode.json", {"command": ["a"]}, "mcp", **keys), {})
    assert offered(settings.servers[0]) == ["write", "[w]rite"]
    agents, rule = settings.notes
    assert "not one for each agent" in agents
    assert "in spite of r*" in rule


@pytest.mark.parametrize(
    ("name", "keys", "tools"),
    [
        ("write", {}, ["read", "read_all", "r*", "[w]rite"]),
        ("mine", {"enable_all_context_servers": True}, ["read", "read_all", "r*", "[w]rite"]),
        ("mine", {}, ["read"]),
    ],
)
def test_zeds_default_profile_hides_the_same_tools_in_the_bridge(tmp_path, name, keys, tools):
    profile = {"context_servers": {"a": {"tools": {"read": True, "write": False}}}} | keys
    agent = {"default_profile": name, "profiles": {name: profile}}
    assert (
        offered(server_of(tmp_path / "settings.json", {"command": "a"}, "context_servers", agent=agent))
        == tools
    )


# Well-known servers


@pytest.fixture
def imported(capsys):
    """Returns the server that `import` writes for an entry, and the text that it is in."""

    def run(path, entry):
        assert main(["import", "--offline", str(saved(path, entry))]) == 0
        (output := path.with_name("bridge.toml")).write_text(text := capsys.readouterr().out)
        return load(output, {}).servers[0], text

    return run


def test_a_file_that_is_served_as_it_is_gets_only_advice(tmp_path):
    path = saved(tmp_path / "mcp.json", {"command": "npx", "args": ["@playwright/mcp"]})
    [server], [note] = (settings := load(path, {})).servers, settings.notes
    assert (server.sessions, server.args, "mcp-bridge import" in note) == (
        "pooled",
        ("@playwright/mcp",),
        True,
    )
    assert load(path, {}, local=True).notes == ()


@pytest.mark.parametrize(
    ("line", "sessions", "at_once", "added"),
    [
        ("npx -y @modelcontextprotocol/server-memory@1.0", "single", 1, ""),
        ("docker run -i mcp/memory:latest", "single", 1, ""),
        ("/usr/bin/mcp-server-filesystem /srv", "single", 1, ""),
        ("node /a/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js /srv", "single", 1, ""),
        ("npx @playwright/mcp@latest --headless", "sticky", None, " --isolated"),
        ("docker run -i mcr.microsoft.com/playwright/mcp", "sticky", None, " --isolated"),
        ("npx @playwright/mcp --isolated --config a.json", "sticky", None, ""),
        ("npx @playwright/mcp --user-data-dir=/srv/profile", "single", None, ""),
        ("npx @playwright/mcp --extension", "single", None, ""),
        ("npx @playwright/mcp-other", "pooled", None, ""),
        ("uvx mcp-server-git --repository /src/playwright-mcp", "pooled", None, ""),
        ("docker run -w /srv/mcp/memory other", "pooled", None, ""),
    ],
)
def test_a_well_known_server_is_known_however_it_is_started(
    tmp_path, imported, line, sessions, at_once, added
):
    command, *args = line.split()
    server, _ = imported(tmp_path / "mcp.json", {"command": command, "args": args})
    assert (server.sessions, server.max_concurrent_calls, server.roots) == (sessions, at_once, "none")
    assert " ".join([server.command, *server.args]) == line + added


def test_playwright_keeps_a_profile_that_a_variable_names(tmp_path, imported):
    entry = {"command": "playwright-mcp", "env": {"PLAYWRIGHT_MCP_USER_DATA_DIR": "/srv/profile"}}
    server, _ = imported(tmp_path / "mcp.json", entry)
    assert (server.sessions, server.args) == ("single", ())


def test_filesystem_without_a_directory_gets_the_project_and_never_the_clients_choice(tmp_path, imported):
    entry = {
        "command": "npx",
        "args": ["-p", "@modelcontextprotocol/server-filesystem", "mcp-server-filesystem"],
    }
    assert imported(tmp_path / ".mcp.json", entry)[0].roots == (str(tmp_path),)
    server, text = imported(tmp_path / "mcp.json", entry)
    assert (server.roots, "add yours to args" in text) == ("none", True)
