"""The official modern clients, through the bridge, against unchanged legacy servers."""

import json
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from tests.interop.peers.clients import User, play_python, play_typescript, text, tool
from tests.interop.peers.listening import listening
from tests.support.real import cache
from tests.support.real.daemon import wait_for

PEERS = Path(__file__).parent / "peers"
NAMES = ["ada", "bob", "cyd", "dee"]
# The client matters to the front and the transport to the upstream, so not every test needs all four pairs.
PAIRS = [("python", "stdio"), ("typescript", "stdio"), ("python", "http")]


def texts(report):
    return [text(result) for result in report["results"]]


def asked(report):
    return [question["method"] for question in report["questions"]]


@pytest.fixture(params=["python", "typescript"])
def play(request):
    return play_python if request.param == "python" else partial(play_typescript, cache.node())


@pytest.fixture
def over_http(tmp_path):
    """Start an HTTP server, and give the bridge's flags for it."""
    with ExitStack() as stack:
        yield lambda *command: ["--url", stack.enter_context(listening(tmp_path / "server.log", *command))]


@pytest.fixture(params=["stdio", "http"])
def everything(request, over_http, serve):
    node, script = cache.npm_command("mcp-server-everything")
    if request.param == "stdio":
        return serve("--", node, script, "stdio")
    return serve(*over_http(node, "--import", (PEERS / "loopback.mjs").as_uri(), script, "streamableHttp"))


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "journal"


@pytest.fixture(params=["stdio", "http"])
def python_server(request, journal, over_http, serve):
    command = [cache.python_with("mcp", "1.30.0"), PEERS / "python/sdk1_server.py", request.param, journal]
    return serve(
        "--roots", "client", *(["--", *command] if request.param == "stdio" else over_http(*command))
    )


@pytest.fixture
def filesystem():
    return cache.npm_command("mcp-server-filesystem")


@pytest.fixture
def directory(tmp_path):
    """Make a directory with a file `note` that holds the directory's name."""

    def make(name):
        path = tmp_path.resolve() / name
        path.mkdir()
        (path / "note").write_text(name)
        return path

    return make


# server-everything


@pytest.mark.parametrize(("play", "everything"), PAIRS, indirect=True)
def test_everything_lists_and_runs_its_tools_prompts_and_resources(play, everything):
    calls = [
        ("tools/list", {}),
        tool("trigger-long-running-operation", duration=0.3, steps=3),
        tool("echo", message="héllo 🌉"),
        tool("get-structured-content", location="Chicago"),
        ("prompts/get", {"name": "args-prompt", "arguments": {"city": "Oslo"}}),
        ("resources/read", {"uri": "demo://resource/dynamic/text/7"}),
    ]
    [report] = play(everything.url, User(calls))

    listing, operation, echo, weather, prompt, resource = report["results"]
    # The last two are offered only to a session that declared the capabilities.
    expected = {"echo", "simulate-research-query", "trigger-elicitation-request", "trigger-sampling-request"}
    assert expected <= {each["name"] for each in listing["tools"]}
    assert text(echo) == "Echo: héllo 🌉"
    assert weather["structuredContent"] == json.loads(text(weather))
    assert "Oslo" in text(prompt)
    assert text(resource).startswith("Resource 7")
    assert "completed" in text(operation)
    assert report["progress"] == {"trigger-long-running-operation": [1, 2, 3]}
    assert asked(report) == []


def test_everything_asks_many_clients_at_once_and_each_gets_its_own_answers_back(play, everything):
    users = [
        User(
            [tool("trigger-elicitation-request"), tool("trigger-sampling-request", prompt=f"<{name}>")], name
        )
        for name in NAMES
    ]

    for name, report in zip(NAMES, play(everything.url, *users), strict=True):
        elicited, sampled = texts(report)
        assert asked(report) == ["elicitation/create", "sampling/createMessage"]
        assert f"- Name: {name}\n" in elicited
        assert f"{name} on Resource trigger-sampling-request context: <{name}>" in sampled


@pytest.mark.parametrize(("play", "everything"), PAIRS[1:], indirect=True)
def test_everything_completes_url_elicitation_by_request_and_by_error(play, everything):
    url = "https://login.example/"
    calls = [tool("trigger-url-elicitation", url=url, errorPath=by_error) for by_error in (False, True)]
    [report] = play(everything.url, User(calls))

    assert all("User completed the URL elicitation flow" in each for each in texts(report))
    questions = [question["params"] for question in report["questions"]]
    # After its error's prerequisite is met, the tool goes on to ask in the ordinary way.
    assert [question["url"] == url for question in questions] == [True, False, True]
    assert not any("elicitationId" in question for question in questions)


@pytest.mark.parametrize(
    ("play", "everything", "asks"),
    [("python", "stdio", False), ("typescript", "stdio", True)],
    indirect=["play", "everything"],
)
def test_a_tool_that_requires_a_task_just_returns_its_result(play, everything, asks):
    [report] = play(everything.url, User([tool("simulate-research-query", topic="bridges", ambiguous=asks)]))

    assert texts(report)[0].startswith("# Research Report: bridges")
    assert asked(report) == ["elicitation/create"] * asks


@pytest.mark.parametrize(("play", "everything"), PAIRS, indirect=True)
def test_a_listening_client_hears_that_its_resource_was_updated(play, everything):
    uri = "demo://resource/dynamic/text/1"
    calls = [("listen", {"uri": uri}), tool("toggle-subscriber-updates"), ("hear", {"about": [uri]})]
    [report] = play(everything.url, User(calls))

    assert uri in report["results"][-1]["heard"]


# server-filesystem


def allowed_directories(play, daemon, **user):
    [report] = play(daemon.url, User([tool("list_allowed_directories")], **user))
    return texts(report)[0].splitlines()[1:]


def wait_until_allowed(play, daemon, paths, **user):
    # The server checks its roots on disk in the background, and serves calls in the meantime.
    expected = list(map(str, paths))
    wait_for(lambda: allowed_directories(play, daemon, **user) == expected, f"the server to allow {expected}")


def test_filesystem_never_sees_a_clients_roots_by_default(play, serve, filesystem, directory):
    public, private = directory("public"), directory("private")
    daemon = serve("--", *filesystem, public)
    calls = [tool("read_text_file", path=str(each / "note")) for each in (public, private)]
    [report] = play(daemon.url, User(calls, roots=[private.as_uri()]))

    assert text(report["results"][0]) == "public"
    assert report["results"][1]["isError"]
    assert asked(report) == []
    wait_for(lambda: "Client does not support MCP Roots" in daemon.log, "the server to find no roots offered")


def test_filesystem_sees_each_clients_own_roots_when_they_are_asked_for_upfront(
    play, serve, filesystem, directory
):
    daemon = serve("--roots", "upfront", "--", *filesystem)
    homes = [directory("ada"), directory("bob")]
    for home in homes:
        wait_until_allowed(play, daemon, [home], roots=[home.as_uri()])

    calls = [tool("read_text_file", path=str(home / "note")) for home in homes]
    ada, bob = play(daemon.url, *(User(calls, home.name, roots=[home.as_uri()]) for home in homes))

    assert (text(ada["results"][0]), ada["results"][1]["isError"]) == ("ada", True)
    assert (text(bob["results"][1]), bob["results"][0]["isError"]) == ("bob", True)


def test_filesystem_gets_the_configured_directories_whatever_the_clients_roots(
    play, serve, filesystem, directory
):
    first, second, private = map(directory, ["first", "second one", "private"])
    daemon = serve("--roots", first, "--roots", second, "--", *filesystem)
    wait_until_allowed(play, daemon, [first, second], roots=[private.as_uri()])

    [report] = play(
        daemon.url, User([tool("read_text_file", path=str(second / "note"))], roots=[private.as_uri()])
    )

    assert texts(report) == ["second one"]
    assert asked(report) == []


# A server on the Python SDK 1.30


def test_python_tools_prompts_and_resources_ask_many_clients_and_each_runs_once(play, python_server, journal):
    def calls(topic):
        return [
            tool("elicit", topic=topic),
            tool("sample", topic=topic),
            tool("interview", topic=topic),
            ("prompts/get", {"name": "letter", "arguments": {"topic": topic}}),
            ("resources/read", {"uri": f"note://{topic}"}),
        ]

    topics = {"ada": "tea", "bob": "jam", "cyd": "pie"}
    reports = play(python_server.url, *(User(calls(topic), name) for name, topic in topics.items()))

    for (name, topic), report in zip(topics.items(), reports, strict=True):
        served = f"{topic} for {name}"
        assert texts(report) == [served, f"{name} on {topic}", f"{name} on {served}", served, served]
        assert len(report["questions"]) == 6
    handlers = ["elicit", "sample", "interview", "letter", "note"]
    runs = [f"{handler} {topic}" for handler in handlers for topic in topics.values()]
    assert sorted(journal.read_text().splitlines()) == sorted(runs)


@pytest.mark.parametrize(("play", "python_server"), PAIRS[1:], indirect=True)
def test_a_python_servers_progress_logs_and_roots_reach_the_client(play, python_server, journal):
    calls = [tool("progress", steps=3), tool("log"), tool("roots")]
    [report] = play(python_server.url, User(calls, roots=["file:///project"], log_level="info"))

    assert texts(report) == ["done", "done", "file:///project"]
    assert report["progress"]["progress"] == [1, 2, 3]
    assert report["logs"] == ["a warning"]
    assert journal.read_text().split() == ["progress", "log", "roots"]
