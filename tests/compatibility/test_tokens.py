"""The tokens that clients got from a release mean the same after an upgrade."""

from types import SimpleNamespace

import pytest

from tests.compatibility.issued import QUESTION_ARGUMENTS
from tests.compatibility.workspace import Workspace, call
from tests.support.clients.modern import EVERYTHING, META, accept


@pytest.fixture(scope="module")
def upgraded(release):
    """One bridge for all of these tests, on the release's state directory, and the release's tokens."""
    with Workspace(release) as workspace:
        tokens = workspace.restore("bridge.json")["tokens"]
        workspace.listen("modern", "modern.sock")
        yield SimpleNamespace(bridge=workspace.serve("bridge.toml"), tokens=tokens)


@pytest.fixture
def bridge(upgraded):
    return upgraded.bridge


@pytest.fixture
def tokens(upgraded):
    return upgraded.tokens


async def retry(client, state):
    return await call(
        client, "ask", QUESTION_ARGUMENTS, requestState=state, inputResponses={"name": accept()}
    )


async def test_a_live_client_session_goes_on(bridge, tokens):
    reply = await call(bridge.legacy("legacy", tokens["live session"]), "echo", {"word": "hello"})
    assert reply.result["structuredContent"]["arguments"] == {"word": "hello"}


async def test_a_client_session_keeps_what_its_client_declared(bridge, tokens):
    reply = await call(bridge.legacy("remote", tokens["session with a task"]), "echo")
    meta = reply.result["structuredContent"]["_meta"]
    assert meta[META + "clientInfo"] == {"name": "old-client", "version": "1"}
    assert meta[META + "clientCapabilities"]["elicitation"] == EVERYTHING["elicitation"]


@pytest.mark.parametrize(("server", "kind"), [("legacy", "deleted session"), ("sticky", "stateful session")])
async def test_a_client_session_that_was_deleted_or_lost_its_state_stays_ended(bridge, tokens, server, kind):
    reply = await call(bridge.legacy(server, tokens[kind]), "echo")
    assert reply.status == 404
    # An id that does not open gets 404 too, with a further sentence that says what is wrong with it.
    unopened = await call(bridge.legacy(server, "not-a-token"), "echo")
    assert unopened.error["message"].startswith(reply.error["message"] + " ")


async def test_a_parked_call_is_reported_as_interrupted(bridge, tokens):
    assert (await retry(bridge.modern("legacy"), tokens["parked call"])).why == ("interrupted", "unknown")


async def test_a_request_state_expires_when_it_was_meant_to(workspace):
    tokens = workspace.restore("bridge.json", seconds_later=600)["tokens"]
    bridge = workspace.serve("bridge.toml")
    for server, kind in ("legacy", "parked call"), ("modern", "round of modern"):
        assert (await retry(bridge.modern(server), tokens[kind])).why == ("expired", "unknown")


@pytest.mark.parametrize("server", ["modern", "remote", "rollout"])
async def test_a_retry_reaches_a_modern_server_with_the_servers_own_state(bridge, tokens, server):
    received = (await retry(bridge.modern(server), tokens[f"round of {server}"])).result["structuredContent"]
    assert (received["requestState"], received["inputResponses"]) == (
        "the server's state",
        {"name": accept()},
    )


async def test_a_retry_goes_to_the_side_of_a_rollout_that_asked(workspace):
    tokens = workspace.restore("bridge.json")["tokens"]
    config = workspace.path / "bridge.toml"
    # New calls of alice's now go to the current side.
    config.write_text(config.read_text().replace('callers = ["alice"]', 'callers = ["bob"]'))
    bridge = workspace.serve("bridge.toml")
    assert (await call(bridge.modern("rollout"), "echo")).result
    assert (await retry(bridge.modern("rollout"), tokens["round of rollout"])).result
    assert [line.get("side") for line in bridge.events("call")] == [None, "next"]


async def test_a_request_state_is_still_bound_to_its_caller(bridge, tokens):
    reply = await retry(bridge.modern("remote", caller="bob"), tokens["round of remote"])
    assert reply.why == ("invalid_state", "unknown")


async def test_a_modern_servers_task_can_still_be_polled(bridge, tokens):
    task = (await bridge.modern("remote").send("tasks/get", {"taskId": tokens["server's task"]})).result
    assert (task["taskId"], task["statusMessage"]) == (
        tokens["server's task"],
        "polled for the server's task",
    )


async def test_a_task_that_the_bridge_hosted_is_reported_as_interrupted(bridge, tokens):
    modern, legacy = bridge.modern("legacy"), bridge.legacy("remote", tokens["session with a task"])
    for client, kind in (modern, "hosted task"), (legacy, "legacy client's task"):
        assert (await client.send("tasks/get", {"taskId": tokens[kind]})).why == ("interrupted", "unknown")


async def test_a_handle_is_reported_as_ended_and_not_as_unknown(bridge, tokens):
    result = (await call(bridge.modern("handles"), "echo", {"handle": tokens["handle"]})).result
    assert result["isError"]
    assert "has ended" in result["content"][0]["text"]


async def test_a_cursor_from_a_rollout_gives_the_next_page(bridge, tokens):
    page = (await bridge.modern("rollout").send("prompts/list", {"cursor": tokens["cursor"]})).result
    assert page["prompts"] == [{"name": "after the server's cursor"}]
