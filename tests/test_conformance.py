"""The official conformance suite, through the bridge to a legacy-only server."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.peers.listening import listening
from tests.support import cache

PEERS = Path(__file__).parent / "peers"


@pytest.fixture
def legacy_server(tmp_path):
    with listening(tmp_path / "server.log", cache.node(), PEERS / "legacy_conformance_server.mjs") as url:
        yield url


def required_scenarios(revision):
    path = cache.node_modules() / f"@modelcontextprotocol/conformance/requirements/{revision}.yaml"
    return re.findall(r"- (\S+)", re.search(r"^server:\n((?:  - .*\n)+)", path.read_text(), re.MULTILINE)[1])


def run_suite(url, revision, output):
    """Map each required scenario to its failures and warnings, as (status, check, message)."""
    # The exit status is no use here: warnings leave it at 0, and the expected failure makes it 1.
    command = [*cache.npm_command("conformance"), "server", "--url", url, "--requirements", revision]
    done = subprocess.run([*command, "--output-dir", output], capture_output=True, text=True, timeout=150)
    findings = {}
    for scenario in required_scenarios(revision):
        paths = list(output.glob(f"server-{scenario}-????-??-??T*/checks.json"))
        assert len(paths) == 1, f"{scenario} did not run:\n{done.stdout[-2000:]}{done.stderr}"
        checks = json.loads(paths[0].read_text())
        assert checks, f"{scenario} checked nothing"
        findings[scenario] = [
            (check["status"], check["id"], check.get("errorMessage"))
            for check in checks
            if check["status"] not in ("SUCCESS", "INFO")
        ]
    return findings


def test_the_legacy_server_passes_all_30_legacy_scenarios_by_itself(legacy_server, tmp_path):
    findings = run_suite(legacy_server, "2025-11-25", tmp_path / "results")

    assert len(findings) == 30
    assert {scenario: found for scenario, found in findings.items() if found} == {}


def test_behind_the_bridge_it_passes_36_of_the_37_modern_scenarios(serve, legacy_server, tmp_path):
    findings = run_suite(serve("--url", legacy_server).url, "2026-07-28", tmp_path / "results")

    assert len(findings) == 37
    assert {scenario: [each[:2] for each in found] for scenario, found in findings.items() if found} == {
        # It wants its question under the key `user_name`, and a legacy question has no key to carry.
        "input-required-result-basic-elicitation": [("FAILURE", "sep-2322-elicitation-incomplete")],
        # It answers before it is asked, and the bridge gives no server an answer to an unseen question.
        "input-required-result-ignore-extra-params": [("WARNING", "sep-2322-ignore-unexpected-params")],
    }, [found for found in findings.values() if found]
    assert 'missing expected key "user_name"' in findings["input-required-result-basic-elicitation"][0][2]
