"""How a server's questions reach a client, and what each kind of retry gets.

Only a call from a modern client to a legacy server is parked, so tests of parking itself name no era.
"""

import pytest
import trio

from tests.support.clients.modern import LIST_ROOTS, META, ROOTS, SAMPLE, SAMPLED, Client, accept, elicit
from tests.support.waiting import advance, background, eventually, gather, settle

ASKING_METHODS = pytest.mark.parametrize(
    ("method", "params"),
    [("tools/call", {"name": "x"}), ("prompts/get", {"name": "x"}), ("resources/read", {"uri": "a://b"})],
)
QUESTIONS = [elicit(), SAMPLE, elicit("Again?"), LIST_ROOTS]
ANSWERS = [accept(), SAMPLED, {"action": "decline"}, ROOTS]


@ASKING_METHODS
async def test_every_asking_method_carries_every_question(rig, era, client_era, over, method, params):
    it = rig("--roots", "client", era=era, over=over, on={method: QUESTIONS})
    client = await it.connect(client_era)
    done = await client.converse_on(client.request(method, params), ANSWERS)
    assert [["ask", question["method"], question.get("params", {})] for question in client.asked] == QUESTIONS
    assert done.report["answers"] == ANSWERS
    # A modern server is sent the request again with each answer.
    assert len(it.received(method)) == (1 if era == "legacy" else 5)


@ASKING_METHODS
async def test_each_round_has_a_state_of_its_own_and_the_server_sees_one_call(rig, over, method, params):
    it = rig("--roots", "client", over=over, on={method: QUESTIONS})
    reply, states = await it.send(method, params), set()
    for (_, asked, details), answer in zip(QUESTIONS, ANSWERS, strict=True):
        assert list(reply.questions.values()) == [{"method": asked, "params": details}]
        assert "ttlMs" not in reply.result
        states.add(reply.result["requestState"])
        reply = await it.answer(reply, answer)
        assert reply.body["id"] == reply.request["id"]
    assert reply.report["answers"] == ANSWERS
    assert len(states) == 4
    [run] = it.received(method)
    assert run["params"] == params


@pytest.mark.parametrize("where", [{}, {"over": "http", "on_get": True}], ids=["stdio", "GET stream"])
async def test_forty_clients_elicit_at_once_from_a_cold_server(rig, era, client_era, where):
    it = rig("--max-sessions", 32, era=era, **where)
    asked, crowded = [], trio.Event()

    async def converse(name):
        client = await it.connect(client_era)
        async with client.asked_call(elicit(f"Who is {name}?")) as call:
            assert call.question["params"]["message"] == f"Who is {name}?"
            asked.append(name)
            if len(asked) == 32:
                crowded.set()
            await crowded.wait()  # nobody answers until there is a question for every session
            assert (await call.answer(accept(name))).report["answers"] == [accept(name)]

    await gather(*(converse(f"client {n}") for n in range(40)))
    sessions = {run["session"] for run in it.received("tools/call")}
    if era == "legacy":
        assert it.runs == 40
        assert len(sessions) >= 32
    else:
        assert (it.runs, len(sessions)) == (80, 1)


async def test_questions_that_arrive_together_go_out_together_and_may_be_answered_in_parts(rig):
    it = rig()
    asked = await it.call(["together", elicit(), SAMPLE])
    first, second = asked.questions
    again = await it.client.retry(asked, {"unknown": accept()})
    assert again.result == asked.result
    rest = await it.client.retry(asked, {second: SAMPLED, "unknown": 5})
    assert list(rest.questions) == [first]
    assert (await it.answer(rest, accept())).report["answers"] == [accept(), SAMPLED]


async def test_a_retry_gets_progress_and_logs_under_its_own_token_and_level(rig):
    it = rig()
    log = ["notify", "notifications/message", {"level": "info", "data": "hello"}]
    asked = await it.call(["progress", 1], log, elicit(), ["progress", 2], log, meta={"progressToken": "a"})
    done = await it.answer(asked, accept(), meta={"progressToken": 7, META + "logLevel": "info"})
    assert [note["params"] for note in asked.notes] == [{"progressToken": "a", "progress": 1}]
    assert [note["params"] for note in done.notes] == [{"progressToken": 7, "progress": 2}, log[2]]


async def test_a_repeated_retry_joins_the_first_or_gets_its_response(rig):
    it = rig()
    script = elicit(), ["gate", "go"], ["progress", 1], elicit()
    asked = await it.call(*script, meta={"progressToken": "call"})
    async with background(it.answer(asked, accept("first"), meta={"progressToken": "first"})) as first:
        await it.reached("go")
        async with background(it.answer(asked, accept("second"), meta={"progressToken": "second"})) as second:
            await settle()
            assert first == second == []
            it.open("go")
            await eventually(lambda: first and second)
    # Progress goes only to the requests that wait on a running round. A kept response comes without it.
    assert [note["params"] for note in first[0].notes] == [{"progressToken": "first", "progress": 1}]
    assert [note["params"] for note in second[0].notes] == [{"progressToken": "second", "progress": 1}]
    assert first[0].result == second[0].result
    done = await it.answer(first[0], accept("last"))
    assert done.report["answers"] == [accept("first"), accept("last")]
    late = await it.answer(asked, accept("late"), meta={"progressToken": "late"})
    assert (late.result, late.notes) == (first[0].result, [])
    assert (await it.answer(first[0], accept("late"))).result == done.result
    assert it.runs == 1


async def test_a_retry_after_the_server_gave_up_asking_gets_the_outcome(rig):
    it = rig()
    asked = await it.call(["put", *elicit()[1:]], ["gate", "go"], ["withdraw"], ["mark", "gave up"])
    it.open("go")
    await eventually(lambda: it.marks("gave up"))
    await it.until(parked=0)
    assert (await it.answer(asked, accept())).report["answers"] == []
    assert not [entry for entry in it.journal if "result" in entry]


async def test_a_question_still_open_when_its_call_ends_is_answered_by_the_bridge(rig):
    it = rig()
    await it.call(["put", *elicit()[1:]])
    await eventually(lambda: [e for e in it.journal if e.get("result") == {"action": "cancel"}])


async def test_a_bad_retry_is_refused_and_leaves_the_call_parked(rig):
    it = rig()
    asked = await it.call(["together", elicit(), SAMPLE])
    form, sample = asked.questions
    good, state = {form: accept(), sample: SAMPLED}, asked.result["requestState"]
    middle = len(state) // 2
    flipped = state[:middle] + ("B" if state[middle] == "A" else "A") + state[middle + 1 :]
    for responses, changes, reason in [
        ({form: accept("lost"), sample: {"role": "assistant"}}, {}, "invalid_answer"),
        ({form: {"action": "maybe"}}, {}, "invalid_answer"),
        ({form: 12345}, {}, "invalid_answer"),
        ([], {}, "invalid_answer"),
        (good, {"requestState": flipped}, "invalid_state"),
        (good, {"requestState": state + "="}, "invalid_state"),
        (good, {"requestState": "é"}, "invalid_state"),
        (good, {"requestState": 5}, "invalid_state"),
        (good, {"name": "other"}, "invalid_state"),
        (good, {"arguments": {}}, "invalid_state"),
    ]:
        refused = await it.client.retry(asked, responses, **changes)
        assert (refused.status, refused.error["code"], refused.why[0]) == (400, -32602, reason)
    assert (await it.client.retry(asked, good)).report["answers"] == [accept(), SAMPLED]
    assert it.runs == 1


async def test_a_retry_may_order_its_arguments_differently(rig, era):
    it = rig(era=era, on={"tools/call": [elicit()]})
    asked = await it.send("tools/call", {"name": "x", "arguments": {"a": 1, "b": {"c": 1, "d": 2}}})
    done = await it.client.retry(
        asked, dict.fromkeys(asked.questions, accept()), arguments={"b": {"d": 2, "c": 1}, "a": 1}
    )
    assert done.report["answers"] == [accept()]


async def test_answers_without_a_state_are_a_new_call(rig):
    it = rig(on={"tools/call": [elicit()]})
    asked = await it.send("tools/call", {"name": "x"})
    fresh = await it.send(
        "tools/call", {"name": "x", "inputResponses": dict.fromkeys(asked.questions, accept())}
    )
    assert fresh.questions == asked.questions
    assert [run["params"] for run in it.received("tools/call")] == [{"name": "x"}] * 2
    assert it.answers == []


async def test_an_unanswered_call_is_told_so_and_a_late_answer_runs_nothing(rig):
    it = rig("--answer-timeout", 60)
    asked = await it.call(["together", elicit(), SAMPLE])
    await advance(59)
    assert it.answers == []
    await advance(2)
    assert len(it.answers) == 2
    assert it.answers[0] == {"action": "cancel"}
    assert it.answers[1]["code"] == -32603
    late = await it.answer(asked, accept(), SAMPLED)
    assert late.why == ("expired", "unknown")
    assert "answer_timeout" in late.error["message"]
    assert (it.runs, it.received("notifications/cancelled")) == (1, [])


async def test_a_legacy_server_is_told_when_a_client_of_either_era_does_not_answer(rig, client_era):
    it = rig("--answer-timeout", 60)
    async with (await it.connect(client_era)).asked_call(elicit()):
        await advance(61)
        assert it.answers == [{"action": "cancel"}]


async def test_an_expired_call_that_does_not_end_is_cancelled(rig):
    it = rig("--answer-timeout", 60)
    await it.call(elicit(), ["hang"])
    await advance(60)
    [cancel] = await eventually(lambda: it.received("notifications/cancelled"))
    assert cancel["params"]["requestId"] == it.received("tools/call")[0]["id"]


async def test_call_timeout_stands_still_while_a_client_is_asked(rig, era, client_era):
    it = rig("--call-timeout", 2, era=era)
    one, other = await it.connect(client_era), await it.connect(client_era)
    async with one.asked_call(elicit()) as asked, other.asked_call(elicit(), ["hang"]) as stuck:
        await advance(10)
        assert (await asked.answer(accept())).report["answers"] == [accept()]
        assert (await stuck.answer(accept())).why == ("timeout", "unknown")


async def test_a_call_is_cancelled_when_its_last_retry_disconnects(rig):
    it = rig()
    asked = await it.call(elicit(), ["gate", "never"])
    async with background(it.answer(asked, accept())):
        await it.reached("never")
    await eventually(lambda: it.received("notifications/cancelled"))
    again = await it.answer(asked, accept())
    assert (again.why, it.runs) == (("interrupted", "unknown"), 1)


async def test_a_retry_after_a_crash_says_so(rig):
    it = rig()
    asked = await it.call(["put", *elicit()[1:]], ["gate", "go"], ["exit"])
    it.open("go")
    await eventually(lambda: it.daemon.events("the server exited"))
    assert (await it.answer(asked, accept())).why == ("server_exited", "unknown")
    assert it.runs == 1


@pytest.mark.parametrize(("keeps_state", "reason"), [(True, "interrupted"), (False, "invalid_state")])
async def test_a_retry_after_a_restart_says_so(rig, serve, tmp_path, keeps_state, reason):
    env = {"STATE_DIRECTORY": str(tmp_path / "state") if keeps_state else ""}
    it = rig(env=env)
    asked = await it.call(elicit())
    assert await it.daemon.stop() == 0
    it.attach(serve(*it.target, env=env))
    await it.call(elicit("another call, with the same number"))
    late = await it.answer(asked, accept())
    assert late.why == (reason, "unknown")
    assert "restarted" in late.error["message"]
    assert it.runs == 2


async def test_the_servers_ping_is_answered_while_a_client_is_asked(rig, client_era, over):
    it = rig(over=over, on_get=True)
    client = await it.connect(client_era)
    async with client.asked_call(["put", *elicit()[1:]], ["gate", "go"], ["put", "ping"], ["hang"]):
        it.open("go")
        await eventually(lambda: [entry for entry in it.journal if entry.get("result") == {}])


async def test_a_retry_is_not_asked_what_it_no_longer_declares(rig):
    it = rig()
    asked = await it.call(elicit(), SAMPLE)
    refused = await Client(it.daemon.url, {"elicitation": {}}).answer(asked, accept())
    assert (refused.status, refused.error["data"]["requiredCapabilities"]) == (400, {"sampling": {}})
    assert len((await it.answer(asked, accept())).questions) == 1


async def test_arguments_and_answers_stay_out_of_the_log(rig, era, client_era, over):
    it = rig("--log-level", "debug", era=era, over=over)
    client = await it.connect(client_era)
    done = await client.converse(elicit("hush-question"), answers=[accept("hush-answer")])
    assert done.report["answers"] == [accept("hush-answer")]
    await it.daemon.stop()
    assert "tools/call" in it.daemon.log
    assert "hush" not in it.daemon.log
