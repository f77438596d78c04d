import itertools

import pytest
from hypothesis import settings

from tests.support.daemon import Daemon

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
