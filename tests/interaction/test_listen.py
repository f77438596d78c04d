"""`subscriptions/listen` and the server's notifications that feed it."""

from contextlib import AsyncExitStack

from tests.support.clients.modern import META, Client
from tests.support.waiting import background, eventually, settle

TOOLS, PROMPTS = "notifications/tools/list_changed", "notifications/prompts/list_changed"
UPDATED = "notifications/resources/updated"


def update(uri):
    return ["announce", UPDATED, {"uri": uri}]


async def test_a_listener_is_acknowledged_first_and_gets_only_what_it_chose_tagged(rig, over):
    it = rig(over=over, on={"resources/subscribe": [update("a://b")]})
    wanted = {"toolsListChanged": True, "resourcesListChanged": True}
    async with it.client.listen(**wanted, resourceSubscriptions=["a://b"]) as receive:
        tag = {META + "subscriptionId": 1}
        assert await receive() == {
            "jsonrpc": "2.0",
            "method": "notifications/subscriptions/acknowledged",
            "params": {
                "notifications": {"toolsListChanged": True, "resourceSubscriptions": ["a://b"]},
                "_meta": tag,
            },
        }
        log = ["announce", "notifications/message", {"level": "error", "data": "x"}]
        await it.call(["announce", PROMPTS], log, update("a://bc"), update("a://b/c"), ["announce", TOOLS])
        assert [(await receive())["params"] for _ in range(3)] == [
            {"uri": "a://b", "_meta": tag},
            {"uri": "a://b/c", "_meta": tag},
            {"_meta": tag},
        ]


async def test_a_resource_that_the_server_refuses_is_not_acknowledged(rig, era):
    async with rig(era=era).client.listen(resourceSubscriptions=["a://missing", "a://b"]) as receive:
        assert (await receive())["params"]["notifications"] == {"resourceSubscriptions": ["a://b"]}


async def test_listeners_share_one_process_and_one_subscription(rig):
    it = rig()
    async with it.client.listen(resourceSubscriptions=["a://b"]) as last:
        await last()
        async with AsyncExitStack() as stack:
            others = [
                await stack.enter_async_context(it.client.listen(resourceSubscriptions=["a://b"]))
                for _ in range(20)
            ]
            await it.call(update("a://b"))
            for receive in others:
                await receive()
                assert (await receive())["method"] == UPDATED
        await it.call(update("a://b"))
        assert [(await last())["method"] for _ in range(2)] == [UPDATED] * 2
        await settle()
        assert it.received("resources/unsubscribe") == []
    await eventually(lambda: it.received("resources/unsubscribe"))
    assert (len(it.pids), len(it.received("resources/subscribe"))) == (1, 1)


async def test_subscriptions_are_restored_when_the_session_is_lost(rig, over):
    it = rig(over=over)
    async with it.client.listen(toolsListChanged=True, resourceSubscriptions=["a://b"]) as receive:
        await receive()
        if it.http:
            it.http.forget()
        else:
            await it.call(["exit"])
        assert (await receive())["method"] == TOOLS
        assert len({entry["session"] for entry in it.received("resources/subscribe")}) == 2
        await it.call(update("a://b"))
        assert (await receive())["method"] == UPDATED


async def test_a_listeners_session_is_idle_only_once_it_has_left(rig):
    it = rig("--idle-timeout", 0.2, over="http")
    async with it.client.listen(toolsListChanged=True) as receive:
        await receive()
        await Client(it.daemon.url, {}).call()
        await eventually(lambda: list(it.http.sessions) == ["session-1"])
    await eventually(lambda: not it.http.sessions)


async def test_a_stream_ends_with_its_result_at_shutdown(rig, era):
    it = rig(era=era)
    async with it.client.listen(toolsListChanged=True) as receive:
        await receive()
        it.daemon.process.terminate()
        assert (await receive())["result"] == {
            "resultType": "complete",
            "_meta": {META + "subscriptionId": 1},
        }
        assert await receive() is None
    assert await it.daemon.process.wait(30) == 0


async def test_a_listener_that_does_not_read_is_dropped_and_slows_nobody(rig, era):
    it = rig(era=era)
    async with it.client.listen(toolsListChanged=True) as receive:
        await receive()
        assert (await it.call(["repeat", 8000, ["announce", TOOLS, {"pad": "x" * 5000}]])).report
        count = 0
        while "method" in (message := await receive()):
            count += 1
        assert message["error"]["data"]["reason"] == "busy"
        assert count < 8000


async def test_a_server_that_ignores_a_subscription_holds_up_no_listener_for_its_lists(rig):
    it = rig(on={"resources/subscribe": [["gate", "go"]]})
    wanted = {"notifications": {"resourceSubscriptions": ["x://1", "x://2", "x://3"]}}
    async with background(it.send("subscriptions/listen", wanted)):
        await it.reached("go")
        async with it.client.listen(toolsListChanged=True) as receive:
            assert (await receive())["params"]["notifications"] == {"toolsListChanged": True}
        assert len(it.received("resources/subscribe")) == 1
