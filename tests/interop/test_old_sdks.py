"""Servers on Python SDKs so old that `server/discover` kills them, behind a bridge with no flags."""

from pathlib import Path

import pytest

from tests.interop.peers.clients import User, play_python, text, tool
from tests.support.real import cache

SERVER = Path(__file__).parent / "peers/python/old_server.py"


@pytest.fixture(params=["1.2.0", "1.9.0"])
def python(request):
    return cache.python_with("mcp", request.param)


@pytest.mark.parametrize("client_era", ["legacy", "modern"])
def test_a_server_that_dies_of_the_probe_serves_the_very_first_client(serve, python, client_era, tmp_path):
    journal = tmp_path / "journal"
    daemon = serve("--", python, SERVER, journal)
    [report] = play_python(
        daemon.url, User([("tools/list", {}), tool("shout", text="hello")], era=client_era)
    )

    listing, shouted = report["results"]
    assert text(shouted) == "HELLO"
    assert [each["name"] for each in listing["tools"]] == ["shout"]
    assert journal.read_text().split() == ["start", "died", "start", "call"]
