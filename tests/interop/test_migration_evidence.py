"""The migration of docs/migration.md: a port with two faults that `diff` cannot see, on the official SDKs."""

import json
import sys
from pathlib import Path

import pytest
import trio

from tests.interop.peers.clients import User, player, tool
from tests.interop.peers.listening import listening
from tests.support.real import cache
from tests.support.rollouts import change_next, report_of
from tests.support.waiting import eventually

TICKETS = Path(__file__).parent / "peers/python/tickets.py"
DAYS_WORK = [tool("search", query="printer"), tool("get_ticket", id=1), tool("close_ticket", id=1)]


@pytest.fixture
def faults(tmp_path):
    (directory := tmp_path / "faults").mkdir()
    for name in "search", "close_ticket":
        (directory / name).touch()
    return directory


@pytest.fixture
def port(tmp_path, faults):
    with listening(tmp_path / "port.log", sys.executable, TICKETS, "http", faults) as url:
        yield url


@pytest.fixture
def old_command():
    return {"command": str(cache.python_with("mcp", "1.30.0")), "args": [str(TICKETS), "stdio"]}


@pytest.fixture
def play():
    return player("typescript")


async def test_the_mirror_names_the_wrong_answer_and_the_rollback_names_the_failing_tool(
    site, old_command, port, faults, play
):
    async def work(times, eras=("legacy", "modern")):
        """Return the results of each tool, from a client of each era."""
        users = [User(DAYS_WORK * times, name=era, era=era) for era in eras]
        reports = await trio.to_thread.run_sync(play, site.url("a"), *users)
        results = [result for report in reports for result in report["results"]]
        return results[0::3], results[1::3], results[2::3]

    async def printed(*flags):
        return (await site.run("report", "--admin", site.admin, *flags)).stdout

    async def copies(name):
        found = (await report_of(site))["mirror"].get(name, {})
        return found.get("same", 0), found.get("different", 0)

    async def until_copied(name, same, different):
        async def has_them():
            return await copies(name) == (same, different)

        await eventually(has_them)

    site.config["servers"]["a"] = old_command | {"next": {"url": port, "mirror": True}}
    site.start(state_dir="state")
    assert (await site.run("diff", "--breaking", "--config", site.path, "a")).returncode == 0

    # The mirror finds the wrong answer, which no client is given.
    searches, _, closings = await work(2)
    assert [len(each["content"]) for each in searches] == [2] * 4
    assert not any(each.get("isError") for each in closings)
    await until_copied("search", 0, 4)
    await until_copied("get_ticket", 4, 0)
    mirror = json.loads(await printed("--json"))["servers"][0]["mirror"]
    assert list(mirror) == ["search", "get_ticket"]
    assert mirror["search"]["paths"] == ["content", "content.*.text", "structuredContent.result"]
    (faults / "search").unlink()
    await work(2, ["modern"])
    await until_copied("search", 2, 4)

    # No read shows the other fault. Real calls do, and soon current has them all again.
    await change_next(site, percent=100, max_error_percent=5)
    _, _, closings = await work(12)
    assert 2 <= sum(bool(each.get("isError")) for each in closings) <= 8
    assert json.loads(await printed("--json"))["servers"][0]["rollback"]["tool"] == "close_ticket"
    site.daemon.stop()
    site.start()
    _, _, closings = await work(1)
    assert [each["content"][0]["text"] for each in closings] == ["Closed 1."] * 2
    text = await printed()
    assert "a (legacy): needed: the server is legacy\n" in text
    assert "; close_ticket failed " in text.partition("rolled back ")[2].partition("\n")[0]
    status = await site.run("status", "--admin", site.admin)
    assert (status.returncode, "close_ticket" in status.stderr) == (1, True)

    # Once that is mended too, only the legacy client is in the way.
    (faults / "close_ticket").unlink()
    await change_next(site, fallback=True)
    assert not any(each.get("isError") for results in await work(8) for each in results)
    report = await report_of(site)
    assert (report["rollback"], report["sides"][1]["real_percent"]) == (None, 100)
    assert report["verdict"]["text"].startswith("needed by 1 legacy client, last seen ")
    assert report["verdict"]["text"].endswith(" ago: legacy 1.0.0")
