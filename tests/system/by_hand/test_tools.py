"""`tools`, and the ways to name a server."""

import json
import socket

import pytest

from tests.support.real.daemon import alive, run
from tests.support.sign_in.issuer import add_protected


def named(*names):
    return [{"name": name, "inputSchema": {"type": "object"}} for name in names]


def names_in(done):
    assert done.returncode == 0, done.stderr
    return [tool["name"] for tool in json.loads(done.stdout)["tools"]]


def test_every_page_is_shown_readably_and_as_json_unchanged(hand, era, over):
    find = {
        "name": "find",
        "description": "Finds things.\n\n    Quickly\x1b[2J.",
        "annotations": {"readOnlyHint": True},
        "inputSchema": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "What to find"},
                "tags": {"anyOf": [{"type": "array", "items": {"type": "string"}}, {"type": "null"}]},
                "page": {"$ref": "#/$defs/Page"},
            },
            "required": ["query"],
            "$defs": {"Page": {"properties": {"order": {"enum": ["up", "down"], "default": "up"}}}},
        },
        "x-vendor": 10**30,
    }
    drop = {"name": "drop\x9b", "annotations": {"destructiveHint": True}, "inputSchema": {}}
    pages = {
        "first": [{"result": {"tools": [find], "nextCursor": "2"}}],
        "2": [{"result": {"tools": [drop]}}],
    }
    server = hand(era=era, over=over, on={"tools/list": [["page", pages]]})
    assert server.tools().stdout.splitlines()[1:] == [
        "",
        "find (read-only)",
        "  Finds things.",
        "",
        "  Quickly\\x1b[2J.",
        "  - query: string, required",
        "      What to find",
        "  - tags: string[] | null",
        "  - page: object",
        '  - page.order: "up" | "down", default up',
        "",
        "drop\\x9b (destructive)",
    ]
    as_json = server.tools("--json").stdout
    assert (json.loads(as_json), "\x9b" in as_json) == ({"tools": [find, drop]}, False)
    assert server.puppet.runs == 0


def test_a_failed_start_shows_the_servers_stderr_and_leaves_no_child(hand):
    server = hand(at_start=[["stderr", "no licence\x1b[2J"], ["exit"]])
    done = server.tools()
    assert (done.returncode, done.stdout) == (1, "")
    assert "exited with status 3" in done.stderr
    assert done.stderr.endswith("\n  | no licence\\x1b[2J\n")
    assert not any(map(alive, server.puppet.pids))


def test_a_url_that_refuses_connections_is_status_1():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        done = run("tools", "--json", "--url", f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp")
    assert (done.returncode, json.loads(done.stdout)["error"]["data"]["reason"]) == (1, "unreachable")


def test_one_server_of_a_file_is_used_whatever_is_wrong_with_the_rest(site):
    following = site.puppet(era="modern", tools=named("new", "secret"))
    keys = {"allow": ["ada"], "tools": {"deny": ["secret"]}, "next": following.table | {"callers": ["ada"]}}
    current = site.add("a", keys, tools=named("old", "secret"))
    site.config["servers"]["broken"] = {"comand": "${NOT_SET}"}
    site.config["auth"] = {"tokens": {"ada": "${NOT_SET}"}}
    file = ["--config", site.write(), "--server"]
    assert names_in(run("tools", "--json", *file, "a")) == ["old"]
    assert names_in(run("tools", "--json", *file, "a.next")) == ["new"]
    withheld, broken, unknown = (
        run("call", "secret", "{}", *file, "a"),
        *(run("tools", *file, name) for name in ("broken", "b")),
    )
    assert (withheld.returncode, "filter withholds" in withheld.stderr, current.runs) == (2, True, 0)
    assert (broken.returncode, "NOT_SET is not set" in broken.stderr) == (2, True)
    assert (unknown.returncode, "It has a, broken, a.next." in unknown.stderr) == (2, True)


def test_a_server_of_a_clients_file_gets_the_environment_but_not_another_servers_key(site, tmp_path):
    entries = {
        "My Server": site.puppet().table,
        "other": {"command": "other", "env": {"KEY": "${THEIR_KEY}", "MORE": "${NOT_SET}"}},
        "odd": {"type": "ws", "url": "ws://127.0.0.1"},
    }
    (path := tmp_path / "mcp.json").write_text(json.dumps({"mcpServers": entries}))
    flags = ["--config", path, "--server", "My Server", "--env", "FLAG=${as is}"]
    done = run("call", "run", 'script:=[["environment"]]', *flags, env={"THEIR_KEY": "k" * 20, "MINE": "1"})
    [seen] = json.loads(done.stdout)["answers"]
    assert (seen["MINE"], seen["FLAG"], "THEIR_KEY" in seen) == ("1", "${as is}", False)


def test_a_running_bridges_group_can_be_used_and_no_legacy_client_is_counted(site):
    typed = {"name": "add", "inputSchema": {"type": "object", "properties": {"n": {"type": "integer"}}}}
    puppet = site.add("a", tools=[typed])
    site.add("down", at_start=[["exit"]])
    url = site.group().start().url("team")
    listed = run("tools", "--json", "--url", url)
    assert (names_in(listed), "leaves out down" in listed.stderr) == (["a__add"], True)
    assert run("call", "add", "n=5", "--url", url).returncode == 0
    assert puppet.received("tools/call")[0]["params"]["arguments"] == {"n": 5}
    calls = [event for event in site.daemon.events("call") if event["method"] == "tools/call"]
    assert [event["era"] for event in calls] == ["modern"]


def test_a_401_opens_the_browser_once(site, browser, era):
    guard = add_protected(site, era=era, tools=named("run"))
    assert names_in(run("tools", "--json", "--url", guard.url)) == ["run"]
    assert run("call", "run", "--url", guard.url).returncode == 0
    assert (len(browser.urls), guard.users_of("run")) == (1, ["ada"])


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        (["tools"], "Name the server"),
        (["tools", "--server", "a"], "goes with --config"),
        (["tools", "--config", "x.toml", "--", "sh"], "with --config, this goes in the file"),
        (["call", "run", "python", "server.py"], "goes after --"),
        (["call", "a=1", "--", "sh"], "name first"),
        (["call", "run", "{", "--", "sh"], "The arguments: "),
        (["call", "run", "{}", "a=1", "--", "sh"], "either KEY=VALUE words or one JSON object"),
        (["call", "run", "--jsno", "a=1", "--", "sh"], "the nearest is --json"),
    ],
)
def test_bad_usage_is_status_2(words, advice):
    done = run(*words)
    assert (done.returncode, advice in done.stderr) == (2, True), done.stderr


def test_an_era_that_was_forced_once_is_not_remembered(site):
    site.add("a")
    url = site.start().url("a")
    assert " speaks 2025-11-25" in run("tools", "--era", "legacy", "--url", url).stdout
    assert " speaks 2026-07-28" in run("tools", "--url", url).stdout


def test_a_running_bridges_reason_is_given_without_trying_each_revision(site):
    site.add("down", at_start=[["exit"]])
    done = run("tools", "--url", site.start().url("down"))
    assert (done.returncode, "exited" in done.stderr, "set revision" in done.stderr) == (1, True, False)
    assert [event["method"] for event in site.daemon.events("call")] == ["server/discover", "initialize"]
