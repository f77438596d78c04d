"""Servers that are child processes, and the ways in which they misbehave."""

import pytest

from tests.support.real.daemon import alive
from tests.support.waiting import background, eventually, gather


@pytest.mark.parametrize("revision", ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"])
async def test_every_legacy_revision_is_served(rig, over, revision):
    it = rig(over=over, revision=revision)
    assert (await it.call()).result["resultType"] == "complete"
    if it.http:
        assert it.http.requests[-1].headers["mcp-protocol-version"] == revision


@pytest.mark.parametrize("revision", ["2026-07-28", "1999-01-01"])
async def test_no_other_revision_is_accepted_through_initialize(rig, revision, client_era):
    refused = await rig(revision=revision).first_reply(client_era)
    assert refused.why == ("start_failed", "not_run")
    assert revision in refused.error["message"]


async def test_a_child_that_dies_on_a_cancel_hangs_nobody(rig, era):
    it = rig("--interactive", "false", on={"notifications/cancelled": [["exit"]]}, era=era)
    async with background(it.call(["gate", "never"])) as bystander:
        async with background(it.call(["gate", "never"])):
            await it.reached("never", 2)
        await eventually(lambda: bystander)
    assert bystander[0].why == ("server_exited", "unknown")
    assert (await it.call()).report["answers"] == []


@pytest.mark.parametrize("end", ["", "}}"])
async def test_a_reply_that_death_cuts_short_is_an_exit_and_one_with_no_line_end_is_a_reply(rig, end):
    def line(id, result):
        return f'{{"jsonrpc": "2.0", "id": {id}, "result": {result}'

    greeting = line("$ID", '{"protocolVersion": "2025-11-25", "capabilities": {}, "serverInfo": {}}}\n')
    it = rig("--era", "legacy", newline="", on={"initialize": [["raw", greeting], ["hang"]]})
    reply = await it.call(["raw", line("$ID", '{"content": []' + end)], ["exit"])
    assert reply.result["content"] == [] if end else reply.why == ("server_exited", "unknown")


async def test_a_child_that_never_answers_is_stopped_and_may_recover(rig, client_era):
    it = rig("--start-timeout", 1.5, on={"initialize": [["gate", "ready"]]})
    refused = await it.first_reply(client_era)
    assert refused.why == ("start_failed", "not_run")
    assert "start_timeout" in refused.error["message"]
    it.open("ready")
    assert (await (await it.connect(client_era)).call()).report["session"] == str(it.pids[1])
    assert not alive(it.pids[0])
    assert (await it.get("/servers/default/healthz")).status_code == 200


async def test_a_slow_start_does_not_count_against_queue_timeout(rig, client_era):
    it = rig("--queue-timeout", 0.2, on={"initialize": [["sleep", 1]]})

    async def call():
        return await (await it.connect(client_era)).call()

    assert all(reply.report for reply in await gather(call(), call()))


async def test_other_lines_on_stdout_are_skipped_and_logged(rig, era, client_era):
    it = rig(at_start=[["raw", "Welcome \x1b[31m!"], ["raw", ""], ["raw", "[1, 2]"]], newline="\r\n", era=era)
    client = await it.connect(client_era)
    assert (await client.call(["raw", '{"id": $ID, "error": "a log line"}'])).report["answers"] == []
    assert it.daemon.events("skipped a line on stdout")[0]["text"] == "Welcome \x1b[31m!"
    assert "\x1b" not in it.daemon.log


async def test_a_flood_on_stderr_is_drained_and_limited(rig, era, client_era):
    it = rig(era=era)
    client = await it.connect(client_era)
    assert (await client.call(["stderr", "noise\n", 100_000])).report
    assert 0 < len(it.daemon.events("stderr")) < 2000


@pytest.mark.parametrize("where", [{}, {"over": "http"}, {"over": "http", "json": True}], ids=str)
async def test_a_message_over_the_limit_fails_only_its_call(rig, where, era, client_era):
    it = rig("--max-message-bytes", 100_000, "--interactive", "false", **where, era=era)
    client = await it.connect(client_era)
    async with background(client.call(["gate", "go"])) as bystander:
        await it.reached("go")
        for id_last in (False, True):
            assert (await client.call(["big", 2_000_000, id_last])).why == ("too_large", "unknown")
        it.open("go")
        await eventually(lambda: bystander)
    assert bystander[0].report["answers"] == []


async def test_a_reply_that_is_not_json_fails_its_call(rig, era, client_era, over):
    client = await rig(over=over, era=era).connect(client_era)
    reply = await client.call(["raw", '{"jsonrpc":"2.0","id":$ID,"result":{"x":NaN}}'], ["hang"])
    assert reply.why == ("bad_response", "unknown")
