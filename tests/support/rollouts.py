"""A server with a `next`, whose tools answer as a test says, and what the bridge reports of it."""

from tests.support.observe import fetch

FAILURE = {"result": {"content": [{"type": "text", "text": "It went wrong."}], "isError": True}}


def text(value, **more):
    return {"result": {"content": [{"type": "text", "text": value}], **more}}


def tool(name, read_only=True):
    return {"name": name, "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": read_only}}


def answering(**steps):
    """Options for a puppet. Each tool has a reply, or else a list of steps; any other tool answers "ok"."""
    script = [
        ["when", f'"name": "{name}"', *([["finish", step]] if isinstance(step, dict) else step)]
        for name, step in steps.items()
    ]
    return {"on": {"tools/call": [*script, ["finish", text("ok")]]}}


def roll_out(site, current=(), next_side=(), server_keys=(), **keys):
    """Add the server `a`. The first two arguments are its puppets' options, and `keys` those of `next`."""
    old, new = site.add("a", server_keys, **dict(current)), site.puppet(**dict(next_side))
    site.config["servers"]["a"]["next"] = new.table | keys
    return old, new


async def change_next(site, **keys):
    site.config["servers"]["a"]["next"] |= keys
    assert (await site.reload())["changed"] == ["a"]


async def report_of(site):
    return (await fetch(f"{site.admin}/report")).json()["servers"][0]


async def calls_and_errors(site):
    """For each tool: the calls and errors of current, and then those of next."""
    return {
        name: tuple(sides[side][key] for side in ("current", "next") for key in ("count", "errors"))
        for name, sides in (await report_of(site))["comparison"]["tools"].items()
    }
