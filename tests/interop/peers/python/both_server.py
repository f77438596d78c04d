"""A stock server on the Python SDK 2.x, which speaks both eras: `both_server.py stdio|http JOURNAL`.

Each tool appends its `call` argument to the file JOURNAL when its body begins.
"""

import sys
import warnings
from pathlib import Path
from typing import Annotated

from mcp import MCPDeprecationWarning, MCPError, UrlElicitationRequiredError, types
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from offers import listen
from pydantic import BaseModel

warnings.simplefilter("ignore", MCPDeprecationWarning)  # of sampling and roots
server = MCPServer("python-both", log_level="CRITICAL")


class Name(BaseModel):
    name: str


def begin(call):
    with Path(sys.argv[2]).open("a") as journal:
        print(call, file=journal)


@server.tool()
async def plain(call: str) -> str:
    begin(call)
    return "plain"


@server.tool()
async def requests_form(call: str, context: Context) -> str:
    begin(call)
    return (await context.elicit("Your name?", Name)).data.name


@server.tool()
async def requests_sample(call: str, context: Context) -> str:
    begin(call)
    message = types.SamplingMessage(role="user", content=types.TextContent(text="tea"))
    reply = await context.session.create_message(
        [message], max_tokens=9, related_request_id=context.request_id
    )
    return reply.content.text


@server.tool()
async def requests_roots(call: str, context: Context) -> str:
    begin(call)
    return str((await context.session.list_roots()).roots[0].uri)


@server.tool()
async def requests_url(call: str, context: Context) -> str:
    begin(call)
    return (await context.elicit_url("Sign in.", "https://login.example/", "1")).action


@server.tool()
async def catches_form(call: str, context: Context) -> str:
    """A failure comes back as a plain result, as from the SDK's own conformance server."""
    try:
        return await requests_form(call, context)
    except MCPError as error:
        return f"Could not ask: {error}"


@server.tool()
async def raises_url(call: str) -> str:
    begin(call)
    visit = types.ElicitRequestURLParams(message="Sign in.", url="https://login.example/", elicitation_id="1")
    raise UrlElicitationRequiredError([visit])


@server.tool()
async def returns_form(call: str, context: Context) -> str | types.InputRequiredResult:
    if context.input_responses:
        return context.input_responses["name"].content["name"]
    begin(call)
    form = types.ElicitRequestFormParams(message="Your name?", requested_schema=Name.model_json_schema())
    return types.InputRequiredResult(input_requests={"name": types.ElicitRequest(params=form)})


def first_name():
    return Elicit("Your first name?", Name)


def last_name(first: Annotated[Name, Resolve(first_name)]):
    return Elicit(f"Your last name, {first.name}?", Name)


@server.tool()
async def resolves_forms(call: str, last: Annotated[Name, Resolve(last_name)]) -> str:
    """Two rounds, so the first answer travels in a `requestState` that only this process can open."""
    begin(call)
    return last.name


if sys.argv[1] == "stdio":
    server.run()
else:
    listen(server.streamable_http_app())
