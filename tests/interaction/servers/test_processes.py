"""Servers that are child processes, and the ways in which they misbehave."""

import signal
import sys

import psutil
import pytest

from tests.support.clients.modern import Client
from tests.support.real.daemon import alive
from tests.support.waiting import background, eventually, gather


@pytest.mark.parametrize("revision", ["2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05"])
async def test_every_legacy_revision_is_served(rig, over, revision):
    it = rig(over=over, revision=revision)
    assert (await it.call()).result["resultType"] == "complete"
    if it.http:
        assert it.http.requests[-1].headers["mcp-protocol-version"] == revision


@pytest.mark.parametrize("revision", ["2026-07-28", "1999-01-01"])
async def test_no_other_revision_is_accepted_through_initialize(rig, revision):
    refused = await rig(revision=revision).call()
    assert refused.why == ("start_failed", "not_run")
    assert revision in refused.error["message"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
async def test_no_child_or_grandchild_outlives_the_bridge(rig, how):
    it = rig()
    [grandchild] = (await it.call(["spawn_stubborn_child"])).report["answers"]
    family = [process.pid for process in psutil.Process(it.daemon.process.pid).children(recursive=True)]
    assert {grandchild, *it.pids} <= set(family)
    it.daemon.process.send_signal(how)
    assert it.daemon.process.wait(30) == (-how if how == signal.SIGKILL else 0)
    await eventually(lambda: not any(map(alive, family)))


async def test_a_running_call_is_answered_at_shutdown(rig):
    it = rig("--drain-timeout", 0.2)
    async with background(it.call(["gate", "never"])) as running:
        await it.reached("never")
        it.daemon.process.terminate()
        await eventually(lambda: running)
    assert running[0].why == ("interrupted", "unknown")
    assert it.daemon.process.wait(30) == 0


async def test_a_child_that_exits_fails_its_call_at_once_and_the_next_call_works(rig):
    it = rig()
    [grandchild] = (await it.call(["spawn_stubborn_child"])).report["answers"]  # it holds stdout open
    crashed = await it.call(["stderr", "hush: out of memory\n"], ["exit"])
    assert crashed.why == ("server_exited", "unknown")
    assert "hush" not in crashed.text
    assert "out of memory" in it.daemon.events("the server exited")[0]["stderr"]
    assert (await it.call()).report["session"] == str(it.pids[1])
    assert it.runs == 3
    await eventually(lambda: not alive(grandchild))


async def test_a_child_that_dies_on_a_cancel_hangs_nobody(rig):
    it = rig("--interactive", "false", on={"notifications/cancelled": [["exit"]]})
    async with background(it.call(["gate", "never"])) as bystander:
        async with background(it.call(["gate", "never"])):
            await it.reached("never", 2)
        await eventually(lambda: bystander)
    assert bystander[0].why == ("server_exited", "unknown")
    assert (await it.call()).report["answers"] == []


async def test_a_child_that_never_starts_is_tried_with_back_off_and_reported_down(rig):
    it = rig("--era", "legacy", at_start=[["stderr", "x", 256 * 1024], ["stderr", " no licence"], ["exit"]])
    assert (await it.get("/servers/default/healthz")).status_code == 200
    for _ in range(6):
        replies = await gather(
            *(Client(it.daemon.url, declared).call() for declared in [{}, {"sampling": {}}] * 5)
        )
        assert {reply.why for reply in replies} == {("start_failed", "not_run")}
    failures = it.daemon.events("the server failed to start")
    pauses = [failure["next_attempt_after"] for failure in failures]
    assert pauses[:4] == [0.25, 0.5, 1, 2]
    assert len(it.pids) == len(failures) < 8
    assert failures[0]["stderr"].endswith("xxx no licence")
    assert len(it.daemon.log) < 50_000
    await eventually(lambda: not any(map(psutil.pid_exists, it.pids)))
    assert [
        (await it.get(path)).status_code for path in ("/servers/default/healthz", "/healthz", "/readyz")
    ] == [
        503,
        200,
        200,
    ]


async def test_a_child_that_never_answers_is_stopped_and_may_recover(rig):
    it = rig("--start-timeout", 1.5, on={"initialize": [["gate", "ready"]]})
    refused = await it.call()
    assert refused.why == ("start_failed", "not_run")
    assert "start_timeout" in refused.error["message"]
    it.open("ready")
    assert (await it.call()).report["session"] == str(it.pids[1])
    assert not alive(it.pids[0])
    assert (await it.get("/servers/default/healthz")).status_code == 200


async def test_a_slow_start_does_not_count_against_queue_timeout(rig):
    it = rig("--queue-timeout", 0.2, on={"initialize": [["sleep", 1]]})
    assert all(reply.report for reply in await gather(it.call(), it.call()))


async def test_a_command_that_disappears_is_named_with_the_path(serve, tmp_path):
    (link := tmp_path / "my-server").symlink_to(sys.executable)
    daemon = serve("--env", f"PATH={tmp_path}", "--", "my-server")
    link.unlink()
    refused = await Client(daemon.url).call()
    assert refused.why == ("start_failed", "not_run")
    assert "my-server" in refused.error["message"]
    assert str(tmp_path) in refused.error["message"]


async def test_other_lines_on_stdout_are_skipped_and_logged(rig):
    it = rig(at_start=[["raw", "Welcome \x1b[31m!"], ["raw", ""], ["raw", "[1, 2]"]], newline="\r\n")
    assert (await it.call(["raw", '{"id": $ID, "error": "a log line"}'])).report["answers"] == []
    assert it.daemon.events("skipped a line on stdout")[0]["text"] == "Welcome \x1b[31m!"
    assert "\x1b" not in it.daemon.log


async def test_a_flood_on_stderr_is_drained_and_limited(rig):
    it = rig()
    assert (await it.call(["stderr", "noise\n", 100_000])).report
    assert 0 < len(it.daemon.events("stderr")) < 2000


async def test_five_mebibytes_pass_whole_both_ways(rig, over):
    it = rig(over=over)
    assert (await it.call(["big", 5 * 2**20, False])).result["content"][0]["text"] == "é" * (5 * 2**19)
    texts = [letter * 2**20 * 5 for letter in "ab"]
    echoes = await gather(*(it.send("vendor/echo", {"text": text}) for text in texts))
    assert [echo.result["echo"]["text"] for echo in echoes] == texts


@pytest.mark.parametrize("where", [{}, {"over": "http"}, {"over": "http", "json": True}], ids=str)
async def test_a_message_over_the_limit_fails_only_its_call(rig, where):
    it = rig("--max-message-bytes", 100_000, "--interactive", "false", **where)
    async with background(it.call(["gate", "go"])) as bystander:
        await it.reached("go")
        for id_last in (False, True):
            assert (await it.call(["big", 2_000_000, id_last])).why == ("too_large", "unknown")
        it.open("go")
        await eventually(lambda: bystander)
    assert bystander[0].report["answers"] == []


async def test_a_reply_that_is_not_json_fails_its_call(rig, over):
    reply = await rig(over=over).call(["raw", '{"jsonrpc":"2.0","id":$ID,"result":{"x":NaN}}'], ["hang"])
    assert reply.why == ("bad_response", "unknown")


async def test_a_child_gets_its_env_and_none_of_the_bridges_secrets(rig):
    it = rig("--env", "MINE=a=b", env={"TOKEN": "secret", "NOTIFY_SOCKET": "", "LC_TIME": "C"})
    [seen] = (await it.call(["environment"])).report["answers"]
    assert (seen["MINE"], seen["LC_TIME"]) == ("a=b", "C")
    assert "PATH" in seen
    assert not {"TOKEN", "NOTIFY_SOCKET"} & seen.keys()
