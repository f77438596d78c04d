"""`call`: its arguments, what it shows, and how it ends."""

import json
import signal

import pytest

from tests.support.real.daemon import alive, wait_for

PROPERTIES = {"n": {"type": "integer"}, "zip": {"type": "string"}, "ratio": {"type": "number"}}
SHIP = {"name": "ship", "inputSchema": {"type": "object", "properties": PROPERTIES, "required": ["n"]}}


def sent(server):
    return [call["params"]["arguments"] for call in server.puppet.received("tools/call")]


def finish(**result):
    return ["finish", {"result": result}]


def test_arguments_are_typed_by_the_schema_and_flags_may_stand_anywhere(hand, era, over):
    server = hand(era=era, over=over, tools=[SHIP])
    done = server.call("--era", "auto", "ship", f"n={10**30}", "--json", "zip=01234", "-v", "ratio=0.10")
    assert (done.returncode, list(json.loads(done.stdout))) == (0, ["content"])
    [call] = server.puppet.received("tools/call")
    assert f'"arguments":{{"n":{10**30},"zip":"01234","ratio":0.10}}' in call["line"]
    assert "task" not in call["params"]


def test_a_slip_is_refused_before_anything_is_sent_but_json_is_sent_as_it_is(hand):
    server = hand(tools=[SHIP])
    for words, advice in [
        (["ship", "n=five"], "n: expected integer, but got 'five'."),
        (["shop", "n=5"], "The nearest is ship."),
        (["ship", "n=5", "zipp=1"], "The nearest is zip."),
        (["ship", "zip=1"], "The tool requires n."),
    ]:
        done = server.call(*words)
        assert (done.returncode, advice in done.stderr) == (2, True), done.stderr
    assert not any(map(alive, server.puppet.pids))
    assert "The nearest is ship." in server.call("shop", '{\n"n": "five"\n}').stderr
    server.call("ship", 'n:="five"', "more:=[1]")
    assert sent(server) == [{"n": "five"}, {"n": "five", "more": [1]}]


@pytest.mark.parametrize("step", [["finish", {"error": {"code": -32603, "message": "No"}}], ["hang"]])
def test_a_server_that_cannot_list_is_still_called(hand, step):
    server = hand(on={"tools/list": [["until_attempt", 2, step]]})
    done = server.call("ship", "n=5", "--start-timeout", "2")
    assert (done.returncode, sent(server), "sent as a string" in done.stderr) == (0, [{"n": "5"}], True)


def test_the_result_goes_to_stdout_and_news_to_stderr_and_neither_drives_the_terminal(hand, era):
    content = [
        {"type": "text", "text": "a\tb\nc\x1b[2J\r\u202e👩\u200d🔬"},
        {"type": "image", "mimeType": "image/png", "data": "AAAAAA=="},
        {"type": "resource", "resource": {"uri": "x://\n", "text": "inside"}},
    ]
    script = [
        ["progress", 1],
        ["notify", "notifications/message", {"level": "warning", "data": "hot\x07"}],
        ["notify", "notifications/message", {"level": "debug", "data": "unseen"}],
        finish(content=content, resultType="complete", _meta={"own": 1}),
    ]
    server = hand(era=era)
    done = server.play(*script)
    assert done.stdout == (
        "a\tb\nc\\x1b[2J\\r\\u202e👩\u200d🔬\n[image: image/png, 4 bytes]\n[resource: x://\\n]\ninside\n"
    )
    assert (done.returncode, done.stderr) == (0, "progress: 1\nwarning: hot\\x07\n")
    as_json = server.play(*script, flags=["--json"]).stdout
    assert (json.loads(as_json), "\u202e" in as_json) == ({"content": content, "_meta": {"own": 1}}, False)


def test_structured_content_is_shown_where_no_text_is(hand):
    assert json.loads(hand(era="modern").play(finish(content=[], structuredContent=[1])).stdout) == [1]


def test_a_malformed_result_is_shown_whole(hand):
    assert json.loads(hand().play(finish(content="no list")).stdout) == {"content": "no list"}


def test_each_kind_of_failure_is_status_1_and_the_call_runs_once(hand, era):
    server = hand(era=era)
    failed = server.play(finish(content=[{"type": "text", "text": "No stock"}], isError=True))
    error = {"code": -32000, "message": "Bad\x1b", "data": {"why": 1}}
    refused = server.play(["finish", {"error": error}], flags=["--json"])
    crashed = server.play(["stderr", "Out of memory"], ["exit"])
    assert [done.returncode for done in (failed, refused, crashed)] == [1, 1, 1]
    assert failed.stdout == "No stock\n"
    assert (json.loads(refused.stdout), "error -32000: Bad\\x1b" in refused.stderr) == (
        {"error": error},
        True,
    )
    assert crashed.stderr.endswith("  | Out of memory\nmcp-bridge: The call may have run.\n")
    assert server.puppet.runs == 3


@pytest.mark.parametrize("tool", ["run", "job"])
def test_ctrl_c_cancels_the_call_at_the_server_and_leaves_no_child(hand, era, with_job, over, tool):
    server = hand(over=over, **with_job)
    puppet, process = server.puppet, server.start(["gate", "never"], tool=tool)
    wait_for(lambda: puppet.received("tasks/get") if tool == "job" else puppet.runs, "the call")
    process.send_signal(signal.SIGINT)
    stdout, stderr = process.communicate(timeout=60)
    assert (process.returncode, stdout, "Traceback" in stderr, puppet.runs) == (130, "", False, 1)
    if tool == "job":
        wait_for(lambda: puppet.received("tasks/cancel"), "the cancel")
    elif (era, over) != ("modern", "http"):  # where closing the request is the cancel
        wait_for(lambda: puppet.received("notifications/cancelled"), "the cancel")
    assert over == "http" or not any(map(alive, puppet.pids))


@pytest.mark.parametrize(("over", "needs"), [("stdio", "modern"), ("http", "legacy")])
def test_a_tool_that_needs_the_other_era_is_not_run_again_and_works_the_next_time(hand, over, needs):
    server = hand(over=over, both="first")
    first = server.play(["needs", needs], ["era"])
    assert (first.returncode, f"--era {needs}" in first.stderr, server.puppet.runs) == (1, True, 1)
    assert json.loads(server.play(["needs", needs], ["era"]).stdout)["answers"] == [needs]
