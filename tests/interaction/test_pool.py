"""How calls are placed on sessions, and so whose a question is.

Only a legacy server has a pool, and a legacy client has a session to itself unless the mode is `single`.
So tests of leases name no era: they are about modern clients of a legacy server.
"""

import json

import pytest

from tests.support.clients.modern import META, SAMPLE, SAMPLED, Client, accept, elicit
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, eventually, gather, settle

LEASING = ("--interactive", "true")
# The ways in which two calls come to want the same session of a legacy server.
ONE_SESSION = pytest.mark.parametrize(
    ("client_era", "mode"), [("modern", "sticky"), ("modern", "single"), ("legacy", "single")]
)


async def cancel_at_gate(it, *script):
    async with background(it.call(["gate", "late"], *script)):
        await it.reached("late")
    await eventually(lambda: it.received("notifications/cancelled"))


async def test_a_call_that_awaits_an_answer_blocks_no_other_call_or_list(rig, era, client_era, over):
    it = rig(era=era, over=over)
    client = await it.connect(client_era)
    async with client.asked_call(elicit()) as asked:
        assert (await client.send("tools/list")).result["tools"] == []
        other = await client.call()
        done = await asked.answer(accept())
    assert done.report["answers"] == [accept()]
    is_leased = (client_era, era) == ("modern", "legacy")
    assert (done.report["session"] != other.report["session"]) == is_leased


async def test_a_server_that_never_asks_stays_one_process_and_runs_calls_side_by_side(rig, era, client_era):
    it = rig(era=era)
    client = await it.connect(client_era)
    await gather(*(client.call(["sleep", 0.1]) for _ in range(10)))
    replies = await gather(*(client.call(["meet", 20]) for _ in range(20)))
    replies += await gather(*(client.call(["meet", 3], name=f"untried-{n}") for n in range(3)))
    assert {int(reply.report["session"]) for reply in replies} == set(it.pids)
    assert len(it.pids) == 1


async def test_calls_made_one_after_another_see_the_oldest_session(rig):
    it = rig(*LEASING)
    parked = [await it.call(elicit()) for _ in range(3)]
    sessions = [(await it.answer(asked, accept())).report["session"] for asked in reversed(parked)]
    assert len(set(sessions)) == 3
    assert {(await it.call()).report["session"] for _ in range(5)} == {sessions[-1]}


async def test_the_pool_grows_behind_a_slow_call(rig):
    it = rig(*LEASING)
    async with background(it.call(["gate", "never"])):
        await it.reached("never")
        assert (await it.call()).report["session"] == str(it.pids[1])


async def test_a_session_is_offered_its_profile_and_no_more(rig):
    url = rig().daemon.url
    apps = {"io.modelcontextprotocol/ui": {"mimeTypes": ["text/html"]}}
    rich = {"sampling": {"tools": {}}, "extensions": apps | {META + "tasks": {}}, "experimental": {"x": {}}}
    reports = [
        (await Client(url, declared).call()).report
        for declared in ({}, {"elicitation": {}}, {"elicitation": {"form": {}}, "other": {}}, rich)
    ]
    assert [report["offered"] for report in reports] == [
        {},
        {"elicitation": {}},
        {"elicitation": {}},
        {"sampling": {"tools": {}}, "extensions": apps},
    ]
    assert reports[1]["session"] == reports[2]["session"]
    assert len({report["session"] for report in reports}) == 3


@pytest.mark.parametrize("interactive", ["auto", "true"])
@pytest.mark.parametrize("where", [{}, {"over": "http", "on_get": True}], ids=["stdio", "GET stream"])
async def test_a_cancelled_calls_late_question_reaches_no_one(rig, interactive, where):
    it = rig("--interactive", interactive, **where)
    await cancel_at_gate(it, elicit("for the one who left"), ["hang"])
    async with background(it.call(["gate", "end"], name="bystander")) as bystander:
        await it.reached("end")
        it.open("late")
        gone = it.received("tools/call")[0]["session"]
        closed = lambda: gone not in it.http.sessions if it.http else not alive(int(gone))  # noqa: E731
        await eventually(lambda: it.answers or closed())
        it.open("end")
        await eventually(lambda: bystander)
    assert bystander[0].report["answers"] == []
    assert all(answer["code"] == -32603 for answer in it.answers)


@pytest.mark.parametrize("mode", ["pooled", "single"])
async def test_a_session_whose_cancelled_call_is_never_answered_is_closed(rig, mode):
    it = rig(*LEASING, "--sessions", mode)
    await cancel_at_gate(it)
    assert (await it.call()).report["session"] == str(it.pids[1])
    if mode == "single":
        assert not alive(it.pids[0])
    await eventually(lambda: not alive(it.pids[0]))


@pytest.mark.parametrize("answers", [True, False])
async def test_a_sticky_session_survives_a_cancel(rig, answers):
    it = rig(*LEASING, "--sessions", "sticky")
    await cancel_at_gate(it)
    if answers:
        it.open("late")
    done = await it.answer(await it.call(elicit()), accept())
    assert [int(done.report["session"])] == it.pids


@ONE_SESSION
async def test_calls_take_turns_on_the_one_session_and_lists_do_not_wait(rig, client_era, mode):
    it = rig("--sessions", mode)
    one, other = await it.connect(client_era), await it.connect(client_era)
    async with one.asked_call(elicit("first")) as asked:
        async with background(other.converse(elicit("second"), answers=[accept("second")])) as second:
            await it.until(queued=1)
            assert (await other.send("tools/list")).result["tools"] == []
            assert it.runs == 1
            await asked.answer(accept())
            await eventually(lambda: second)
    assert [question["params"]["message"] for question in other.asked] == ["second"]
    assert second[0].report["answers"] == [accept("second")]
    assert len(it.pids) == 1


async def test_single_serves_every_profile_and_asks_each_only_what_it_declared(rig, client_era):
    it = rig("--sessions", "single")
    plain = await (await it.connect(client_era, capabilities={})).call(SAMPLE)
    assert plain.report["answers"][0]["code"] == -32601
    assert set(plain.report["offered"]) == {"elicitation", "sampling"}
    able = await it.connect(client_era)
    assert (await able.converse(SAMPLE, answers=[SAMPLED])).report["answers"] == [SAMPLED]
    assert len(it.pids) == 1


async def test_a_question_with_two_possible_owners_is_refused_once(rig):
    it = rig()
    await it.call()
    async with background(it.call(["gate", "never"])):
        await it.reached("never")
        refused = await it.call(elicit())
        assert refused.report["answers"][0]["code"] == -32603
        assert "interactive = true" in it.daemon.log
        assert (await it.call(elicit())).questions


async def test_a_question_on_a_calls_own_stream_is_its_own_beside_other_calls(rig, era, client_era):
    it = rig(era=era, over="http")
    client = await it.connect(client_era)
    await client.call()
    async with background(client.call(["gate", "never"])):
        await it.reached("never")
        assert (await client.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]


async def test_a_question_from_a_list_or_outside_any_call_is_refused(rig, over):
    it = rig(over=over, on={"prompts/list": [elicit()], "notifications/initialized": [SAMPLE]})
    assert "prompts" in (await it.send("prompts/list")).result
    await eventually(lambda: len(it.answers) == 2)
    assert [answer["code"] for answer in it.answers] == [-32603, -32603]


async def test_that_a_server_asks_is_remembered_across_a_restart(rig, serve, tmp_path):
    it = rig("--state-dir", tmp_path / "state")
    await it.call(elicit())
    await it.daemon.stop()
    stored = json.loads(next(tmp_path.glob("state/servers/default.*.json")).read_text())
    assert (stored["version"], stored["interactive"]) == (1, True)
    it.attach(serve("--state-dir", tmp_path / "state", *it.target))
    await it.call()
    async with background(it.call(["gate", "never"])):
        await it.reached("never")
        assert (await it.call(elicit())).questions


async def test_interactive_false_offers_nothing_and_refuses_questions(rig, client_era):
    client = await rig("--interactive", "false").connect(client_era)
    done = await client.call(elicit())
    assert done.report["offered"] == {}
    assert "code" in done.report["answers"][0]


@pytest.mark.parametrize(
    "failure", [{"error": {"code": -1, "message": "no model"}}, {"result": {"content": [], "isError": True}}]
)
async def test_a_failure_for_want_of_a_capability_names_it(rig, failure):
    client = Client(rig().daemon.url, {})
    assert (await client.call(SAMPLE)).report["answers"][0]["code"] == -32601  # a tool that copes
    refused = await client.call(SAMPLE, ["finish", failure])
    assert (refused.status, refused.error["code"]) == (400, -32021)
    assert refused.error["data"] == {
        "requiredCapabilities": {"sampling": {}},
        "original": next(iter(failure.values())),
    }


async def test_at_max_sessions_a_call_waits_and_then_is_busy(rig, client_era):
    it = rig("--max-sessions", 2, "--queue-timeout", 20)
    first, second, third = [await it.connect(client_era) for _ in range(3)]
    async with first.asked_call(elicit()) as asked, second.asked_call(elicit()):
        async with background(third.call()) as refused:
            await it.until(queued=1)
            await advance(19)
            assert refused == []
            await advance(2)
        assert refused[0].why == ("busy", "not_run")
        assert (it.runs, len(it.pids)) == (2, 2)
        assert (await asked.answer(accept())).report["answers"] == [accept()]


async def test_at_max_sessions_an_idle_session_of_another_profile_is_reclaimed(rig, client_era):
    it = rig("--max-sessions", 1)
    await (await it.connect(client_era, capabilities={})).call()
    assert (await (await it.connect(client_era)).call()).report["session"] == str(it.pids[1])
    assert not alive(it.pids[0])


async def test_a_sticky_session_is_never_reclaimed(rig):
    it = rig("--max-sessions", 1, "--sessions", "sticky", "--queue-timeout", 0.3)
    await Client(it.daemon.url, {}).call()
    assert (await it.call()).why == ("busy", "not_run")


@ONE_SESSION
async def test_a_queued_call_that_is_cancelled_never_reaches_the_server(rig, client_era, mode):
    it = rig("--sessions", mode)
    client = await it.connect(client_era)
    async with client.asked_call(elicit()) as asked:
        async with background(client.post(abandoned := client.call_request(name="abandoned"))):
            await it.until(queued=1)
            if client_era == "legacy":  # a modern client cancels by disconnecting
                await client.tell("notifications/cancelled", requestId=abandoned["id"])
        await settle()
        assert (await it.status())["queued"] == 0
        await asked.answer(accept())
    await client.call(name="next")
    assert [run["params"]["name"] for run in it.received("tools/call")] == ["run", "next"]


async def test_an_idle_session_is_closed_but_one_that_awaits_an_answer_is_not(rig, client_era):
    it = rig("--idle-timeout", 60)
    one, other = await it.connect(client_era), await it.connect(client_era)
    async with one.asked_call(elicit()) as asked:
        idle = int((await other.call()).report["session"])
        await advance(59)
        assert alive(idle)
        await advance(2)
        await eventually(lambda: not alive(idle))
        assert (await asked.answer(accept())).report["answers"] == [accept()]


async def test_a_cursor_goes_back_to_the_session_that_made_it(rig):
    it = rig("--list-ttl", 0)
    asked = await it.call(elicit())
    await it.call()
    page = (await it.send("prompts/list")).result
    assert page["prompts"] == [{"name": str(it.pids[1])}]
    await it.answer(asked, accept())
    assert (await it.send("prompts/list")).result["prompts"] == [{"name": str(it.pids[0])}]
    assert (await it.send("prompts/list", {"cursor": page["nextCursor"]})).result["prompts"] == page[
        "prompts"
    ]


async def test_a_question_that_may_be_from_an_unknown_method_reaches_no_tool_call(rig):
    it = rig("--interactive", "true")
    async with background(it.call(["gate", "bystander"])) as bystander:
        await it.reached("bystander")
        await it.send("vendor/echo", {"arguments": {"script": [elicit()]}})
        assert it.answers[0]["code"] == -32603
        it.open("bystander")
        await eventually(lambda: bystander)
    assert bystander[0].report["answers"] == []


async def test_nor_does_one_from_an_unknown_method_that_was_cancelled(rig):
    it = rig("--interactive", "true", on={"vendor/echo": [["gate", "late"], elicit()]})
    async with background(it.send("vendor/echo")):
        await it.reached("late")
    await eventually(lambda: it.received("notifications/cancelled"))
    async with background(it.call(["gate", "bystander"])) as bystander:
        await it.reached("bystander")
        it.open("late")
        await eventually(lambda: it.answers or not alive(it.pids[0]))
        it.open("bystander")
        await eventually(lambda: bystander)
    assert bystander[0].report["answers"] == []


async def test_a_queued_call_that_a_legacy_client_cancels_never_reaches_the_server(rig):
    it = rig("--sessions", "single")
    client, asked = await it.legacy_client(), await it.call(elicit())
    request = client.call_request(name="abandoned")
    async with background(client.post(request)) as ended:
        await it.until(queued=1)
        await client.tell("notifications/cancelled", requestId=request["id"])
        await eventually(lambda: ended)
    await it.answer(asked, accept())
    await client.call(name="next")
    assert [run["params"]["name"] for run in it.received("tools/call")] == ["run", "next"]
    assert it.received("notifications/cancelled") == []
