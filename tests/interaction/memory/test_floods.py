"""A server that floods its output is slowed, loses nothing, and holds up no other."""

import json

import pytest
import trio

from tests.support.waiting import advance, background, eventually

LINES = 30_000  # of which 20,000 are read at once, and the rest at 5,000 a second


async def test_a_flood_on_stdout_is_slowed_and_the_reply_behind_it_arrives(site):
    site.add("a")
    site.add("b")
    flooding, other = site.start().client("a"), site.client("b")
    async with background(flooding.call(["raw", "junk\n" * LINES])) as replies:
        await advance(1)
        assert (await other.call()).report
        assert not replies
        assert (await eventually(lambda: replies))[0].report


async def test_a_flood_of_events_is_slowed_too(rig):
    it = rig("--era", "modern", era="modern", over="http", event="\n" * 3 * LINES + "data: {}\n\n")
    began = trio.current_time()
    assert (await it.call()).report
    assert trio.current_time() - began > 2


async def test_a_reply_behind_a_flood_arrives_though_its_process_has_exited(rig):
    reply = json.dumps({"jsonrpc": "2.0", "id": "$ID", "result": {"content": []}}).replace('"$ID"', "$ID")
    assert (await rig().call(["raw", "\n" * 2 * LINES + reply], ["exit"])).result["content"] == []


@pytest.mark.parametrize("line", ["noise\n", "\n\n\nnoise\r\n"])
async def test_stderr_that_would_not_be_logged_is_skipped_quickly_and_counted(rig, line):
    it = rig("--era", "legacy")
    assert (
        await it.call(["stderr", line, 300_000], ["sleep", 2], ["stderr", "the end\n"], ["sleep", 1])
    ).report
    *noise, last = it.daemon.events("stderr")
    assert {event["text"] for event in noise} == {"noise"}
    assert last["text"] == "the end"
    assert len(noise) + sum(event.get("dropped_before", 0) for event in [*noise, last]) >= 300_000
