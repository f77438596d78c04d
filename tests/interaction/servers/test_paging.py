"""Legacy lists whose last page has a cursor."""

import pytest

from tests.support.clients.legacy import connect
from tests.support.puppet.intercept import intercept
from tests.support.waiting import advance, background

REFUSED = {"error": {"code": -32602, "message": "Invalid cursor"}}


def page(names, cursor=None, array="tools"):
    entries = [{"name": name, "inputSchema": {"type": "object"}} for name in names]
    return {"result": {array: entries} | ({} if cursor is None else {"nextCursor": cursor})}


async def walk(client, method="tools/list", array="tools"):
    """Follow every cursor, as a modern client must."""
    names, params = "", {}
    for _ in range(10):
        result = (await client.send(method, params)).result
        names += "".join(entry["name"] for entry in result[array])
        if "nextCursor" not in result:
            return names
        params = {"cursor": result["nextCursor"]}
    raise AssertionError(f"the list does not end: {names}")


LISTS = {
    "it starts again": ({"first": [page("ab", "")], "": [page("ba", "")]}, "ab"),
    "it is refused": ({"first": [page("ab", "")], "": [REFUSED]}, "ab"),
    "it leads to an empty page": ({"first": [page("ab", "")], "": [page("", "")]}, "ab"),
    "the list is empty": ({"first": [page("", "")], "": [page("", "")]}, ""),
    "a later page has it": ({"first": [page("a", "2")], "2": [page("b", "")], "": [page("a", "2")]}, "ab"),
    "it leads on": ({"first": [page("a", "")], "": [page("b")]}, "ab"),
    "it leads on from a later page": (
        {"first": [page("a", "2")], "2": [page("b", "")], "": [page("c")]},
        "abc",
    ),
    "it leads on, then ends": ({"first": [page("a", "")], "": [page("b", "")]}, "ab"),
    "it leads on, then back": ({"first": [page("a", "")], "": [page("b", "3")], "3": [page("c", "")]}, "abc"),
    "the last cursor repeats": ({"first": [page("a", "2")], "2": [page("b", "2")]}, "ab"),
    "the server keeps the position": (
        {"first": [page("a", "s")], "s": [page("b", "s"), page("c", "s"), page("d", "s"), page("e")]},
        "abcde",
    ),
}


@pytest.mark.parametrize(("pages", "names"), LISTS.values(), ids=LISTS)
async def test_a_modern_client_gets_each_entry_once_and_the_list_ends(rig, pages, names):
    it = rig(on={"tools/list": [["page", pages]]})
    assert await walk(it.client) == names
    listed = len(it.received("tools/list"))
    assert (await it.call()).report
    assert len(it.received("tools/list")) <= listed + 3  # the bridge's own listing ends too


@pytest.mark.parametrize(
    ("method", "array"),
    [
        ("prompts/list", "prompts"),
        ("resources/list", "resources"),
        ("resources/templates/list", "resourceTemplates"),
    ],
)
async def test_every_list_ends_and_is_cached_so(rig, over, method, array):
    it = rig(over=over, on={method: [["finish", page("ab", "", array)]]})
    assert [await walk(it.client, method, array) for _ in range(3)] == ["ab"] * 3
    assert len(it.received(method)) == 2


@pytest.mark.parametrize(
    ("status", "ends"), [(400, True), (422, True), (500, True), (429, False), (503, False)]
)
async def test_an_http_error_to_the_empty_cursor_ends_the_list_unless_it_may_pass(rig, status, ends):
    it = rig(over="http", on={"tools/list": [["finish", page("ab", "")]]})
    intercept(it, lambda request: "cursor" in request.message.get("params", {}), status, "Bad cursor")
    assert ("nextCursor" not in (await it.send("tools/list")).result) == ends


async def test_a_cursor_is_kept_if_the_server_does_not_say_where_it_leads(rig):
    it = rig(on={"tools/list": [["page", {"first": [page("a", "")], "": [None, page("b")]}]]})
    async with background(walk(it.client)) as names:
        await advance(11)
    assert names == ["ab"]


async def test_a_legacy_client_gets_the_cursor_as_it_was_sent_even_in_a_rollout(site):
    on = {"tools/list": [["finish", page("a", "")]]}
    puppet = site.add("a", on=on)
    site.config["servers"]["a"]["next"] = {
        "command": puppet.command[0],
        "args": puppet.command[1:],
        "percent": 50,
    }
    site.start()
    legacy = await connect("legacy", site.client("a").url)
    assert (await legacy.send("tools/list")).result == page("a", "")["result"]
    assert await walk(site.client("a")) == "a"
