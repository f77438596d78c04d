"""The conformance suite's scenarios for tasks and routing headers, which no revision requires."""

import re
from pathlib import Path

import pytest

from tests.interop.peers.conformance import Suite, checks_of, findings_of
from tests.interop.peers.listening import listening
from tests.support.real import cache

PEERS = Path(__file__).parent / "peers"
# The suite has withdrawn this scenario's only check, and skips it for every server.
WITHDRAWN = {"tasks-status-notifications": [("SKIPPED", "tasks-status-notifications")]}
# It wants a client without the extension to be refused a tool that requires a task. The bridge runs a
# legacy server's task for such a client and gives it the result, so it has no need to refuse.
SERVED = {
    "tasks-required-task-error": [("FAILURE", "sep-2663-server-returns-missing-capability-when-required")]
}


@pytest.fixture
def suite():
    return Suite()


@pytest.fixture
def bridged(era, site, tmp_path):
    """The bridge's URL for a server with tasks. A modern one declares its routing header itself."""
    script = PEERS / f"typescript/{era}_task_server.mjs"
    with listening(tmp_path / "server.log", cache.node(), script, "http") as url:
        headers = {"header_params": {"route": {"region": "Region"}}} if era == "legacy" else {}
        yield site.start(servers={"jobs": {"url": url, **headers}}).url("jobs")


@pytest.mark.parametrize(
    ("era", "passes", "exceptions"),
    [("legacy", 52, WITHDRAWN | SERVED), ("modern", 54, WITHDRAWN)],
    ids=["legacy", "modern"],
)
def test_behind_the_bridge_a_server_passes_the_checks_of_tasks_and_headers(
    suite, bridged, tmp_path, passes, exceptions
):
    scenarios = re.findall(
        r"- (tasks-\S+|http-custom-header-server-validation)", suite.run("list", "--server").stdout
    )
    suite.run("server", "--url", bridged, "--suite", "pending", "--output-dir", tmp_path)

    findings = {scenario: findings_of(tmp_path, f"server-{scenario}") for scenario in scenarios}
    assert len(findings) == 11
    assert {
        scenario: [each[:2] for each in found] for scenario, found in findings.items() if found
    } == exceptions, findings
    assert all("returned a successful response" in each[2] for each in findings["tasks-required-task-error"])
    statuses = [check["status"] for each in scenarios for check in checks_of(tmp_path, f"server-{each}")]
    assert statuses.count("SUCCESS") == passes
