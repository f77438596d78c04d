"""The unusual responses of servers at a URL with which the official clients cope, and what refusals say."""

import gzip
import json
import zlib
from email.utils import formatdate

import brotli
import pytest

from tests.support.clients.modern import accept, elicit
from tests.support.puppet.intercept import error_body, intercept, own_error, posts
from tests.support.waiting import advance, background, eventually

STREAM = "text/event-stream"
BOM = "\ufeff"


class Encoded(bytes):
    """A body that the puppet writes as it is."""

    def encode(self):
        return bytes(self)


def result_for(request):
    result = {"content": [{"type": "text", "text": '"é"'}], "resultType": "complete"}
    return json.dumps({"jsonrpc": "2.0", "id": request.message["id"], "result": result}, ensure_ascii=False)


def gets(it):
    return [request for request in it.http.requests if request.command == "GET"]


def answer_on_get(it, status, **headers):
    """Acknowledge each call with an empty response, and send all that it causes on the GET stream."""

    def hook(request):
        if is_call := request.message.get("method") == "tools/call":
            session = it.http.sessions[request.headers["mcp-session-id"]]
            session.streams[str(request.message["id"])] = session.streams["get"]
            stream, add = session.streams["get"], type(session.streams["get"]).add
            stream.add = lambda text, last=False: add(stream, text)
            request.answer(status, **headers)
            session.receive(request.body)
        return is_call

    it.http.intercept = hook


# Results


@pytest.mark.parametrize(
    ("status", "kind", "form"),
    [
        (200, "Application/JSON; charset=UTF-8", "{}"),
        (200, "application/json", BOM + "{}\n"),
        (200, "application/json", "[{}]"),
        (200, "text/plain", "{}"),
        (201, "application/json", "{}"),
        (202, "application/json", "{}"),
        (201, STREAM, "data: {}\n\n"),
        (200, "Text/Event-Stream;charset=utf-8", BOM + "data: {}\n\n"),
        (200, f"{STREAM}, {STREAM}", "event:\ndata:{}\n\n"),
        (200, STREAM, "event: ping\ndata: 1\n\ndata:\n\nretry: x\nodd\n\ndata: [DONE]\n\ndata: {}\n\n"),
    ],
    ids=range(10),
)
async def test_a_result_is_read_in_any_of_its_forms(rig, status, kind, form, era):
    it = rig(over="http", era=era)
    intercept(it, "tools/call", status, lambda r: form.replace("{}", result_for(r)), content_type=kind)
    assert (await it.call()).report == "é"


@pytest.mark.parametrize(("kind", "form"), [("application/json", "{}"), (STREAM, "data: {}\n\n")])
@pytest.mark.parametrize(
    ("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress), ("br", brotli.compress)]
)
async def test_a_compressed_result_is_read(rig, kind, form, encoding, compress, era):
    def body(request):
        return Encoded(compress(form.replace("{}", result_for(request)).encode()))

    it = rig(over="http", era=era)
    intercept(it, "tools/call", 200, body, content_type=kind, content_encoding=encoding)
    assert (await it.call()).report == "é"


@pytest.mark.parametrize("id", ["0", "1", "999", '"server-7"'])
async def test_a_reply_on_a_calls_own_stream_may_have_another_id(rig, id, era):
    line = f'{{"jsonrpc":"2.0","id":{id},"result":{{"text":"mine"}}}}'
    assert (await rig(over="http", era=era).call(["raw", line], ["hang"])).result["text"] == "mine"


@pytest.mark.parametrize("spell", [int, str, float, "{}.0".format])
async def test_a_reply_with_an_earlier_calls_id_is_not_taken_for_this_ones(rig, spell, era):
    it = rig(over="http", era=era)
    await it.call()
    reply = {"jsonrpc": "2.0", "id": spell(it.received("tools/call")[0]["id"]), "result": {"text": "theirs"}}
    assert (await it.call(["raw", json.dumps(reply)], ["hang"])).why == ("interrupted", "unknown")


async def test_the_size_limit_counts_a_response_as_it_is_decompressed(rig, era):
    it = rig("--max-message-bytes", 10_000, over="http", era=era)
    intercept(it, "tools/call", 200, Encoded(gzip.compress(b" " * 10**6)), content_encoding="gzip")
    assert (await it.call()).why == ("too_large", "unknown")


async def test_after_a_202_the_questions_and_the_result_come_on_the_get_stream(rig, client_era):
    it = rig(over="http")
    answer_on_get(it, 202)
    client = await it.connect(client_era)
    for _ in range(2):
        done = await client.converse(["sleep", 5], elicit(), answers=[accept()])
        assert done.report["answers"] == [accept()]
    assert it.runs == 2


async def test_a_result_may_come_on_the_get_stream_just_after_its_own_stream_has_ended(rig, client_era):
    it = rig(over="http")
    answer_on_get(it, 200, content_type=STREAM)
    assert (await (await it.connect(client_era)).call(["sleep", 1])).report


async def test_a_202_fails_at_once_if_there_is_no_get_stream(rig, client_era):
    it = rig(over="http")
    intercept(
        it,
        lambda request: request.command == "GET" or request.message.get("method") == "tools/call",
        lambda request: 405 if request.command == "GET" else 202,
    )
    assert (await (await it.connect(client_era)).call()).why == ("bad_response", "unknown")
    assert len(posts(it, "tools/call")) == 1


async def test_a_call_that_got_202_fails_when_its_session_is_lost(rig):
    it = rig(over="http")
    answer_on_get(it, 202)
    async with background(it.call(["gate", "never"])) as replies:
        await it.reached("never")
        it.http.end_streams()
        await eventually(lambda: replies)
    assert (replies[0].why[1], len(posts(it, "tools/call"))) == ("unknown", 1)


# Notifications and the GET stream


@pytest.mark.parametrize("status", [200, 204, 400, 404, 405, 500])
async def test_a_server_works_whatever_it_says_to_initialized(rig, status, client_era):
    it = rig(over="http")
    intercept(it, "notifications/initialized", status)
    assert (await (await it.connect(client_era)).call()).report["session"] == "session-1"
    assert len(posts(it, "notifications/initialized")) == 1


@pytest.mark.parametrize("status", [429, 503])
async def test_no_call_goes_to_a_session_that_missed_initialized_by_chance(rig, status):
    it = rig(over="http")
    intercept(it, "notifications/initialized", status)
    assert (await it.call()).why[1] == "not_run"
    assert it.runs == 0


@pytest.mark.parametrize(
    ("status", "kind"),
    [(200, "text/html"), (200, "text/plain"), (204, STREAM), *((each, "") for each in (400, 401, 403, 501))],
)
async def test_a_get_that_gives_no_stream_is_not_repeated_and_harms_no_call(rig, status, kind):
    it = rig(over="http")
    intercept(it, "GET", status, content_type=kind)
    await it.call()
    await advance(60)
    assert (await it.call()).report["session"] == "session-1"
    assert len(gets(it)) == 2  # before and after `initialized`


async def test_a_get_stream_that_is_offered_only_after_initialized_is_open_before_the_first_call(rig):
    it = rig(over="http", on_get=True)
    intercept(
        it, lambda request: request.command == "GET" and not posts(it, "notifications/initialized"), 400
    )
    assert (await it.call(elicit())).questions


async def test_the_get_stream_waits_for_retry_after(rig):
    it = rig(over="http")
    intercept(it, "GET", 429, retry_after=40)
    await it.call()
    await advance(39)
    assert len(gets(it)) == 2
    await advance(2)
    assert len(gets(it)) == 3


async def test_an_sse_server_that_opens_its_stream_for_a_post_too_is_found(rig, client_era):
    it = rig(over="http", sse=True)

    def hook(request):
        if is_hit := request.command == "POST" and request.path == "/mcp":
            request.answer(200, "event: endpoint\ndata: messages?to=unused\n\n", content_type=STREAM)
        return is_hit

    it.http.intercept = hook
    assert (await (await it.connect(client_era)).call()).report
    assert posts(it, "tools/call")[0].headers["mcp-protocol-version"] == "2025-11-25"


async def test_an_sse_endpoint_that_is_not_a_url_is_an_error(rig):
    it = rig("--transport", "sse", over="http", sse=True, endpoint="http://a:b")
    assert "is not a URL" in (await it.call()).error["message"]


# Redirects


def see_other(it, *answer, location="/mcp?result=1", **headers):
    """Answer a call with 303, and the GET that follows with `answer`."""

    def hook(request):
        if request.message.get("method") == "tools/call":
            request.answer(303, location=location)
        elif request.path == "/mcp?result=1":
            call = posts(it, "tools/call")[-1]
            request.answer(*(part(call) if callable(part) else part for part in answer), **headers)
        else:
            return False
        return True

    it.http.intercept = hook


async def test_a_result_is_fetched_from_where_a_303_points(rig, era):
    it = rig(over="http", era=era)
    see_other(it, 200, result_for)
    assert [(await it.call()).report for _ in range(2)] == ["é", "é"]
    assert [request.path for request in posts(it, "tools/call")] == ["/mcp", "/mcp"]
    assert (gets(it)[-1].body, gets(it)[-1].headers["content-type"]) == ("", None)


@pytest.mark.parametrize("answer", [(404,), (401,), (400,), (200, error_body("Session not found"))], ids=str)
async def test_nothing_after_a_303_shows_that_the_call_did_not_run(rig, answer, era):
    it = rig(over="http", era=era)
    see_other(it, *answer)
    assert (await it.call()).error.get("data", {}).get("outcome") != "not_run"
    assert len(posts(it, "tools/call")) == 1


@pytest.mark.parametrize("location", ["http://localhost:1/", "http://a:b"])
async def test_a_303_that_is_not_followed_leaves_the_outcome_unknown(rig, location):
    it = rig(over="http")
    see_other(it, location=location)
    assert (await it.call()).why[1] == "unknown"


@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_an_sse_stream_is_found_behind_any_redirect(rig, status):
    it = rig(over="http", sse=True)
    intercept(it, lambda request: request.path == "/mcp", status, location="/sse")
    assert (await it.call()).report


async def test_a_redirect_to_another_path_is_for_one_request_only(rig, era):
    it = rig(over="http", era=era)
    intercept(it, lambda request: request.path == "/mcp", 307, location="/node-1/mcp")
    await it.call(), await it.call()
    assert [request.path for request in posts(it, "tools/call")] == ["/mcp", "/node-1/mcp"] * 2


@pytest.mark.parametrize(("status", "location"), [(307, "/mcp"), (301, "/mcp/"), (307, "http://a:b")])
async def test_a_redirect_that_leads_nowhere_is_an_error(rig, status, location, era):
    it = rig(over="http", era=era)
    intercept(it, "tools/call", status, location=location)
    assert (await it.call()).why[1] == "not_run"
    assert it.runs == 0


# Refusals


@pytest.mark.parametrize(
    "body",
    [
        "Quota used up",
        '{"error": "Quota used up"}',
        '{"error": {"message": "Quota used up"}}',
        '{"title": "Too many", "detail": "Quota\\nused up"}',
        error_body("Quota used up"),
    ],
    ids=range(5),
)
async def test_a_429_gives_its_delay_and_reason_to_the_client_and_its_delay_to_the_log(
    rig, body, era, client_era
):
    it = rig(over="http", era=era)
    intercept(it, "tools/call", 429, body, retry_after=137)
    refused = await (await it.connect(client_era)).call()
    assert refused.why == ("upstream_error", "not_run")
    assert refused.error["message"].endswith('HTTP 429. Try again in 137 s. It said: "Quota used up"')
    assert [event["retry_after"] for event in it.daemon.events("the server refused a request")] == [137]
    assert "Quota" not in it.daemon.log
    assert len(posts(it, "tools/call")) == 1


async def test_a_reply_with_status_429_passes_as_it_is_and_the_log_has_the_delay(rig, era):
    it = rig(over="http", era=era)
    intercept(it, "tools/call", 429, own_error("Slow down", 429), retry_after=137)
    assert (await it.call()).error == {"code": 429, "message": "Slow down"}
    assert [event["retry_after"] for event in it.daemon.events("the server refused a request")] == [137]


@pytest.mark.parametrize(
    ("value", "seconds"), [(formatdate(0, usegmt=True), 0), ("1.5", 1), ("soon", None), ("9" * 50, None)]
)
async def test_retry_after_may_be_a_date_or_nonsense(rig, value, seconds):
    it = rig(over="http")
    intercept(it, "tools/call", 503, retry_after=value)
    delay = "" if seconds is None else f" Try again in {seconds} s."
    assert (await it.call()).error["message"].endswith(f"HTTP 503.{delay}")


@pytest.mark.parametrize("refused", ["POST", "tools/call"])
async def test_a_403_names_the_scope_that_it_wants(rig, refused, era):
    it = rig(over="http", era=era)
    challenge = 'Bearer error="insufficient_scope", scope="files:read files:write"'
    intercept(it, refused, 403, www_authenticate=challenge)
    reply = await it.call()
    assert reply.why == ("upstream_auth", "not_run")
    assert 'the scope "files:read files:write". It said: "insufficient_scope"' in reply.error["message"]
    assert it.daemon.events("the server refused a request")[0]["scope"] == "files:read files:write"


async def test_a_reason_is_one_short_line_without_the_credentials_that_it_repeats(rig):
    it = rig("--header", "X-Tenant: hush-hush-hush", over="http")
    intercept(it, "tools/call", 403, "no\x1b[31m\r\ntenant hush-hush-hush " + "x" * 1000)
    said = (await it.call()).error["message"].partition("It said: ")[2]
    assert said.startswith('"no [31m tenant [secret] xxx')
    assert len(said) == 302


async def test_a_word_of_the_bridges_own_headers_is_no_secret(rig):
    it = rig(over="http")
    intercept(it, "tools/call", 403, "Verify your identity", www_authenticate='Bearer scope="identity:read"')
    assert '"identity:read". It said: "Verify your identity"' in (await it.call()).error["message"]
