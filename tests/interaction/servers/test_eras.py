"""Finding a server's era and transport, and following it when they change."""

import json

import pytest

from tests.support.clients.modern import Client, accept, elicit
from tests.support.puppet.intercept import error_body, intercept, posts
from tests.support.waiting import background, eventually, gather

PROBE, TOOLS = "server/discover", "notifications/tools/list_changed"


def found(it):
    return [event["dialect"] for event in it.daemon.events("found the server's era")]


def refusal(code, **data):
    return [["finish", {"error": {"code": code, "message": "no", "data": data}}]]


@pytest.mark.parametrize(
    "script",
    [
        refusal(-32602),
        refusal(-32022, supported=["2025-11-25"]),
        [["finish", {"result": {"supportedVersions": ["2025-06-18"]}}]],
        [["finish", {"result": {}}]],
        [["raw", error_body("no", -32600, "server-error")], ["hang"]],
        [["raw", error_body("no", -32600)], ["hang"]],
        [["hang"]],
    ],
    ids=range(7),
)
async def test_any_reply_but_a_modern_one_means_legacy_in_the_same_process(rig, script, client_era):
    it = rig(on={PROBE: script})
    client = await it.connect(client_era)
    assert (await client.call()).report
    assert (found(it), len(it.pids)) == (["legacy"], 1)


async def test_a_server_that_dies_on_the_probe_is_legacy_and_is_never_probed_again(rig, serve, tmp_path):
    it = rig("--state-dir", tmp_path / "state", on={PROBE: [["exit"]]})
    parked = [await it.call(elicit()) for _ in range(2)]
    assert all(asked.questions for asked in parked)
    assert not any(word in it.daemon.log for word in ("exited", "failed"))
    await it.daemon.stop()
    it.attach(serve("--state-dir", tmp_path / "state", *it.target))
    assert (await it.call()).report
    assert len(it.received(PROBE)) == 1


async def test_a_slow_modern_server_is_modern_though_initialize_was_tried(rig, client_era):
    it = rig(era="modern", at_start=[["sleep", 5.5]])
    client = await it.connect(client_era)
    assert (await client.call()).report
    assert (found(it), len(it.pids), len(it.received("initialize"))) == (["modern"], 1, 1)


async def test_a_server_with_only_later_revisions_is_an_error_that_lists_them(rig, client_era):
    it = rig(era="modern", modern_revision="2099-01-01")
    assert "speaks only 2099-01-01" in (await it.first_reply(client_era)).error["message"]


@pytest.mark.parametrize(
    "script", [refusal(-32022, supported=["2099-01-01"]), refusal(-32020), refusal(-32021)], ids=range(3)
)
async def test_after_a_modern_error_only_a_legacy_client_falls_back(rig, script):
    it = rig(on={PROBE: script})
    assert (await it.call()).why == ("start_failed", "not_run")
    assert it.received("initialize") == []
    assert (await (await it.legacy_client()).call()).report


async def test_a_fixed_era_sends_nothing_of_the_other(rig, era, client_era):
    it = rig("--era", "legacy" if era == "modern" else "modern", era=era)
    assert (await it.first_reply(client_era)).why == ("start_failed", "not_run")
    assert [entry["method"] for entry in it.journal if "method" in entry] == [
        "initialize" if era == "modern" else PROBE
    ]


@pytest.mark.parametrize("answer", [(404, "<html>"), (405,), (400, error_body("no", -32000))], ids=str)
async def test_an_http_refusal_of_the_probe_means_legacy(rig, answer, client_era):
    it = rig(over="http")
    intercept(it, PROBE, *answer)
    client = await it.connect(client_era)
    assert (await client.call()).report
    assert found(it) == ["legacy"]


@pytest.mark.parametrize("status", [401, 429, 503])
async def test_trouble_is_an_error_and_no_era_is_remembered(rig, status, client_era):
    it = rig(over="http", era="modern")
    intercept(it, PROBE, status, lambda request: error_body("later", -32603, request.message["id"]))
    refused = await it.first_reply(client_era)
    assert (refused.why[1], "later" in refused.error["message"]) == ("not_run", True)
    assert found(it) == []
    intercept(it, "nothing")
    assert (await (await it.connect(client_era)).call()).report
    assert found(it) == ["modern"]


async def test_an_upgrade_and_a_rollback_at_one_url_fail_no_call_and_lose_no_listener(rig):
    it = rig("--interactive", "true", over="http")
    old, heard = await it.legacy_client(), set()

    async def announce(client, number):
        while not heard:
            await client.call(["announce", TOOLS, {"n": number}], ["sleep", 0.05])
        heard.clear()

    async with it.client.listen(toolsListChanged=True) as modern_hears, old.stream() as legacy_hears:
        for number, era in enumerate(["legacy", "modern", "legacy", "modern"]):
            it.become(era)
            it.http.end_streams()
            before = it.runs
            replies = await gather(*(client.call() for client in (it.client, old) * 3))
            assert {reply.report["session"] == "modern" for reply in replies} == {era == "modern"}
            assert it.runs == before + 6
            assert (await old.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
            for client, hears in [(it.client, modern_hears), (old, legacy_hears)]:
                # Announced until it is heard, since a listener's feed is restored in its own time.
                async with background(announce(client, number)):
                    while (await hears()).get("params", {}).get("n") != number:
                        pass
                    heard.add((client, number))
                    await eventually(lambda: not heard)
    assert found(it) == ["legacy", "modern", "legacy", "modern"]


async def test_a_command_that_is_upgraded_is_followed_when_it_next_starts(rig, client_era):
    it = rig()
    client = await it.connect(client_era)
    for era in ("modern", "legacy"):
        await client.call(["exit"])
        it.become(era)
        assert (await client.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
    assert (found(it), len(it.pids)) == (["legacy", "modern", "legacy"], 3)


async def test_a_modern_servers_state_is_never_run_as_a_new_call_after_a_rollback(rig):
    it = rig(over="http", era="modern")
    asked = await it.call(elicit())
    it.become("legacy")
    assert (await it.answer(asked, accept())).why == ("interrupted", "unknown")
    assert it.runs == 1


async def test_http_sse_is_found_last_and_carries_questions(rig, client_era):
    it = rig(over="http", sse=True, revision="2024-11-05")
    client = await it.connect(client_era)
    assert (await client.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
    opening = [(request.command, request.message.get("method")) for request in it.http.requests[:3]]
    assert opening == [("POST", PROBE), ("POST", "initialize"), ("GET", None)]
    assert it.http.requests[-1].path == "/messages?to=session-1"
    assert (await client.call(["hang_up"], ["hang"])).why == ("interrupted", "unknown")
    assert (await client.call()).report["session"] == "session-2"
    assert found(it) == ["sse"]


async def test_an_sse_endpoint_at_another_origin_is_refused(rig, tmp_path, http_puppet, client_era):
    elsewhere = http_puppet(tmp_path, {})
    it = rig("--transport", "sse", over="http", sse=True, endpoint=elsewhere.url)
    refused = await it.first_reply(client_era)
    elsewhere.close()
    assert "another origin" in refused.error["message"]
    assert (elsewhere.requests, [request.command for request in it.http.requests]) == ([], ["GET"])


async def test_a_url_whose_era_is_given_as_legacy_is_never_probed(rig):
    it = rig("--era", "legacy", over="http")
    assert (await it.send("server/discover")).result
    assert (await it.call()).report
    assert posts(it, "server/discover") == []


async def test_no_connection_and_then_a_403_settle_no_era(rig, http_puppet, client_era):
    it = rig(over="http", era="modern")
    it.http.close()
    assert (await it.first_reply(client_era)).why == ("unreachable", "not_run")
    it.http = http_puppet(it.home, {}, it.http.server_port)
    intercept(it, "server/discover", 403)
    assert (await it.first_reply(client_era)).why == ("upstream_auth", "not_run")
    assert it.daemon.events("found the server's era") == []
    intercept(it, "nothing")
    assert (await (await it.connect(client_era)).call()).report["session"] == "modern"


async def test_a_url_in_geminis_file_reaches_an_sse_server(site, serve):
    (path := site.directory / ".gemini/settings.json").parent.mkdir()
    path.write_text(json.dumps({"mcpServers": {"a": site.puppet(over="http", sse=True).table}}))
    assert (await Client(serve("--config", path).url).call()).report["session"] == "session-1"
