"""URL elicitation: as a question, and as error -32042."""

from tests.support.clients.modern import Client
from tests.support.waiting import background, eventually, settle

URL = {"mode": "url", "message": "Sign in", "url": "https://example.com/in"}
VISIT = ["ask", "elicitation/create", URL | {"elicitationId": "e1"}]
REFUSAL = {"code": -32042, "message": "Sign in first", "data": {"elicitations": [VISIT[2]]}}
REFUSE = ["finish", {"error": REFUSAL}]
ACCEPT = {"action": "accept"}
FORM_ONLY = {"elicitation": {}}


async def test_a_url_question_loses_its_id(rig):
    it = rig()
    asked = await it.call(VISIT)
    assert [question["params"] for question in asked.questions.values()] == [URL]
    assert (await it.answer(asked, ACCEPT)).report["answers"] == [ACCEPT]


async def test_an_empty_elicitation_capability_means_form_only(rig):
    done = await Client(rig().daemon.url, FORM_ONLY).call(VISIT)
    assert done.report["offered"] == FORM_ONLY
    assert done.report["answers"][0]["code"] == -32602


async def test_a_refused_call_is_sent_again_in_its_session_once_the_user_accepts(rig):
    it = rig()
    asked = await it.call(["until_attempt", 2, REFUSE])
    assert [question["params"] for question in asked.questions.values()] == [URL]
    assert it.runs == 1
    done = await it.answer(asked, ACCEPT)
    assert [run["session"] for run in it.received("tools/call")] == [done.report["session"]] * 2


async def test_a_second_refusal_waits_for_the_completion(rig):
    it = rig()
    asked = await it.call(["until_attempt", 3, REFUSE])
    async with background(it.answer(asked, ACCEPT)) as done:
        await eventually(lambda: it.runs == 2)
        await it.send("tools/list")
        await settle()
        assert (it.runs, done) == (2, [])
        await it.call(["notify", "notifications/elicitation/complete", {"elicitationId": "e1"}], name="other")
        await eventually(lambda: done)
    assert (done[0].report["answers"], it.runs) == ([], 4)


async def test_a_declined_url_is_a_tool_error(rig):
    it = rig()
    done = await it.answer(await it.call(REFUSE), {"action": "decline"})
    assert (done.result["isError"], it.runs) == (True, 1)


async def test_a_client_without_url_mode_is_told_what_it_lacks(rig):
    refused = await Client(rig().daemon.url, FORM_ONLY).call(REFUSE)
    assert (refused.status, refused.error["code"]) == (400, -32021)
    assert refused.error["data"] == {
        "requiredCapabilities": {"elicitation": {"url": {}}},
        "original": REFUSAL,
    }


async def test_the_question_names_its_server_even_as_a_first_result(rig):
    asked = await rig().call(REFUSE)
    assert asked.result["_meta"]["io.modelcontextprotocol/serverInfo"]["name"] == "puppet"
