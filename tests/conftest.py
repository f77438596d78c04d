import functools
import inspect
import itertools
import tempfile
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.observe import check_logs
from tests.support.puppet.sockets import HttpPuppet
from tests.support.real.daemon import Daemon
from tests.support.real.fleet import Fleet
from tests.support.real.issuer import Issuer
from tests.support.real.upgrades import Operator
from tests.support.rig import Rig
from tests.support.site import Site
from tests.support.waiting import time_limit

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")

_TEST_NUMBERS = itertools.count()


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
        with time_limit(seconds):
            await test(**fixtures)

    return run


@pytest.fixture(autouse=True, scope="session")
def shared_state_home(tmp_path_factory):
    """Keep what `mcp-bridge stdio` learns of servers out of the user's home, even in a module's fixture."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(path := tmp_path_factory.mktemp("state")))
        yield path


@pytest.fixture(autouse=True)
def state_home(shared_state_home, monkeypatch):
    """Give each test an `$XDG_STATE_HOME` of its own, which does not exist yet."""
    monkeypatch.setenv("XDG_STATE_HOME", str(path := shared_state_home / str(next(_TEST_NUMBERS))))
    return path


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
    check_logs(daemons)
    assert not any(statuses)


@pytest.fixture
def http_puppet():
    """`http_puppet(home, options, port=0)` serves a puppet at a URL."""
    return HttpPuppet


@pytest.fixture
def rig(serve, http_puppet, tmp_path):
    """`rig(*flags, over="stdio" or "http", **puppet_options)` starts a bridge in front of a puppet."""
    rigs = []

    def start(*flags, over="stdio", env=None, serve=serve, **options):
        rigs.append(new := Rig(tmp_path / f"puppet-{len(rigs)}", options))
        if over == "http":
            new.http = http_puppet(new.home, options)
        new.target = ["--url", new.http.url] if new.http else ["--", *new.command]
        new.attach(serve(*flags, *new.target, env=env))
        return new

    yield start
    for each in rigs:
        if each.http:
            each.http.close()


@pytest.fixture
def site(serve, http_puppet, tmp_path):
    (directory := tmp_path / "site").mkdir()
    yield (site := Site(serve, directory, http_puppet))
    site.close()


@pytest.fixture
def operator(site):
    with tempfile.TemporaryDirectory() as directory:  # a socket's path must be short
        yield (operator := Operator(Path(directory)))
        operator.close()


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
    """The server's era."""
    return request.param


@pytest.fixture(params=["legacy", "modern"], ids=["legacy client", "modern client"])
def client_era(request):
    return request.param


@pytest.fixture(params=["stdio", "http"])
def over(request):
    return request.param
