"""Tasks, handles and Apps, between the official clients and real servers."""

import json
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import httpx2
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from tests.interop.peers.clients import User, play_python, play_typescript, task, text, tool
from tests.support.real import cache
from tests.support.real.daemon import wait_for
from tests.support.site import bearer

PEERS = Path(__file__).parent / "peers"
APPS = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html;profile=mcp-app"]}}
APP = "ui://get-time/mcp-app.html"


@pytest.fixture
def node():
    return cache.node()


@pytest.fixture
def play(node):
    return partial(play_typescript, node)


# Tasks


@pytest.fixture
def everything(serve):
    return serve("--", *cache.npm_command("mcp-server-everything"), "stdio")


@pytest.fixture
def modern_jobs(serve, node):
    return serve("--", node, PEERS / "typescript/modern_task_server.mjs", "stdio")


def test_modern_clients_get_everythings_research_as_tasks_and_each_answers_its_own(play, everything):
    def researcher(name, meaning):
        call = task("simulate-research-query", topic="python", ambiguous=bool(meaning))
        return User([call], name, form={"interpretation": meaning})

    meanings = {"ada": None, "bob": "snake", "cyd": "comedy"}
    reports = play(everything.url, *(researcher(*each) for each in meanings.items()))

    for meaning, report in zip(meanings.values(), reports, strict=True):
        [outcome] = report["results"]
        topic = f"python ({meaning})" if meaning else "python"
        assert text(outcome.get("result", outcome)).startswith(f"# Research Report: {topic}\n")
        assert (outcome["statuses"][0], outcome["statuses"][-1]) == ("working", "completed")
        assert ("input_required" in outcome["statuses"]) == bool(meaning)
        assert [each["method"] for each in report["questions"]] == ["elicitation/create"] * bool(meaning)


def test_the_legacy_sdks_task_api_runs_a_modern_servers_tasks(play, modern_jobs):
    calls = [
        task("slow_compute", seconds=0.2),
        task("greet", name="Ada"),  # The server answers this one at once.
        task("test_tool_with_task"),  # It asks before it makes its task.
        task("multi_input"),
        task("failing_job"),
    ]
    [report] = play(modern_jobs.url, User(calls, era="legacy"))

    assert [each.get("statuses", [each])[0] for each in report["results"]] == ["working"] * len(calls)
    *finished, failed = report["results"]
    computed, greeted, prepared, answered = (text(each.get("result", each)) for each in finished)
    assert (computed, greeted, prepared) == ("Computed.", "Hello, Ada!", "Done for ada.")
    assert json.loads(answered) == [{"action": "accept", "content": {"name": "ada"}}] * 2
    assert len(report["questions"]) == 3
    assert failed["statuses"][-1] == "failed"


def test_the_legacy_sdks_task_api_lists_and_cancels_a_modern_servers_task(play, modern_jobs):
    call = "cancel_task", {"name": "slow_compute", "arguments": {"seconds": 600}}
    [report] = play(modern_jobs.url, User([call], era="legacy"))

    assert report["results"] == [{"statuses": ["working", "cancelled", "cancelled"]}]


@pytest.mark.parametrize("sdk", ["python", "typescript"])
def test_a_legacy_client_that_knows_no_tasks_gets_the_results_of_a_modern_servers(play, modern_jobs, sdk):
    names = ["test_tool_with_task", "confirm_delete", "failing_job", "protocol_error_job"]
    user = User([("tools/list", {}), *map(tool, names)], era="legacy", form={"name": "ada", "confirm": True})
    [report] = (play_python if sdk == "python" else play)(modern_jobs.url, user)

    _, prepared, confirmed, failed, broken = report["results"]
    assert text(prepared) == "Done for ada."
    assert json.loads(text(confirmed)) == [{"action": "accept", "content": user.form}]
    assert (failed["isError"], failed["content"][0]["text"]) == (True, "out of tea")
    assert broken["error"]["code"] == -32603
    assert "out of order" in broken["error"]["message"]


# Handles


@pytest.fixture
def thinker(site):
    """`thinker(caller)` is an official modern client of server-sequential-thinking, behind handles."""
    command, *args = map(str, cache.npm_command("mcp-server-sequential-thinking"))
    site.start(
        servers={"thinking": {"command": command, "args": args, "sessions": "handles"}},
        auth={"tokens": {"ada": "ada", "bob": "bob"}},
    )

    @asynccontextmanager
    async def connect(caller):
        async with httpx2.AsyncClient(headers=bearer(caller), trust_env=False, timeout=30) as http:
            transport = streamable_http_client(site.url("thinking"), http_client=http)
            async with Client(transport, mode="2026-07-28") as client:
                yield client

    return connect


async def open_session(client):
    return (await client.call_tool("open_session")).structured_content["session"]


async def think(client, handle, branch):
    """The server answers with every branch that it has been told of."""
    thought = {"thought": "Hm.", "thoughtNumber": 1, "totalThoughts": 1, "nextThoughtNeeded": True}
    branching = {"branchFromThought": 1, "branchId": branch}
    return await client.call_tool("sequentialthinking", {"session": handle, **thought, **branching})


async def test_two_handles_of_one_caller_keep_separate_state(thinker):
    async with thinker("ada") as ada:
        first, second = await open_session(ada), await open_session(ada)
        await think(ada, first, "tea")
        await think(ada, second, "jam")

        assert (await think(ada, first, "pie")).structured_content["branches"] == ["tea", "pie"]
        await ada.call_tool("close_session", {"session": first})
        assert (await think(ada, first, "ham")).is_error
        assert (await think(ada, second, "egg")).structured_content["branches"] == ["jam", "egg"]


async def test_another_caller_can_neither_use_nor_close_a_handle(thinker):
    async with thinker("ada") as ada, thinker("bob") as bob:
        handle = await open_session(ada)
        await think(ada, handle, "tea")

        for refusal in (
            await think(bob, handle, "jam"),
            await bob.call_tool("close_session", {"session": handle}),
        ):
            assert refusal.is_error
            assert "This handle is not known" in refusal.content[0].text
        assert (await think(ada, handle, "pie")).structured_content["branches"] == ["tea", "pie"]


# Apps


@pytest.fixture
def app_server(era, node):
    if era == "legacy":
        return [str(node), str(cache.node_modules() / "server-basic-vanillajs-1/dist/index.js"), "--stdio"]
    return [str(node), str(PEERS / "typescript/modern_app_server.mjs"), "stdio"]


def test_an_app_reaches_a_client_of_the_other_era_as_it_does_one_of_its_own(
    play, serve, app_server, era, tmp_path
):
    wire = tmp_path / "wire"
    daemon = serve("--", "sh", "-c", 'tee -a "$0" | "$@"', wire, *app_server)
    calls = [("tools/list", {}), ("resources/read", {"uri": APP}), tool("get-time")]
    other = "modern" if era == "legacy" else "legacy"
    [direct] = play(app_server, User(calls, era=era, extensions=APPS))
    [bridged] = play(daemon.url, User(calls, era=other, extensions=APPS))

    listing, page, time = bridged["results"]
    [listed], [original] = listing["tools"], direct["results"][0]["tools"]
    assert listed["_meta"] == original["_meta"]
    assert listed["_meta"]["ui"] == {"resourceUri": APP}
    assert page["contents"] == direct["results"][1]["contents"]
    assert page["contents"][0]["mimeType"] == "text/html;profile=mcp-app"
    assert "</html>" in text(page)
    assert time["structuredContent"] == {"time": text(time)}
    offered = wait_for(lambda: extensions_offered(wire, era), "a copy of what the server was sent")
    assert APPS.items() <= offered.items()


def extensions_offered(wire, era):
    """The extensions under which the server's tool was called, if that has been recorded yet."""
    sent = {
        each.get("method"): each.get("params") for each in map(json.loads, wire.read_text().split("\n")[:-1])
    }
    if "tools/call" not in sent:
        return None
    if era == "legacy":
        return sent["initialize"]["capabilities"]["extensions"]
    return sent["tools/call"]["_meta"]["io.modelcontextprotocol/clientCapabilities"]["extensions"]
