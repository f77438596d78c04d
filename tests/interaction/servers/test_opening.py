"""The ladder of attempts that opens a session, on servers that are slow, strict or fragile."""

import json
from unittest.mock import patch

import pytest
import trio

from tests.support.clients.modern import Client, accept, elicit
from tests.support.puppet.intercept import error_body, intercept, own_error, posts
from tests.support.waiting import advance, gather

PROBE = "server/discover"
TRACE = "Traceback (most recent call last):\n" + "  input_value='server/discover'\n" * 90


def refuse(code=-32602, message="no", **data):
    return ["finish", {"error": {"code": code, "message": message, "data": data}}]


def offers(it):
    return [each["params"]["protocolVersion"] for each in it.received("initialize")]


def only(revision, refusal):
    """Options for a server that refuses to be offered any revision but one."""
    others = {"2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"} - {revision}
    return {"on": {"initialize": [["when", other, refusal] for other in others]}}


@pytest.mark.parametrize(
    "answer",
    [
        (500,),
        (500, own_error("no handler", -32603)),
        (502, "<html>"),
        (401,),
        (403,),
        (429,),
        (200, "ok"),
        (202,),
    ],
    ids=range(8),
)
async def test_however_the_probe_fails_initialize_is_tried_and_remembered(rig, answer, client_era):
    it = rig(over="http")
    intercept(it, PROBE, *answer)
    for _ in range(2):
        assert (await (await it.connect(client_era)).call()).report
        it.http.forget()
    assert (len(posts(it, PROBE)), (await it.status())["era"]) == (1, "legacy")


async def test_a_probe_that_a_url_never_answers_costs_five_seconds(rig):
    it = rig(over="http", both="first", on={PROBE: [["hang"]]})
    began = trio.current_time()
    assert (await it.call()).report["session"] == "session-1"
    assert trio.current_time() - began < 7


async def test_a_url_that_is_slow_to_answer_the_probe_is_modern(rig):
    it = rig(over="http", era="modern", on={PROBE: [["sleep", 8]]})
    assert (await it.call()).report["session"] == "modern"


@pytest.mark.parametrize(
    "refusal",
    [
        refuse(supported=["2025-03-26"]),
        refuse(-32022, supported=["2025-03-26"]),
        refuse(-32600, supportedVersions=["2025-03-26"]),
        refuse(-32603, "Unsupported protocol version (supported versions: 2025-03-26)"),
    ],
    ids=range(4),
)
async def test_a_revision_that_a_refusal_names_is_offered_next(rig, refusal, over, client_era):
    it = rig(over=over, **only("2025-03-26", refusal))
    assert (await (await it.connect(client_era)).call()).report
    assert offers(it) == ["2025-11-25", "2025-03-26"]


async def test_a_probe_is_sent_once_more_if_its_refusal_lists_its_own_revision(rig):
    it = rig(era="modern", over="http")
    error = {"code": -32022, "message": "Unsupported", "data": {"supported": ["2026-07-28"]}}
    body = json.dumps({"jsonrpc": "2.0", "id": None, "error": error})
    intercept(it, lambda _: len(posts(it, PROBE)) == 1, 400, body)
    assert (await it.call()).report
    assert (len(posts(it, PROBE)), posts(it, "initialize")) == (2, [])


async def test_each_older_revision_is_offered_to_a_server_that_names_none(rig, over, client_era):
    it = rig(over=over, **only("2024-11-05", refuse()))
    assert "elicitation" not in (await (await it.connect(client_era)).call()).report["offered"]
    assert list(dict.fromkeys(offers(it))) == ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"]


@pytest.mark.parametrize("member", ['"form"', '"url"'])
async def test_a_strict_server_is_offered_plain_capabilities_and_can_still_ask(rig, member, over, client_era):
    it = rig(over=over, on={"initialize": [["when", member, refuse()]]})
    client = await it.connect(client_era, capabilities={"elicitation": {"form": {}, "url": {}}})
    report = (await client.converse(elicit(), answers=[accept()])).report
    assert (report["offered"], report["answers"]) == ({"elicitation": {}}, [accept()])


@pytest.mark.parametrize("status", [400, 422, 500])
async def test_an_http_refusal_of_the_offer_counts_too(rig, status, client_era):
    it = rig(over="http")
    intercept(
        it, lambda request: request.message.get("method") == "initialize" and '"url"' in request.body, status
    )
    client = await it.connect(client_era, capabilities={"elicitation": {"form": {}, "url": {}}})
    assert (await client.call()).report["offered"] == {"elicitation": {}}


async def test_revision_is_the_newest_that_is_offered(rig, client_era):
    it = rig("--revision", "2025-06-18")
    assert (await (await it.connect(client_era)).call()).report
    assert offers(it) == ["2025-06-18"]


async def test_the_draft_that_early_servers_name_is_accepted(rig, client_era):
    it = rig(revision="2024-10-07")
    assert (await (await it.connect(client_era)).call()).report


@pytest.mark.parametrize(
    ("script", "seconds"),
    [
        ([["set_script", "initialize", refuse(-32600)], refuse(-32600)], 1),
        ([["set_script", "initialize", ["exit"]], ["hang"]], 6),
        ([["stderr", TRACE], ["go_deaf"]], 8),
        ([["go_deaf"]], 22),
    ],
    ids=["refuses all", "exits later", "crashes and stays", "goes deaf"],
)
async def test_a_process_that_the_probe_spoils_is_replaced(rig, script, seconds, client_era):
    it = rig(on={PROBE: script})
    began = trio.current_time()
    assert (await (await it.connect(client_era)).call()).report["session"] == str(it.pids[1])
    assert trio.current_time() - began < seconds
    assert (len(it.pids), len(it.received(PROBE))) == (2, 1)


async def test_a_single_server_never_gets_a_spare_process_and_the_error_names_the_setting(rig):
    it = rig("--sessions", "single", on={PROBE: [["go_deaf"]]})
    assert 'set era = "legacy"' in (await it.call()).error["message"]
    assert len(it.pids) == 1


async def test_a_server_that_is_only_slow_to_start_runs_once(rig, era, client_era):
    it = rig(era=era, at_start=[["sleep", 27]])
    assert (await (await it.connect(client_era)).call()).report
    assert len(it.pids) == 1


async def test_one_line_stands_for_the_trace_that_a_probe_causes(rig):
    it = rig(at_start=[["stderr", "listening\n"]], on={PROBE: [["stderr", TRACE], ["exit"]]})
    assert (await it.call()).report
    [line] = it.daemon.events("the server refused the probe")
    assert line["stderr_lines_left_out"] == 91
    assert {event["text"] for event in it.daemon.events("stderr")} == {"listening"}


async def test_a_crash_at_the_probe_is_remembered_though_the_client_gives_up(rig, serve, tmp_path):
    on = {PROBE: [["stderr", TRACE], ["exit"]], "initialize": [["sleep", 0.1]]}
    it = rig("--state-dir", tmp_path / "s", at_start=[["sleep", 17]], on=on)
    with trio.move_on_after(30):
        await it.call()
    await it.daemon.stop()
    it.attach(serve("--state-dir", tmp_path / "s", *it.target))
    assert ((await it.call()).report["session"], len(it.received(PROBE))) == (str(it.pids[2]), 1)


async def test_an_earlier_trace_is_not_taken_for_a_crash_at_the_probe(rig):
    on = {PROBE: [["stderr", "unknown: server/discover\n"], refuse(-32601)], "initialize": [["sleep", 3]]}
    it = rig(at_start=[["stderr", "Traceback (most recent call last):\n"], ["sleep", 3]], on=on)
    assert (await it.call()).report
    assert len(it.pids) == 1


async def test_a_trace_with_another_cause_is_logged(rig, era):
    it = rig(era=era, at_start=[["stderr", "Exception in thread main\nKeyError: 'cache'\n"]])
    assert (await it.call()).report
    assert "KeyError: 'cache'" in [event["text"] for event in it.daemon.events("stderr")]


@pytest.mark.parametrize(("both", "era"), [("first", "modern"), ("initialize", "legacy")])
async def test_a_slow_start_does_not_decide_the_era(rig, both, era, client_era):
    it = rig(both=both, at_start=[["sleep", 6]])
    client = await it.connect(client_era)
    assert (await client.call(["era"])).report["answers"] == [era]  # as the process has chosen
    assert len(it.pids) == 1
    await client.call(["exit"])
    await advance(100)
    assert (await it.call(["era"])).report["answers"] == ["modern"]
    assert len(it.received("initialize")) == 1  # the next probe waited long enough


async def test_one_failed_probe_does_not_take_a_server_of_both_eras_for_legacy(rig):
    it = rig("--idle-timeout", "10", over="http", both="first")
    assert (await it.call(["era"])).report["answers"] == ["modern"]
    await advance(20)
    intercept(it, PROBE, 503, error_body("later"))
    assert (await it.call(["era"])).report["answers"] == ["legacy"]
    intercept(it, "nothing")
    await advance(70)
    assert (await it.call(["era"])).report["answers"] == ["modern"]


async def test_nor_do_two_that_fail_together(site):
    puppet = site.add("a", {"idle_timeout": 10}, both="first", over="http")
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    ada, bob = site.client("a", "ada"), site.client("a", "bob")
    await ada.call()
    await advance(30)
    intercept(puppet, PROBE, 503)
    await gather(ada.call(), bob.call())
    intercept(puppet, "nothing")
    await advance(100)
    assert (await ada.call(["era"])).report["answers"] == ["modern"]


@pytest.mark.parametrize("seconds", [4, 17])
@pytest.mark.parametrize(("both", "era"), [("first", "modern"), ("initialize", "legacy")])
async def test_under_client_a_start_that_is_taken_over_is_sent_initialize(rig, both, era, seconds):
    it = rig("--era", "client", both=both, at_start=[["sleep", seconds]])
    with trio.move_on_after(3):
        await Client(it.daemon.url, name="editor").send(PROBE)
    client = await it.legacy_client(name="editor")
    assert ((await client.call(["era"])).report["answers"], len(it.pids)) == ([era], 1)


async def test_a_server_that_runs_calls_in_neither_era_is_not_started_without_end(rig):
    on = {"initialize": [refuse(-32603)]}
    it = rig(both="initialize", refuses_modern_calls="initialize is required", on=on)
    assert (await it.call()).error
    assert len(it.pids) <= 3


@pytest.mark.parametrize(
    ("flags", "options", "words"),
    [
        (
            [],
            {"on": {"initialize": [refuse()]}},
            ["server/discover (error -32601)", "2024-11-05", "set revision"],
        ),
        (["--era", "legacy"], {"era": "modern"}, ["initialize 2025-11-25 (error -32022)", 'era = "auto"']),
        (["--era", "modern"], {"over": "http"}, ["server/discover (HTTP 400)", 'era = "auto"']),
        ([], {"at_start": [["exit"]]}, ["status 3", "(it exited)", "command, args and env"]),
        ([], {"at_start": [["sleep", 99]]}, ["server/discover (no reply)", "raise start_timeout"]),
    ],
    ids=range(5),
)
async def test_the_error_names_what_was_tried_and_the_setting(rig, flags, options, words, client_era):
    refused = await rig(*flags, **options).first_reply(client_era)
    assert refused.why == ("start_failed", "not_run")
    assert [each for each in words if each not in refused.error["message"]] == []


async def test_a_start_that_raises_something_unexpected_fails_and_backs_off(rig):
    it, starts = rig(), []

    async def broken(*arguments, **options):
        starts.append(trio.current_time())
        raise ValueError("embedded null byte")

    it.daemon.was_sabotaged = True
    # `monkeypatch` would undo this after the machine had gone, and so put the machine's stand-in back.
    with patch.object(trio.lowlevel, "open_process", broken):
        for _ in range(20):
            assert (await it.call()).why == ("start_failed", "not_run")
    assert len(it.daemon.events("internal error")) == len(starts) < 8
