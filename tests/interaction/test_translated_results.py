"""What the bridge must add or reshape as it translates: `serverInfo`, sampling answers and a task's TTL."""

import json

import pytest

from tests.support.clients.modern import META, SAMPLE, SAMPLED, Client, accept, elicit
from tests.support.clients.tasks import WITH_TASKS, offering, start, until
from tests.support.puppet import INFO
from tests.support.waiting import advance

TEXT, MORE = {"type": "text", "text": "Paris"}, {"type": "text", "text": "France"}
IMAGE, AUDIO = ({"type": kind, "data": "AA==", "mimeType": f"{kind}/x"} for kind in ("image", "audio"))


def text(*lines):
    return {"type": "text", "text": "\n".join(lines)}


def server_of(result):
    return result["_meta"][META + "serverInfo"]


@pytest.mark.parametrize(
    ("revision", "given", "gotten"),
    [
        ("2025-11-25", [TEXT, IMAGE], [TEXT, IMAGE]),
        ("2025-06-18", [IMAGE], IMAGE),
        ("2025-06-18", [TEXT, MORE], text("Paris", "France")),
        ("2025-06-18", [TEXT, IMAGE], text("Paris", json.dumps(IMAGE))),
        ("2025-06-18", [], text()),
        ("2025-03-26", AUDIO, AUDIO),
        ("2024-11-05", AUDIO, text(json.dumps(AUDIO))),
    ],
)
async def test_a_sampling_answer_takes_the_form_of_the_servers_revision(
    rig, client_era, revision, given, gotten
):
    client = await rig(revision=revision).connect(client_era)
    reply = await client.converse(SAMPLE, answers=[SAMPLED | {"content": given}])
    assert reply.report["answers"] == [SAMPLED | {"content": gotten}]


async def test_each_round_of_the_first_call_names_the_server(rig):
    it = rig()
    first = await it.call(elicit(), elicit())
    again, second = await it.client.retry(first, {}), await it.answer(first, accept())
    assert [server_of(each.result) for each in (first, again, second)] == [INFO] * 3
    assert [set(question) for question in first.questions.values()] == [{"method", "params"}]


async def test_the_results_of_a_hosted_task_name_the_server(rig):
    client = Client(rig(**offering("legacy")).daemon.url, WITH_TASKS)
    task = await start(client, ["gate", "never"])
    params = {"taskId": task["taskId"], "inputResponses": {}}
    replies = [await client.send(f"tasks/{verb}", params) for verb in ("get", "update", "cancel")]
    assert [server_of(task), *(server_of(each.result) for each in replies)] == [INFO] * 4


async def test_the_results_that_handles_add_name_the_server(rig, era):
    it = rig("--sessions", "handles", era=era)
    opened, refused = await it.call(name="open_session"), await it.call()
    closed = await it.send(
        "tools/call", {"name": "close_session", "arguments": opened.result["structuredContent"]}
    )
    assert [server_of(each.result) for each in (opened, refused, closed)] == [INFO] * 3


GROWS = [["sleep", 1], ["set_task_ttl", 8000], ["sleep", 5]]


@pytest.mark.parametrize(
    ("era", "client_era"), [("legacy", "modern"), ("legacy", "legacy"), ("modern", "legacy")]
)
@pytest.mark.parametrize(
    ("script", "succeeds"),
    [(GROWS, True), ([*GROWS, ["sleep", 2.5]], False), ([["set_task_ttl", 500], ["sleep", 1.5]], False)],
    ids=["grows", "counts from the start", "shrinks"],
)
async def test_the_latest_ttl_bounds_a_task_that_the_bridge_follows(rig, era, client_era, script, succeeds):
    client = await rig("--call-timeout", 1, **offering(era, ttl=2000)).connect(client_era)
    reply = await client.call(*script, name="job")
    assert reply.report["answers"] == [] if succeeds else reply.why == ("timeout", "unknown")


async def test_a_hosted_task_shows_the_latest_ttl(rig):
    client = Client(rig("--call-timeout", 1, **offering("legacy", ttl=2000)).daemon.url, WITH_TASKS)
    task = await start(client, ["sleep", 1], ["set_task_ttl", 60_000], ["sleep", 5])
    assert (await until(client, task, status="completed"))["ttlMs"] == 60_000


async def test_a_process_is_kept_for_the_latest_ttl_of_its_own_task(rig, era):
    it = rig("--idle-timeout", 5, **offering(era, ttl=10_000))
    client = Client(it.daemon.url, WITH_TASKS) if era == "modern" else await it.legacy_client()
    task = await start(
        client, ["set_task_ttl", 90_000], ["sleep", 40], **({} if era == "modern" else {"task": {}})
    )
    await until(client, task, status="working")
    await advance(60)
    await until(client, task, status="completed")
    assert len(it.pids) == 1
