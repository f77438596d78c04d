"""`call` against stock servers."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.real import cache
from tests.support.real.daemon import COMMAND

BOTH = Path(__file__).parent / "peers/python/both_server.py"


def call(*words, typed=""):
    return subprocess.run(
        [*COMMAND, "call", *words], input=typed, capture_output=True, text=True, timeout=120
    )


@pytest.fixture
def everything():
    return ["--", *cache.npm_command("mcp-server-everything"), "stdio"]


def test_a_published_servers_task_is_followed_and_its_question_answered(everything):
    """It also asks for roots, a moment after it starts."""
    done = call("simulate-research-query", "topic=1984", "ambiguous=true", *everything, typed="historical\n")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "# Research Report: 1984 (historical)")


@pytest.mark.parametrize(("tool", "flags"), [("requests_form", []), ("resolves_forms", ["--era", "modern"])])
def test_a_python_server_of_both_eras_can_ask_at_the_first_call(tmp_path, tool, flags):
    done = call(
        tool, "call=007", *flags, "--", sys.executable, BOTH, "stdio", tmp_path / "j", typed="Ada\n" * 2
    )
    assert (done.returncode, done.stdout, (tmp_path / "j").read_text()) == (0, "Ada\n", "007\n")
