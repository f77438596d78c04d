"""What a tap shows, what it masks, and that it never holds the bridge up."""

import json
from contextlib import AsyncExitStack
from urllib.parse import quote

import pytest

from bridge.core import limits
from tests.support.clients.modern import accept, elicit
from tests.support.clients.sse import sse_client
from tests.support.groups import TOKENS, changes, having
from tests.support.memory.control import tap
from tests.support.sign_in import steps
from tests.support.sign_in.issuer import add_protected
from tests.support.waiting import eventually, settle

SECRET = 'Zq7"pä/ss\\w😀rd-Xy9'


def hops(records, method):
    return [(each["from"], each["to"], each["kind"]) for each in records if each["method"] == method]


ROUND_TRIP = [
    ("client", "bridge", "request"),
    ("bridge", "server", "request"),
    ("server", "bridge", "result"),
    ("bridge", "client", "result"),
]


async def test_a_call_is_seen_four_times_on_sessions_that_were_open_before(rig, era, client_era, over):
    it = rig(era=era, over=over)
    client = await it.connect(client_era, name="desk")
    await client.call()
    async with tap(it.daemon) as reader:
        await client.call(["mark", "needle"])
        records = await reader.read()
    assert hops(records, "tools/call") == ROUND_TRIP
    asked, sent, _, answered = (each for each in records if each["method"] == "tools/call")
    assert asked["client"] == answered["client"] == "desk"
    assert sent["message"]["params"]["arguments"] == {"script": [["mark", "needle"]]}
    assert (sent["side"], sent["pid"]) == ("current", it.pids[-1] if over == "stdio" else None)
    await eventually(lambda: it.daemon.events("a tap ended"))
    assert it.daemon.events("a tap began") and "needle" not in it.daemon.log


async def test_handshakes_are_seen(rig):
    it = rig()
    async with tap(it.daemon) as reader:
        await it.legacy_client()
        records = await reader.read()
    assert hops(records, "initialize") == ROUND_TRIP
    assert ("bridge", "server", "notification") in hops(records, "notifications/initialized")


async def test_streams_that_were_open_before_are_seen(rig, client_era):
    it = rig()
    client, change = await it.connect(client_era), "notifications/tools/list_changed"
    async with changes(client) as receive, tap(it.daemon) as reader:
        await client.call(["announce", change])
        await receive()
        assert hops(await reader.read(), change) == [
            ("server", "bridge", "notification"),
            ("bridge", "client", "notification"),
        ]


async def test_a_client_of_http_and_sse_is_seen(rig):
    it = rig()
    async with sse_client(it.daemon.url) as client, tap(it.daemon) as reader:
        await client.call()
        records = await reader.read()
    assert hops(records, "tools/call") == ROUND_TRIP
    assert records[-1]["client"] == "old-client"


async def test_a_name_chooses_a_server_or_a_group_with_its_members(site, client_era):
    for name in "abc":
        site.add(name, **having("run"))
    site.group("a", "b").start(auth=TOKENS)
    async with tap(site.daemon, "team") as of_group, tap(site.daemon, "c") as of_server:
        await (await site.connect(client_era, "team", "alice-token")).call(name="a__run")
        await site.client("c", "bob-token").call()
        for reader, expected in (of_group, ["groups/team", "a", "a", "groups/team"]), (of_server, ["c"] * 4):
            calls = [each for each in await reader.read() if each["method"] == "tools/call"]
            assert [each["server"] for each in calls] == expected
        assert {each["caller"] for each in of_server.records} == {"bob"}


async def test_the_side_of_a_rollout_is_named(site):
    site.add("a", {"next": site.puppet().table | {"percent": 100}})
    async with tap(site.start().daemon) as reader:
        await site.client("a").call()
        assert {each["side"] for each in await reader.read()} == {None, "next"}


async def test_refusals_and_what_is_not_json_are_seen_and_drive_no_terminal(site):
    site.add("a")
    client = site.start(auth=TOKENS).client("a", "alice-token", name="\x1b[2J")
    async with tap(site.daemon) as reader:
        await site.client("a").call()
        await client.post({}, content="{oops")
        await client.call(["raw", "\x1b]0;title\x07 \x9b"], ["mark", "\u202e\x7f"])
        records = await reader.read()
    assert [each["status"] for each in records if each["status"]] == [401, 400]
    unreadable = [each["text"] for each in records if each["kind"] == "unreadable"]
    assert unreadable == ["{oops", "\x1b]0;title\x07 \x9b"]
    assert reader.text.replace("\n", "").isprintable()


async def test_an_unknown_name_and_one_tap_too_many_are_refused(rig):
    it = rig()
    async with tap(it.daemon, "nope") as reader:
        assert reader.verdict.why == "There is no server or group named 'nope'. The bridge has: default."
    async with AsyncExitStack() as stack:
        readers = [await stack.enter_async_context(tap(it.daemon)) for _ in range(limits.TAPS + 1)]
        assert [each.verdict.ok for each in readers] == [True] * limits.TAPS + [False]
    await settle()
    async with tap(it.daemon) as reader:
        assert reader.verdict.ok


async def test_a_large_result_is_cut_and_named_though_its_id_comes_last(rig):
    it = rig()
    async with tap(it.daemon) as reader:
        await it.call(["big", 100_000, True])
        records = await reader.read()
    assert hops(records, "tools/call") == ROUND_TRIP
    assert records[-2]["bytes"] > 100_000 > limits.TAPPED_MESSAGE_BYTES > len(records[-2]["text"])


# Masking


async def shown(site, *values):
    """All that a tap of server `a` shows of calls that carry these values there and back."""
    site.add("a"), site.add("other", {"env": {"API_KEY": SECRET}})
    client = site.start(auth=TOKENS).client("a", "alice-token")
    async with tap(site.daemon, "a") as reader:
        for value in values:
            await client.call(["finish", {"result": {"content": [], "x": value}}])
        records = [each for each in await reader.read() if each["method"] == "tools/call"]
    assert len(records) == 4 * len(values)
    return records


@pytest.mark.parametrize(
    "value",
    [
        f"before {SECRET} after",
        json.dumps({"inner": json.dumps({"deep": SECRET})}),
        quote(SECRET, ""),
        "bob-token",
        "line\nAuthorization: Bearer Zq7abcdefXy9",
        "eyJhbGciOiJub25lIn0.Zq7abc.Xy9",
        "postgres://app:Zq7Xy9@db/main",
        "https://example.com/?access_token=Zq7Xy9&page=2",
        "{'password': 'Zq7 Xy9'}",
        'export DB_PASSWORD="Zq7 Xy9"',
        {"password": 'Zq7"}Xy9'},
        {"X-Api-Key": "Zq7", "clientSecret": "Xy9"},
        {"credentials": {"user": ["Zq7", "}"], "pin": "Xy9"}},
        json.dumps({"refresh_token": "Zq7Xy9"}, indent=1),
        {"password (again)": "Zq7", "db.password.new": "Xy9"},
        {"passwords": 777, "secret": {"type": "string", "value": "Zq7"}},
        {"token": {"type": "string", "default": "Zq7"}},
        [{"name": "X-Api-Key", "value": "Zq7"}, {"key": "DB_PASSWORD", "value": "Xy9"}],
        "SECRET_KEY_BASE=Zq7\nGITHUB_TOKEN_RO=Xy9",
        "password    = Zq7\nsecret:\tXy9",
        'config = {"password" = "Zq7"}',
        "Authorization: Token Zq7Xy9",
        "Cookie: theme=Zq7; sid=Xy9",
        "postgres://app:Zq7@Xy9@db/main",
        "mysql --password Zq7Xy9",
        {"pwd": "Zq7", "MYSQL_PWD": "Xy9"},
        "Server=db;Uid=app;Pwd=Zq7Xy9;",
        ["run", "--token", 'Zq7"', "--verbose", "--secret-key", "Xy9"],
        json.dumps(["-password", "Zq7Xy9"], indent=1),
        "Command ['gh', '--api-key', 'Zq7 Xy9'] failed",
        "-----BEGIN RSA PRIVATE KEY-----\nZq7\nXy9\n-----END RSA PRIVATE KEY-----",
        f"ghp_{'Zq7' * 12} sk-{'Xy9' * 12}",
    ],
)
async def test_credentials_are_masked_and_the_message_stays_json(site, value):
    for record in await shown(site, value):
        text = json.dumps(record["message"])
        assert "[secret]" in text
        assert not any(part in text for part in ("Zq7", "Xy9", "bob-token"))


@pytest.mark.parametrize(
    "value",
    [
        {"progressToken": "p1", "maxTokens": 5, "message": "Password:", "secret": False, "n": "1"},
        {"token_count": 5, "tokenLimit": 9, "token_type": "Bearer", "tokenizer": "bpe", "secretary": "Ada"},
        {"properties": {"api_key": {"type": "string", "description": "Yours"}, "a": {}}},
        {"pageToken": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None, "title": "Page"}},
        "It is ready.\nhttp://localhost:8080",
        "http://localhost:8080?to=ada@example.com",
        "Pay\nthe bearer of",
        {"command": "pwd", "args": ["--no-token", "--max-tokens", "5"], "flag": "--token", "next": "a"},
        "-----END PRIVATE KEY-----\nis its last line",
        json.dumps({"secret": False, "properties": {"token": {"type": "string"}}}),
        "if token == other or secrets.length > 0: task-runner-for-the-nightly-build-of-all",
    ],
)
async def test_what_only_sounds_like_a_credential_is_left(site, value):
    assert (await shown(site, value))[-1]["message"]["result"]["x"] == value


async def test_a_secret_within_a_number_is_masked_and_the_message_stays_json(site):
    site.add("bank", {"env": {"ACCOUNT_KEY": "12345678"}})
    records = await shown(site, [12345678, -9123456789.5, "no. 12345678", 5])
    assert records[-1]["message"]["result"]["x"] == ["[secret]", "[secret]", "no. [secret]", 5]


async def test_a_message_that_is_nested_too_deeply_is_shown_as_text(rig):
    it, depths = rig(), range(800, 1000)
    async with tap(it.daemon) as reader:
        for depth in depths:
            await it.client.post({}, content='{"params":{"_meta":{},"a":' + "[" * depth + "]" * depth + "}}")
        asked = [each for each in await reader.read() if each["from"] == "client"]
    assert len(asked) == len(depths) and all(each["text"] for each in asked)


async def test_a_secret_that_is_cut_anywhere_is_masked(site):
    repeated = f"{SECRET} " * 2000
    records = await shown(site, *("." * shift + repeated for shift in range(45)), {"token": "Zq7" * 9000})
    for record in records:
        assert record["truncated"] and record["bytes"] > limits.TAPPED_MESSAGE_BYTES
        assert "Z" not in record["text"]


async def test_the_bridges_own_tokens_are_masked_but_can_be_followed(rig):
    it = rig("--sessions", "handles")
    async with tap(it.daemon) as reader:
        opened = await it.send("tools/call", {"name": "open_session"})
        arguments = opened.result["structuredContent"] | {"script": [elicit()]}
        asked = await it.send("tools/call", {"name": "run", "arguments": arguments})
        assert (await it.answer(asked, accept())).report
        records = await reader.read()
    for token in arguments["session"], asked.result["requestState"]:
        assert token[5:20] not in json.dumps(records)
    [given] = (each["message"]["result"] for each in records if "inputRequests" in json.dumps(each))
    assert given["requestState"].startswith("[sealed:")
    assert json.dumps(records).count(given["requestState"]) == 2


async def test_a_token_that_went_to_a_server_is_masked(rig):
    it = rig("--forward-auth", over="http")
    client = await it.connect("modern", headers={"authorization": "Bearer opaque-Zq7"})
    await client.call()
    async with tap(it.daemon) as reader:
        await client.call(["finish", {"error": {"code": 1, "message": "opaque-Zq7 has expired"}}])
        assert (await reader.read())[-1]["message"]["error"]["message"] == "[secret] has expired"


async def test_a_sign_in_and_its_tokens_are_not_shown(site):
    guard = add_protected(site, keys={"sign_in": "caller"})
    async with tap(site.start(auth=steps.TOKENS, state_dir="state").daemon) as reader:
        await steps.sign_in(site, "ada")
        assert not await reader.read()
        tokens = [each for each in guard.issuer.issued if each.startswith(("access", "refresh"))]
        quoted = {"error": {"code": 1, "message": " ".join(tokens)}}
        await site.client("a", steps.token("ada")).call(["finish", quoted])
        assert (await reader.read())[-1]["message"]["error"]["message"] == "[secret] [secret]"


# A reader that does not read


async def flood(client):
    """Make more messages than a socket and a queue hold, and return how many."""
    for _ in range(100):
        assert (await client.call(["finish", {"result": {"content": [], "x": "x" * 20_000}}])).result
    return 400


async def test_a_stopped_reader_loses_messages_and_is_told_how_many(rig):
    it = rig()
    await it.call()
    async with tap(it.daemon) as reader:
        count = await flood(it.client)
        await reader.read()
        assert reader.lost and reader.lost + len(reader.records) == count
        await it.call()
        assert hops(await reader.read(), "tools/call") == ROUND_TRIP


async def test_a_stopped_reader_holds_up_no_reload_or_stop(site):
    site.add("a")
    async with tap(site.start().daemon):
        await flood(site.client("a"))
        assert (await site.reload())["event"] == "reloaded"
        site.daemon.process.terminate()
        assert await site.daemon.process.wait(2) == 0
    assert site.daemon.events("a tap ended")[0]["lost"]
