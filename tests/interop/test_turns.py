"""`lease = "turn"` with stock SDKs at both ends: many users' forms are open at once on one process."""

from pathlib import Path

import pytest

from tests.interop.peers.clients import User, play_python, text, tool
from tests.support.real import cache

PEERS = Path(__file__).parent / "peers"
TURNS = ("--sessions", "single", "--lease", "turn")
NAMES = [f"user-{number}" for number in range(8)]

# Each has a tool that asks two questions at once, which its SDK sends in separate writes.
PYTHON_PAIR = """
import asyncio
from mcp.server.fastmcp import Context, FastMCP
from pydantic import BaseModel

class Person(BaseModel):
    name: str

server = FastMCP("pair", log_level="WARNING")

@server.tool()
async def pair(topic: str, ctx: Context) -> str:
    answers = await asyncio.gather(*(ctx.elicit(f"{topic} {n}", Person) for n in (1, 2)))
    return " ".join(answer.data.name for answer in answers)

server.run()
"""
TYPESCRIPT_PAIR = """
const { sdk } = await import(process.argv[2]);
const { Server } = sdk("server/index");
const server = new Server({ name: "pair", version: "1" }, { capabilities: { tools: {} } });
const requestedSchema = { type: "object", properties: { name: { type: "string" } } };
server.setRequestHandler(sdk("types").ListToolsRequestSchema, () => ({ tools: [] }));
server.setRequestHandler(sdk("types").CallToolRequestSchema, async ({ params }) => {
  const ask = (n) => server.elicitInput({ message: `${params.arguments.topic} ${n}`, requestedSchema });
  const answers = await Promise.all([ask(1), ask(2)]);
  return { content: [{ type: "text", text: answers.map((answer) => answer.content.name).join(" ") }] };
});
await server.connect(new (sdk("server/stdio").StdioServerTransport)());
"""


@pytest.fixture
def python_server():
    return [cache.python_with("mcp", "1.30.0"), PEERS / "python/sdk1_server.py", "stdio"]


@pytest.fixture
def typescript_server():
    return [cache.node(), PEERS / "typescript/legacy_server.mjs", "stdio"]


def play(daemon, call_of):
    """No user answers until all have been asked. They are of both eras."""
    users = [User([call_of(name)], name, era=("modern", "legacy")[n % 2]) for n, name in enumerate(NAMES)]
    reports = play_python(daemon.url, *users)
    assert len(daemon.events("session opened")) == 1
    return [text(report["results"][0]) for report in reports]


def test_each_user_of_a_python_server_gets_its_own_two_questions(serve, python_server, tmp_path):
    daemon = serve(*TURNS, "--", *python_server, tmp_path / "journal")
    results = play(daemon, lambda name: tool("interview", topic=f"tea of {name}"))
    assert results == [f"{name} on tea of {name} for {name}" for name in NAMES]


def test_each_user_of_a_typescript_server_gets_its_own_two_questions(serve, typescript_server):
    daemon = serve(*TURNS, "--", *typescript_server)
    results = play(daemon, lambda _: tool("test_input_required_result_multi_round"))
    for name, result in zip(NAMES, results, strict=True):
        assert result.count(f'"{name}"') == result.count("user-") == 2


@pytest.mark.parametrize("sdk", ["python", "typescript"])
def test_two_questions_that_a_tool_asks_at_once_both_reach_its_user(serve, tmp_path, sdk):
    if sdk == "python":
        (script := tmp_path / "pair.py").write_text(PYTHON_PAIR)
        command = [cache.python_with("mcp", "1.30.0"), script]
    else:
        (script := tmp_path / "pair.mjs").write_text(TYPESCRIPT_PAIR)
        command = [cache.node(), script, PEERS / "typescript/legacy_sdk.mjs"]
    daemon = serve(*TURNS, "--interactive", "true", "--", *command)
    results = play(daemon, lambda name: tool("pair", topic=name))
    assert results == [f"{name} {name}" for name in NAMES]
