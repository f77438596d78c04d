"""What the page tells an operator."""

import re
import sys
import time
from datetime import UTC, datetime, timedelta, timezone

from playwright.sync_api import expect

from tests.support.clients.modern import elicit
from tests.support.observe import fetch

SCRIPT, ESCAPES = "<script>document.title='run'</script><img src=/x>", '\x1b[2J\u202e"\n'
SPELLED_OUT = '\\x1b[2J\\u202e"\\n'
BRIGHTNESS = "getComputedStyle(document.body).{}.match(/\\d+/g).reduce((sum, each) => sum + +each, 0)"
TOOL_ERROR = ["finish", {"result": {"content": [], "isError": True}}]
LEGACY, MODERN = "2025-06-18", "2026-07-28"


def used_by(name, revision, seconds_ago=0, count=1):
    program = {"name": name, "version": "1", "revision": revision}
    return {"program": program, "count": count, "last": time.time() - seconds_ago}


def test_the_page_fits_a_phone_loads_nothing_else_and_keeps_clients_text_as_text(site, visit, wait):
    site.add("files", {"next": site.puppet(era="modern").table})
    site.config["servers"]["broken"] = {"command": "no-such-command"}
    page = visit(site.start().admin)
    requested = set()
    page.on("request", lambda request: requested.add(request.url))
    legacy = wait(site.legacy_client("files", name=ESCAPES + "x" * 300))
    wait(site.client("files", name=SCRIPT).call(elicit("a private question"), name="<b>ask</b>"))
    wait(site.client("files", name=SCRIPT).send("tools/list"))
    for _ in range(3):
        wait(legacy.call(TOOL_ERROR, name="<i>" + ESCAPES[:5]))

    page.clock.run_for(5000)
    for _ in "patched", "loaded":
        for text in "needed: the server is legacy", "Rollout: 0%", "<b>ask</b>", SCRIPT, SPELLED_OUT:
            expect(page.locator("#files")).to_contain_text(text, use_inner_text=True)
        expect(page.locator("#broken")).to_contain_text("down: start_failed")
        expect(page.locator(".overview")).to_contain_text("<i>\\x1b[2J\\u202e has failed 3 times")
        assert not re.search("private|\x1b|\u202e", page.content())
        assert (page.title(), page.evaluate("document.documentElement.scrollWidth")) == ("mcp-bridge", 360)
        for era in "legacy", "modern":
            assert page.locator(f".large rect.{era}:not([height='0.0'])").count() > 0
        page.reload()
    assert requested == {site.admin + "/"}

    contrast = {}
    for scheme in "light", "dark":
        page.emulate_media(color_scheme=scheme)
        contrast[scheme] = page.evaluate(" - ".join(map(BRIGHTNESS.format, ["backgroundColor", "color"])))
    assert contrast["light"] > 400 > -400 > contrast["dark"]

    assert "private" not in wait(fetch(f"{site.admin}/status")).text
    table = wait(site.run("report", "--admin", site.admin)).stdout
    assert SCRIPT in table
    assert table.replace("\n", "").isprintable()
    assert not any(part in name for name in wait(site.metrics()) for part in ("script", "\x1b", "ask"))


def test_a_server_that_is_down_shows_the_cause_since_when_and_what_to_try(site, visit, wait):
    code = "import sys; print('con' + 'fidential', file=sys.stderr); sys.exit(7)"
    site.config["servers"]["exits"] = {"command": sys.executable, "args": ["-c", code]}
    gone = site.puppet(over="http")
    site.add("moving", {"next": gone.table | {"percent": 10}})
    gone.http.close()
    wait(site.start().client("exits").call())
    wait(site.until("moving", next_health="down"))
    since = time.strftime("%H:%M:%S %Z", time.localtime(wait(site.status("exits"))["since"]))

    page = visit(site.admin, java_script_enabled=False)
    exits, moving = page.inner_text("#exits"), page.inner_text("#moving")
    assert re.search(r"down for \d+ \w+: The server exited with status 7", exits)
    assert f"{since}. What to try" in exits
    assert "mcp-bridge check --config FILE" in exits
    assert "confidential" in site.daemon.log and "confidential" not in page.content()
    assert re.search(r"next down for \d+ \w+: The server's URL takes no connection", moving)
    assert "Check that the server runs" in moving
    assert page.locator(".overview a").all_text_contents() == ["exits down", "moving next down"]
    expect(page.get_by_role("searchbox")).to_be_hidden()


def test_errors_outside_a_rollout_are_on_the_card_and_fade(site, history, visit, wait):
    site.add("healed"), site.add("slipped"), site.add("tickets")
    earlier = time.time() - 7200
    errors = {"search": {"count": 9, "last": earlier, "outcome": "timeout", "in_a_row": 9}}
    history("healed", errors=errors, errors_by_minute={int(earlier // 60): 9})
    page, client = visit(site.start().admin), site.client("tickets")
    for _ in range(20):
        wait(client.call(TOOL_ERROR, name="close_ticket"))
    wait(client.call(["finish", {"error": {"code": -32000, "message": "no"}}], name="search"))
    wait(site.client("slipped").call(TOOL_ERROR))

    page.clock.run_for(5000)
    expect(page.locator("#tickets summary").first).to_have_text("Errors: 21 in the last hour")
    rows = [" ".join(row.split()) for row in page.locator("#tickets .errors tr").all_inner_texts()]
    assert rows[1].startswith("close_ticket tool error 20 20")
    assert rows[2].startswith("search JSON-RPC error 1 1")
    assert page.locator(".overview a").all_text_contents() == [
        "tickets errors",
        "slipped errors",
        "healed idle",
    ]
    assert "close_ticket has failed 20 times in a row" in page.inner_text(".overview")
    assert page.inner_text("#healed .errors").strip() == "Errors: none in the last hour"


def test_live_clients_of_either_era_are_not_the_ones_left_out(site, history, visit, wait):
    site.add("a", era="modern"), site.add("b", era="modern")
    retired = [used_by(f"retired-{n}", LEGACY, 86400 + n, count=9999) for n in range(8)]
    history("a", clients=[*retired, *(used_by(f"agent-{n}", MODERN) for n in range(10))])
    history(
        "b", clients=[*(used_by(f"editor-{n}", LEGACY) for n in range(60)), used_by("agent", MODERN, 600)]
    )
    wait(wait(site.start().legacy_client("a", name="live")).call())

    page = visit(site.admin)
    a, b = (page.locator(f"#{name} .clients bdi:visible").all_inner_texts() for name in "ab")
    assert a[:4] == ["live", "retired-0", "retired-1", "retired-2"]
    assert sorted(a[4:]) == [f"agent-{n}" for n in range(10)]
    assert (b[0], b[-1]) == ("editor-59", "agent")
    assert "Clients: 21 of 61" in page.inner_text("#b")


def test_fifty_servers_have_an_overview_a_filter_and_links_that_tab_reaches(site, history, visit):
    for number in range(50):
        site.add(f"server-{number}")
    site.config["servers"]["server-49"] = {"command": "no-such-command"}
    errors = {"run": {"count": 1, "last": time.time()}}
    history("server-30", errors=errors, errors_by_minute={int(time.time() // 60): 1})
    history("server-7", clients=[used_by("editor", LEGACY)])
    page = visit(site.group("server-7", "server-49").start().admin)

    links, cards = page.locator(".overview a:visible"), page.locator(".card:visible h2")
    assert links.all_text_contents()[:3] == ["server-49 down", "server-30 errors", "server-0 idle"]
    assert cards.all_inner_texts()[:3] == ["server-49", "server-30", "server-0"]
    expect(links.nth(1)).to_be_in_viewport()
    assert links.last.bounding_box()["y"] < 3 * 700
    group = " ".join(page.inner_text(".groups").split())
    assert group == f"team {site.url('team')} server-7 server-49 (down)"

    for key in "Tab", "Tab", "Tab", "Enter":
        page.keyboard.press(key)
    expect(page.locator("#server-30")).to_be_in_viewport()

    page.keyboard.type("/DOWN serv")
    expect(cards).to_have_text(["server-49"])
    expect(links).to_have_count(1)
    expect(page.locator("output")).to_have_text("1 of 50")
    page.get_by_role("searchbox").fill("-49")
    page.locator(".groups").get_by_text("server-7").click()
    expect(page.locator("#server-7").get_by_text("editor", exact=True)).to_be_in_viewport()
    expect(cards).to_have_count(50)


def test_before_any_call_the_page_gives_each_url_and_says_what_happens_next(site, visit, wait):
    site.add("a"), site.add("b", era="modern")
    page = visit(site.start().admin)
    text = page.inner_text("body")
    assert "A server starts at its first request" in text and "set public_url" in text
    assert "still need the bridge" not in text and "undecided" not in text
    assert page.locator(".url").all_inner_texts() == [site.url("a"), site.url("b")]

    wait(site.client("b").call())
    page.clock.run_for(5000)
    expect(page.locator(".welcome")).to_be_hidden()
    assert "still need the bridge" not in page.inner_text("body")
    assert ["No calls yet" in page.inner_text(f"#{name}") for name in "ab"] == [True, False]


def test_the_urls_are_the_public_ones(site, visit):
    site.add("a")
    page = visit(site.start(public_url="https://mcp.example/team/").admin)
    urls = ["https://mcp.example/team/servers/a/mcp", "https://mcp.example/team/mcp"]
    assert page.locator(".url").all_inner_texts() == urls
    assert "public_url" not in page.inner_text("body")


def test_yesterday_afternoons_calls_have_a_bar_for_yesterday(site, history, visit):
    east = 9 - datetime.now(UTC).hour  # a zone in which it is morning
    afternoon = (datetime.now(timezone(timedelta(hours=east))) - timedelta(days=1)).replace(hour=15)
    site.add("a")
    history("a", clients=[used_by("editor", LEGACY)], hours={int(afternoon.timestamp() // 3600): [7, 2]})
    # With a PYTHON variable the bridge is not forked, and so reads TZ.
    page = visit(site.start({"TZ": f"HERE{-east:+}", "PYTHONUTF8": "1"}).admin)
    assert page.locator(".large title").all_text_contents() == [f"{afternoon:%d %b}: 7 legacy, 2 modern"]


def test_a_refused_reload_says_when_and_that_the_old_configuration_runs(site, visit, wait):
    site.add("a")
    page = visit(site.start().admin)
    why = wait(site.reload("nonsense"))["why"]
    moment = wait(fetch(f"{site.admin}/status")).json()["refused_reload_at"]
    page.clock.run_for(5000)
    for text in why, time.strftime("%H:%M:%S %Z", time.localtime(moment)), "The old configuration still runs":
        expect(page.locator(".banner")).to_contain_text(text)
    wait(site.reload())
    page.clock.run_for(5000)
    expect(page.locator(".banner")).to_have_count(0)
