"""The admin page, in a real browser.

The page's clock stands still until a test moves it, so the page makes a request only when told to. Playwright
blocks, so these tests are not async, and use `wait` for what is.
"""

import json
import time

import pytest
import trio
from playwright.sync_api import expect, sync_playwright

from tests.support.real.programs import program

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
PHONE = {"width": 360, "height": 700}

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium", "google-chrome"), args=QUIET)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser):
    """`visit(url)` opens a page on a phone. Its script must not fail, nor break its content policy."""
    contexts, faults = [], []

    def open_page(url, **options):
        contexts.append(context := browser.new_context(**{"viewport": PHONE} | options))
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        if options.get("java_script_enabled", True):
            page.clock.install(time=0)
            page.clock.pause_at(86400)
        page.goto(url)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def wait():
    """`wait(coroutine)` returns its result."""

    async def finish(coroutine):
        return await coroutine

    return lambda coroutine: trio.run(finish, coroutine)


@pytest.fixture
def history(site):
    """`history(name, **counts)` gives a server a usage file of the last five days."""
    (directory := site.directory / "state" / "servers").mkdir(parents=True)
    site.config["state_dir"] = "state"

    def write(name, **counts):
        (directory / f"{name}.usage").write_text(json.dumps({"since": time.time() - 5 * 86400} | counts))

    return write
