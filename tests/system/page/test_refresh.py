"""How an open page stays up to date, and what it does when it cannot."""

import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

import bridge
from tests.support.real.daemon import wait_for
from tests.support.real.fleet import NGINX, is_listening
from tests.support.real.programs import free_port, program

TOOL_ERROR = ["finish", {"result": {"content": [], "isError": True}}]
SELECTION = "getSelection().toString()"
UNDER_A_PATH = "server { listen 127.0.0.1:%d; location /ops/ { proxy_pass http://unix:%s:/; } }"


@pytest.fixture
def refresh(site, wait):
    """`refresh(page, server)` has a new client call the server, and waits until the page has shown that."""
    names = (f"visitor-{number}" for number in range(100))

    def call_and_refresh(page, server="a", milliseconds=5000):
        wait(site.client(server, name=(name := next(names))).call())
        page.clock.run_for(milliseconds)
        expect(page.locator(f"[id='{server}'] .clients")).to_contain_text(name)
        expect(page.locator(".stale")).to_be_hidden()

    return call_and_refresh


@pytest.fixture
def proxy(operator):
    """nginx, which serves the Unix socket `admin` in the operator's directory at this URL."""
    directory, port = operator.directory, free_port()
    (directory / "nginx.conf").write_text(NGINX % (UNDER_A_PATH % (port, directory / "admin")))
    command = [program("nginx"), "-p", directory, "-c", "nginx.conf", "-e", "stderr"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: is_listening(port), "nginx")
            yield f"http://127.0.0.1:{port}/ops/"
        finally:
            process.kill()


def test_a_stopped_bridge_leaves_its_figures_under_a_notice_until_it_is_back(site, visit, refresh):
    site.add("a")
    page = visit(site.start(admin_listen=f"127.0.0.1:{free_port()}").admin)
    refresh(page)
    assert site.daemon.stop() == 0
    page.clock.run_for(5000)
    expect(page.locator(".stale")).to_contain_text("cannot be reached. These figures are 5 seconds old.")
    expect(page.get_by_text("visitor-0")).to_be_visible()
    page.get_by_text("visitor-0").scroll_into_view_if_needed()
    expect(page.locator(".stale")).to_be_in_viewport()
    site.start()
    refresh(page, milliseconds=2000)


def test_a_frozen_bridge_gets_the_notice_and_a_request_that_hangs_is_made_again(site, visit, refresh):
    site.add("a")
    page = visit(site.start().admin)
    refresh(page)
    site.daemon.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.run_for(8000)
        expect(page.locator(".stale")).to_contain_text("not answering. These figures are 8 seconds old.")
        with page.expect_event("requestfailed"):
            page.clock.fast_forward("03:00")
        with page.expect_request("**"):
            page.clock.run_for(1000)
        expect(page.locator(".stale")).to_contain_text("not answering. These figures are 3 minutes old.")
        expect(page.get_by_text("visitor-0")).to_be_visible()
    finally:
        site.daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator(".stale")).to_be_hidden()


def test_behind_a_proxy_with_a_password_errors_get_the_notice(site, operator, proxy, visit, wait):
    site.add("a")
    site.config["admin_allow"], site.config["auth"] = ["ada"], {"tokens": {"ada": "a", "bob": "b"}}
    site.start(admin_listen=f"unix:{operator.directory}/admin", listen=f"unix:{operator.directory}/mcp")
    page = visit(proxy.replace("//", "//ada:a@"))
    notice = page.locator(".stale")
    assert page.locator(".url").first.inner_text() == f"unix:{operator.directory}/mcp:/servers/a/mcp"

    site.config["admin_allow"] = ["bob"]
    wait(site.reload())
    page.clock.run_for(5000)
    expect(notice).to_contain_text("Access was refused (HTTP 403)")
    assert site.daemon.stop() == 0
    page.clock.run_for(2000)
    expect(notice).to_contain_text("answered HTTP 502. These figures are 7 seconds old.")
    site.add("b")
    site.start(admin_allow=["ada"])
    page.clock.run_for(2000)
    expect(page.locator("#b")).to_be_visible()
    expect(notice).to_be_hidden()


def test_a_request_that_waits_for_a_password_is_not_blamed_on_the_bridge(site, visit, wait):
    site.add("a")
    page = visit(site.start().admin)
    site.config |= {"admin_allow": ["ada"], "auth": {"tokens": {"ada": "a"}}}
    wait(site.reload())
    page.clock.run_for(8000)
    # Some builds of the browser show no dialog when they have no window, and hand over the 401.
    expect(page.locator(".stale")).to_contain_text(re.compile("asking for a password|HTTP 401"))
    expect(page.locator("#a")).to_be_visible()


def test_a_gateways_own_answers_do_not_replace_the_figures(site, visit, refresh):
    site.add("a")
    page = visit(site.start().admin)
    page.clock.run_for(3000)
    for answer, words in [
        ({"status": 401}, "Access was refused (HTTP 401)"),
        ({"status": 302, "headers": {"location": "/sign-in"}}, "redirected"),
        ({"content_type": "text/html", "body": "<title>Sign in</title>"}, "Something other than the bridge"),
    ]:
        page.route("**", lambda route, _, answer=answer: route.fulfill(**answer), times=1)
        page.clock.run_for(2000)
        expect(page.locator(".stale")).to_contain_text(words)
        expect(page.locator("#a")).to_be_visible()
    refresh(page, milliseconds=2000)


def test_a_hidden_tab_asks_nothing_and_old_figures_are_marked_after_that_or_a_sleep(site, visit):
    def set_hidden(is_hidden):
        page.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    def answer_when_marked(age):
        expect(page.locator(".stale")).to_have_text(f"These figures are {age} old. Updating…")
        [route] = wait_for(lambda: page.evaluate("0") or held, "the request")
        held.clear()
        route.continue_()
        expect(page.locator(".stale")).to_be_hidden()

    site.add("a")
    page, held = visit(site.start().admin), []
    page.route("**", lambda route: held.append(route))
    set_hidden(True)
    page.clock.run_for("02:00")
    set_hidden(False)
    answer_when_marked("2 minutes")
    page.clock.fast_forward("08:00:00")
    answer_when_marked("8 hours")


def test_selected_text_stays_while_the_rest_is_updated(site, visit, refresh, wait):
    site.add("a"), site.add("b")
    page = visit(site.start().admin)
    refresh(page)
    evidence = page.locator("#a .verdict small")
    evidence.select_text()
    selected = page.evaluate(SELECTION)
    assert selected.startswith("1 call in")
    refresh(page)
    assert page.evaluate(SELECTION) == selected
    expect(page.get_by_text("The selected text is not being updated.")).to_be_visible()
    page.evaluate("getSelection().removeAllRanges()")
    expect(evidence).to_contain_text("2 calls in")
    expect(page.locator(".held")).to_be_hidden()

    page.get_by_text("visitor-0").select_text()  # in a row that moves
    wait(site.client("a", name="visitor-0").call())
    refresh(page)
    assert page.evaluate(SELECTION) == "visitor-0"
    assert page.locator("#a bdi").all_inner_texts() == ["visitor-2", "visitor-0", "visitor-1"]

    page.locator("#a").select_text()
    selected = page.evaluate(SELECTION)
    wait(site.client("a", name="another").call(TOOL_ERROR))
    refresh(page, "b")
    assert page.evaluate(SELECTION) == selected


def test_focus_the_filter_and_folded_lists_stay_while_servers_come_go_and_move(site, visit, refresh, wait):
    for name in "a", "ab", "ac", "z":
        site.add(name)
    page = visit(site.start().admin)
    refresh(page)
    page.locator("#a summary").click()
    page.get_by_role("searchbox").fill("a")
    refresh(page)
    expect(page.get_by_role("searchbox")).to_be_focused()

    page.locator(".overview a[href='#ac']").focus()
    wait(site.client("ac").call(TOOL_ERROR))
    del site.config["servers"]["ab"]
    site.add("ad"), site.add("y")
    wait(site.reload())
    wait_for(lambda: wait(site.get("/servers/ab/healthz")).status_code == 404, "the removal")
    refresh(page)
    expect(page.locator(".overview a:visible b")).to_have_text(["ac", "a", "ad"])
    expect(page.locator(".overview a").first).to_be_focused()
    expect(page.locator(".card:visible h2")).to_have_text(["a", "ac", "ad"])
    expect(page.get_by_role("searchbox")).to_have_value("a")
    expect(page.get_by_text("visitor-0")).to_be_hidden()


def test_a_link_to_a_server_of_any_name_still_refreshes_and_keeps_its_place(site, visit, refresh, wait):
    for name in "top", "filter", "stale", "fetch", "__proto__", "1.x", "overview", "figures", "page", "held":
        site.add(name)
    page = visit(site.start().admin + "/#1.x")
    card = page.locator("[id='1.x']")
    before = card.bounding_box()["y"]
    assert 0 <= before < 50
    for name in "top", "filter":
        wait(site.client(name).call(TOOL_ERROR))
    wait(site.reload("nonsense"))
    refresh(page, "1.x")
    refresh(page, "__proto__")
    assert card.bounding_box()["y"] == pytest.approx(before, abs=2)
    ids = page.evaluate("[...document.querySelectorAll('[id]')].map((each) => each.id)")
    assert sorted(each for each in ids if ":" not in each) == sorted(site.config["servers"])


def test_an_open_page_loads_itself_again_after_an_upgrade_that_changes_it(
    site, operator, visit, refresh, wait
):
    installed = shutil.copytree(Path(bridge.__file__).parent, site.directory / "installed" / "bridge")
    site.add("a"), site.add("b")
    env = {"PYTHONPATH": str(installed.parent), "PYTHONSAFEPATH": "1"}
    operator.daemons.append(site.start(env, control_socket=str(operator.control)).daemon)
    with (installed / "admin/page/assets/style.css").open("a") as style:
        style.write("h1 { color: rgb(1, 2, 3); }")
    page = visit(site.admin)
    page.get_by_role("searchbox").fill("a")
    refresh(page)
    expect(page.locator("h1")).not_to_have_css("color", "rgb(1, 2, 3)")

    wait(operator.upgrade())
    assert wait(site.exited()) == 0
    with page.expect_event("load"):
        page.clock.run_for(5000)
    expect(page.locator("h1")).to_have_css("color", "rgb(1, 2, 3)")
    expect(page.locator(".card:visible h2")).to_have_text(["a"])
