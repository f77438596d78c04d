"""A small model of every reason for sending a call again, over HTTP: under seeded faults, no call runs twice.

`tests/model/` does the same for commands, with all the other promises.
"""

import random
from collections import Counter

import pytest
import trio

from tests.support.clients.legacy import LegacyClient
from tests.support.puppet.intercept import error_body
from tests.support.waiting import gather

# What a server may say of a request that it has not run. A tool that has run may fail in the same words.
WORDS = ["initialize is required", "Session not found", "Missing session ID", "Unauthorized"]


class Faults:
    """Stands before the puppet. It refuses sessions and eras, and lets tools fail after they have run."""

    def __init__(self, it, rng):
        self.it, self.rng = it, rng
        self.runs, self.sent = Counter(), Counter()
        self.refuses_modern_calls = rng.choice([None, 200, 400])
        it.http.intercept = self.intercept

    def strike(self):
        rng, http = self.rng, self.it.http
        match rng.randrange(4):
            case 0:
                http.unknown_session = rng.choice([400, 401, 404, 410]), error_body("Session not found")
                http.forget()
            case 1:
                self.refuses_modern_calls = rng.choice([None, 200, 400])
            case 2:
                self.it.become(rng.choice(["legacy", "modern"]))

    def intercept(self, request):
        message = request.message
        if message.get("method") != "tools/call":
            return False
        tag, is_modern = message["params"]["name"], "mcp-method" in request.headers
        self.sent[tag] += 1
        if is_modern and self.refuses_modern_calls:
            request.answer(self.refuses_modern_calls, error_body(WORDS[0], -32600, message["id"]))
            return True
        is_known = is_modern or request.headers.get("mcp-session-id") in self.it.http.sessions
        if tag.startswith("call") and is_known and self.rng.random() < 0.3:
            self.runs[tag] += 1
            body = error_body(
                self.rng.choice(WORDS), self.rng.choice([-32600, -32000, -32001]), message["id"]
            )
            request.answer(self.rng.choice([200, 200, 400, 404, 500]), body)
            return True
        return False


async def run_seed(rig, seed):
    """Returns how many calls were sent more than once."""
    rng = random.Random(seed)
    flags = "--era", rng.choice(["auto", "client"]), "--sessions", rng.choice(["pooled", "sticky", "single"])
    it = rig(*flags, over="http", both="first")
    faults, not_run = Faults(it, rng), set()

    async def call(tag, pause, is_legacy, needs):
        await trio.sleep(pause)
        if rng.random() < 0.4:
            faults.strike()
        client = await LegacyClient(it.daemon.url).initialize() if is_legacy else it.client
        reply = await client.call(["mark", tag], *needs, name=tag)
        if '"not_run"' in reply.text:
            not_run.add(tag)

    needs = [[], [], [["needs", "legacy"]], [["needs", "modern"]]]
    tags = [f"call-{number}" for number in range(20)]
    await gather(*(call(tag, rng.randrange(8), rng.random() < 0.4, rng.choice(needs)) for tag in tags))
    runs = faults.runs + Counter(entry["mark"] for entry in it.journal if entry.get("mark") in tags)
    assert {tag: count for tag, count in runs.items() if count > (tag not in not_run)} == {}, seed
    return sum(faults.sent[tag] > 1 for tag in tags)


@pytest.mark.parametrize("first", range(0, 30, 5))
async def test_no_resend_runs_a_call_twice(rig, first):
    assert sum([await run_seed(rig, seed) for seed in range(first, first + 5)]) > 0
