"""`diff`."""

import json
import re

from tests.support.puppet import CAPABILITIES
from tests.support.real.daemon import run

TEXT = {"type": "string"}


def holding(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def test_changes_that_break_callers_are_set_apart_and_no_tool_is_called(site):
    def tool(name, schema, **more):
        return {"name": name, "inputSchema": schema, **more}

    old = site.add(
        "a",
        tools=[tool("gone", holding()), tool("edit", holding(path=TEXT), annotations={"readOnlyHint": True})],
        prompts=[{"name": "review", "arguments": [{"name": "code"}]}],
        resources=[{"uri": "x://a", "name": "a", "mimeType": "text/plain"}],
    )
    new = site.puppet(
        era="modern",
        capabilities={key: value for key, value in CAPABILITIES.items() if key != "completions"},
        tools=[
            tool("new\x1b[2J", holding()),
            tool("edit", holding(["path"], path=TEXT, dry=TEXT), description="Edits"),
        ],
        prompts=[{"name": "review", "arguments": [{"name": "code", "required": True}]}],
        resources=[{"uri": "x://a", "name": "a", "mimeType": "text/html"}],
    )
    site.config["servers"]["a"]["next"] = new.table
    done = run("diff", "--config", site.write(), "a")
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "a: current speaks 2025-11-25, and next speaks 2026-07-28.",
        "",
        "Changes that break callers:",
        "  capability completions: is gone",
        "  tool edit: readOnlyHint is now false",
        "  tool edit: input path: is now required",
        "  tool gone: is gone",
        "  prompt review: input code: is now required",
        "  resource x://a: mimeType changed",
        "",
        "Changes that do not:",
        "  server instructions: changed",
        "  tool edit: description changed",
        "  tool edit: input dry: is new",
        "  tool new\\x1b[2J: is new",
    ]
    assert old.runs == new.runs == 0


def test_the_same_offer_is_status_0_and_a_side_that_fails_is_named(site):
    site.add("a", {"next": site.puppet(prompts=[]).table}, prompts=[])
    site.add("b", {"next": site.puppet(at_start=[["stderr", "no licence"], ["exit"]]).table}, prompts=[])
    site.add("c")
    same, failed, alone = (run("diff", "--json", "--config", site.write(), name) for name in "abc")
    assert (same.returncode, json.loads(same.stdout)["breaking"]) == (0, [])
    assert failed.returncode == 1
    assert re.search(r"next: The server exited with status 3\. Tried .*\n  \| no licence", failed.stderr)
    assert (alone.returncode, "add a [servers.c.next] table" in alone.stderr) == (2, True)


def test_with_breaking_only_a_change_that_breaks_callers_or_a_failure_is_status_1(site):
    tools = [{"name": "a", "inputSchema": holding()}]
    site.add("grows", {"next": site.puppet(prompts=[], tools=tools).table}, prompts=[])
    site.add("shrinks", {"next": site.puppet(prompts=[]).table}, prompts=[], tools=tools)
    site.add("fails", {"next": site.puppet(at_start=[["exit"]]).table}, prompts=[])
    grows, shrinks, fails = (
        run("diff", "--breaking", "--config", site.write(), name) for name in site.config["servers"]
    )
    assert (grows.returncode, shrinks.returncode, fails.returncode) == (0, 1, 1)
    assert "tool a: is new" in grows.stdout
    assert run("diff", "--config", site.path, "grows").returncode == 1


def test_hints_about_writes_do_not_count_for_a_tool_that_only_reads(site):
    def tools(**hints):
        return [
            {"name": name, "inputSchema": holding(), "annotations": {"readOnlyHint": name == "read", **hints}}
            for name in ("read", "write")
        ]

    following = site.puppet(prompts=[], tools=tools())
    site.add("a", {"next": following.table}, prompts=[], tools=tools(destructiveHint=False))
    lines = run("diff", "--config", site.write(), "a").stdout.splitlines()
    assert [line for line in lines if "Hint" in line] == ["  tool write: destructiveHint is now true"]
