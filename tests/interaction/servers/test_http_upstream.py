"""Legacy servers at a URL."""

import pytest

from tests.support.clients.modern import accept, elicit
from tests.support.puppet.intercept import error_body, intercept, own_error, posts
from tests.support.waiting import eventually, gather


async def test_the_server_gets_its_headers_never_the_clients_and_a_delete_at_the_end(rig, client_era):
    it = rig("--header", "Authorization: Bearer for-the-server", over="http", json=True)
    client = await it.connect(client_era)
    await client.post(client.call_request(), {"authorization": "Bearer client", "cookie": "a=b"})
    await it.daemon.stop()
    seen = {(request.headers["authorization"], request.headers["cookie"]) for request in it.http.requests}
    assert seen == {("Bearer for-the-server", None)}
    assert (it.http.requests[-1].command, it.http.sessions) == ("DELETE", {})
    assert "for-the-server" not in it.daemon.log


@pytest.mark.parametrize(
    "refusal",
    [
        (404,),
        (400, error_body("Bad Request: No valid session ID provided")),
        (400, "Invalid session ID"),
        (200, error_body("Session not found", -32001)),
    ],
    ids=str,
)
async def test_an_expired_session_gets_one_shared_handshake_and_each_call_runs_once(rig, refusal, client_era):
    it = rig("--interactive", "false", over="http")
    client = await it.connect(client_era)
    await client.call()
    it.http.unknown_session = refusal
    it.http.sessions.clear()
    replies = await gather(*(client.call() for _ in range(10)))
    assert {reply.report["session"] for reply in replies} == {"session-2"}
    assert (it.runs, len(it.received("initialize"))) == (11, 2)


async def test_a_refused_call_is_sent_again_only_once(rig, client_era):
    it = rig(over="http")
    intercept(it, "tools/call", 404)
    client = await it.connect(client_era)
    assert (await client.call()).why == ("interrupted", "not_run")
    assert len(posts(it, "tools/call")) == 2


@pytest.mark.parametrize(("status", "code"), [(200, -32000), (400, -32603)])
async def test_a_tools_own_error_about_a_session_is_not_a_reason_to_call_again(rig, status, code, client_era):
    it = rig(over="http")
    intercept(
        it, "tools/call", status, lambda r: error_body("Browser session expired", code, r.message["id"])
    )
    client = await it.connect(client_era)
    assert (await client.call()).error == {"code": code, "message": "Browser session expired"}
    assert len(posts(it, "tools/call")) == 1


async def test_a_session_lost_under_a_parked_call_interrupts_it(rig):
    it = rig(over="http")
    asked = await it.call(elicit())
    it.http.sessions.clear()
    assert (await it.answer(asked, accept())).why == ("interrupted", "unknown")
    assert len(posts(it, "tools/call")) == 1


@pytest.mark.parametrize(
    ("status", "why"),
    [
        (500, ("upstream_error", "unknown")),
        (401, ("upstream_auth", "not_run")),
        (202, ("bad_response", "unknown")),
    ],
)
async def test_one_bad_status_fails_that_call_only(rig, status, why, client_era):
    it = rig(over="http")
    intercept(it, lambda request: '"doomed"' in request.body, status, "<html>hush</html>")
    client = await it.connect(client_era)
    failed = await client.call(name="doomed")
    assert failed.why == why
    assert "hush" not in failed.text
    assert (await client.call()).report["session"] == "session-1"
    assert len(posts(it, "tools/call")) == 2


async def test_a_stream_that_ends_early_is_resumed(rig):
    it = rig(over="http", resumable=True)
    asked = await it.call(
        ["hang_up"], ["progress", 1], ["hang_up"], elicit(), ["hang_up"], meta={"progressToken": 1}
    )
    assert len(asked.notes) == 1
    assert (await it.answer(asked, accept())).report["answers"] == [accept()]
    assert it.runs == 1


async def test_a_stream_without_ids_that_ends_early_fails_at_once(rig, client_era):
    it = rig(over="http")
    client = await it.connect(client_era)
    assert (await client.call(["hang_up"], ["hang"])).why == ("interrupted", "unknown")
    assert it.runs == 1
    await eventually(lambda: it.received("notifications/cancelled"))


async def test_a_redirect_within_the_origin_is_followed_and_remembered(rig, era, client_era):
    it = rig(over="http", era=era)
    intercept(it, lambda request: request.path == "/mcp", 307, location="/mcp/")
    client = await it.connect(client_era)
    assert (await client.call()).report
    assert [request.path for request in it.http.requests].count("/mcp") == 1


async def test_a_redirect_to_another_origin_is_an_error_that_names_it(
    rig, tmp_path, http_puppet, client_era, era
):
    it, elsewhere = rig(over="http", era=era), http_puppet(tmp_path, {})
    intercept(it, "POST", 307, location=elsewhere.url + "?key=hush")
    refused = await it.first_reply(client_era)
    elsewhere.close()
    assert elsewhere.url in refused.error["message"]
    assert "hush" not in refused.text
    assert elsewhere.requests == []


@pytest.mark.parametrize("status", [404, 405, 406])
async def test_a_server_without_a_get_stream_works(rig, status, client_era):
    it = rig(over="http", accepted=204)
    intercept(it, "GET", status)
    client = await it.connect(client_era)
    report = (await client.converse(elicit(), answers=[accept()])).report
    assert (report["session"], report["answers"]) == ("session-1", [accept()])
    assert sum(request.command == "GET" for request in it.http.requests) <= 2


async def test_a_get_stream_that_ends_is_opened_again(rig):
    it = rig(over="http", on_get=True)
    await it.call()
    stream = it.http.sessions["session-1"].streams["get"]
    stream.add(None)
    await eventually(lambda: stream.readers == 2)
    assert (await it.call(elicit())).questions


@pytest.mark.parametrize("event", ["data: {}\r\r", ": hi\r\nevent: message\r\ndata:{}\r\ndata:\r\n\r\n"])
async def test_events_are_read_by_the_sse_rules_alone(rig, event, era, client_era):
    line = '{"jsonrpc":"2.0","id":$ID,"result":{"text":"a\u2028b\u2029c\x85d"}}'
    client = await rig(over="http", event=event, era=era).connect(client_era)
    done = await client.call(["raw", line], ["hang"])
    assert done.result["text"] == "a\u2028b\u2029c\x85d"
    assert done.text.isascii()


async def test_a_server_that_is_down_is_unreachable_and_then_recovers(rig, http_puppet, client_era, era):
    it = rig(over="http", era=era)
    it.http.close()
    assert (await it.first_reply(client_era)).why == ("unreachable", "not_run")
    assert (await it.get("/servers/default/healthz")).json() == {"status": "down", "reason": "unreachable"}
    it.http = http_puppet(it.home, {}, it.http.server_port)
    assert (await (await it.connect(client_era)).call()).report
    assert (await it.get("/servers/default/healthz")).status_code == 200


async def test_a_call_outlasts_the_loss_of_a_whole_pool(rig):
    it = rig("--interactive", "true", over="http")
    for asked in [await it.call(elicit()) for _ in range(3)]:
        await it.answer(asked, accept())
    it.http.forget()
    assert (await it.call()).report["session"] == "session-4"
    assert it.runs == 4


async def test_every_request_in_a_burst_from_the_server_is_answered(rig, client_era):
    it = rig(over="http")
    client = await it.connect(client_era)
    assert (await client.call(["together", *[["ask", "ping", {}]] * 300])).report["answers"] == [{}] * 300


@pytest.mark.parametrize("is_taken", [True, False])
async def test_a_refused_answer_fails_its_call_only_if_no_result_follows(rig, client_era, is_taken):
    it = rig(over="http")

    def is_answer(request):
        if is_taken and "result" in request.message:
            it.http.sessions[request.headers["mcp-session-id"]].receive(request.body)
        return "result" in request.message

    intercept(it, is_answer, 500)
    done = await (await it.connect(client_era)).converse(elicit(), ["sleep", 0.5], answers=[accept()])
    if is_taken:
        assert done.report["answers"] == [accept()]
    else:
        assert done.why == ("upstream_error", "unknown")


async def test_a_tools_own_error_with_a_4xx_status_is_its_outcome_whatever_it_says(rig, era, client_era):
    it = rig(over="http", era=era)
    errors = [
        (400, "charged, then failed", -32000),
        (400, "no column user_metadata", -32602),
        (400, "backend: unsupported TLS protocol version", -32602),
        (400, "backend: unsupported TLS protocol version", -32000),
        (400, "Browser session not found", -32000),
        (404, "Order not found", -32001),
    ]
    client = await it.connect(client_era)
    for status, message, code in errors:
        intercept(it, "tools/call", status, own_error(message, code))
        assert (await client.call()).error == {"code": code, "message": message}
    assert len(posts(it, "tools/call")) == len(errors)


async def test_a_lost_session_is_replaced_though_the_refusal_names_the_request(rig):
    it = rig(over="http")
    first = (await it.call()).report["session"]
    intercept(
        it,
        lambda request: request.command == "POST" and request.headers["mcp-session-id"] == first,
        404,
        lambda request: error_body("Session not found", -32001, request.message.get("id")),
    )
    assert (await it.call()).report["session"] != first
    assert it.runs == 2


async def test_a_stream_is_not_resumed_before_its_retry_has_passed(rig, client_era):
    it = rig("--call-timeout", 1.5, over="http", event="id: 1\nretry: 600000\ndata: {}\n\n")
    client = await it.connect(client_era)
    failed = await client.call(["progress", 1], ["hang_up"], ["hang"])
    assert (failed.why, it.runs) == (("timeout", "unknown"), 1)
    assert not any("last-event-id" in request.headers for request in it.http.requests)


async def test_a_call_that_fails_on_a_large_notification_is_cancelled_and_keeps_its_lease(rig):
    it = rig("--interactive", "true", "--max-message-bytes", 10_000, over="http", on={"tools/call": []})
    it.options["on"]["tools/call"] = [["notify", "notifications/message", {"data": "x" * 20_000}], ["hang"]]
    assert (await it.call()).why == ("too_large", "unknown")
    [cancel] = await eventually(lambda: it.received("notifications/cancelled"))
    assert (await it.call(["mark", "next"])).report["session"] != cancel["session"]
