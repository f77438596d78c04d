"""A legacy server's questions as `input_required`, and what each kind of retry gets."""

import pytest
import trio

from tests.support.clients.modern import LIST_ROOTS, META, ROOTS, SAMPLE, SAMPLED, Client, accept, elicit
from tests.support.waiting import background, eventually, gather


@pytest.mark.parametrize(
    ("method", "params"),
    [("tools/call", {"name": "x"}), ("prompts/get", {"name": "x"}), ("resources/read", {"uri": "a://b"})],
)
async def test_every_asking_method_carries_every_question_over_many_rounds(rig, over, method, params):
    it = rig("--roots", "client", over=over, on={method: [elicit(), SAMPLE, elicit("Again?"), LIST_ROOTS]})
    reply, states = await it.send(method, params), set()
    steps = [
        (elicit(), accept()),
        (SAMPLE, SAMPLED),
        (elicit("Again?"), {"action": "decline"}),
        (LIST_ROOTS, ROOTS),
    ]
    for (_, asked, details), answer in steps:
        assert list(reply.questions.values()) == [{"method": asked, "params": details}]
        assert "ttlMs" not in reply.result
        states.add(reply.result["requestState"])
        reply = await it.answer(reply, answer)
        assert reply.body["id"] == reply.request["id"]
    assert reply.report["answers"] == [answer for _, answer in steps]
    assert len(states) == 4
    [run] = it.received(method)
    assert run["params"] == params


@pytest.mark.parametrize("where", [{}, {"over": "http", "on_get": True}], ids=["stdio", "GET stream"])
async def test_forty_clients_elicit_at_once_from_a_cold_server(rig, where):
    it = rig(**where)

    async def converse(name):
        client = Client(it.daemon.url)
        asked = await client.call(elicit(f"Who is {name}?"))
        [question] = asked.questions.values()
        assert question["params"]["message"] == f"Who is {name}?"
        await trio.sleep(0.2)  # think, so that the others find this session leased
        assert (await client.answer(asked, accept(name))).report["answers"] == [accept(name)]

    await gather(*(converse(f"client {n}") for n in range(40)))
    assert it.runs == 40
    assert len({run["session"] for run in it.received("tools/call")}) > 1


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
    asked = await it.call(elicit(), ["gate", "go"], elicit())
    async with background(it.answer(asked, accept("first"))) as first:
        await it.reached("go")
        async with background(it.answer(asked, accept("second"))) as second:
            await it.send("tools/list")
            it.open("go")
            await eventually(lambda: first and second)
    assert first[0].result == second[0].result
    done = await it.answer(first[0], accept("last"))
    assert done.report["answers"] == [accept("first"), accept("last")]
    assert (await it.answer(asked, accept("late"))).result == first[0].result
    assert (await it.answer(first[0], accept("late"))).result == done.result
    assert it.runs == 1


async def test_a_retry_after_the_server_gave_up_asking_gets_the_outcome(rig):
    it = rig()
    asked = await it.call(["put", *elicit()[1:]], ["gate", "go"], ["withdraw"], ["mark", "gave up"])
    it.open("go")
    await eventually(lambda: it.marks("gave up"))
    await it.send("tools/list")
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


async def test_a_retry_may_order_its_arguments_differently(rig):
    it = rig(on={"tools/call": [elicit()]})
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
    it = rig("--answer-timeout", 0.3)
    asked = await it.call(["together", elicit(), SAMPLE])
    await eventually(lambda: len(it.answers) == 2)
    assert it.answers[0] == {"action": "cancel"}
    assert it.answers[1]["code"] == -32603
    late = await it.answer(asked, accept(), SAMPLED)
    assert late.why == ("expired", "unknown")
    assert "answer_timeout" in late.error["message"]
    assert (it.runs, it.received("notifications/cancelled")) == (1, [])


async def test_an_expired_call_that_does_not_end_is_cancelled(rig):
    it = rig("--answer-timeout", 0.1)
    await it.call(elicit(), ["hang"])
    [cancel] = await eventually(lambda: it.received("notifications/cancelled"))
    assert cancel["params"]["requestId"] == it.received("tools/call")[0]["id"]


async def test_call_timeout_stands_still_while_parked(rig):
    it = rig("--call-timeout", 2)
    asked, stuck = await gather(it.call(elicit()), it.call(elicit(), ["hang"]))
    await trio.sleep(2.2)
    assert (await it.answer(asked, accept())).report["answers"] == [accept()]
    assert (await it.answer(stuck, accept())).why == ("timeout", "unknown")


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
    assert it.daemon.stop() == 0
    it.attach(serve(*it.target, env=env))
    await it.call(elicit("another call, with the same number"))
    late = await it.answer(asked, accept())
    assert late.why == (reason, "unknown")
    assert "restarted" in late.error["message"]
    assert it.runs == 2


async def test_the_servers_ping_is_answered_during_a_parked_call(rig, over):
    it = rig(over=over, on_get=True)
    await it.call(["put", *elicit()[1:]], ["gate", "go"], ["put", "ping"], ["hang"])
    it.open("go")
    await eventually(lambda: [entry for entry in it.journal if entry.get("result") == {}])


async def test_a_retry_is_not_asked_what_it_no_longer_declares(rig):
    it = rig()
    asked = await it.call(elicit(), SAMPLE)
    refused = await Client(it.daemon.url, {"elicitation": {}}).answer(asked, accept())
    assert (refused.status, refused.error["data"]["requiredCapabilities"]) == (400, {"sampling": {}})
    assert len((await it.answer(asked, accept())).questions) == 1


async def test_arguments_and_answers_stay_out_of_the_log(rig, over):
    it = rig("--log-level", "debug", over=over)
    await it.answer(await it.call(elicit("hush-question")), accept("hush-answer"))
    it.daemon.stop()
    assert "hush" not in it.daemon.log
