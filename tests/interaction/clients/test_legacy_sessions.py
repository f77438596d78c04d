"""Legacy clients over Streamable HTTP: sessions, questions and batches, before a server of either era."""

import json

import pytest

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import META, accept, elicit
from tests.support.real.daemon import alive
from tests.support.waiting import advance, background, eventually, gather

TOOLS, UPDATED = "notifications/tools/list_changed", "notifications/resources/updated"


async def test_initialize_agrees_on_a_legacy_revision(rig, era):
    it = rig(era=era)
    for asked in ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25", "2026-07-28", "next"):
        result = (await it.legacy_client(revision=asked)).opening.result
        assert result["protocolVersion"] == min(asked, "2025-11-25")
        assert result.keys() == {"protocolVersion", "capabilities", "serverInfo", "instructions"}
        assert result["serverInfo"]["name"] == "puppet"
    assert {run["params"]["protocolVersion"] for run in it.received("initialize")} <= {
        *("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
    }


async def test_one_url_serves_discover_and_initialize_and_a_call_needs_no_initialized(rig, era):
    it = rig(era=era)
    assert (await it.send("server/discover")).result["supportedVersions"] == ["2026-07-28"]
    client = LegacyClient(it.daemon.url)
    client.session = (await client.post(client.greeting())).headers["mcp-session-id"]
    assert (await client.call()).result.keys() == {"content"}
    assert (await client.send("ping")).result == {}
    assert (await client.send("server/discover")).error["code"] == -32601


async def test_a_request_needs_a_session_that_exists(rig, era):
    it = rig(era=era)
    client = await it.legacy_client()
    ping = client.request("ping")
    for headers, status in [
        ({"mcp-protocol-version": "2025-06-18"}, 200),
        ({"mcp-protocol-version": "1999-01-01"}, 400),
        ({"mcp-session-id": None}, 400),
        ({"mcp-session-id": None, "mcp-protocol-version": "2025-11-25"}, 400),
        ({"mcp-session-id": "unknown"}, 404),
        ({"mcp-session-id": client.session[:-2]}, 404),
        ({"mcp-session-id": b"\xff"}, 404),
    ]:
        assert (await client.post(ping, headers)).status == status, headers
    assert (await client.post({}, {"mcp-session-id": None}, b"", "GET")).status == 405
    assert (await client.post(client.request("initialize"))).error["code"] == -32602


async def test_a_deleted_session_ends_everywhere_and_stays_deleted_after_a_restart(rig, serve, tmp_path):
    it = rig("--state-dir", tmp_path / "state")
    clients = [await it.legacy_client() for _ in range(3)]
    async with clients[0].stream() as receive, background(clients[0].call(["gate", "never"])) as running:
        await it.reached("never")
        assert (await clients[0].delete()).status == 200
        assert await receive() is None
        await eventually(lambda: running and not alive(it.pids[0]))
    await clients[1].delete()
    assert [(await client.send("ping")).status for client in clients] == [404, 404, 200]
    await it.daemon.stop()
    url = serve("--state-dir", tmp_path / "state", *it.target).url
    for client in clients:
        client.url = url
    assert [(await client.send("ping")).status for client in clients] == [404, 404, 200]


async def test_a_session_outlives_a_restart_in_which_its_server_is_upgraded(rig, serve, tmp_path, over):
    env = {"STATE_DIRECTORY": str(tmp_path / "state")}
    it = rig(over=over, env=env)
    client = await it.legacy_client()
    assert (await client.converse(elicit(), answers=[accept("before")])).report["answers"] == [
        accept("before")
    ]
    await it.daemon.stop()
    it.become("modern")
    client.url = serve(*it.target, env=env).url
    async with client.stream() as receive:
        assert (await client.converse(elicit(), answers=[accept("after")])).report["answers"] == [
            accept("after")
        ]
        assert (await receive())["method"] == TOOLS
    assert it.received("tools/call")[-1]["params"]["_meta"][META + "clientInfo"]["name"] == "old-client"


async def test_a_sticky_session_is_404_once_its_state_is_gone(rig, serve, tmp_path):
    flags = ("--sessions", "sticky", "--state-dir", tmp_path / "state")
    it = rig(*flags)
    crashed, other = await it.legacy_client(), await it.legacy_client()
    assert (await crashed.call(["exit"])).why == ("server_exited", "unknown")
    assert [(await client.call()).status for client in (crashed, other)] == [404, 200]
    await it.daemon.stop()
    other.url = serve(*flags, *it.target).url
    assert (await other.call()).status == 404


async def test_a_thousand_initializes_start_one_process(rig, era):
    it = rig(era=era)

    async def initialize_many():
        for _ in range(100):
            client = LegacyClient(it.daemon.url)
            assert (await client.post(client.greeting())).result

    await gather(*(initialize_many() for _ in range(10)))
    async with (await it.legacy_client()).stream():
        assert len(it.pids) == 1


async def test_overlapping_requests_with_one_id_each_get_their_own_result(rig, era):
    client = await rig(era=era).legacy_client()
    requests = [
        client.request("vendor/echo", {"arguments": {"script": [["meet", 2]]}, "n": n}) | {"id": 1}
        for n in (1, 2)
    ]
    replies = await gather(*map(client.post, requests))
    assert [(reply.body["id"], reply.result["echo"]["n"]) for reply in replies] == [(1, 1), (1, 2)]


@pytest.mark.parametrize(("era", "mode"), [("legacy", "pooled"), ("legacy", "single"), ("modern", "pooled")])
async def test_subscriptions_and_the_log_level_are_kept_through_a_crash(rig, era, mode):
    it = rig("--sessions", mode, era=era)
    client = await it.legacy_client()
    log = ["notify", "notifications/message", {"level": "error", "data": "x"}]
    async with client.stream() as receive:
        assert (await client.send("logging/setLevel", {"level": "loud"})).error["code"] == -32602
        assert (await client.send("logging/setLevel", {"level": "warning"})).result == {}
        assert (await client.send("resources/subscribe", {"uri": "a://b"})).result == {}
        assert (await client.send("resources/subscribe", {"uri": "a://missing"})).error["code"] == -32002
        await client.call(["exit"])
        assert (await receive())["method"] == TOOLS
        assert len((await client.call(log, ["announce", UPDATED, {"uri": "a://b"}])).notes) == 1
        while (message := await receive())["method"] != UPDATED:
            pass
        assert message["params"] == {"uri": "a://b"}
        assert (await client.send("resources/unsubscribe", {"uri": "a://b"})).result == {}
    restarted = [entry for entry in it.journal if entry["session"] == str(it.pids[1])]
    assert all(word in json.dumps(restarted) for word in ("a://b", "warning"))
    assert era == "modern" or await eventually(lambda: it.received("resources/unsubscribe"))


async def test_batches_work_for_the_revision_that_has_them(rig, era):
    it = rig(era=era)
    client = await it.legacy_client(revision="2025-03-26")
    notification = {"jsonrpc": "2.0", "method": "notifications/initialized"}
    batch = [client.request("ping"), notification, client.request("tools/list"), 5]
    replies = (await client.post(batch)).body
    assert {reply.get("id"): "result" in reply for reply in replies} == {2: True, 3: True, None: False}
    assert (await client.post([notification])).status == 202
    assert (await client.post([])).status == 400
    assert (await (await it.legacy_client()).post(batch)).status == 400


async def test_question_ids_are_random_and_only_their_session_can_answer(rig, era):
    it = rig(era=era)
    client, stranger = await it.legacy_client(), await it.legacy_client()
    async with client.stream(client.call_request(elicit())) as receive:
        question = await receive()
        assert len(question["id"]) >= 16
        await stranger.respond(question, accept("stranger"))
        await client.respond(question, accept("owner"))
        await client.respond(question, accept("again"))
        assert json.loads((await receive())["result"]["content"][0]["text"])["answers"] == [accept("owner")]


async def test_an_unanswered_question_is_withdrawn_at_answer_timeout(rig, era):
    client = await rig("--answer-timeout", 0.2, era=era).legacy_client()
    done = await client.call(elicit())
    question, withdrawal = done.notes
    assert withdrawal["params"] == {"requestId": question["id"]}
    assert done.why[0] == "expired" if era == "modern" else done.report["answers"] == [{"action": "cancel"}]


async def test_sessions_that_are_never_deleted_are_capped_and_expire(rig):
    it = rig("--max-sessions", 2, "--idle-timeout", 1, over="http")
    for _ in range(5):
        assert (await (await it.legacy_client()).call()).report
        assert len(it.http.sessions) <= 2
    await eventually(lambda: not it.http.sessions)


async def test_subscribers_past_max_sessions_do_not_take_each_others_sessions_for_ever(rig):
    it = rig("--max-sessions", 2, "--era", "legacy")
    for _ in range(3):
        await (await it.legacy_client()).send("resources/subscribe", {"uri": "x://a"})
    await advance(10)
    assert len(it.pids) == 3


async def test_an_ended_session_is_404_whatever_the_body(rig):
    client = await rig().legacy_client()
    batch = json.dumps([client.request("ping")])
    assert (await client.post({}, content=batch)).status == 400
    await client.delete()
    assert (await client.post({}, content=batch)).status == 404
    client.url = client.url.removesuffix("mcp") + "sse?sessionId=gone"
    assert (await client.post({}, content="{")).status == 404
