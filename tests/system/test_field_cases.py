"""What real clients and servers do to a proxy, where no other file's subject covers it."""

import json
from pathlib import Path

import psutil
import pytest

from bridge.config.load import load
from tests.support.clients.modern import Client

TOOLS = "notifications/tools/list_changed"
URL = "http://127.0.0.1:1/mcp"


@pytest.mark.parametrize(
    "words", [("1.9.0", "--era legacy"), ("TypeScript SDK", "60 s")], ids=["probe", "question"]
)
def test_the_manual_names_what_the_bridge_cannot_cure(words):
    pages = (Path(__file__).parents[2] / "docs").glob("*.md")
    paragraphs = [paragraph for page in pages for paragraph in page.read_text("utf-8").split("\n\n")]
    assert any(all(word in paragraph for word in words) for paragraph in paragraphs)


def saved(path, entry, **others):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"mcpServers": {"a": entry}, **others}))
    return path


@pytest.mark.parametrize(
    ("name", "entry", "variable"),
    [
        (".cursor/mcp.json", {"url": URL}, "${env:KEY}"),
        (".roo/mcp.json", {"type": "streamable-http", "url": URL}, "${env:KEY}"),
        (".gemini/settings.json", {"httpUrl": URL}, "${KEY}"),
    ],
)
def test_each_clients_way_to_name_a_url_and_a_variable_is_read(tmp_path, monkeypatch, name, entry, variable):
    monkeypatch.setenv("KEY", "filled")
    settings = load(saved(tmp_path / name, entry | {"headers": {"Key": variable}}), {})
    [server] = settings.servers
    assert (server.url, server.headers, server.transport) == (URL, {"Key": "filled"}, "auto")
    assert settings.notes == ()


async def test_a_url_in_geminis_file_reaches_an_sse_server(site, serve):
    path = saved(site.directory / ".gemini/settings.json", site.puppet(over="http", sse=True).table)
    assert (await Client(serve("--config", path).url).call()).report["session"] == "session-1"


async def test_a_server_runs_in_the_cwd_that_a_clients_file_gives_it(site, serve):
    (work := site.directory / "work").mkdir()
    path = saved(site.directory / ".cursor/mcp.json", site.puppet().table | {"cwd": "work"})
    done = await Client(serve("--config", path).url).call()
    assert work.samefile(psutil.Process(int(done.report["session"])).cwd())


@pytest.mark.parametrize("restriction", [{"sandboxEnabled": True}, {"includeTools": []}], ids=str)
def test_a_restriction_in_a_clients_file_is_never_dropped_silently(tmp_path, restriction):
    path = saved(tmp_path / "mcp.json", {"command": "a"} | restriction, sandbox={"network": {}})
    whole, own = load(path, {}).notes
    assert whole.startswith("sandbox: not carried over. It confines")
    assert own.startswith(f"mcpServers.a.{next(iter(restriction))}: not carried over. It ")
