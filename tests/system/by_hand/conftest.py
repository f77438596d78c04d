import json
import os
import subprocess

import pytest

from tests.support.puppet import META
from tests.support.real.daemon import COMMAND, run
from tests.support.rig import Puppet
from tests.system.sign_in.conftest import browser  # noqa: F401 (a fixture, so that no real browser opens)


class Hand:
    """Runs `tools` and `call` on a puppet, as a person or a script would."""

    def __init__(self, puppet: Puppet):
        self.puppet = puppet
        self.target = ["--url", puppet.http.url] if puppet.http else ["--", *puppet.command]
        self.processes = []

    def tools(self, *flags):
        return run("tools", *flags, *self.target)

    def call(self, *words):
        return run("call", *words, *self.target)

    def play(self, *script, flags=(), tool="run"):
        return self.call(tool, json.dumps({"script": script}), *flags)

    def start(self, *script, tool="run", stdin=subprocess.PIPE, stderr=subprocess.PIPE):
        command = [*COMMAND, "call", tool, json.dumps({"script": script}), *self.target]
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": stderr}
        self.processes.append(subprocess.Popen(command, text=True, env=os.environ, **streams))
        return self.processes[-1]

    def answer(self, typed, *script, tool="run"):
        """What the server was told in answer to each question, and what the person was shown."""
        stdout, stderr = (process := self.start(*script, tool=tool)).communicate(typed, timeout=60)
        assert process.returncode == 0, stderr
        return json.loads(stdout)["answers"], stderr


@pytest.fixture
def hand(site):
    """`hand(**puppet_options)`"""
    hands = []
    yield lambda **options: hands.append(Hand(site.puppet(**options))) or hands[-1]
    for process in (process for each in hands for process in each.processes):
        process.kill()
        process.communicate()


@pytest.fixture
def with_job(era):
    """The options of a puppet whose tool `job` runs as a task."""
    offers = {
        "legacy": {"tasks": {"requests": {"tools": {"call": {}}}}},
        "modern": {"extensions": {META + "tasks": {}}},
    }
    job = {"name": "job", "inputSchema": {"type": "object"}, "execution": {"taskSupport": "required"}}
    return {"era": era, "tools": [job], "tasks": 60_000, "capabilities": {"tools": {}} | offers[era]}
