"""What `check` and `status` find wrong with a rollout, a caller or a server."""

import json

import pytest

from tests.support.groups import tool
from tests.support.puppet.intercept import intercept
from tests.support.real.daemon import run


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"percent": 101}, "servers.a.next.percent: this must be a number from 0 up to 100"),
        ({"precent": 1}, "The nearest is percent"),
        ({"allow": ["x"]}, "servers.a.next.allow: both sides have the same"),
        ({"callers": ["x"]}, "servers.a.next.callers: no caller has a name"),
        ({"sessions": "handles"}, "both sides or neither"),
    ],
)
def test_a_mistake_in_next_is_named(site, keys, says):
    site.add("a", {"next": site.puppet().table | keys})
    assert says in run("check", "--offline", "--config", site.write()).stderr


def test_check_names_a_caller_who_has_no_token(site):
    site.add("a", {"allow": ["ada", "bbo"]})
    site.config["auth"] = {"tokens": {"ada": "ada", "bob": "bob"}}
    done = run("check", "--offline", "--config", site.write())
    assert (done.returncode, done.stderr) == (0, "servers.a.allow: bbo has no token under [auth].\n")


async def test_status_fails_while_a_dead_next_takes_calls_and_after_a_refused_reload(site):
    async def share(**keys):
        site.config["servers"]["a"]["next"] |= keys
        assert (await site.reload())["changed"] == ["a"]

    site.add("a", {"next": {"command": "no-such-command"}})
    site.start(auth={"tokens": {"ada": "ada"}})
    assert (await site.run("status", "--admin", site.admin)).returncode == 0
    await share(callers=["ada"])
    assert (await site.run("status", "--admin", site.admin)).returncode == 1
    await share(callers=[])
    site.config["servers"]["a"]["next"]["percnt"] = 100
    await site.reload()
    done = await site.run("status", "--admin", site.admin)
    assert (done.returncode, "The nearest is percent" in done.stderr) == (1, True)


def test_check_says_that_a_server_with_forward_auth_wants_a_clients_token(site, era):
    puppet = site.add("a", {"forward_auth": True}, over="http", era=era)
    challenge = 'Bearer resource_metadata="https://mcp.example/m"'
    intercept(puppet, lambda request: True, 401, '{"own": 1}', www_authenticate=challenge)
    assert "wants a client's own token" in run("check", "--config", site.write()).stdout


def test_check_says_how_to_mend_a_name_that_clashes_with_handles(site):
    own = {"name": "login", "inputSchema": {"type": "object", "properties": {"session": {"type": "string"}}}}
    site.add(
        "a", {"sessions": "handles"}, tools=[own, {"name": "open_session", "inputSchema": {"type": "object"}}]
    )
    checked = run("check", "--config", site.write())
    assert (checked.returncode, "Set handle_names.argument" in checked.stdout) == (1, True)


def test_check_names_a_header_param_that_cannot_be_a_header(site):
    schema = {"type": "object", "properties": {"rows": {"type": "array"}}}
    site.add(
        "a", {"header_params": {"bad": {"rows": "Rows"}}}, tools=[{"name": "bad", "inputSchema": schema}]
    )
    assert (
        "header_params.bad: x-mcp-header is not on a string" in run("check", "--config", site.write()).stdout
    )


def test_check_says_which_servers_speak_both_eras_and_suggests_client(site, over):
    site.add("two", both="first", over=over)
    site.add("settled", {"era": "client"}, both="first", over=over)
    site.add("new", era="modern", over=over)
    site.add("old", over=over)
    rows = json.loads(run("check", "--json", "--config", site.write()).stdout)["servers"]
    assert [(row["era"], row["both"], len(row["warnings"])) for row in rows] == [
        ("modern", True, 1),
        ("modern", True, 0),
        ("modern", False, 0),
        ("legacy", False, 0),
    ]
    lines = run("check", "--config", site.write()).stdout.splitlines()
    assert lines[1].split()[:3] == ["two", "ok", "both"]
    assert lines[-1].startswith('two: It speaks both eras. Set era = "client"')


def test_check_names_a_tool_for_which_strict_clients_drop_the_list(site):
    site.add(
        "a",
        tools=[{"name": "good", "inputSchema": {"type": "object"}}, {"name": "untyped", "inputSchema": {}}],
    )
    checked = run("check", "--config", site.write())
    assert (checked.returncode, "'untyped'" in checked.stdout, "good" in checked.stdout) == (0, True, False)


@pytest.mark.parametrize("auth", [{}, {"tokens": {"ada": "ada"}}], ids=["anonymous", "named"])
def test_check_warns_of_turns_where_people_share_a_session(site, auth):
    site.add("one", {"lease": "turn", "sessions": "single"})
    site.add("mixed", {"lease": "turn", "isolate_callers": False})
    site.add("each", {"lease": "turn"})
    site.add("calls", {"sessions": "single"})
    if not auth:
        site.add("forwards", {"lease": "turn", "forward_auth": True}, over="http")
    site.config["auth"] = auth
    checked = run("check", "--offline", "--config", site.write())
    warned = [line.partition(":")[0] for line in checked.stdout.splitlines() if "another person" in line]
    assert (checked.returncode, warned) == (0, ["one", "mixed"] if auth else ["one", "mixed", "each"])


def test_check_names_patterns_that_match_nothing_and_names_that_a_group_would_spoil(site):
    keys = {
        "tools": {"allow": ["read_*", "raed_*", "x*"], "deny": ["xx" + "y" * 70]},
        "per_caller": {"bob": {"tools": {"deny": ["write"]}}},
        "next": site.puppet(tools=[tool("read_file"), tool("xx" + "y" * 70), tool("write")]).table
        | {"mirror": ["read_file", "raed_file"]},
    }
    page = [{"uri": "ui://page", "name": "page"}]
    site.add(
        "a", keys, tools=[tool("read_file"), tool("x" * 61), tool("x" * 62), tool("z" * 70)], resources=page
    )
    site.add("b.c", resources=page)
    site.add("alone.too", tools=[tool("x" * 62)], resources=page)
    site.group("a", "b.c").config["auth"] = {"tokens": {"bob": "bob"}}
    done = run("check", "--json", "--config", site.write())
    warnings = {row["name"]: row["warnings"] for row in json.loads(done.stdout)["servers"]}
    expected = {
        "a": [
            "next.mirror: it has no tool named 'raed_file'.",
            "allow: the pattern 'raed_*'",
            "deny: the pattern 'xxy",
            "bob.tools.deny: the",
            "65 characters",
            "b.c lists",
        ],
        "a.next": [
            "no tool named 'raed_file'",
            "tools.allow: the pattern 'raed_*' matches none of its tools.",
        ],
        "b.c": ["get a dot", "a lists 'ui://page' too"],
        "alone.too": [],
    }
    assert done.returncode == 0
    for name, parts in expected.items():
        assert [part in warning for part, warning in zip(parts, warnings[name], strict=True)] == [True] * len(
            parts
        )


@pytest.mark.parametrize(
    ("flags", "says"),
    [
        (["--group", "taem"], "it has no group named 'taem'. It has team."),
        (["--era", "legacy"], "goes in the file"),
    ],
)
def test_stdio_names_a_mistake_beside_its_file(site, flags, says):
    site.add("a")
    done = run("stdio", "--config", site.group().write(), *flags)
    assert (done.returncode, says in done.stderr) == (2, True)
