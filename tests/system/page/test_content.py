"""The admin page, in a real browser."""

import trio
from playwright.sync_api import sync_playwright

from tests.support.clients.modern import elicit
from tests.support.observe import fetch
from tests.support.real.programs import program

SCRIPT, ESCAPES = "<script>document.title='run'</script><img src=/x>", '\x1b[2J\u202e"\n'
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
BRIGHTNESS = "getComputedStyle(document.body).{}.match(/\\d+/g).reduce((sum, each) => sum + +each, 0)"


def look(url, meanwhile):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program("chromium", "google-chrome"), args=QUIET)
        page, requested = browser.new_page(viewport={"width": 360, "height": 700}), set()
        page.on("request", lambda request: requested.add(request.url))
        page.goto(url)
        seen = {
            "text": page.inner_text("body"),
            "html": page.content(),
            "title": page.title(),
            "requested": requested,
        }
        seen["width"] = page.evaluate("document.documentElement.scrollWidth")
        seen["bars"] = [
            page.locator(f".large rect.{era}:not([height='0.0'])").count() > 0 for era in ("legacy", "modern")
        ]
        for scheme in "light", "dark":
            page.emulate_media(color_scheme=scheme)
            seen[scheme] = page.evaluate(
                f"{BRIGHTNESS.format('backgroundColor')} - {BRIGHTNESS.format('color')}"
            )
        trio.from_thread.run(meanwhile)
        page.get_by_text("a-later-client").wait_for()
        browser.close()
    return seen


async def test_the_page_shows_the_fleet_refreshes_itself_and_keeps_clients_text_as_text(site):
    site.add("files", {"next": site.puppet(era="modern").table})
    site.config["servers"]["broken"] = {"command": "no-such-command"}
    site.start()
    await (await site.legacy_client("files", name=ESCAPES + "x" * 300)).call()
    await site.client("files", name=SCRIPT).call(elicit("a private question"), name="<b>ask</b>")
    await site.client("files", name=SCRIPT).send("tools/list")

    seen = await trio.to_thread.run_sync(look, site.admin, site.client("files", name="a-later-client").call)

    for text in (
        "down: start_failed",
        "needed: the server is legacy",
        "Rollout: 0%",
        "<b>ask</b>",
        SCRIPT,
        '\\x1b[2J\\u202e"\\n',
    ):
        assert text in seen["text"]
    assert "private" not in seen["html"] + (await fetch(f"{site.admin}/status")).text
    assert (seen["title"], seen["requested"], seen["width"], seen["bars"]) == (
        "mcp-bridge",
        {site.admin + "/"},
        360,
        [True, True],
    )
    assert seen["light"] > 400 > -400 > seen["dark"]

    table = (await site.run("report", "--admin", site.admin)).stdout
    assert SCRIPT in table
    assert table.replace("\n", "").isprintable()
    assert not any(part in name for name in await site.metrics() for part in ("script", "\x1b", "ask"))
