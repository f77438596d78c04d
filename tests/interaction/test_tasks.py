"""Tasks, between every kind of client and a server of each era."""

import pytest

from tests.support.clients.modern import EVERYTHING, LIST_ROOTS, META, Client, accept, elicit
from tests.support.clients.tasks import (
    EXTENSION,
    LEGACY_TASKS,
    RELATED,
    WITH_TASKS,
    answers_in,
    offering,
    start,
    until,
)
from tests.support.puppet import CAPABILITIES
from tests.support.waiting import advance, background, eventually


async def test_each_client_is_told_of_the_tasks_of_its_own_era_only(rig, era):
    it = rig(**offering(era))
    assert (await it.send("server/discover")).result["capabilities"] == CAPABILITIES | EXTENSION
    assert "execution" not in (await it.send("tools/list")).result["tools"][0]
    client = await it.legacy_client()
    assert client.opening.result["capabilities"] == CAPABILITIES | LEGACY_TASKS
    assert (await client.send("tools/list")).result["tools"][0]["execution"] == {"taskSupport": "optional"}
    await Client(it.daemon.url, WITH_TASKS).call()
    assert not any(META + "tasks" in entry["line"] for entry in it.received("initialize"))


async def test_a_modern_client_follows_a_task_and_answers_its_question(rig, era, over):
    it = rig(over=over, **offering(era, "optional"))
    client = Client(it.daemon.url, WITH_TASKS)
    task = await start(client, ["status", "Reading"], ["gate", "read"], elicit())
    assert (task["resultType"], task["status"], task["ttlMs"], task["pollIntervalMs"]) == (
        "task",
        "working",
        60_000,
        50,
    )
    assert "task-1" not in task["taskId"]
    await until(client, task, statusMessage="Reading")
    it.open("read")
    [(key, question)] = (await until(client, task, status="input_required"))["inputRequests"].items()
    assert question == {"method": "elicitation/create", "params": elicit()[2]}
    update = await client.send("tasks/update", {"taskId": task["taskId"], "inputResponses": {key: accept()}})
    assert update.result["resultType"] == "complete"
    done = await until(client, task, status="completed", taskId=task["taskId"])
    assert (answers_in(done["result"]), it.runs) == ([accept()], 1)


async def test_a_modern_client_sees_how_a_task_ended_and_can_cancel_one(rig, era):
    it = rig(**offering(era))
    client, error = Client(it.daemon.url, WITH_TASKS), {"code": 7, "message": "No"}
    await until(client, await start(client, ["finish", {"error": error}]), status="failed", error=error)
    await until(
        client,
        await start(client, ["finish", {"result": {"content": [], "isError": True}}]),
        status="completed",
    )
    await until(client, await start(client, ["cancelled"]), status="cancelled")
    task = await start(client, ["gate", "never"])
    assert (await client.send("tasks/cancel", {"taskId": task["taskId"]})).result
    await until(client, task, status="cancelled")
    [cancel] = await eventually(lambda: it.received("tasks/cancel"))
    assert cancel["params"]["taskId"] == "task-4"


async def test_a_listener_hears_each_change_of_its_own_tasks(rig, era):
    it = rig(**offering(era))
    client = Client(it.daemon.url, WITH_TASKS)
    id = (await start(client, ["gate", "go"], elicit()))["taskId"]
    assert (await it.send("subscriptions/listen", {"notifications": {"taskIds": [id]}})).error[
        "code"
    ] == -32021
    async with client.listen(taskIds=[id, "unknown"]) as receive:
        assert (await receive())["params"]["notifications"] == {"taskIds": [id]}
        it.open("go")
        while (task := (note := await receive())["params"])["status"] != "completed":
            assert (note["method"], task["taskId"]) == ("notifications/tasks", id)
            if answers := dict.fromkeys(task.get("inputRequests", ()), accept()):
                await client.send("tasks/update", {"taskId": id, "inputResponses": answers})
    assert answers_in(task["result"]) == [accept()]


async def test_an_unknown_or_foreign_task_id_is_an_error_and_touches_nothing(site, era):
    puppet = site.add("a", **offering(era))
    site.add("b", **offering(era))
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    ada, bob, elsewhere = (
        site.client(*each, capabilities=WITH_TASKS) for each in [("a", "ada"), ("a", "bob"), ("b", "ada")]
    )
    id = (await start(ada, ["gate", "never"]))["taskId"]
    for method in "tasks/get", "tasks/update", "tasks/cancel":
        for client, named in (bob, id), (elsewhere, id), (ada, id[:-2]), (ada, "task-1"):
            refused = await client.send(method, {"taskId": named, "inputResponses": {}})
            assert (refused.error["code"], refused.why[0]) == (-32602, "invalid_state")
        assert (await site.client("a", "ada").send(method, {"taskId": id})).error["code"] == -32021
    assert (await (await site.legacy_client("a", "bob")).send("tasks/cancel", {"taskId": id})).error
    await until(ada, {"taskId": id}, status="working")
    assert not [entry for entry in puppet.received("tasks/cancel") if entry["params"]["taskId"] == "task-1"]


async def test_a_hosted_task_ends_with_its_ttl_or_its_bridge_and_a_modern_servers_outlives_the_bridge(
    rig, serve, tmp_path
):
    old = rig("--state-dir", tmp_path, **offering("legacy", ttl=200))
    new = rig("--state-dir", tmp_path, over="http", **offering("modern"))
    client = Client(old.daemon.url, WITH_TASKS)
    brief = {"taskId": (await start(client))["taskId"]}
    assert (await client.send("tasks/get", brief)).result
    await advance(2)
    reply = await client.send("tasks/get", brief)
    assert (reply.error["code"], reply.why[0]) == (-32602, "expired")
    for it, outcome in (old, "interrupted"), (new, "working"):
        task = await start(Client(it.daemon.url, WITH_TASKS), ["gate", "end"])
        await it.daemon.stop()
        it.attach(serve("--state-dir", tmp_path, *it.target))
        reply = await Client(it.daemon.url, WITH_TASKS).send("tasks/get", {"taskId": task["taskId"]})
        assert (reply.why[0] if "error" in reply.body else reply.result["status"]) == outcome
        it.open("end")


async def test_a_task_may_run_past_call_timeout_and_holds_up_a_drain_until_it_is_collected(site):
    puppet = site.add("a", {"call_timeout": 0.5}, **offering("legacy"))
    client = site.start().client("a", capabilities=WITH_TASKS)
    task = await start(client, ["sleep", 0.7], ["gate", "end"])
    await site.drain()
    puppet.open("end")
    await eventually(lambda: site.daemon.events("call"))
    await until(client, task, status="completed")
    assert await site.exited() == 0


@pytest.mark.parametrize(("era", "sessions"), [("modern", "pooled"), ("legacy", "single")])
async def test_a_legacy_client_gets_tasks_of_its_own_from_a_server_that_it_shares(rig, era, sessions):
    it = rig("--sessions", sessions, **offering(era))
    client, other = await it.legacy_client(), await it.legacy_client()
    task = await start(client, ["status", "Reading"], ["gate", "read"], elicit(), task={"ttl": 90_000})
    named = {"taskId": task["taskId"]}
    assert (task["status"], task["ttl"]) == ("working", 90_000)
    await until(client, task, statusMessage="Reading")
    it.open("read")
    async with client.stream(client.request("tasks/result", named)) as receive:
        question = await receive()
        assert question["params"]["_meta"] == {RELATED: named}
        await until(client, task, status="input_required")
        await client.respond(question, accept())
        result = (await receive())["result"]
    assert (answers_in(result), result["_meta"]) == ([accept()], {RELATED: named})
    assert (await client.send("tasks/cancel", named)).error["code"] == -32602

    failing = await start(client, ["finish", {"result": {"content": [], "isError": True}}], task={})
    await until(client, failing, status="failed")
    doomed = await start(client, ["gate", "never"], task={})
    await it.reached("never")
    assert (await client.send("tasks/cancel", {"taskId": doomed["taskId"]})).result["status"] == "cancelled"
    await eventually(lambda: it.received("tasks/cancel"))
    listed = (await client.send("tasks/list")).result["tasks"]
    assert [each["status"] for each in listed] == ["completed", "failed", "cancelled"]
    assert (await other.send("tasks/list")).result == {"tasks": []}
    assert (await other.send("tasks/get", {"taskId": "task-1"})).error["code"] == -32602


async def test_a_legacy_client_that_asks_for_a_task_gets_one_though_the_modern_server_makes_none(rig):
    it = rig(**offering("modern"))
    client = await it.legacy_client()
    task = await start(client, name="run", task={})
    assert (await client.send("tasks/result", {"taskId": task["taskId"]})).report
    assert "task" not in it.received("tools/call")[0]["params"]


async def test_a_legacy_clients_tasks_on_its_own_session_are_the_servers(rig):
    client = await rig(**offering("legacy")).legacy_client(capabilities=EVERYTHING | LEGACY_TASKS)
    assert (await client.send("tools/list")).result["tools"][0]["execution"] == {"taskSupport": "required"}
    assert (await start(client, task={}))["taskId"] == "task-1"
    assert (await client.send("tasks/result", {"taskId": "task-1"})).report


async def test_a_client_that_knows_no_tasks_just_gets_the_result(rig, era, over):
    it = rig("--roots", "/", over=over, **offering(era))
    client = await it.legacy_client(revision="2025-06-18")
    done = await client.converse(elicit(), LIST_ROOTS, answers=[accept()], name="job")
    assert done.report["answers"] == [accept(), {"roots": [{"name": "/", "uri": "file:///"}]}]
    assert (set(done.result), it.runs) == ({"content"}, 1)
    assert it.received("tasks/get") or it.received("tasks/result")

    async with background(client.post(request := client.call_request(["gate", "never"], name="job"))):
        await it.reached("never")
        await client.tell("notifications/cancelled", requestId=request["id"])
        await eventually(lambda: it.received("tasks/cancel"))
    it.open("never")


async def test_a_task_id_does_not_name_another_callers_task_in_a_new_process(site):
    site.add("a", {"isolate_callers": False}, **offering("modern"))
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}})
    ada, bob = (site.client("a", name, capabilities=WITH_TASKS) for name in ("ada", "bob"))
    task = await start(ada)
    await ada.call(["exit"])
    await start(bob)
    assert (await ada.send("tasks/get", {"taskId": task["taskId"]})).why[0] == "interrupted"


async def test_one_callers_outcomes_do_not_push_out_anothers(site):
    site.add("a", **offering("modern"))
    site.start(auth={"tokens": {"ada": "ada", "bob": "bob"}}, max_memory_bytes=6_400_000)
    ada, bob = await site.legacy_client("a", "ada"), await site.legacy_client("a", "bob")
    kept, large = await start(ada, name="run", task={"ttl": 600_000}), []
    for _ in range(3):
        large.append(await start(bob, ["big", 2_400_000, False], name="run", task={"ttl": 86_400_000}))
        await until(bob, large[-1], status="completed")
    assert (await bob.send("tasks/get", {"taskId": large[0]["taskId"]})).why[0] == "expired"
    await until(ada, kept, status="completed")
    [dropped] = site.daemon.events("max_memory_bytes left no room for a result that was never collected")
    assert dropped["of"] == "caller bob"
