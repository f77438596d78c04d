"""Messages that are odd, but that an official client takes; and what the log says of those that none does."""

import json

import pytest

from tests.support.clients.modern import Client, elicit
from tests.support.rig import Puppet
from tests.support.waiting import advance

RESULT = '"result":{"resultType":"complete","content":[{"type":"text","text":"hush"}]}'
REPLY = '{"jsonrpc":"2.0","id":$ID,' + RESULT + "}"


@pytest.mark.parametrize(
    "line",
    [
        REPLY.replace("$ID", "$ID.0"),
        REPLY.replace("$ID", "$IDe0"),
        REPLY.replace("$ID", '"$ID"'),
        REPLY.replace("$ID", '"$ID.0"'),
        REPLY.replace("$ID", '$ID,"error":null,"method":null,"params":null,"took":3'),
        REPLY.replace("$ID", '$ID,"method":"tools/call"'),
        f"\ufeff \t{REPLY} \r",
        f"[{REPLY}]",
    ],
)
async def test_a_reply_in_an_odd_envelope_is_taken(rig, era, client_era, line):
    client = await rig(era=era).connect(client_era)
    assert (await client.call(["raw", line], ["hang"])).result["content"][0]["text"] == "hush"


@pytest.mark.parametrize("code", [-31000.0, "-31000"])
async def test_an_error_code_may_be_spelt_as_a_float_or_a_string(rig, client_era, over, code):
    client = await rig(over=over).connect(client_era)
    reply = await client.call(["finish", {"error": {"code": code, "message": "No"}}])
    assert json.dumps(reply.error) == '{"code": -31000, "message": "No"}'


@pytest.mark.parametrize("token", [1.0, "1"])
async def test_a_progress_token_may_come_back_as_a_float_or_a_string(rig, token):
    it = rig()
    progress = ["notify", "notifications/progress", {"progressToken": token, "progress": 5}]
    reply = await it.call(progress, meta={"progressToken": "mine"})
    assert it.received("tools/call")[0]["params"]["_meta"]["progressToken"] == 1
    assert [note["params"] for note in reply.notes] == [{"progressToken": "mine", "progress": 5}]


async def test_a_question_may_be_withdrawn_under_another_spelling_of_its_id(rig):
    it = rig()
    withdraw = ["notify", "notifications/cancelled", {"requestId": "0"}]
    assert (await it.call(["put", *elicit()[1:]], withdraw, ["sleep", 1])).report["answers"] == []


async def test_a_list_request_always_has_params(rig, client_era):
    it = rig()
    await (await it.connect(client_era)).send("resources/list")
    assert it.received("resources/list")[0]["params"] == {}


@pytest.mark.parametrize(
    ("line", "text", "why"),
    [
        ("Loading..." + REPLY, "Loading...", "text comes before a message on its line"),
        ('"hush"}' + REPLY, "", "text comes before a message on its line"),
        ("sent {'jsonrpc': '2.0', 'result': 'hush'}", "", "not valid JSON-RPC: JSON is malformed"),
        (json.dumps({"log": REPLY}), "", "missing required field `jsonrpc`"),
        ('{"jsonrpc":"2.0","id":1.5,' + RESULT + "}", "", "An id must be a string or an integer"),
    ],
)
async def test_the_log_says_why_a_line_was_skipped_and_shows_no_payload(rig, line, text, why):
    it = rig()
    assert (await it.call(["raw", line])).report["answers"] == []  # it was only a copy of the true reply
    [skipped] = it.daemon.events("skipped a line on stdout")
    assert (skipped["text"], why in skipped["why"], "hush" in it.daemon.log) == (text, True, False)


@pytest.mark.parametrize("line", [REPLY + "Done.", REPLY + REPLY])
async def test_text_after_a_reply_fails_its_call_at_once_and_the_log_says_why(rig, line):
    it = rig()
    assert (await it.call(["raw", line], ["hang"])).why == ("bad_response", "unknown")
    assert "trailing characters" in it.daemon.events("could not read a reply")[0]["why"]
    assert "hush" not in it.daemon.log


@pytest.mark.parametrize(
    ("schema", "mended"),
    [
        ({"inputSchema": {"$schema": "x"}}, {"$schema": "x", "type": "object"}),
        ({"inputSchema": {"type": ["object", "null"]}}, {"type": "object"}),
        ({"inputSchema": {"type": None, "required": ["a"]}}, {"type": "object", "required": ["a"]}),
        ({"inputSchema": None}, {"type": "object"}),
        ({}, {"type": "object"}),
    ],
)
async def test_an_input_schema_gains_its_type_unless_both_sides_are_legacy(
    rig, era, client_era, schema, mended
):
    tools = [{"name": "good", "inputSchema": {"type": "object"}}, {"name": "odd", **schema}]
    client = await rig(era=era, tools=tools).connect(client_era)
    expected = tools if era == client_era == "legacy" else [tools[0], {"name": "odd", "inputSchema": mended}]
    assert (await client.send("tools/list")).result["tools"] == expected


async def test_null_optional_fields_are_dropped_for_a_modern_client_and_null_data_is_kept(rig):
    data = {"title": None}
    schema = {"type": "object", "properties": {"title": {"default": None, "description": None}}}
    tool = {"name": "a", "inputSchema": schema, "_meta": data, "vendor": None}
    it = rig(tools=[tool | {"description": None, "outputSchema": None, "annotations": data}])
    assert (await it.send("tools/list")).result["tools"] == [tool | {"annotations": {}}]

    resource = {"uri": "a:b", "text": json.dumps(data)}
    block = {"type": "resource", "resource": resource | {"blob": None, "mimeType": None}, "annotations": None}
    result = (await it.call(["finish", {"result": {"content": [block], "structuredContent": data}}])).result
    assert (result["content"], result["structuredContent"]) == (
        [{"type": "resource", "resource": resource}],
        data,
    )
    assert (
        "structuredContent" not in (await it.call(["finish", {"result": {"structuredContent": None}}])).result
    )


@pytest.mark.parametrize(
    ("stderr", "advice"),
    [
        ("KeyError: 'ACME_KEY'\n", "not given ACME_KEY. Pass a variable on with --env ACME_KEY"),
        ("", "--env NAME"),
    ],
)
async def test_a_command_that_exits_as_it_starts_is_pointed_to_env_once(serve, tmp_path, stderr, advice):
    puppet = Puppet(tmp_path / "puppet", {"at_start": [["stderr", stderr], ["exit"]]})
    daemon = serve("--", *puppet.command, env={"ACME_KEY": "hush-hush"})
    for _ in range(2):
        reply = await Client(daemon.url).call()
        assert (reply.why, "ACME_KEY" in reply.text) == (("start_failed", "not_run"), False)
        await advance(1)
    [warning] = daemon.events("the server may lack a variable")
    assert (advice in warning["advice"], "hush" in daemon.log) == (True, False)


async def test_a_command_that_only_dies_of_the_probe_or_later_gets_no_advice(rig):
    it = rig(on={"server/discover": [["exit"]]})
    assert (await it.call(["exit"])).why == ("server_exited", "unknown")
    assert it.daemon.events("the server may lack a variable") == []
