"""Reading the JSON files in which MCP clients list their servers."""

import json

import pytest

from bridge.config.load import load

URL = "http://127.0.0.1:1/mcp"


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


@pytest.mark.parametrize("restriction", [{"sandboxEnabled": True}, {"includeTools": []}], ids=str)
def test_a_restriction_in_a_clients_file_is_never_dropped_silently(tmp_path, restriction):
    path = saved(tmp_path / "mcp.json", {"command": "a"} | restriction, sandbox={"network": {}})
    whole, own = load(path, {}).notes
    assert whole.startswith("sandbox: not carried over. It confines")
    assert own.startswith(f"mcpServers.a.{next(iter(restriction))}: not carried over. It ")
