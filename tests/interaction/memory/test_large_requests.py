"""The room for large requests: who waits for it, who is refused, and when it comes back.

Here one holder's share is four requests of a megabyte.
"""

import itertools
import json
from collections import defaultdict
from contextlib import suppress

import httpx2
import pytest
import trio

from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import SAMPLE, SAMPLED, Client, Reply
from tests.support.observe import memory_in_use
from tests.support.site import bearer
from tests.support.waiting import advance, background, eventually, gather, settle

MB = 1_000_000
BOUND = 32 * MB
JUST_LARGE = 64 * 2**10 + 1
TOKENS = {"tokens": {"ada": "ada", "bob": "bob", "cyd": "cyd"}}

EVERY_CLIENT = pytest.mark.parametrize("kind", ["modern", "legacy", "sse"])
LEGACY_CLIENTS = pytest.mark.parametrize("kind", ["legacy", "sse"])


class SseClient(LegacyClient):
    """A client of HTTP+SSE, whose `post` waits for the response to come on the stream."""

    async def listen_to_stream(self, task_status):
        self.stream_scope, self._replies, self._arrived = trio.CancelScope(), {}, defaultdict(trio.Event)
        with self.stream_scope, suppress(httpx2.RemoteProtocolError):
            async with self.open({}, content=b"", method="GET") as response:
                async for line in response.aiter_lines():
                    if line.startswith("data: /"):
                        self.url = str(httpx2.URL(self.url).join(line[6:]))
                        task_status.started()
                    elif line.startswith("data: ") and (id := id_of(json.loads(line[6:]))):
                        self._replies[id] = line[6:]
                        self._arrived[id].set()

    async def initialize(self):
        assert (await self.post(self.greeting())).result
        return self

    async def post(self, request, headers=None, content=None):
        reply = await super().post(request, headers, content)
        if reply.status != 202 or not (id := id_of(request)):
            return reply
        await self._arrived[id].wait()
        return Reply(request, 202, httpx2.Headers(), self._replies[id])


def id_of(message):
    """A batch goes by the lowest id in it."""
    return min(each["id"] for each in message) if isinstance(message, list) else message.get("id")


def padded(message, size):
    """Return the message as exactly `size` bytes."""
    text = json.dumps(message)
    assert len(text) <= size
    return text.replace('"script"', '"pad": "%s", "script"' % ("x" * (size - len(text) - 11)), 1).ljust(size)


class HeldCall:
    """A call that waits at a gate of its own in the server, unless it was refused."""

    def __init__(self, client, request, gate):
        self.client, self.request, self.gate = client, request, gate
        self.reply, self.scope = None, trio.CancelScope()

    async def run(self, size):
        with self.scope:
            self.reply = await self.client.post(self.request, content=padded(self.request, size))

    async def finish(self):
        self.client.puppet.open(self.gate)
        assert (await eventually(lambda: self.reply)).report


class Scene:
    """A bridge, and clients of one kind that fill its budgets."""

    def __init__(self, site, machine, kind):
        self.site, self._machine, self._kind = site, machine, kind
        site.config["max_memory_bytes"] = BOUND
        self._puppets, self._gates = {}, map(str, itertools.count())

    def add(self, name, max_message_bytes=MB, **options):
        keys = {"interactive": False, "max_message_bytes": max_message_bytes, "queue_timeout": 0.5}
        self._puppets[name] = self.site.add(name, keys, **options)
        return self._puppets[name]

    async def connect(self, server, token=None, *, kind=None, initialize=True, **options):
        url, kind = self.site.url(server), kind or self._kind
        if kind == "sse":
            client = SseClient(url.removesuffix("mcp") + "sse", headers=bearer(token), **options)
            await self._machine.nursery.start(client.listen_to_stream)
        else:
            client = (Client if kind == "modern" else LegacyClient)(url, headers=bearer(token), **options)
        client.puppet = self._puppets[server]
        return await client.initialize() if initialize and kind != "modern" else client

    async def send(self, client, size):
        gate = next(self._gates)
        call = HeldCall(client, client.call_request(["gate", gate]), gate)
        self._machine.nursery.start_soon(call.run, size)
        await eventually(lambda: call.reply or client.puppet.marks(f"at {gate}"))
        await settle()
        return call

    async def hold(self, client, *sizes):
        calls = [await self.send(client, size) for size in sizes]
        assert [call.reply for call in calls] == [None] * len(sizes)
        return calls

    async def is_refused(self, client, size):
        call = await self.send(client, size)
        if not call.reply:
            await call.finish()
            return False
        assert (call.reply.status, call.reply.why) == (503, ("busy", "not_run"))
        assert "Too many large requests" in call.reply.error["message"]
        assert not client.puppet.marks(f"at {call.gate}")
        return True

    async def assert_room_is(self, client, *sizes):
        """These fit at once, and nothing large fits beside them."""
        calls = await self.hold(client, *sizes)
        assert await self.is_refused(client, JUST_LARGE)
        for call in calls:
            await call.finish()

    async def assert_all_room_is_free(self):
        await settle()
        assert await memory_in_use(self.site.daemon) == {}
        await self.assert_room_is(await self.connect("a"), MB, MB, MB, MB)


@pytest.fixture
def scene(site, machine, kind):
    return Scene(site, machine, kind)


async def one_server(scene, **options):
    scene.add("a")
    scene.site.start()
    return await scene.connect("a", **options)


# Whose room it is


@EVERY_CLIENT
async def test_a_slow_large_call_to_one_server_takes_no_room_from_a_server_with_a_low_limit(scene):
    scene.add("a", 32 * MB)
    scene.add("b")
    scene.site.start()
    await scene.hold(await scene.connect("a"), 5 * MB)
    await scene.hold(await scene.connect("b"), 100_000, MB)


@EVERY_CLIENT
async def test_a_full_server_takes_small_calls_and_leaves_room_for_another(scene):
    scene.add("a")
    scene.add("b")
    scene.site.start()
    await scene.hold(client := await scene.connect("a"), MB, MB, MB, MB)
    assert await scene.is_refused(client, JUST_LARGE)
    assert not await scene.is_refused(client, JUST_LARGE - 1)
    await scene.assert_room_is(await scene.connect("b"), MB, MB)


@EVERY_CLIENT
async def test_each_caller_leaves_as_much_as_it_takes(scene):
    scene.add("a")
    scene.site.start(auth=TOKENS)
    ada, ada_again, bob, cyd = [await scene.connect("a", name) for name in ("ada", "ada", "bob", "cyd")]
    first, *_ = await scene.hold(ada, MB, MB, MB, MB)
    began = trio.current_time()
    assert await scene.is_refused(ada_again, JUST_LARGE)
    assert trio.current_time() - began < 0.5  # a caller with all its share does not wait
    on_bob = await scene.hold(bob, MB, MB)
    assert await scene.is_refused(bob, JUST_LARGE)
    await scene.assert_room_is(cyd, MB)
    for call in first, *on_bob:
        await call.finish()
    await scene.assert_room_is(ada, MB)


@EVERY_CLIENT
async def test_many_requests_at_once_wait_their_turn_and_all_run(scene):
    async def call():
        request = client.call_request(["sleep", 1])
        return await client.post(request, content=padded(request, MB))

    puppet = scene.add("a")
    scene.site.config["servers"]["a"]["queue_timeout"] = 30
    scene.site.start()
    client = await scene.connect("a")
    assert all(reply.report for reply in await gather(*(call() for _ in range(20))))
    assert puppet.runs == 20
    await settle()
    assert await memory_in_use(scene.site.daemon) == {}


@pytest.mark.parametrize("kind", ["modern"])
async def test_a_reload_of_the_bound_lets_in_a_request_that_waits(scene, machine):
    puppet = scene.add("a")
    scene.site.config["servers"]["a"]["queue_timeout"] = 30
    scene.site.start()
    await scene.hold(client := await scene.connect("a"), MB, MB, MB, MB)
    machine.nursery.start_soon(HeldCall(client, client.call_request(), "none").run, MB)
    await advance(5)
    assert (puppet.runs, (await scene.site.metrics())['memory_waiting{use="requests"}']) == (4, 1)
    scene.site.config["max_memory_bytes"] = 2 * BOUND
    await scene.site.reload()
    await settle()
    assert puppet.runs == 5


@pytest.mark.parametrize("kind", ["modern"])
async def test_a_request_that_is_larger_than_the_bound_still_runs_by_itself(scene):
    scene.add("a", 4 * MB)
    scene.site.start(max_memory_bytes=2 * MB)
    await scene.assert_room_is(await scene.connect("a"), 4 * MB)


# When it comes back. A disconnect in mid-upload needs a socket, and is in tests/system/test_limits.py.


@EVERY_CLIENT
async def test_the_room_comes_back_after_calls_that_succeed_or_that_find_no_room(scene):
    client = await one_server(scene)
    calls = await scene.hold(client, MB, MB, MB, MB)
    assert await scene.is_refused(client, MB)
    for call in calls:
        await call.finish()
    await scene.assert_all_room_is_free()


@EVERY_CLIENT
async def test_the_room_comes_back_after_requests_that_are_refused_or_fail(scene):
    async def error_for(request, size=MB, spoil=str):
        return (await client.post(request, content=spoil(padded(request, size)))).error

    client = await one_server(scene)
    assert (await error_for(client.call_request(), spoil=lambda text: text[:-1]))["code"] == -32700
    assert (await error_for(client.call_request(), MB + 1))["data"]["reason"] == "too_large"
    assert (await error_for(client.request("vendor/none", {"script": []})))["code"] == -32601
    assert (await error_for(client.call_request(["finish", {"error": {"code": 7, "message": ""}}])))[
        "code"
    ] == 7
    assert (await error_for(client.call_request(["exit"])))["data"]["outcome"] == "unknown"
    await scene.assert_all_room_is_free()


@EVERY_CLIENT
async def test_the_room_comes_back_when_a_call_is_cancelled(scene, kind):
    client = await one_server(scene)
    for call in await scene.hold(client, MB, MB, MB, MB):
        if kind == "modern":
            call.scope.cancel()
        else:
            await client.tell("notifications/cancelled", requestId=call.request["id"])
    await scene.assert_all_room_is_free()


@LEGACY_CLIENTS
async def test_a_batch_counts_once_and_until_its_last_call_has_ended(scene, kind):
    client = await one_server(scene, revision="2025-03-26")
    batch = [client.call_request(["gate", gate]) for gate in ("first", "first", "last")]
    batch.append(client.request("ping"))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.post, batch, None, padded(batch, MB))
        await client.puppet.reached("last")
        await scene.assert_room_is(client, MB, MB, MB)
        client.puppet.open("first")
        await scene.site.until("a", running=1)
        await scene.assert_room_is(client, MB, MB, MB)
        client.puppet.open("last")
    await scene.assert_all_room_is_free()


@LEGACY_CLIENTS
async def test_the_room_comes_back_when_a_client_ends_its_session_in_mid_call(scene, kind):
    client = await one_server(scene)
    await scene.hold(client, MB, MB, MB, MB)
    if kind == "sse":
        client.stream_scope.cancel()
    else:
        assert (await client.delete()).status == 200
    await scene.assert_all_room_is_free()


@pytest.mark.parametrize("kind", ["sse"])
@pytest.mark.parametrize(
    ("small_ones", "posts_give_up"),
    [(0, False), (14, False), (14, True)],  # the queue has 16 places
    ids=["queued", "waiting for a place", "gave up waiting for a place"],
)
async def test_the_room_comes_back_when_a_stream_closes_with_messages_queued(
    scene, small_ones, posts_give_up
):
    async def post(request, size):
        await LegacyClient.post(client, request, content=padded(request, size))

    puppet = scene.add("a", on={"initialize": [["gate", "start"]]})
    scene.site.start()
    client = await scene.connect("a", initialize=False)
    await LegacyClient.post(client, client.greeting())
    await puppet.reached("start")
    async with trio.open_nursery() as nursery:
        for size in [1000] * small_ones + [MB] * 4:
            nursery.start_soon(post, client.call_request(), size)
            await settle()
        assert await memory_in_use(scene.site.daemon) == {"requests": 4 * MB}
        (nursery.cancel_scope if posts_give_up else client.stream_scope).cancel()
    await settle()
    client.stream_scope.cancel()
    await settle()
    puppet.open("start")
    await scene.assert_all_room_is_free()
    assert puppet.runs == 4


async def test_a_request_that_a_url_has_taken_counts_once(site, era):
    puppet = site.add("a", {"interactive": False}, over="http", era=era, json=True)
    client = site.start().client("a")
    async with background(client.post(client.call_request(["gate", "never"], meta={"pad": "x" * MB}))):
        await puppet.reached("never")
        assert MB < (await memory_in_use(site.daemon))["requests"] < 1.1 * MB


# Answers

ANSWER = SAMPLED | {"content": {"type": "text", "text": "x" * 70_000}}


async def test_a_callers_own_large_calls_do_not_keep_out_their_answers(site, era):
    site.add("a", era=era, over="http")
    site.start(auth={"tokens": {"ada": "t"}}, max_memory_bytes=2_400_000)  # two calls fill the share
    client = await site.legacy_client("a", "t")
    one, two, three = (client.call_request(SAMPLE, meta={"pad": "x" * 170_000}) for _ in range(3))
    async with client.stream(one) as first:
        question = await first()
        async with client.stream(two) as second:
            await second()
            only_looks_like_one = {"result": {}} | three
            assert (await client.post(only_looks_like_one)).why == ("busy", "not_run")
            await client.respond(question, ANSWER)
            assert json.loads((await first())["result"]["content"][0]["text"])["answers"] == [ANSWER]


@pytest.mark.parametrize("kind", ["modern"])
async def test_a_modern_clients_retry_gets_in_when_its_share_is_full(scene):
    scene.add("a")
    scene.site.config["servers"]["a"]["interactive"] = True
    scene.site.start(auth=TOKENS)
    client = await scene.connect("a", "ada")
    asked = await client.send(
        "tools/call", {"name": "run", "arguments": {"script": [SAMPLE], "x": "x" * 500_000}}
    )
    await scene.hold(client, MB, MB, MB, MB)
    assert await scene.is_refused(client, JUST_LARGE)
    assert (await client.answer(asked, ANSWER)).report["answers"] == [ANSWER]
