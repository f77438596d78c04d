"""Any replica takes any request."""

import signal

import pytest
import trustme

from tests.support.clients.modern import Client, accept, elicit
from tests.support.clients.tasks import WITH_TASKS, answers_in, offering, start, until
from tests.support.puppet.sockets import HttpPuppet
from tests.support.real.daemon import alive, run
from tests.support.waiting import background, eventually, gather

TOOLS = "notifications/tools/list_changed"
TOKENS = {"tokens": {"ada": "ada", "bob": "bob"}}


async def test_a_retry_is_streamed_from_its_owner_and_a_disconnect_cancels_it_there(fleet):
    puppet = fleet.add("a")
    first, second = (fleet.start().at(0).client("a"), fleet.at(1).client("a"))
    meta = {"progressToken": "p"}
    asked = await first.call(elicit(), ["progress", 1], meta=meta)
    done = await second.answer(asked, accept(), meta=meta)
    assert ([note["params"]["progress"] for note in done.notes], done.report["answers"]) == ([1], [accept()])

    async with background(second.answer(await first.call(elicit(), ["gate", "never"]), accept())):
        await puppet.reached("never")
    await eventually(lambda: puppet.received("notifications/cancelled"))
    assert fleet.replicas[1].events("call") == []


async def test_tasks_and_handles_are_served_through_any_replica(fleet, era):
    fleet.add("tasks", **offering(era))
    fleet.add("handles", {"sessions": "handles"}, era=era)
    fleet.start()
    first, second, third = (fleet.at(index).client("tasks", capabilities=WITH_TASKS) for index in range(3))
    task = await start(first, elicit())
    [key] = (await until(second, task, status="input_required"))["inputRequests"]
    async with second.listen(taskIds=[task["taskId"]]) as receive:
        await third.send("tasks/update", {"taskId": task["taskId"], "inputResponses": {key: accept()}})
        while "result" not in (seen := (await receive())["params"]):
            pass
        assert answers_in(seen["result"]) == [accept()]
        await fleet.at(1).drain()
        assert (await receive())["result"]["resultType"] == "complete"
    assert await fleet.at(1).exited() == 0

    opened = await fleet.at(0).client("handles").send("tools/call", {"name": "open_session"})
    call = {"name": "run", "arguments": opened.result["structuredContent"]}
    assert (
        len(
            {
                (await fleet.at(index).client("handles").send("tools/call", call)).report["session"]
                for index in (0, 2)
            }
        )
        == 1
    )
    fleet.kill(0)
    assert (await fleet.at(2).client("handles").send("tools/call", call)).result["isError"]
    if era == "legacy":
        assert (await third.send("tasks/get", {"taskId": task["taskId"]})).why[0] == "interrupted"


async def test_a_legacy_session_is_one_session_through_every_replica(fleet):
    puppet = fleet.add("a")
    client = await fleet.start().at(0).legacy_client("a")
    async with fleet.send_to(1, client).stream() as hears:
        await fleet.send_to(2, client).call(["announce", TOOLS])
        assert (await hears())["method"] == TOOLS
    async with fleet.send_to(1, client).stream(
        request := client.call_request(elicit(), ["gate", "never"])
    ) as receive:
        await fleet.send_to(2, client).respond(await receive(), accept())
        await puppet.reached("never")
        await client.tell("notifications/cancelled", requestId=request["id"])
        await eventually(lambda: puppet.received("notifications/cancelled"))
    assert (await client.delete()).status == 200
    assert [(await fleet.send_to(index, client).call()).status for index in range(3)] == [404] * 3
    assert len(puppet.pids) == 1


async def test_an_http_sse_session_takes_its_posts_through_any_replica(fleet):
    fleet.add("a")
    client = Client(f"{fleet.start().at(0).root}/sse")
    async with client.open({}, content=b"", method="GET") as response:
        lines = (line[6:] async for line in response.aiter_lines() if line.startswith("data: "))
        client.url = fleet.at(1).root + await anext(lines)
        assert (await client.post({"jsonrpc": "2.0", "id": 7, "method": "ping"})).status == 202
        assert await anext(lines) == '{"jsonrpc":"2.0","id":7,"result":{}}'
        await lines.aclose()


async def test_when_a_home_dies_another_takes_over_unless_the_session_was_sticky(fleet):
    fleet.add("pooled")
    fleet.add("sticky", {"sessions": "sticky"})
    fleet.start()
    pooled, sticky = [await fleet.at(0).legacy_client(name) for name in ("pooled", "sticky")]
    fleet.kill(0)
    assert (await fleet.send_to(1, sticky).call()).status == 404
    async with fleet.send_to(1, pooled).stream(pooled.call_request(elicit())) as receive:
        await fleet.send_to(2, pooled).respond(await receive(), accept())
        assert "result" in await receive()
    assert fleet.replicas[1].events("without fleet.directory, each replica has sessions of its own")[0][
        "servers"
    ] == ["sticky"]


async def test_a_deleted_session_stays_deleted_when_its_home_is_gone(fleet):
    fleet.add("a")
    fleet.start_directory()
    client = await fleet.start().at(0).legacy_client("a")
    await fleet.send_to(1, client).delete()
    fleet.kill(0)
    assert (await fleet.send_to(2, client).call()).status == 404


async def test_the_owner_checks_the_caller_and_a_client_cannot_pose_as_a_replica(fleet):
    puppet = fleet.add("a")
    fleet.start(auth=TOKENS)
    asked = await fleet.at(0).client("a", "ada").call(elicit())
    assert (await fleet.at(1).client("a", "bob").answer(asked, accept())).why[0] == "invalid_state"
    for voucher in "yes", asked.result["requestState"]:
        client = fleet.at(0).client("a", "ada")
        assert (await client.post(client.call_request(), {"mcp-bridge-hop": voucher})).status == 403
    fleet.config["auth"] = {"tokens": {"bob": "bob"}}
    await fleet.at(0).reload()
    assert (await fleet.at(1).client("a", "ada").answer(asked, accept())).status == 401
    assert (puppet.runs, puppet.answers) == (1, [])


async def test_replicas_that_disagree_on_the_secret_say_so(fleet):
    fleet.add("a")
    fleet.start()
    for index, lines in (1, ["o" * 32]), (2, ["o" * 32, (fleet.directory / "secret").read_text()]):
        (fleet.directory / f"secret-{index}").write_text("\n".join(lines))
        fleet.replicas[index].stop()
        fleet.launch(index, SECRET=f"secret-{index}")
    asked = await fleet.at(0).client("a").call(elicit())
    for index in 1, 2:
        assert (
            "replicas disagree on secret_file"
            in (await fleet.at(index).client("a").answer(asked, accept())).error["message"]
        )
    assert (await fleet.at(0).client("a").answer(asked, accept())).report


async def test_a_sticky_caller_sees_one_state_and_single_is_one_process_in_the_fleet(fleet):
    sticky, single = fleet.add("sticky", {"sessions": "sticky"}), fleet.add("single", {"sessions": "single"})
    fleet.start_directory()
    fleet.start("nginx", auth=TOKENS)
    for token in "ada", "bob":
        replies = await gather(*(fleet.client("sticky", token).call() for _ in range(9)))
        assert len({reply.report["session"] for reply in replies}) == 1
    assert len(sticky.pids) == 2

    clients = [
        fleet.client("single", "ada"),
        *await gather(*(fleet.legacy_client("single", "bob") for _ in range(3))),
    ]

    async def sessions():
        return {
            int(reply.report["session"]) for reply in await gather(*(client.call() for client in clients * 3))
        }

    def holder():
        [index] = [
            n
            for n, replica in enumerate(fleet.replicas)
            if replica.process.poll() is None
            and any(e["server"] == "single" for e in replica.events("session opened"))
        ]
        return index

    assert await sessions() == set(single.pids)
    await fleet.restart(holder())
    assert await sessions() == {single.pids[1]}
    fleet.kill(holder())
    assert await sessions() == {single.pids[2]}
    assert list(map(alive, single.pids)) == [False, False, True]


async def test_without_its_directory_only_what_needs_it_fails_and_says_so(fleet):
    fleet.add("pooled")
    puppet = fleet.add("single", {"sessions": "single"})
    directory = fleet.start_directory()
    old = await fleet.start().at(0).legacy_client("pooled")
    directory.kill()
    directory.wait()
    refused = await fleet.at(1).client("single").call()
    assert (refused.status, refused.why, refused.body["id"]) == (503, ("directory", "not_run"), 1)
    assert (
        await fleet.at(1).client("pooled").answer(await fleet.at(0).client("pooled").call(elicit()), accept())
    ).report
    fleet.kill(0)
    assert (await fleet.send_to(1, old).call()).report
    fleet.start_directory()
    await eventually(lambda: fleet.replicas[1].events("found the directory again"))
    assert (await fleet.at(1).client("single").call()).report["session"] == str(*puppet.pids)


@pytest.mark.parametrize(
    ("keys", "says"),
    [
        ({"secret_file": None}, "secret_file: add this key"),
        ({"fleet": {"advertise": "http://0.0.0.0:1"}}, "fleet.advertise: give an address at which"),
        (
            {"fleet": {"advertise": "http://a:1", "directory": "http://:hush@b"}},
            "fleet.directory: give redis://",
        ),
    ],
)
def test_a_mistake_in_the_fleets_keys_is_named(fleet, keys, says):
    fleet.add("a")
    fleet.config = {key: value for key, value in (fleet.config | keys).items() if value}
    assert says in run("check", "--offline", "--config", fleet.write(), env={"PORT": "1"}).stderr


@pytest.mark.parametrize("over", ["tls", "unix"])
async def test_replicas_reach_each_other_over_tls_or_a_unix_socket(fleet, monkeypatch, over):
    monkeypatch.chdir(fleet.directory)  # a socket's path must be short
    (authority := trustme.CA()).cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("both.pem")
    keys = {
        "tls": {
            "tls_cert": "both.pem",
            "tls_key": "both.pem",
            "fleet": {"advertise": "https://127.0.0.1:${PORT}", "ca_file": "ca.pem"},
        },
        "unix": {"listen": ["127.0.0.1:${PORT}", "unix:${PORT}"], "fleet": {"advertise": "unix:${PORT}"}},
    }
    fleet.add("a")
    first, second, _ = (Client(replica.url) for replica in fleet.start(**keys[over]).replicas)
    assert (await second.answer(await first.call(elicit()), accept())).report["answers"] == [accept()]


async def test_a_draining_replica_does_not_speak_for_state_that_is_anothers(fleet):
    fleet.add("a", {"sessions": "handles"})
    fleet.start(drain_timeout=600)
    legacy, modern = await fleet.at(0).legacy_client("a"), fleet.at(0).client("a")
    opening = {"name": "open_session"}
    call = {
        "name": "run",
        "arguments": (await modern.send("tools/call", opening)).result["structuredContent"],
    }
    await fleet.at(1).client("a").send("prompts/get", {"name": "p", "arguments": {"script": [elicit()]}})
    await fleet.at(1).drain()
    for refused in (
        await fleet.send_to(1, legacy).call(),
        await fleet.send_to(1, modern).send("tools/call", call),
    ):
        assert (refused.status, refused.why) == (503, ("draining", "not_run"))


async def test_a_sticky_caller_has_one_process_of_a_modern_server_whatever_its_clients_era(fleet):
    puppet = fleet.add("a", {"sessions": "sticky"}, era="modern")
    fleet.start_directory()
    fleet.start()
    for client in (
        await fleet.at(0).legacy_client("a"),
        await fleet.at(1).legacy_client("a"),
        fleet.at(2).client("a"),
    ):
        assert (await client.call()).report["session"] == str(*puppet.pids)


async def test_a_directory_that_comes_back_empty_costs_no_session(fleet):
    puppet = fleet.add("a", {"sessions": "single"})
    directory = fleet.start_directory()
    await fleet.start().at(0).client("a").call()
    directory.kill()
    directory.wait()
    fleet.start_directory()

    async def served():
        reply = await fleet.at(1).client("a").call()
        return "error" not in reply.body and reply

    reply = await eventually(served)
    assert reply.report["session"] == str(*puppet.pids)


async def test_a_frozen_holder_is_replaced_and_gives_up_its_process_when_it_wakes(fleet):
    puppet = fleet.add("a", {"sessions": "single"})
    fleet.start_directory()
    other = fleet.start().at(1).client("a")
    async with fleet.at(0).client("a").listen(toolsListChanged=True) as receive:
        await receive()
        fleet.replicas[0].process.send_signal(signal.SIGSTOP)
        try:
            lost = await other.post(other.call_request(), {"accept": "application/json"})
            assert lost.why == ("interrupted", "unknown")
            assert (await other.call()).report["session"] == str(puppet.pids[1])
        finally:
            fleet.replicas[0].process.send_signal(signal.SIGCONT)
        assert "result" in await receive()
    await eventually(lambda: not alive(puppet.pids[0]))
    assert (await fleet.at(0).client("a").call()).report["session"] == str(puppet.pids[1])
    assert len(puppet.pids) == 2


async def test_something_else_at_a_dead_homes_address_is_not_taken_for_it(fleet):
    puppet = fleet.add("a")
    client = await fleet.start().at(0).legacy_client("a")
    fleet.kill(0)
    stranger = HttpPuppet(puppet.home, {}, fleet.ports[0])
    try:
        for _ in range(3):
            assert (await fleet.send_to(1, client).call()).report
    finally:
        stranger.close()
    assert len(stranger.requests) == 1


async def test_a_hasty_next_does_not_shorten_the_wait_for_a_dead_replicas_lock(fleet):
    fleet.start_directory()
    fleet.add("a", {"sessions": "single", "queue_timeout": 30})
    fleet.config["servers"]["a"]["next"] = fleet.puppet().table | {"percent": 0, "queue_timeout": 0.2}
    fleet.start()
    assert (await fleet.at(0).client("a").call()).report
    fleet.kill(0)
    assert (await fleet.at(1).client("a").call()).report
