"""A puppet that makes tasks, and following them."""

import json

import trio

from tests.support.clients.modern import EVERYTHING, META
from tests.support.puppet import CAPABILITIES
from tests.support.waiting import eventually

EXTENSION = {"extensions": {META + "tasks": {}}}
WITH_TASKS = EVERYTHING | EXTENSION
LEGACY_TASKS = {"tasks": {"list": {}, "cancel": {}, "requests": {"tools": {"call": {}}}}}
RELATED = META + "related-task"


def offering(era, support="required", ttl=60_000):
    job = {"name": "job", "inputSchema": {"type": "object"}}
    job |= {"execution": {"taskSupport": support}} if era == "legacy" else {}
    capabilities = CAPABILITIES | (LEGACY_TASKS if era == "legacy" else EXTENSION)
    return {"era": era, "tasks": ttl, "capabilities": capabilities, "tools": [job]}


async def start(client, *script, **params):
    reply = await client.send("tools/call", {"name": "job", "arguments": {"script": script}, **params})
    return reply.result.get("task", reply.result)


async def until(client, task, **expected):
    """Poll a task until it has these fields, and return it."""
    seen = None

    async def matches():
        nonlocal seen
        seen = (await client.send("tasks/get", {"taskId": task["taskId"]})).result
        return seen.items() >= expected.items()

    try:
        await eventually(matches)
    except trio.TooSlowError:
        raise AssertionError(f"the task never had {expected}; it was last {seen}") from None
    return seen


def answers_in(result):
    return json.loads(result["content"][0]["text"])["answers"]
