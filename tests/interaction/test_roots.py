"""The four `roots` settings."""

from tests.support.clients.modern import LIST_ROOTS, ROOTS, Client
from tests.support.real.daemon import alive
from tests.support.waiting import eventually

AT_START = {"notifications/initialized": [LIST_ROOTS]}


async def test_by_default_a_command_is_not_offered_roots(rig, client_era):
    it = rig()
    client = await it.connect(client_era)
    done = await client.call(LIST_ROOTS, LIST_ROOTS)
    assert "roots" not in done.report["offered"]
    assert [answer["code"] for answer in done.report["answers"]] == [-32601, -32601]
    [warning] = it.daemon.events("refused roots/list")
    assert "roots" in warning["advice"]


async def test_by_default_a_url_may_ask_the_client(rig, era, client_era):
    it = rig(over="http", era=era)
    client = await it.connect(client_era)
    assert (await client.converse(LIST_ROOTS, answers=[ROOTS])).report["answers"] == [ROOTS]


async def test_configured_directories_are_the_answer_at_any_time_for_any_client(rig, tmp_path):
    (folder := tmp_path / "my é files").mkdir()
    it = rig("--roots", folder, on=AT_START)
    await Client(it.daemon.url, {}).call(LIST_ROOTS)
    assert it.answers == [{"roots": [{"uri": folder.as_uri(), "name": "my é files"}]}] * 2


async def test_a_pooled_session_that_was_given_a_clients_roots_is_not_used_again(rig):
    it = rig("--roots", "client")
    done = await it.answer(await it.call(LIST_ROOTS), ROOTS)
    assert (await it.call()).report["session"] != done.report["session"]
    await eventually(lambda: not alive(int(done.report["session"])))


async def test_roots_asked_at_start_up_are_refused_and_do_not_make_the_server_interactive(rig):
    it = rig("--roots", "client", on={"initialize": [LIST_ROOTS]})
    await it.call()
    assert it.answers[0]["code"] == -32603
    assert "leases a session" not in it.daemon.log


async def test_upfront_asks_the_client_first_and_keeps_sessions_apart_by_roots(rig):
    it = rig("--roots", "upfront", on=AT_START)
    other = {"roots": [{"uri": "file:///other"}]}

    async def session_for(roots):
        asked = await it.call()
        assert [question["method"] for question in asked.questions.values()] == ["roots/list"]
        return (await it.answer(asked, roots)).report["session"]

    first, second, third = [await session_for(roots) for roots in (ROOTS, other, ROOTS)]
    assert first == third != second
    # The session that found the server's era was opened before any client had given its roots.
    assert it.answers[0]["code"] == -32601
    assert it.answers[1:] == [ROOTS, other]
    assert "tools" in (await it.send("tools/list")).result
    assert (await Client(it.daemon.url, {}).call()).report["offered"] == {}
