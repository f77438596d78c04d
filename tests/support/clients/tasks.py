"""A puppet that makes tasks, and following them."""

import json

import trio

from tests.support.clients.modern import EVERYTHING, META
from tests.support.puppet import CAPABILITIES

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
    for _ in range(600):
        if (
            seen := (await client.send("tasks/get", {"taskId": task["taskId"]})).result
        ).items() >= expected.items():
            return seen
        await trio.sleep(0.03)
    raise AssertionError(seen)


def answers_in(result):
    return json.loads(result["content"][0]["text"])["answers"]
