"""The shipped sample configuration, in front of the server that it names."""

import json
import tomllib
from pathlib import Path

import pytest

from tests.support.real import cache
from tests.support.waiting import gather

SAMPLE = Path(__file__).parents[2] / "systemd/bridge.toml"
MEMORY = "@modelcontextprotocol/server-memory"


@pytest.fixture
def memory_server():
    return [str(cache.node()), str(cache.node_modules({MEMORY: "2026.8.31"}) / ".bin/mcp-server-memory")]


async def test_two_users_fifty_writes_to_server_memory_are_all_stored(site, memory_server, tmp_path):
    table = tomllib.loads(SAMPLE.read_text())["servers"]["memory"]
    assert table["args"] == ["-y", MEMORY]
    site.config["servers"]["memory"] = table | {"command": memory_server[0], "args": memory_server[1:]}
    site.start(env={"HOME": str(tmp_path)}, auth={"tokens": {"ada": "ada", "bob": "bob"}})
    users = {"ada": site.client("memory", "ada"), "bob": await site.legacy_client("memory", "bob")}
    writers = {f"{user}-{number}": client for user, client in users.items() for number in range(25)}

    def write(name):
        entities = [{"name": name, "entityType": "note", "observations": []}]
        params = {"name": "create_entities", "arguments": {"entities": entities}}
        return writers[name].send("tools/call", params)

    await write("ada-0")  # the first call of a tool runs alone anyway
    replies = await gather(*map(write, writers))
    assert not any(reply.result.get("isError") for reply in replies)
    stored = [json.loads(line)["name"] for line in (tmp_path / "memory.jsonl").read_text().splitlines()]
    assert sorted(stored) == sorted(writers)
