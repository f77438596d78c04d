"""The official clients, with their defaults, use a published server while the bridge is upgraded."""

import pytest
import trio

from tests.interop.peers.clients import User, player, text, tool
from tests.support.real import cache
from tests.support.waiting import background, eventually


@pytest.mark.parametrize("sdk", ["python", "typescript"])
async def test_forms_that_were_opened_before_are_answered_after(site, operator, tmp_path, sdk):
    node, script = cache.npm_command("mcp-server-everything")
    site.config["servers"]["a"] = {"command": str(node), "args": [str(script), "stdio"], "interactive": True}
    operator.start(site)
    form, echoes = tool("trigger-elicitation-request"), [tool("echo", message=str(n)) for n in range(5)]
    users = [User([form, *echoes, form], f"{era} user", era=era) for era in ("modern", "legacy")]
    waiting = User([("wait", {"marker": str(upgraded := tmp_path / "upgraded")})])
    async with background(trio.to_thread.run_sync(player(sdk), site.url("a"), *users, waiting)) as done:
        await site.until("a", parked=2)
        await operator.upgrade()
        upgraded.touch()
        await eventually(lambda: done)
    for user, report in zip(users, done[0][:2], strict=True):
        first, *echoed, last = map(text, report["results"])
        assert user.name in first and user.name in last
        assert echoed == [f"Echo: {n}" for n in range(5)]
        assert len(report["questions"]) == 2
