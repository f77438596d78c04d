import pytest

from tests.support.sign_in.issuer import add_protected
from tests.support.sign_in.steps import TOKENS


@pytest.fixture
def protect(site):
    """`protect(keys, **options)` starts a bridge whose callers sign in to `a`, and gives its guard."""
    guards = []

    def start(keys=(), auth=TOKENS, **options):
        guards.append(add_protected(site, keys={"sign_in": "caller"} | dict(keys), **options))
        site.start(auth=auth, state_dir="state")
        return guards[-1]

    yield start
    assert [leak for guard in guards for leak in guard.issuer.leaks_in(site.daemon.log)] == []
