"""A second modern revision is one row. This imaginary one adds a type of content, and drops completions."""

import json

import pytest

from tests.support.clients.modern import META, VERSION, Client, accept, elicit

FUTURE = "2099-01-01"
ROW = f"""
_add("{FUTURE}", new_content=("hologram",), requests=_ROWS[-1].requests - {{"completion/complete"}})
"""
HOLOGRAM = {"type": "hologram", "depth": 3}
COMPLETION = {"ref": {"type": "ref/prompt", "name": "p"}, "argument": {"name": "a", "value": "py"}}


class FutureClient(Client):
    def __init__(self, url):
        super().__init__(url, headers={"mcp-protocol-version": FUTURE})

    def request(self, method, params=None, meta=None):
        return super().request(method, params, {META + "protocolVersion": FUTURE} | (meta or {}))


@pytest.fixture
def future_rig(source, extended_rig):
    source.replace("protocol/revisions.py", "\nLEGACY = ", ROW + "LEGACY = ")
    return extended_rig


def revisions_seen(puppet):
    """Each revision that a call named, in its `_meta` or its header."""
    seen = {call["params"]["_meta"][META + "protocolVersion"] for call in puppet.received("tools/call")}
    posts = (
        [each for each in puppet.http.requests if each.message.get("method") == "tools/call"]
        if puppet.http
        else []
    )
    return seen | {post.headers["mcp-protocol-version"] for post in posts}


async def test_without_the_row_the_revision_is_refused(extended_rig):
    refused = await FutureClient(extended_rig().daemon.url).call()
    assert (refused.error["code"], refused.error["data"]["supported"]) == (-32022, [VERSION])


async def test_its_client_answers_the_questions_of_todays_servers(future_rig, era, over):
    it = future_rig(era=era, over=over)
    client = FutureClient(it.daemon.url)
    assert (await client.send("server/discover")).result["supportedVersions"] == [FUTURE, VERSION]
    assert (await client.converse(elicit(), answers=[accept()])).report["answers"] == [accept()]
    assert {call["era"] for call in it.daemon.events("call")} == {"modern"}
    if era == "modern":  # which refuses the newest revision, and lists its own
        assert revisions_seen(it) == {VERSION}


async def test_todays_clients_get_its_servers_new_content_as_text(future_rig, client_era, over):
    it = future_rig(era="modern", over=over, modern_revision=FUTURE)
    showing = ["finish", {"result": {"resultType": "complete", "content": [HOLOGRAM]}}]
    client = await it.connect(client_era)
    [block] = (await client.converse(elicit(), showing, answers=[accept()])).result["content"]
    assert (block["type"], json.loads(block["text"])) == ("text", HOLOGRAM)
    assert (await FutureClient(it.daemon.url).call(showing)).result["content"] == [HOLOGRAM]
    assert revisions_seen(it) == {FUTURE}


async def test_a_method_that_it_drops_is_refused_only_to_its_own_clients(future_rig):
    it = future_rig()
    refused = await FutureClient(it.daemon.url).send("completion/complete", COMPLETION)
    assert (refused.status, refused.error["message"]) == (404, f"Method not found in revision {FUTURE}.")
    assert (await it.send("completion/complete", COMPLETION)).result["completion"]["values"] == ["python"]
