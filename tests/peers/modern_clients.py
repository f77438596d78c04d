"""The official 2.x clients, held to 2026-07-28, behind one interface: `play(url, *users)`.

Each user is a client of its own, and gives its own name in every answer. All run at once, and none
answers until every one has been asked or has finished, so their first questions are all open together.
Each yields a report in wire form: `results` (one for each call), `questions`, `progress` (by tool),
`logs` and `updated`.
"""

import json
import subprocess
from bisect import insort
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

import trio
from mcp import Client, types

SECONDS = 120


@dataclass
class User:
    calls: list  # (method, params) pairs, made one after another
    name: str = "ada"
    roots: list | None = None  # URIs; None leaves the capability undeclared
    log_level: str | None = None
    watch: str | None = None  # a resource to listen to during the calls, and then until it is updated


def play_typescript(node, url, *users):
    command = [node, Path(__file__).with_name("modern_client.mjs"), url, json.dumps(list(map(asdict, users)))]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=SECONDS).stdout)


def play_python(url, *users):
    reports = [{"results": [], "questions": [], "progress": {}, "logs": [], "updated": []} for _ in users]
    awaited = {user.name for user in users}
    everyone = trio.Event()

    def arrive(user):
        awaited.discard(user.name)
        if not awaited:
            everyone.set()

    async def play(user, report):
        async def asked(method, params):
            report["questions"].append({"method": method, "params": _wire(params) if params else {}})
            arrive(user)
            await everyone.wait()

        await _play(url, user, report, asked)
        arrive(user)

    async def play_all():
        with trio.fail_after(SECONDS):
            async with trio.open_nursery() as nursery:
                for user, report in zip(users, reports, strict=True):
                    nursery.start_soon(play, user, report)

    trio.run(play_all)
    return reports


async def _play(url, user, report, asked):
    async def elicit(_context, params):
        await asked("elicitation/create", params)
        return types.ElicitResult(
            action="accept", content=None if params.mode == "url" else {"name": user.name}
        )

    async def sample(_context, params):
        await asked("sampling/createMessage", params)
        content = types.TextContent(text=f"{user.name} on {params.messages[0].content.text}")
        return types.CreateMessageResult(role="assistant", model="none", content=content)

    async def list_roots(_context):
        await asked("roots/list", None)
        return types.ListRootsResult(roots=[types.Root(uri=uri) for uri in user.roots])

    async def log(params):
        report["logs"].append(params.data)

    async def call_tool(name, arguments):
        async def progress(step, _total, _message):
            # Each callback is a task of its own, so they run in any order.
            insort(report["progress"].setdefault(name, []), step)

        return await client.call_tool(name, arguments, progress_callback=progress)

    client = Client(
        url,
        mode="2026-07-28",
        elicitation_callback=elicit,
        sampling_callback=sample,
        list_roots_callback=None if user.roots is None else list_roots,
        logging_callback=log,
        log_level=user.log_level,
    )
    methods = {
        "tools/list": client.list_tools,
        "tools/call": call_tool,
        "prompts/get": client.get_prompt,
        "resources/read": client.read_resource,
    }
    async with client, AsyncExitStack() as stack:
        if user.watch:
            events = await stack.enter_async_context(client.listen(resource_subscriptions=[user.watch]))
        for method, params in user.calls:
            report["results"].append(_wire(await methods[method](**params)))
        if user.watch:
            report["updated"].append((await anext(events)).uri)


def _wire(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)
