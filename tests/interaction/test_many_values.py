"""Messages of very many values: payloads pass whole, and only what the bridge must read has a limit."""

import json

import pytest

from bridge.protocol.raw_json import MOST_ENTRIES, MOST_VALUES
from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import META, SAMPLE, SAMPLED, Client, accept, elicit

WIDE = dict.fromkeys(map(str, range(MOST_VALUES + 1)), 0)
LONG = [0] * (MOST_VALUES + 1)
ACROSS_ERAS = pytest.mark.parametrize(("client_era", "era"), [("modern", "legacy"), ("legacy", "modern")])
TEXT = {"type": "text", "text": "a"}


def call_with(client, *script, **arguments):
    return client.request("tools/call", {"name": "run", "arguments": {"script": list(script)} | arguments})


def finish(**result):
    return ["finish", {"result": {"resultType": "complete", "content": []} | result}]


@ACROSS_ERAS
async def test_arguments_and_output_of_any_shape_pass_whole(rig, era, client_era):
    client = await rig(era=era).connect(client_era)
    payload = WIDE | {"long": LONG, "commas": "😀" + ",[{" * MOST_VALUES}
    assert (await client.send("vendor/echo", {"arguments": payload})).result["echo"]["arguments"] == payload
    request = call_with(client, elicit(), finish(structuredContent={"long": LONG}), **WIDE)
    assert (await client.converse_on(request, [accept()])).result["structuredContent"] == {"long": LONG}


async def test_a_retry_of_very_many_values_may_change_its_spacing_but_no_value(rig, era):
    it = rig(era=era)
    asked = await it.client.post(call_with(it.client, elicit(), long=LONG))
    retry = {
        "requestState": asked.result["requestState"],
        "inputResponses": dict.fromkeys(asked.questions, accept()),
    }

    async def retried(long):
        request = it.client.request(
            "tools/call", retry | {"arguments": {"long": long, "script": [elicit()]}, "name": "run"}
        )
        return await it.client.post(request, content=json.dumps(request, separators=(",", ":")))

    for other in [*LONG[1:], 1], []:
        assert (await retried(other)).why == ("invalid_state", "unknown")
    assert (await retried(LONG)).report["answers"] == [accept()]


async def test_a_retry_of_a_long_text_may_spell_it_differently(rig, era):
    it = rig(era=era)
    asked = await it.client.post(request := call_with(it.client, elicit(), text="é,😀" * MOST_VALUES))
    request["params"] |= {
        "requestState": asked.result["requestState"],
        "inputResponses": dict.fromkeys(asked.questions, accept()),
    }
    reply = await it.client.post(request, content=json.dumps(request, ensure_ascii=False, sort_keys=True))
    assert reply.report["answers"] == [accept()]


@pytest.mark.parametrize(
    "params",
    [WIDE, {"_meta": WIDE}, {"_meta": {META + "clientCapabilities": {"a": LONG}}}, {"task": {"a": LONG}}],
    ids=["params", "_meta", "capabilities", "task"],
)
async def test_a_request_that_is_too_wide_to_read_is_refused_before_it_runs(rig, client_era, params):
    it = rig()
    client = await it.connect(client_era)
    request = client.call_request()
    reply = await client.post(request | {"params": request["params"] | params})
    assert (reply.status, reply.body["id"], reply.why) == (400, request["id"], ("too_large", "not_run"))
    assert it.runs == 0


async def test_a_batch_shares_one_limit(rig):
    client = await LegacyClient(rig().daemon.url, revision="2025-03-26").initialize()
    half = dict.fromkeys(map(str, range(MOST_VALUES // 2 + 1)), 0)
    batch = json.dumps([client.request("ping", half) for _ in range(2)])
    replies = (await client.post({}, {"accept": "application/json"}, batch)).body
    first, second = sorted(replies, key=lambda reply: reply["id"])
    assert (first["result"], second["error"]["data"]["reason"]) == ({}, "too_large")


@pytest.mark.parametrize("result", [WIDE, {"_meta": WIDE}], ids=["result", "_meta"])
async def test_a_result_that_is_too_wide_to_read_fails_only_its_call(rig, era, result):
    it = rig(era=era)
    assert (await it.call(finish(**result))).why == ("too_large", "unknown")
    assert (await it.call()).report


async def test_a_question_that_is_too_wide_to_read_is_answered_with_an_error(rig):
    reply = await rig().call(["ask", "elicitation/create", {"_meta": WIDE}])
    assert [answer["code"] for answer in reply.report["answers"]] == [-32603]


async def test_an_answer_with_too_many_blocks_leaves_its_question_open(rig):
    it = rig()
    asked = await it.call(SAMPLE)
    refused = await it.answer(asked, SAMPLED | {"content": [TEXT] * (MOST_ENTRIES + 1)})
    assert refused.why == ("invalid_answer", "unknown")
    assert (await it.answer(asked, SAMPLED)).report["answers"] == [SAMPLED]


async def test_a_form_may_have_any_number_of_fields(rig):
    answer = {"action": "accept", "content": WIDE}
    assert (await rig().client.converse(elicit(), answers=[answer])).report["answers"] == [answer]


async def test_a_servers_batch_that_is_too_long_is_skipped(rig):
    it = rig()
    assert (await it.call(["raw", json.dumps([{"jsonrpc": "2.0", "method": "a"}] * 10_001)])).report
    assert "too many values" in it.daemon.log


async def test_very_many_blocks_pass_unless_they_must_be_translated(rig):
    client = await LegacyClient(rig(era="modern").daemon.url, revision="2025-03-26").initialize()
    blocks = [TEXT] * (MOST_ENTRIES + 1)
    reply = await client.call(finish(content=blocks, structuredContent={}))
    assert reply.result["content"] == [*blocks, {"type": "text", "text": "{}"}]
    link = {"type": "resource_link", "uri": "a:b", "name": "b"}
    assert (await client.call(finish(content=[*blocks, link]))).why == ("too_large", "unknown")


async def test_a_list_that_is_too_long_to_mend_passes_as_it_is(rig):
    blocks = [TEXT | {"annotations": None}] * (MOST_ENTRIES + 1)
    assert (await rig().call(finish(content=blocks))).result["content"] == blocks


@ACROSS_ERAS
async def test_ten_thousand_tools_are_listed(rig, era, client_era):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    tools = [{"name": f"t{n}", "inputSchema": schema, "outputSchema": schema} for n in range(10_000)]
    client = await rig(era=era, tools=tools).connect(client_era)
    assert (await client.send("tools/list")).result["tools"] == tools


async def test_a_server_with_too_many_tools_to_read_can_still_be_called(rig):
    it = rig(tools=[{"name": "a", "outputSchema": {}}] * (MOST_ENTRIES + 1))
    assert (await it.send("tools/list")).why == ("too_large", "unknown")
    assert (await it.call()).report


async def test_arguments_that_are_too_wide_to_take_a_handle_from_are_refused(rig):
    client = Client(rig("--sessions", "handles").daemon.url)
    assert (await client.post(call_with(client, **WIDE))).why == ("too_large", "not_run")
