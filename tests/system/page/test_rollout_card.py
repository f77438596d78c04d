"""What the page shows of a rollout."""

from playwright.sync_api import expect

from tests.support.rollouts import FAILURE, answering, change_next, report_of, roll_out, text
from tests.support.waiting import eventually

ODD = "<img src=/x>\u202e"


def test_the_card_names_the_tool_that_differs_and_the_one_that_caused_the_rollback(site, visit, wait):
    async def until_mirrored():
        async def mirror():
            return (await report_of(site))["mirror"]

        await eventually(mirror)

    faulty = answering(search=text("a private answer"), close=FAILURE)
    roll_out(site, answering(), faulty, mirror=["search"], max_error_percent=5)
    site.add("b")
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    wait(site.client("a", "bob").call(name="search"))
    wait(until_mirrored())
    page = visit(site.admin)
    expect(page.locator(".overview")).to_contain_text("in the last hour, for search")
    expect(page.locator(".mirror tr[data-key=search]")).to_contain_text("content.*.text; last ")

    wait(change_next(site, callers=["ada"]))
    legacy = wait(site.legacy_client("a", "ada"))
    wait(legacy.call(name=ODD))
    page.clock.run_for(5000)
    expect(page.locator(".rollout")).to_contain_text("On current: bob. On next: ada.")
    expect(page.locator(".compared")).to_contain_text("<img src=/x>\\u202e")

    for _ in range(18):
        wait(legacy.call(name="close"))
    page.clock.run_for(5000)
    expect(page.locator(".overview")).to_contain_text("for errors of close")
    expect(page.locator(".rollout .banner")).to_contain_text("Rolled back: 18 of 20 calls failed on next")
    cells = page.locator(".compared tr").nth(1).locator("td").all_inner_texts()
    assert cells[:3] + cells[4:6] == ["close", "0", "0", "18", "18"]
    assert "private" not in page.content()
    assert page.evaluate("document.documentElement.scrollWidth") == 360
