import pytest

from tests.compatibility.workspace import RELEASES, Workspace


@pytest.fixture(scope="module", params=RELEASES, ids=lambda path: path.name)
def release(request):
    """The folder of a release's recording."""
    return request.param


@pytest.fixture
def workspace(release):
    with Workspace(release) as workspace:
        yield workspace
