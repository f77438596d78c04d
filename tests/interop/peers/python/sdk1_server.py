"""A legacy server on the official Python SDK 1.30: `sdk1_server.py stdio|http JOURNAL`.

Each handler first appends a line to the file JOURNAL, so that runs can be counted across processes.
"""

import sys
from pathlib import Path

from mcp.server.fastmcp import Context, FastMCP
from mcp.types import SamplingMessage, TextContent
from offers import listen
from pydantic import BaseModel

transport, journal = sys.argv[1:]
server = FastMCP("python-sdk1", log_level="WARNING")


class Person(BaseModel):
    name: str


def ran(line):
    with Path(journal).open("a") as file:
        file.write(f"{line}\n")


async def ask_name(topic):
    answer = await server.get_context().elicit(f"Who wants {topic}?", Person)
    return answer.data.name if answer.action == "accept" else answer.action


async def ask_model(prompt):
    message = SamplingMessage(role="user", content=TextContent(type="text", text=prompt))
    return (await server.get_context().session.create_message([message], max_tokens=20)).content.text


@server.tool()
async def elicit(topic: str) -> str:
    ran(f"elicit {topic}")
    return f"{topic} for {await ask_name(topic)}"


@server.tool()
async def sample(topic: str) -> str:
    ran(f"sample {topic}")
    return await ask_model(topic)


@server.tool()
async def interview(topic: str) -> str:
    """Ask twice: the second question depends on the first answer."""
    ran(f"interview {topic}")
    return await ask_model(f"{topic} for {await ask_name(topic)}")


@server.tool()
async def roots(ctx: Context) -> str:
    ran("roots")
    return " ".join(str(root.uri) for root in (await ctx.session.list_roots()).roots)


@server.tool()
async def progress(steps: int, ctx: Context) -> str:
    ran("progress")
    for step in range(1, steps + 1):
        await ctx.report_progress(step, steps)
    return "done"


@server.tool()
async def log(ctx: Context) -> str:
    ran("log")
    await ctx.debug("a detail")
    await ctx.warning("a warning")
    return "done"


@server.prompt()
async def letter(topic: str) -> str:
    ran(f"letter {topic}")
    return f"{topic} for {await ask_name(topic)}"


@server.resource("note://{topic}")
async def note(topic: str) -> str:
    ran(f"note {topic}")
    return f"{topic} for {await ask_name(topic)}"


if transport == "stdio":
    server.run()
else:
    listen(server.streamable_http_app())
