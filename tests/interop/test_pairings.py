"""One set of behaviours for every pairing, with official SDKs at both ends, each held to one era."""

import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from tests.interop.peers.clients import User, player, text, tool
from tests.interop.peers.listening import listening
from tests.support.clients.legacy import LegacyClient
from tests.support.real import cache
from tests.support.real.daemon import Daemon
from tests.support.real.stdio import launch_command

# The Python client warns of it even when held to the era that has it.
pytestmark = pytest.mark.filterwarnings("ignore:resources/subscribe is removed")

PEERS = Path(__file__).parent / "peers"
WATCHED, MISSING, SIGN_IN = "test://watched-resource", "test://missing", "https://login.example/"


class End(NamedTuple):
    era: str
    sdk: str
    transport: str


# Client > server. HTTP+SSE is legacy only. Each pairing of eras has every transport that it can have, and
# both SDKs, at both ends.
CELLS = [
    "modern python http > legacy typescript sse",
    "modern typescript http > legacy python stdio",
    "modern typescript stdio > legacy python http",
    "modern python stdio > legacy typescript stdio",
    "legacy python http > modern typescript stdio",
    "legacy typescript http > modern python http",
    "legacy python sse > modern typescript http",
    "legacy typescript stdio > modern python stdio",
    "modern python http > modern typescript http",
    "modern typescript http > modern python stdio",
    "modern python stdio > modern python http",
    "legacy typescript http > legacy python sse",
    "legacy typescript sse > legacy typescript stdio",
    "legacy python stdio > legacy typescript http",
]


def start_server(stack, home, server):
    """Give the flags that put a bridge in front of it. They name neither its era nor its transport."""
    if server.sdk == "typescript":
        command = [cache.node(), PEERS / f"typescript/{server.era}_server.mjs"]
    else:
        python = sys.executable if server.era == "modern" else cache.python_with("mcp", "1.30.0")
        command = [python, PEERS / f"python/{server.era}_server.py"]
    if server.transport == "stdio":
        return ["--roots", "client", "--", *map(str, command), "stdio"]
    return ["--url", stack.enter_context(listening(home / "server.log", *command, server.transport))]


def start_bridge(stack, home, client, flags):
    """Give the client's target."""
    if client.transport == "stdio":
        return launch_command(*flags)
    daemon = Daemon(home / "bridge.log", *flags)

    @stack.callback
    def stop():
        status = daemon.stop()
        print(daemon.log[-8000:])
        assert (status, "Traceback" in daemon.log) == (0, False)

    return daemon.url.removesuffix("/mcp") + {"http": "/mcp", "sse": "/sse"}[client.transport]


@pytest.fixture(scope="module", params=CELLS, ids=lambda cell: cell.replace(" > ", "-to-").replace(" ", "_"))
def cell(request, tmp_path_factory):
    """What one client saw in one visit. Starting the processes takes most of the time, so tests share it."""
    client, server = (End(*end.split()) for end in request.param.split(">"))
    home = tmp_path_factory.mktemp("cell")
    marker = str(home / "cancelled")
    steps = {
        "listen": ("listen", {"uri": WATCHED}),
        "list": ("tools/list", {}),
        "fail": tool("fail"),
        "missing": ("resources/read", {"uri": MISSING}),
        "echo": tool("echo", text="héllo 🌉"),
        "form": tool("form"),
        "visit": tool("visit", url=SIGN_IN),
        "sample": tool("sample", prompt="tea"),
        "change": tool("change", uri=WATCHED),
        "hear": ("hear", {"about": ["tools", WATCHED]}),
        "roots": tool("roots"),
        "cancel": ("cancel", {"name": "work", "arguments": {"marker": marker}, "after": 3, "marker": marker}),
    }
    user = User(list(steps.values()), roots=["file:///project"], era=client.era)
    with ExitStack() as stack:
        target = start_bridge(stack, home, client, start_server(stack, home, server))
        [report] = player(client.sdk)(target, user)
    results = dict(zip(steps, report.pop("results"), strict=True))
    return SimpleNamespace(client=client, server=server, results=results, **report)


def questions(cell, method, mode="form"):
    asked = [each["params"] for each in cell.questions if each["method"] == method]
    return [params for params in asked if params.get("mode", "form") == mode]


def test_a_listed_tool_returns_its_text_and_structured_output(cell):
    assert text(cell.results["echo"]) == "héllo 🌉"
    assert cell.results["echo"]["structuredContent"] == {"text": "héllo 🌉"}
    assert "echo" in [each["name"] for each in cell.results["list"]["tools"]]


def test_progress_arrives_while_the_tool_runs(cell):
    assert cell.progress["work"] == [1, 2, 3]


def test_a_form_is_shown_once_and_the_tool_gets_the_answer(cell):
    assert text(cell.results["form"]) == "Hello, ada!"
    [form] = questions(cell, "elicitation/create")
    assert form["message"] == "Your name?"
    assert form["requestedSchema"]["properties"] == {"name": {"type": "string"}}


def test_a_url_is_shown_once_in_the_form_of_the_clients_era(cell):
    assert text(cell.results["visit"]) == "accept"
    [visit] = questions(cell, "elicitation/create", "url")
    assert visit["url"] == SIGN_IN
    assert ("elicitationId" in visit) == (cell.client.era == "legacy")


def test_the_model_is_sampled_once_and_the_tool_gets_its_reply(cell):
    assert text(cell.results["sample"]) == "ada on tea"
    assert [each["maxTokens"] for each in questions(cell, "sampling/createMessage")] == [100]


def test_the_tool_gets_the_clients_roots(cell):
    assert text(cell.results["roots"]) == "file:///project"
    assert len(questions(cell, "roots/list")) == 1


def test_a_cancel_stops_the_tool_while_the_client_stays_connected(cell):
    assert cell.results["cancel"] == {"cancelled": True}


def test_a_listening_client_hears_of_changed_tools_and_its_updated_resource(cell):
    assert (cell.results["listen"], text(cell.results["change"])) == ({}, "Sent.")
    assert set(cell.results["hear"].get("heard", [])) == {"tools", WATCHED}


def test_a_tools_failure_stays_a_result(cell):
    assert cell.results["fail"]["isError"]
    assert cell.results["fail"]["content"] == [{"type": "text", "text": "out of tea"}]


def test_a_missing_resource_is_an_error_with_the_code_of_the_clients_era(cell):
    error = cell.results["missing"]["error"]
    assert error["code"] == {"legacy": -32002, "modern": -32602}[cell.client.era]
    assert error["data"] == {"uri": MISSING}
    assert "not found" in error["message"]


@pytest.fixture
def modern_server(request, tmp_path):
    with ExitStack() as stack:
        yield start_server(stack, tmp_path, End("modern", *request.param.split()))


@pytest.mark.parametrize("modern_server", ["python http", "typescript http"], indirect=True)
async def test_the_modern_servers_refuse_a_legacy_client_that_has_no_bridge(modern_server):
    client = LegacyClient(modern_server[-1])

    assert (await client.post(client.greeting())).error["code"] == -32022


@pytest.fixture
def play(request):
    return player(request.param)


@pytest.mark.parametrize(
    ("play", "modern_server"), [("python", "typescript stdio"), ("typescript", "python http")], indirect=True
)
def test_20_legacy_clients_answer_a_modern_servers_questions_at_once_each_its_own(serve, play, modern_server):
    names = [f"user{number}" for number in range(20)]
    users = [User([tool("sample", prompt=f"<{name}>"), tool("form")], name, era="legacy") for name in names]

    for name, report in zip(names, play(serve(*modern_server).url, *users), strict=True):
        assert list(map(text, report["results"])) == [f"{name} on <{name}>", f"Hello, {name}!"]
        assert len(report["questions"]) == 2
