"""Health, metrics and logs."""

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import META, accept, elicit
from tests.support.waiting import eventually

TRACE, SPAN = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACED = {"traceparent": f"00-{TRACE}-{SPAN}-01"}


async def health(site, name):
    response = await site.get(f"/servers/{name}/healthz")
    return response.status_code, *filter(None, map(response.json().get, ["status", "reason"]))


async def becomes(site, name, *expected):
    async def is_as_expected():
        return await health(site, name) == expected

    await eventually(is_as_expected)


async def test_a_broken_server_leaves_the_others_and_readyz_healthy(site):
    site.add("good")
    site.add("dies", at_start=[["exit"]])
    site.config["servers"]["missing"] = {"command": "no-such-command"}
    site.start()
    assert await health(site, "missing") == (503, "down", "start_failed")
    for name in "dies", "missing":
        assert (await site.client(name).call()).why == ("start_failed", "not_run")
        assert await health(site, name) == (503, "down", "start_failed")
    assert (await site.client("good").call()).report
    assert await health(site, "good") == (200, "ok")
    assert (await site.get("/readyz")).status_code == 200
    metrics = await site.metrics()
    assert [
        metrics[f'server_up{{server="{name}",side="current"}}'] for name in ("good", "dies", "missing")
    ] == [1, 0, 0]


async def test_health_follows_a_server_down_and_up_with_no_call_to_show_it(site, http_puppet):
    puppet = site.add("a", over="http")
    client = site.start().client("a")
    await client.call()
    puppet.http.close()
    await becomes(site, "a", 503, "down", "unreachable")
    assert (await client.call()).why == ("unreachable", "not_run")
    puppet.http = http_puppet(puppet.home, {}, puppet.http.server_port)
    await becomes(site, "a", 200, "idle")
    assert puppet.runs == 1


async def test_metrics_count_calls_sessions_parked_calls_refusals_and_restarts(site):
    site.add("a", {"interactive": True})
    client = site.start().client("a")
    await client.call(["exit"])
    await client.call(["finish", {"result": {"content": [], "isError": True}}])
    await client.send("made/up")
    await site.client("a", capabilities={}).call(elicit())
    await (await site.legacy_client("a")).call()
    await client.call(elicit())
    metrics, where = await site.metrics(), 'server="a",side="current"'
    assert {name: value for name, value in metrics.items() if name.startswith("calls_total")} == {
        f'calls_total{{client_era="{era}",method="{method}",outcome="{outcome}",{where}}}': 1
        for era, method, outcome in [
            ("modern", "tools/call", "server_exited"),
            ("modern", "tools/call", "tool_error"),
            ("modern", "other", "error"),
            ("modern", "tools/call", "ok"),
            ("legacy", "initialize", "ok"),
            ("legacy", "tools/call", "ok"),
        ]
    }
    assert metrics['call_duration_seconds_count{method="tools/call",server="a",side="current"}'] == 4
    assert metrics['refused_questions_total{reason="undeclared",server="a"}'] == 1
    assert [metrics[f'{name}{{server="a"}}'] for name in ("sessions", "parked_calls", "restarts_total")] == [
        3,
        1,
        1,
    ]


async def test_a_call_is_one_line_with_its_trace_id_and_without_its_content(site):
    site.add("a")
    client = site.start(auth={"tokens": {"ada": "token"}}).client("a", "token")
    meta = TRACED | {META + "clientInfo": {"name": 'new\nline"', "version": "1"}}
    await client.answer(
        await client.call(elicit("a private question"), meta=meta), accept("a private answer")
    )
    await client.send("resources/read", {"uri": "x://private"})
    call, read = site.daemon.events("call")
    expected = {"server": "a", "method": "tools/call", "name": "run", "caller": "ada", "client": 'new\nline"'}
    assert call.items() > (expected | {"era": "modern", "outcome": "ok", "trace_id": TRACE}).items()
    assert len(read["trace_id"]) == 32
    assert "private" not in site.daemon.log


async def test_no_secret_reaches_a_log_an_error_or_another_child(site):
    secrets = {
        "TOKEN": "client-s3cret",
        "OWN": "child-s3cret",
        "IN_PATH": "path-s3cret",
        "HEADER": "header-s3cret",
    }
    site.add("a", {"env": {"SETTING": "${OWN}"}})
    site.add("b")
    refusal = ["finish", {"error": {"code": -32000, "message": "bad key child-s3cret"}}]
    site.add("refuses", {"env": {"SETTING": "${OWN}"}}, on={"initialize": [refusal]})
    site.config["servers"]["c"] = {
        "url": "http://127.0.0.1:1/${IN_PATH}/mcp?key=s3cret",
        "headers": {"X": "${HEADER}"},
    }
    site.start(env=secrets | {"CREDENTIALS_DIRECTORY": "/s3cret"}, auth={"tokens": {"ada": "${TOKEN}"}})
    a, b, c = (site.client(name, "client-s3cret") for name in "abc")
    replies = [
        await a.call(["stderr", "my key is child-s3cret\n"], ["exit"]),
        await b.call(["environment"]),
        await c.call(),
    ]
    replies.append(await site.client("a", "wrong-s3cret").call())
    refused = LegacyClient(site.url("refuses"), headers=a.extra_headers)
    replies.append(await refused.post(refused.greeting()))
    assert "PATH" in replies[1].report["answers"][0]
    [line] = await eventually(lambda: site.daemon.events("stderr"))
    assert (line["server"], line["text"]) == ("a", "my key is [secret]")
    assert "s3cret" not in site.daemon.log + "".join(reply.text for reply in replies)
