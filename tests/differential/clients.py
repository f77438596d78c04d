"""The official clients, each held to one era, behind one interface: `visit(target, era, steps, options)`.

The target is a URL, of HTTP+SSE if it ends in `/sse`, or a command line as a list. A visit gives one
outcome for each step, in wire form. A step is the name of a tool to call, or:

- `list` the tools, from all pages;
- `idle` for three seconds, with ten pings in each;
- `reconnect`;
- `task`, in TypeScript only: call `echo`, and see the task that it makes to its end.
"""

import json
import subprocess
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import trio
from mcp import Client, MCPError, types

from tests.interop.peers.clients import transport, wire
from tests.support.real import cache

STEP_SECONDS = 25
MAX_PAGES = 200


def visit_python(target, era, steps, _options=None):
    async def elicit(_context, _params):
        return types.ElicitResult(action="accept", content={"name": "ada"})

    async def sample(_context, _params):
        return types.CreateMessageResult(
            role="assistant", model="none", content=types.TextContent(text="tea")
        )

    async def connect(stack):
        await stack.aclose()
        client = Client(
            transport(target),
            mode="legacy" if era == "legacy" else "2026-07-28",
            read_timeout_seconds=STEP_SECONDS,
            elicitation_callback=elicit,
            sampling_callback=sample,
        )
        return await stack.enter_async_context(client)

    async def list_tools(client):
        tools, cursor = [], None
        for _ in range(MAX_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools += map(wire, page.tools)
            # Only the modern revision says that an empty cursor is a cursor.
            if (cursor := page.next_cursor) is None or (era == "legacy" and not cursor):
                return {"tools": tools}
        return {"error": {"message": "the list never ends"}}

    async def take(client, step):
        if step == "list":
            return await list_tools(client)
        if step == "idle":
            for _ in range(30):
                await trio.sleep(0.1)
                await client.send_ping()
            return {}
        return wire(await client.call_tool(step, {}))

    async def visit():
        outcomes = []
        async with AsyncExitStack() as stack:
            client = await connect(stack)
            for step in steps:
                if step == "reconnect":
                    client = await connect(stack)
                try:
                    outcomes.append({} if step == "reconnect" else await take(client, step))
                except* MCPError as group:
                    outcomes.append({"error": wire(group.exceptions[0].error)})
        return outcomes

    return trio.run(visit)


@contextmanager
def typescript():
    """Yield `visit`. One Node.js process makes all the visits, since it is slow to start."""

    def visit(*arguments):
        print(json.dumps(arguments), file=node.stdin, flush=True)
        outcomes = json.loads(node.stdout.readline())
        assert isinstance(outcomes, list), f"could not connect: {outcomes}"
        return outcomes

    command = [cache.node(), Path(__file__).with_name("client.mjs")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node:
        try:
            yield visit
        finally:
            node.kill()
