"""Mixed calls under faults: `python -m tests.benchmarks.soak [CALLS]`. It ends within 10 minutes.

Children are killed, deadlock, flood their output and send large results, and clients stall or vanish. It
fails on a misdelivered question or answer, a second run, an unanswered request, a cut result, a server that
does not heal, or growth in memory, descriptors or processes.
"""

import itertools
import json
import random
import statistics
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.benchmarks.wire import Wire, megabytes, scratch
from tests.support.clients.legacy import LegacyClient
from tests.support.clients.modern import accept
from tests.support.site import Site

SECONDS, WORKERS, KILL_EVERY = 540, 24, 2
KINDS = {"plain": 6970, "ask": 2850, "vanish": 140, "stall": 10, "large": 25, "flood": 4, "deadlock": 1}
ASKING = {"ask", "vanish", "stall"}
LARGE, MEMORY = 5_000_000, 2**26
ALLOWED = {"server_exited", "interrupted", "expired", "start_failed", "timeout"}  # what the faults can cause
SETTINGS = {"era": "legacy", "answer_timeout": 2, "call_timeout": 10, "idle_timeout": 15, "max_sessions": 64}
SERVERS = {
    "by-call": {"interactive": True},
    "by-turn": {"interactive": True, "lease": "turn"},
    "shared": {"interactive": False, "sessions": "single", "call_timeout": 2},  # only healing replaces it
}


def request_for(client, number, kind, pause=False):
    arguments = {"n": number, "kind": kind, "ask": kind in ASKING, "pause": pause}
    arguments["size"] = LARGE * (kind == "large")
    return client.request("tools/call", {"name": "run", "arguments": arguments})


class Soak:
    def __init__(self, site, calls):
        self.site, self.calls, self.deadline = site, calls, time.monotonic() + SECONDS
        self.numbers, self.outcomes, self.not_run, self.done = itertools.count(), [], [], threading.Event()

    def work(self, seed):
        chance, server = random.Random(seed), "by-turn" if seed % 3 == 0 else "by-call"
        client = LegacyClient(self.site.url(server)) if seed % 4 == 0 else self.site.client(server)
        wire, side = Wire(client), Wire(client)
        if legacy := isinstance(client, LegacyClient):
            wire.post(client.greeting())
            client.session = wire.response.headers["mcp-session-id"]
        try:
            while (
                (number := next(self.numbers)) < self.calls
                and time.monotonic() < self.deadline
                and not self.done.is_set()
            ):
                [kind] = chance.choices(list(KINDS), KINDS.values())
                request = request_for(client, number, kind, pause=kind == "vanish" and chance.random() < 0.5)
                reply = (
                    self.as_legacy(wire, side, request, kind)
                    if legacy
                    else self.as_modern(wire, request, kind)
                )
                self.judge(number, kind, reply)
        except BaseException:
            self.done.set()
            raise

    def answer_to(self, request, question, kind):
        number = request["params"]["arguments"]["n"]
        assert question["params"]["message"] == str(number), f"call {number} got the question {question}"
        time.sleep(SETTINGS["answer_timeout"] + 0.5 if kind == "stall" else 0)
        return accept(str(number))

    def as_modern(self, wire, request, kind):
        if request["params"]["arguments"]["pause"]:
            wire.begin(request)
            time.sleep(0.02)
            return wire.close()
        asked = wire.post(request)
        if "inputRequests" not in asked.get("result", {}):
            return asked
        [question] = asked["result"]["inputRequests"].values()
        answer = self.answer_to(request, question, kind)
        return None if kind == "vanish" else wire.post(wire.retry(request, asked, answer))

    def as_legacy(self, wire, side, request, kind):
        response = wire.begin(request).getresponse()
        if response.headers["content-type"] == "application/json":
            return json.loads(response.read())
        reply = None
        for message in (json.loads(line[6:]) for line in response if line.startswith(b"data: {")):
            if message.get("method") == "elicitation/create":
                answer = self.answer_to(request, message, kind)
                if kind == "vanish":
                    side.post(
                        {
                            "jsonrpc": "2.0",
                            "method": "notifications/cancelled",
                            "params": {"requestId": request["id"]},
                        }
                    )
                    return wire.close()
                side.post({"jsonrpc": "2.0", "id": message["id"], "result": answer})
            elif "method" not in message:
                reply = message
        assert reply, "a stream ended with no response"
        return reply

    def judge(self, number, kind, reply):
        if reply is None:
            outcome = "abandoned"
        elif "error" in reply:
            outcome = reply["error"]["data"]["reason"]
            assert outcome in ALLOWED, reply
            self.not_run += [number] * (reply["error"]["data"]["outcome"] == "not_run")
        else:
            got = reply["result"]["content"][0]["text"]
            outcome = "ok" if got == f"{number}:{number if kind in ASKING else ''}" else "gave up asking"
            assert len(reply["result"]["padding"]) == LARGE * (kind == "large")
            assert outcome == "ok" or got == f"{number}:cancel", (number, got)
        self.outcomes.append(outcome)

    def deadlock(self):
        """Deadlocks a process that all calls share, again and again. Returns how often it healed."""
        wire, healed = Wire(self.site.client("shared")), 0
        while not self.done.wait(1):
            hung = wire.post(request_for(wire.client, next(self.numbers), "deadlock"))
            assert hung["error"]["data"]["reason"] == "timeout", hung
            tries = (wire.post(request_for(wire.client, next(self.numbers), "plain")) for _ in range(5))
            assert any("result" in reply for reply in tries), "a deadlocked server was not replaced"
            healed += 1
        return healed

    def disturb(self):
        """Returns samples of the bridge's memory, descriptors and children, one before each kill."""
        bridge, chance, samples = psutil.Process(self.site.daemon.process.pid), random.Random(0), []
        while not self.done.wait(KILL_EVERY):
            with suppress(psutil.NoSuchProcess, IndexError):
                children = [child for child in bridge.children() if child.cmdline()[-1].startswith("by-")]
                samples.append((megabytes(self.site.daemon), bridge.num_fds(), len(children)))
                chance.choice(children).kill()
        return samples


def main(calls):
    with scratch(Site) as site, ThreadPoolExecutor(WORKERS + 2) as threads:
        journal, server = site.directory / "runs", Path(__file__).with_name("soak_server.py")
        for name, own in SERVERS.items():
            command = {"command": sys.executable, "args": ["-I", "-S", str(server), str(journal), name]}
            site.config["servers"][name] = command | SETTINGS | own
        soak, began = Soak(site.start(max_memory_bytes=MEMORY), calls), time.monotonic()
        killer, healer = threads.submit(soak.disturb), threads.submit(soak.deadlock)
        try:
            list(threads.map(soak.work, range(WORKERS)))
        finally:
            soak.done.set()
        samples, runs = killer.result(), Counter(map(int, journal.read_text().split()))
        print(f"{len(soak.outcomes):,} calls in {time.monotonic() - began:.0f} s, with {len(samples)} kills:")
        print(f"  {dict(Counter(soak.outcomes))}; the shared process healed {healer.result()} times")
        assert max(runs.values()) == 1, "a call ran twice"
        assert not runs.keys() & set(soak.not_run), "a call that was said not to have run did"
        assert "Traceback" not in site.daemon.log
        # Responses are kept for a minute, or 5 for a legacy stream, so the store is still filling at first.
        quarter = max(len(samples) // 4, 1)
        for name, column in zip(("MB", "descriptors", "children"), zip(*samples, strict=True), strict=True):
            medians = [
                statistics.median(column[start : start + quarter])
                for start in range(0, len(column) - quarter + 1, quarter)
            ]
            print(f"  {name}, by quarter: {', '.join(f'{each:.0f}' for each in medians)}")
            assert medians[-1] <= 1.15 * medians[len(medians) // 2] + 2, f"{name} grew"


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
