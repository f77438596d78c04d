import functools
import inspect
import itertools

import pytest
import trio
from hypothesis import settings

from tests.support.daemon import Daemon
from tests.support.fleet import Fleet
from tests.support.issuer import Issuer
from tests.support.puppet_http import HttpPuppet
from tests.support.rig import Rig
from tests.support.site import Site

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: not item.get_closest_marker("first"))
    timeout = float(config.getoption("timeout") or config.getini("timeout"))
    for item in items:
        if inspect.iscoroutinefunction(item.obj):
            item.obj = bounded(item.obj, 0.8 * timeout)


def bounded(test, seconds):
    """Time out inside Trio first. pytest-timeout's signal would leave it unusable for the next test."""

    @functools.wraps(test)
    async def run(**fixtures):
        with trio.fail_after(seconds):
            await test(**fixtures)

    return run


@pytest.fixture
def serve(tmp_path):
    """Start bridges with `serve(*flags)`. Each must stop cleanly, with no traceback in its log."""
    daemons = []
    numbers = itertools.count()

    def start(*args, **options):
        daemons.append(Daemon(tmp_path / f"bridge-{next(numbers)}.log", *args, fork=True, **options))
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


@pytest.fixture
def site(serve, tmp_path):
    (directory := tmp_path / "site").mkdir()
    yield (site := Site(serve, directory))
    site.close()


@pytest.fixture
def fleet(serve, tmp_path):
    yield (fleet := Fleet(serve, tmp_path))
    fleet.close()


@pytest.fixture
def issuer():
    with Issuer() as issuer:
        yield issuer
        issuer.open.set()
        issuer.shutdown()


@pytest.fixture(params=["legacy", "modern"])
def era(request):
    """Of the server."""
    return request.param


@pytest.fixture(params=["stdio", "http"])
def over(request):
    return request.param
