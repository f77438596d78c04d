import itertools

import pytest
from hypothesis import settings

from tests.support.daemon import Daemon
from tests.support.puppet_http import HttpPuppet
from tests.support.rig import Rig

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture
def serve(tmp_path):
    """Start bridges with `serve(*flags)`. Each must stop cleanly, with no traceback in its log."""
    daemons = []
    numbers = itertools.count()

    def start(*args, **options):
        daemons.append(Daemon(tmp_path / f"bridge-{next(numbers)}.log", *args, **options))
        return daemons[-1]

    yield start
    statuses = [daemon.stop() for daemon in daemons if daemon.process.returncode is None]
    for daemon in daemons:
        print(daemon.log[-8000:])
        assert "Traceback" not in daemon.log
    assert not any(statuses)


@pytest.fixture
def rig(serve, tmp_path):
    """`rig(*flags, over="stdio" or "http", **puppet_options)` starts a bridge in front of a puppet."""
    rigs = []

    def start(*flags, over="stdio", env=None, **options):
        rigs.append(new := Rig(tmp_path / f"puppet-{len(rigs)}", options))
        if over == "http":
            new.http = HttpPuppet(new.home, options)
        new.target = ["--url", new.http.url] if new.http else ["--", *new.command]
        new.attach(serve(*flags, *new.target, env=env))
        return new

    yield start
    for each in rigs:
        if each.http:
            each.http.close()


@pytest.fixture(params=["legacy", "modern"])
def era(request):
    """Of the server."""
    return request.param


@pytest.fixture(params=["stdio", "http"])
def over(request):
    return request.param
