"""What the Python servers of both eras offer, in wire form, and how they listen.

Each tool takes its era's means to reach the client, as in ../typescript/offers.mjs.
"""

import socket
from pathlib import Path

import anyio
import uvicorn


def said(*texts, **rest):
    return {"content": [{"type": "text", "text": text} for text in texts], **rest}


async def echo(_peer, text):
    return said(text, structuredContent={"text": text})


async def fail(_peer):
    return said("out of tea", isError=True)


async def form(peer):
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    answer = await peer.ask("elicitation/create", message="Your name?", requestedSchema=schema)
    return said(f"Hello, {answer['content']['name']}!")


async def visit(peer, url):
    return said((await peer.ask("elicitation/create", mode="url", message="Sign in.", url=url))["action"])


async def sample(peer, prompt):
    messages = [{"role": "user", "content": {"type": "text", "text": prompt}}]
    answer = await peer.ask("sampling/createMessage", messages=messages, maxTokens=100)
    return said(answer["content"]["text"])


async def roots(peer):
    return said(*(root["uri"] for root in (await peer.ask("roots/list"))["roots"]))


async def change(peer, uri):
    await peer.announce(uri)
    return said("Sent.")


async def work(peer, marker):
    """Report progress, and make the file `marker` when cancelled."""
    try:
        for step in (1, 2, 3):
            await peer.progress(step, 3)
        await anyio.sleep_forever()
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True):
            await peer.check_connected()
        Path(marker).touch()
        raise


TOOLS = {tool.__name__: tool for tool in (echo, fail, form, visit, sample, roots, change, work)}
LISTING = {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in TOOLS]}


def listen(app):
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"listening on 127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
