"""What works with no bridge works through it.

An official client visits each odd server directly, and then a new one through a bridge with default
settings. So does a client of the other era. Each result counts the runs of tools so far, so a call that
ran twice would show.
"""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.differential.clients import typescript, visit_python
from tests.differential.odd.over_http import serving
from tests.differential.quirks import commands, urls

ROOT = str(Path(__file__).parents[2])
LAUNCH = f"import sys; sys.path.insert(0, {ROOT!r}); import tests.differential.odd.over_stdio"
CASES = [
    pytest.param(over, name, quirk, id=f"{over}: {name}", marks=[pytest.mark.first] * quirk.waits)
    for over, table in {"stdio": commands.QUIRKS, "http": urls.QUIRKS}.items()
    for name, quirk in table.items()
]

# The Python client warns of it even when held to the era that has it.
pytestmark = pytest.mark.filterwarnings("ignore:ping is removed")


@pytest.fixture(scope="session")
def clients():
    with typescript() as visit_typescript:
        yield {"python": visit_python, "typescript": visit_typescript}


@pytest.fixture
def new_server(over, name, quirk, tmp_path):
    """`new_server(label)` gives the URL or the command line of a server that nobody has visited."""

    def start(label):
        journal = str(tmp_path / label)
        if over == "http":
            return stack.enter_context(serving(quirk, journal))
        return [sys.executable, "-S", "-c", LAUNCH, name, journal]

    with ExitStack() as stack:
        yield start


def table(label, target):
    keys = {"url": target} if isinstance(target, str) else {"command": target[0], "args": target[1:]}
    return "\n".join(
        [f"[servers.{label}]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items()), ""]
    )


def essence(step, outcome):
    """An outcome, less what belongs to an era. A failure of HTTP has no wording that clients agree on."""
    if step == "stumble":
        return "error" in outcome
    return {key: value for key, value in outcome.items() if key not in ("_meta", "resultType")}


def succeeded(step, outcome):
    if step == "stumble":
        return outcome
    if step == "refuse":
        return "out of tea" in outcome["error"]["message"]
    if step == "list":
        return "echo" in [tool["name"] for tool in outcome.get("tools", [])]
    if step in ("idle", "reconnect"):
        return outcome == {}
    return "error" not in outcome and '"run ' in json.dumps(outcome)


@pytest.mark.parametrize(("over", "name", "quirk"), CASES)
def test_the_outcome_is_the_same_as_with_no_bridge(clients, new_server, serve, tmp_path, quirk):
    steps = quirk.steps.split() if isinstance(quirk.steps, str) else quirk.steps

    def visit(target, era):
        outcomes = clients[quirk.sdk](target, era, steps, quirk.options)
        return [(step, essence(step, outcome)) for step, outcome in zip(steps, outcomes, strict=True)]

    direct = visit(new_server("direct"), quirk.era)
    assert all(succeeded(*each) for each in direct), f"it fails with no bridge: {direct}"

    eras = ["legacy", "modern"] if quirk.translates else [quirk.era]
    (config := tmp_path / "bridge.toml").write_text("".join(table(era, new_server(era)) for era in eras))
    root = serve("--config", config).url.removesuffix("/mcp").partition("/servers")[0]

    assert {era: visit(f"{root}/servers/{era}/mcp", era) for era in eras} == dict.fromkeys(eras, direct)
