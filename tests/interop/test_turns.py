"""`lease = "turn"` with stock SDKs at both ends: many users' forms are open at once on one process."""

from pathlib import Path

import pytest

from tests.interop.peers.clients import User, play_python, text, tool
from tests.support.real import cache

PEERS = Path(__file__).parent / "peers"
TURNS = ("--sessions", "single", "--lease", "turn")
NAMES = [f"user-{number}" for number in range(8)]


@pytest.fixture
def python_server():
    return [cache.python_with("mcp", "1.30.0"), PEERS / "python/sdk1_server.py", "stdio"]


@pytest.fixture
def typescript_server():
    return [cache.node(), PEERS / "typescript/legacy_server.mjs", "stdio"]


def play(daemon, call_of):
    """No user answers until all have been asked. They are of both eras."""
    users = [User([call_of(name)], name, era=("modern", "legacy")[n % 2]) for n, name in enumerate(NAMES)]
    reports = play_python(daemon.url, *users)
    assert len(daemon.events("session opened")) == 1
    return [text(report["results"][0]) for report in reports]


def test_each_user_of_a_python_server_gets_its_own_two_questions(serve, python_server, tmp_path):
    daemon = serve(*TURNS, "--", *python_server, tmp_path / "journal")
    results = play(daemon, lambda name: tool("interview", topic=f"tea of {name}"))
    assert results == [f"{name} on tea of {name} for {name}" for name in NAMES]


def test_each_user_of_a_typescript_server_gets_its_own_two_questions(serve, typescript_server):
    daemon = serve(*TURNS, "--", *typescript_server)
    results = play(daemon, lambda _: tool("test_input_required_result_multi_round"))
    for name, result in zip(NAMES, results, strict=True):
        assert result.count(f'"{name}"') == result.count("user-") == 2
