"""Clients' JSON files, read as they are and turned into TOML."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.support.clients.modern import Client
from tests.support.real.daemon import run

SAMPLES = sorted((Path(__file__).parent / "client_configs").iterdir())
SERVERS = {
    "files": {
        "command": "npx",
        "args": ["-y", "@modelcontextprotocol/server-filesystem", "/srv/données"],
        "env": {"DEPTH": "3"},
    },
    "remote": {"url": "http://127.0.0.1:9000/mcp", "headers": {"Authorization": "Bearer ${REMOTE_TOKEN}"}},
}
URL = "http://127.0.0.1:8750/servers/files/mcp"
ENTRIES = {
    "claude-code": ("mcpServers", {"type": "http", "url": URL}),
    "cline": ("mcpServers", {"type": "streamableHttp", "url": URL, "autoApprove": [], "timeout": 60}),
    "gemini": ("mcpServers", {"httpUrl": URL, "timeout": 30000}),
    "vscode": ("servers", {"type": "http", "url": URL}),
    "windsurf-saved-on-windows": ("mcpServers", {"serverUrl": URL}),
}


def imported(path):
    """The servers, the notes, and the entries for the client."""
    done = run("import", "--offline", path, env={"REMOTE_TOKEN": "hush", "LC_ALL": "C"})
    assert done.returncode == 0, done.stderr
    assert "hush" not in done.stdout + done.stderr
    notes, _, entries = done.stderr.partition("\nTo point the client at the bridge, give it:\n")
    return tomllib.loads(done.stdout)["servers"], notes.splitlines(), json.loads(entries)


def saved(path, **servers):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"mcpServers": servers}))
    return path


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_every_sample_imports_to_the_same_two_servers_and_is_answered_in_its_own_dialect(sample):
    servers, _, entries = imported(sample)
    servers["files"]["env"]["DEPTH"] = servers["files"]["env"]["DEPTH"].replace("${DEPTH:-3}", "3")
    assert servers == SERVERS
    top, entry = ENTRIES[sample.stem]
    assert entries[top]["files"] == entry


def test_a_file_reads_the_same_however_it_was_saved(tmp_path):
    clean = json.dumps({"mcpServers": SERVERS}, indent=2, ensure_ascii=False)
    edited = "\ufeff// Mine\n" + clean.replace('"3"', "3, /* deep */").replace("\n", "\r\n")
    (path := tmp_path / "mcp").write_bytes(edited.encode())
    assert imported(path)[0] == SERVERS


def test_whatever_is_not_carried_over_is_named(tmp_path):
    path = saved(
        tmp_path / "mcp.json",
        **{
            "Café / bar": {"command": "a"},
            "Cafe-bar": {"command": "cmd", "args": ["/c", "npx", "b"], "env": {"V": 1.10}},
        },
        off={"command": "a", "disabled": True},
        socket={"type": "ws", "url": "ws://127.0.0.1:1"},
        narrow={"command": "npx -y 'a b'", "excludeTools": ["delete"], "timeout": 5, "made\x1bup": 1},
        old={"type": "sse", "url": "http://127.0.0.1:1/sse"},
    )
    path.write_text(path.read_text().replace("1.1", "1.10"))
    servers, notes, entries = imported(path)
    assert servers == {
        "Cafe-bar-2": {"command": "a"},
        "Cafe-bar": {"command": "npx", "args": ["b"], "env": {"V": "1.10"}},
        "narrow": {"command": "npx", "args": ["-y", "a b"]},
        "old": {"url": "http://127.0.0.1:1/sse", "transport": "sse"},
    }
    said = [
        "named Cafe-bar-2",
        "cmd /c",
        "off: not carried over. It is disabled",
        "'ws'",
        "split into",
        "restricts the server's tools",
        "call_timeout",
        "made\\u001bup",
    ]
    assert [part in note for part, note in zip(said, notes, strict=True)] == [True] * len(said)
    assert entries["mcpServers"]["narrow"]["excludeTools"] == ["delete"]


def test_what_only_looks_like_a_placeholder_or_a_command_line_is_left_alone(tmp_path):
    remote = {"command": "npx", "args": ["Authorization:${AUTH}"], "env": {"AUTH": "Bearer a"}}
    spaced = {"command": "${userHome}/Application Support/server", "disabledTools": ["*"]}
    path = saved(
        tmp_path / ".cursor" / "mcp.json",
        remote=remote,
        spaced=spaced,
        files={"command": "a", "args": ["${workspaceFolder}"]},
    )
    done = run("import", "--offline", path, env={"HOME": str(tmp_path)})
    assert tomllib.loads(done.stdout)["servers"] == {
        "remote": remote | {"args": ["Authorization:$${AUTH}"]},
        "spaced": {"command": "${HOME}/Application Support/server"},
        "files": {"command": "a", "args": ["${WORKSPACE_FOLDER}"]},  # a global file has no project
    }
    assert "disabledTools: not carried over" in done.stderr


def test_a_placeholder_stays_a_variable_and_is_never_sent_unfilled(tmp_path):
    headers = {"A": "${input:api-key}", "B": "Bearer $TOKEN_HERE", "C": "pa$sword"}
    args = ["${workspaceFolder}${/}x", "${userHome}", "echo $HOME"]
    path = saved(
        tmp_path / ".vscode" / "mcp.json",
        a={"url": "http://127.0.0.1:1", "headers": headers},
        b={"command": "sh", "args": args},
    )
    servers, notes, _ = imported(path)
    assert servers["a"]["headers"] == {"A": "${INPUT_API_KEY}", "B": "Bearer ${TOKEN_HERE}", "C": "pa$sword"}
    assert servers["b"]["args"] == [f"{tmp_path}/x", "${HOME}", "echo $HOME"]
    assert servers["b"]["cwd"] == str(tmp_path)
    assert "Set the variable INPUT_API_KEY" in notes[0]
    refused = run("serve", "--config", path)
    assert (refused.returncode, "the variable INPUT_API_KEY is not set" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('{"mcpServers": {', "not valid JSON: line 1"),
        ('{"mcpServers": {"a": {}, "a": {}}}', 'Duplicate key "a"'),
        ('{"theme": "dark"}', 'no "mcpServers" or "servers"'),
        ('{"mcpServers": {"a": {"disabled": true}}}', "no server that can be carried over"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "a.args: this must be a list"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, text, says):
    (path := tmp_path / "mcp.json").write_text(text)
    for done in run("import", "--offline", path), run("check", "--config", path):
        assert (done.returncode, done.stdout) == (2, "")
        assert f"{path}: " in done.stderr
        assert says in done.stderr


async def test_serve_and_check_take_a_clients_file_as_it_is(site, serve):
    (site.directory / ".env").write_bytes(
        b'\xef\xbb\xbf# Keys\r\nexport A="from the file"\r\nB=overridden\r\n'
    )
    entry = site.puppet().table | {"envFile": ".env", "env": {"B": "${env:SET}"}, "disabledTools": ["x"]}
    path = saved(site.directory / "mcp.json", **{"my server": entry})
    checked = run("check", "--config", path, env={"SET": "set"})
    assert (checked.returncode, checked.stdout.splitlines()[1].split()[:2]) == (0, ["my-server", "ok"])
    assert "disabledTools: not carried over" in checked.stderr
    daemon = serve("--config", path, env={"SET": "set"})
    [seen] = (await Client(daemon.url).call(["environment"])).report["answers"]
    assert (seen["A"], seen["B"]) == ("from the file", "set")
    assert "disabledTools" in daemon.events("read a client's file")[0]["note"]
