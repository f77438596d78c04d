"""A rollout's evidence and its rollback, through an upgrade and across replicas."""

import json

import pytest

from tests.support.rollouts import FAILURE, answering, calls_and_errors, report_of, roll_out
from tests.support.site import Site
from tests.support.waiting import eventually


async def works(client):
    return "isError" not in (await client.call(name="close")).result


@pytest.mark.parametrize("keys", [{}, {"state_dir": "state"}], ids=["no state_dir", "state_dir"])
async def test_the_evidence_and_a_rollback_are_handed_over_and_counted_once(site, operator, keys):
    roll_out(site, answering(), answering(close=FAILURE), percent=100, max_error_percent=5)
    client = operator.start(site, **keys).client("a")
    assert not any([await works(client) for _ in range(20)])
    before = (await report_of(site))["rollback"]
    await operator.upgrade()
    assert await works(client)
    assert (await report_of(site))["rollback"] == before
    assert await calls_and_errors(site) == {"close": (1, 0, 20, 20)}
    assert (await site.metrics())['rollout_errors_total{server="a",side="next",tool="close"}'] == 20


async def test_a_predecessor_adds_its_calls_and_follows_a_rollback_and_its_lifting(site, operator):
    async def until(client, expected):
        async def is_so():
            return await works(client) == expected

        await eventually(is_so)

    async def is_counted():
        return (await calls_and_errors(site))["run"] == (0, 0, 2, 0)

    roll_out(site, answering(), answering(close=FAILURE), percent=100, max_error_percent=5)
    held = await operator.start(site).legacy_client("a")
    await held.call()
    async with held.stream() as _:
        await operator.upgrade()
        await held.call()
        await eventually(is_counted)
        for _ in range(20):
            await works(site.client("a"))
        assert (await report_of(site))["rollback"]["tool"] == "close"
        await until(held, True)
        site.config["servers"]["a"]["next"]["max_error_percent"] = 99
        await operator.reload(site)
        await until(held, False)


async def test_the_report_adds_up_replicas_and_status_names_the_one_that_rolled_back(site, serve, tmp_path):
    roll_out(site, answering(), answering(close=FAILURE), percent=100, max_error_percent=5)
    (tmp_path / "other").mkdir()
    other = Site(serve, tmp_path / "other")
    other.config["servers"] = site.config["servers"]
    for replica, calls in (site.start(), 3), (other.start(), 21):
        for _ in range(calls):
            await works(replica.client("a"))
    both = ["--admin", site.admin, "--admin", other.admin]
    [report] = json.loads((await site.run("report", "--json", *both)).stdout)["servers"]
    assert report["rollback"]["tool"] == "close"
    rows = [line.split() for line in (await site.run("report", *both)).stdout.splitlines()]
    assert [row[:3] + row[5:7] for row in rows if row[:1] == ["close"]][-1] == ["close", "1", "0", "23", "23"]
    status = await site.run("status", *both)
    assert (status.returncode, status.stdout.count("0% (rolled back)")) == (1, 1)
    assert status.stderr.startswith(f"a at {other.admin}: rolled back ")
