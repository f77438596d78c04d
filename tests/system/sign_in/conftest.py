import json
import shlex
import sys
from pathlib import Path

import pytest

from tests.support import sign_in
from tests.support.sign_in.issuer import add_protected


class Browser:
    """What `$BROWSER` has done. While the file `away` exists, its user does nothing."""

    def __init__(self, directory):
        self.journal, self.away = directory / "browser", directory / "away"
        self.journal.touch()

    def _entries(self, key):
        entries = map(json.loads, self.journal.read_text().split("\n")[:-1])
        return [entry[key] for entry in entries if key in entry]

    urls = property(lambda self: self._entries("url"))
    pages = property(lambda self: self._entries("page"))
    environments = property(lambda self: self._entries("env"))


@pytest.fixture(autouse=True)
def browser(tmp_path, monkeypatch):
    script = Path(sign_in.__file__).with_name("browser.py")
    monkeypatch.setenv("BROWSER", shlex.join([sys.executable, "-I", "-S", str(script), "%s"]))
    monkeypatch.setenv("BROWSER_JOURNAL", str((browser := Browser(tmp_path)).journal))
    yield browser
    browser.away.unlink(missing_ok=True)


@pytest.fixture
def guard(site):
    """A protected server, which the site has as `a`."""
    return add_protected(site)
