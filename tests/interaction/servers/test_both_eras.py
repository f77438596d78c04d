"""Servers that speak both eras, with tools that work in only one."""

import json

import pytest

from tests.support.clients.legacy import connect
from tests.support.clients.modern import ROOTS, accept, elicit
from tests.support.puppet.intercept import intercept, own_error
from tests.support.waiting import advance, gather

OTHER = {"legacy": "modern", "modern": "legacy"}
WRONG_ERA = ("wrong_era", "unknown")


async def use(client, needs):
    """Call the tool that asks a question in the style of one era."""
    return await client.converse(["needs", needs], elicit(), answers=[accept()], name=f"{needs}_tool")


def fail(message, code=-32603):
    return ["finish", {"error": {"code": code, "message": message}}]


async def session_of(client, **options):
    return (await client.call(**options)).report["session"]


async def era_of(client):
    return (await client.call(["era"])).report["answers"][0]


async def test_client_serves_each_client_in_its_own_era_and_a_legacy_one_causes_no_probe(rig, over):
    it = rig("--era", "client", both="first", over=over)
    old = await it.legacy_client()
    assert (await use(old, "legacy")).report["answers"] == [accept()]
    assert it.received("server/discover") == []
    assert (await use(it.client, "modern")).report["answers"] == [accept()]
    assert (await era_of(old), await era_of(it.client)) == ("legacy", "modern")


async def test_client_translates_for_a_server_of_one_era(rig, era, over, client_era):
    it = rig("--era", "client", era=era, over=over)
    for each in (client_era, OTHER[client_era], client_era):
        assert (await use(await it.connect(each), era)).report["answers"] == [accept()]
    tried = [entry["method"] for entry in it.journal if entry.get("method") == "initialize"]
    assert era == "legacy" or len(tried) <= 1


async def test_client_means_auto_under_single(rig):
    it = rig("--era", "client", "--sessions", "single", both="first")
    assert [await era_of(await it.connect(each)) for each in OTHER] == ["modern", "modern"]
    assert len(it.pids) == 1


async def test_auto_moves_only_the_tool_that_failed_and_runs_no_call_twice(rig, over, client_era):
    it = rig(both="first", over=over)
    client = await it.connect(client_era)
    failed = await use(client, "legacy")
    assert (failed.why, it.runs) == (WRONG_ERA, 1)
    assert all(words in failed.error["message"] for words in ("the next call will work", "no back-channel"))
    for needs in ("legacy", "modern", "legacy"):
        assert (await use(client, needs)).report["answers"] == [accept()]
    assert await era_of(client) == "modern"


async def test_a_need_is_remembered_for_one_era_of_client(rig, over, client_era):
    it = rig("--era", "client", both="first", over=over)
    client, other = await it.connect(client_era), await it.connect(OTHER[client_era])
    assert (await use(client, OTHER[client_era])).why == WRONG_ERA
    assert (await use(client, OTHER[client_era])).report["answers"] == [accept()]
    assert (await use(other, OTHER[client_era])).report["answers"] == [accept()]
    assert (await era_of(client), await era_of(other)) == (client_era, OTHER[client_era])


async def test_a_slow_process_that_has_kept_to_the_probes_era_does_not_rule_out_the_other(rig):
    it = rig(both="first", at_start=[["sleep", 6]])
    assert (await use(it.client, "legacy")).why == WRONG_ERA
    assert (await use(it.client, "legacy")).report["answers"] == [accept()]


async def test_a_need_outlives_a_restart(rig, serve, tmp_path):
    it = rig("--state-dir", tmp_path / "state", both="first")
    assert (await use(it.client, "legacy")).why == WRONG_ERA
    await it.daemon.stop()
    it.attach(serve("--state-dir", tmp_path / "state", *it.target))
    assert (await use(it.client, "legacy")).report["answers"] == [accept()]
    assert await era_of(it.client) == "modern"


async def test_a_tool_that_is_ported_moves_back(rig):
    it = rig(both="first")
    for needs in OTHER:
        assert (await it.call(["needs", needs])).why == WRONG_ERA
        assert (await it.call(["needs", needs])).report


async def test_the_same_words_in_a_tools_own_error_result_count(rig):
    it = rig(both="first")
    text = "'elicitation/create' cannot be sent while serving a request on that revision"
    failure = ["finish", {"result": {"content": [{"type": "text", "text": text}], "isError": True}}]
    assert (await it.call(failure)).why == WRONG_ERA
    assert await era_of(it.client) == "legacy"


async def test_a_tool_that_catches_the_failure_keeps_its_result_and_moves(rig):
    content = [{"type": "text", "text": "Not supported: it cannot be sent while serving a request on that"}]
    it = rig(both="first", on={"tools/call": [["finish", {"result": {"content": content}}]]})
    assert (await it.call()).result["content"] == content
    assert await era_of(it.client) == "legacy"


async def test_a_tool_that_only_repeats_its_arguments_does_not(rig):
    it = rig(both="first")
    content = [{"type": "text", "text": "cannot be sent while serving a request on"}]
    assert (await it.call(["finish", {"result": {"content": content}}])).result["content"] == content
    assert await era_of(it.client) == "modern"


async def test_the_servers_own_error_stands_if_it_lacks_the_other_era(rig, era, over):
    it = rig(era=era, over=over)
    for _ in range(2):
        assert "data" not in (await it.call(["needs", OTHER[era]])).error
    assert (it.runs, await era_of(it.client)) == (2, era)


async def test_a_fixed_era_never_moves_and_the_log_names_the_setting(rig, era):
    it = rig("--era", era, both="first")
    for _ in range(2):
        assert "data" not in (await it.call(["needs", OTHER[era]])).error
    [warning] = it.daemon.events(f"a call needs the {OTHER[era]} era")
    assert f'era = "{OTHER[era]}"' in warning["advice"]


@pytest.mark.parametrize("sessions", ["sticky", "single"])
async def test_a_process_that_holds_state_stays_and_the_error_names_the_era(rig, sessions, client_era):
    it = rig("--sessions", sessions, both="first")
    client = await it.connect(client_era)
    process = (await client.call()).report["session"]
    for _ in range(2):
        failed = await use(client, "legacy")
        assert (failed.why, 'Set era = "legacy"' in failed.error["message"]) == (WRONG_ERA, True)
    assert ((await client.call()).report["session"], len(it.pids)) == (process, 1)


@pytest.mark.parametrize("sessions", ["sticky", "single"])
async def test_a_process_that_holds_nothing_moves_with_all_its_tools(rig, sessions, client_era):
    it = rig("--sessions", sessions, both="first")
    client = await it.connect(client_era)
    assert "the next call will work" in (await use(client, "legacy")).error["message"]
    moved = (await use(client, "legacy")).report["session"]
    assert ((await client.call()).report["session"], await era_of(client)) == (moved, "legacy")
    await it.until(sessions=1)


@pytest.mark.parametrize(("earlier", "era"), [([], "legacy"), (["modern"], "modern")])
async def test_the_next_process_starts_in_the_era_that_its_tools_agree_on(rig, earlier, era):
    it = rig("--sessions", "sticky", both="first")
    for needs in earlier:
        assert (await use(it.client, needs)).report
    assert (await era_of(it.client), (await use(it.client, "legacy")).why) == ("modern", WRONG_ERA)
    await it.call(["exit"])
    await advance(1)
    assert await era_of(it.client) == era
    assert (await use(it.client, era)).report["answers"] == [accept()]


async def test_a_modern_servers_url_error_reaches_a_legacy_client_as_it_is(rig):
    error = {"code": -32042, "message": "Sign in", "data": {"elicitations": []}}
    client = await rig(both="first").legacy_client()
    assert (await client.call(["finish", {"error": error}])).error == error


async def test_a_legacy_client_whose_own_process_moves_keeps_its_session(rig):
    it = rig("--era", "client", "--sessions", "sticky", both="first")
    client = await it.legacy_client()
    assert (await use(client, "modern")).why == WRONG_ERA
    assert (await use(client, "modern")).report["answers"] == [accept()]
    assert await era_of(client) == "modern"


@pytest.mark.parametrize("sessions", ["sticky", "single"])
async def test_a_modern_url_holds_no_state_so_one_tool_may_move(rig, sessions, client_era):
    it = rig("--sessions", sessions, both="first", over="http")
    client = await it.connect(client_era)
    assert await era_of(client) == "modern"
    assert (await use(client, "legacy")).why == WRONG_ERA
    for needs in ("legacy", "modern", "legacy"):
        assert (await use(client, needs)).report["answers"] == [accept()]
    assert list(it.http.sessions) == ["session-1"]


async def test_a_legacy_server_that_gains_the_modern_era_stays_until_a_tool_needs_that(rig):
    it = rig(over="http")
    assert await era_of(it.client) == "legacy"
    it.http.options["both"] = "first"
    await advance(700)
    assert (await use(it.client, "legacy")).report["answers"] == [accept()]
    assert (await use(it.client, "modern")).why == WRONG_ERA
    assert (await use(it.client, "modern")).report["answers"] == [accept()]
    assert await era_of(it.client) == "legacy"


@pytest.mark.parametrize("sessions", ["pooled", "sticky", "single"])
async def test_calls_that_are_refused_before_they_run_go_to_the_other_era(rig, sessions, over, client_era):
    it = rig("--sessions", sessions, both="first", over=over, refuses_modern_calls="initialize is required")
    client = await it.connect(client_era)
    replies = await gather(*(client.call(["mark", "ran"], ["era"]) for _ in range(3)))
    assert ([reply.report["answers"] for reply in replies], len(it.marks("ran"))) == ([["legacy"]] * 3, 3)
    assert (await it.status())["era"] == "legacy"


@pytest.mark.parametrize(
    "body", ["Missing session ID", own_error("Server not initialized", -32000)], ids=range(2)
)
async def test_so_do_those_that_http_refuses(rig, body):
    it = rig(both="first", over="http")
    intercept(it, lambda request: request.headers.get("mcp-method") == "tools/call", 400, body)
    assert (await era_of(it.client), it.runs) == ("legacy", 1)


async def test_a_tool_that_only_sounds_like_a_refusal_is_not_run_again(rig, over):
    it = rig(both="first", over=over)
    error = {"code": -32600, "message": "initialize is required"}
    assert (await it.call(["mark", "ran"], ["finish", {"error": error}])).error == error
    assert (len(it.marks("ran")), await era_of(it.client)) == (1, "modern")


async def test_nor_is_a_call_that_breaks_a_server_which_has_worked(rig):
    it, failure = rig(both="first"), fail("Database not initialized")
    assert (await it.call()).report
    assert (await it.call(["mark", "ran"], ["set_script", "tools/call", failure], failure)).error
    assert len(it.marks("ran")) == 1


@pytest.mark.parametrize("has_worked", [False, True])
async def test_one_list_that_sounds_like_a_refusal_moves_nothing(rig, over, has_worked):
    on = {"resources/list": [fail("Database not initialized")]}
    it = rig("--sessions", "sticky", both="first", over=over, on=on)
    if has_worked:
        await it.call()
    assert (await it.send("resources/list")).error["message"] == "Database not initialized"
    assert (await era_of(it.client), it.received("initialize")) == ("modern", [])


@pytest.mark.parametrize("sessions", ["pooled", "sticky"])
async def test_one_clients_refused_offer_costs_no_other_its_session(rig, over, sessions):
    on = {"initialize": [["when", "odd-client", fail("unsupported client", -32602)]]}
    it = rig("--era", "client", "--sessions", sessions, both="first", over=over, on=on)
    usual = await it.legacy_client()
    session = await session_of(usual)
    assert await era_of(await it.legacy_client(name="odd-client")) == "modern"
    assert await session_of(usual) == session


async def test_nor_its_era(rig):
    on = {"initialize": [["when", "odd-client", fail("unsupported client", -32602)]]}
    it = rig("--era", "client", both="first", on=on)
    assert await era_of(await it.legacy_client(name="odd-client")) == "modern"
    await advance(70)
    assert await era_of(await it.legacy_client()) == "legacy"


@pytest.mark.parametrize("status", [400, 404, 409, 503])
async def test_a_server_that_takes_no_more_sessions_keeps_those_that_it_has(rig, status):
    it = rig("--era", "client", both="first", over="http")
    first = await it.legacy_client()
    session = await session_of(first)
    intercept(it, "initialize", status, "too many sessions")
    for _ in range(2):
        await it.first_reply("legacy")
        await advance(70)
    assert await session_of(first) == session


async def test_a_tool_stays_for_a_legacy_client_on_whose_own_session_it_has_worked(rig, over):
    it = rig("--era", "client", both="first", over=over)
    ada, bob = await it.legacy_client(), await it.legacy_client()
    own = await session_of(ada, name="cart")
    assert "the next call will work" in (await bob.call(["needs", "modern"], name="cart")).error["message"]
    assert (await bob.call(["needs", "modern"], name="cart")).report
    assert 'Set era = "modern"' in (await ada.call(["needs", "modern"], name="cart")).error["message"]
    assert await session_of(ada, name="cart") == own


async def test_with_room_for_one_session_a_client_that_has_moved_is_not_busy(rig, client_era):
    client = await rig("--max-sessions", 1, both="first").connect(client_era)
    assert (await use(client, "legacy")).why == WRONG_ERA
    assert (await use(client, "legacy")).report
    assert (await client.call()).report


async def test_a_sticky_client_that_is_asked_for_roots_up_front_moves_as_a_whole(rig):
    it = rig("--era", "client", "--sessions", "sticky", "--roots", "upfront", both="first")
    assert (await it.call(["needs", "legacy"], name="asks")).why == WRONG_ERA
    moved = await it.answer(await it.call(["needs", "legacy"], name="asks"), ROOTS)
    assert (await it.answer(await it.call(), ROOTS)).report["session"] == moved.report["session"]


async def test_under_client_a_stored_dialect_alone_rules_out_no_era(rig, serve, tmp_path):
    it = rig("--state-dir", tmp_path / "state", both="first")
    await it.call()
    await it.daemon.stop()
    [file] = [each for each in (tmp_path / "state").rglob("default.*.json") if "target" in each.read_text()]
    target = json.loads(file.read_text())["target"]
    file.write_text(json.dumps({"version": 1, "target": target, "dialect": "legacy"}))
    it.attach(serve("--era", "client", "--state-dir", tmp_path / "state", *it.target))
    assert await era_of(it.client) == "modern"


async def test_behind_a_second_bridge_a_tool_still_works_at_the_second_try(site, serve):
    site.add("a", both="first")
    client = await connect("modern", serve("--url", site.start().url("a")).url)
    assert (await use(client, "legacy")).why == WRONG_ERA
    assert (await use(client, "legacy")).report["answers"] == [accept()]
