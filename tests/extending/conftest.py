"""Each test here extends a copy of the source as docs/architecture.md says to, and runs that copy.

So they fail if a new revision, transport or feature comes to need more than the manual says.
"""

import shutil
from pathlib import Path

import pytest

import bridge


class Source:
    """A copy of the `bridge` package."""

    def __init__(self, root, serve):
        self.root, self._serve = root, serve
        shutil.copytree(Path(bridge.__file__).parent, root / "bridge")

    def append(self, path, text):
        with (self.root / "bridge" / path).open("a") as file:
            file.write(text)

    def replace(self, path, old, new):
        text = (self.root / "bridge" / path).read_text()
        assert text.count(old) == 1
        (self.root / "bridge" / path).write_text(text.replace(old, new))

    def serve(self, *flags, **options):
        """`python -m bridge` finds the package in its working directory first."""
        return self._serve(*flags, cwd=self.root, **options)


@pytest.fixture
def source(serve, tmp_path):
    return Source(tmp_path / "source", serve)


@pytest.fixture
def extended_rig(rig, source):
    """As `rig`, but the bridge runs the copy."""
    return lambda *flags, **options: rig(*flags, serve=source.serve, **options)
