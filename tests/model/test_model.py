"""The pool and parking, under seeded interleavings of all that clients and a legacy server may do.

MCP_BRIDGE_MODEL_SEEDS=2000 runs more seeds (ten a second, so raise --timeout), and 1234:2000 starts at that
one. A failure prints the run's whole history.
"""

import os

import pytest

from tests.model import sabotage
from tests.model.history import Promise
from tests.model.simulation import simulate

USUAL_SEEDS = range(60)
SPARE_SEEDS = 300
CHOSEN = os.environ.get("MCP_BRIDGE_MODEL_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else USUAL_SEEDS

# Each must happen under some seed, or the promises were kept only for want of a chance to break them.
EVENTS = {
    *(f"{mode}, interactive {asks}" for mode in ("pooled", "sticky", "single") for asks in (True, "auto")),
    # Calls and questions
    "list",
    "progress",
    "ping answered",
    "server's result",
    "server's error",
    "first round",
    "later round",
    "questions gathered",
    "question withdrawn",
    "answer delivered",
    "question answered for the client",
    "uncertain question refused",
    "undeclared question refused",
    "missing capability",
    # Retries
    "partial retry",
    "retry without answers",
    "concurrent retry",
    "response repeated",
    "retry after a disconnect",
    "stale state",
    "state with the wrong caller",
    "state with the wrong arguments",
    "state with the wrong seal",
    # Cancels
    "disconnect",
    "parked call abandoned",
    "cancel",
    "question after a cancel",
    "cancelled call answered",
    "cancelled call never answered",
    "session reused after a cancel",
    # Sessions
    "calls side by side",
    "max_sessions reached",
    "parked call reclaimed",
    "crash",
    "reload with parked calls",
    "two generations at once",
    # The bridge's errors
    "busy, not_run",
    "expired, unknown",
    "interrupted, unknown",
    "invalid_answer, unknown",
    "server_exited, unknown",
    "start_failed, not_run",
    "timeout, unknown",
}


def events_of(seed):
    history = simulate(seed)
    if history.breaches:
        pytest.fail(history.report(), pytrace=False)
    return history.events.keys()


def test_the_promises_hold_however_events_interleave():
    missing = set(EVENTS)
    for seed in SEEDS:
        missing -= events_of(seed)
    # Any change to the bridge's task switches deals the seeds anew, and may leave out a rare event.
    for seed in range(SEEDS.stop, SEEDS.stop + SPARE_SEEDS):
        if missing:
            missing -= events_of(seed)
    assert not missing


def test_a_seed_always_goes_the_same_way():
    for seed in range(2):
        assert simulate(seed).trace == simulate(seed).trace


def is_noticed(promise):
    return any(promise in simulate(seed).broken for seed in range(SPARE_SEEDS))


def test_the_model_fails_if_a_leased_session_takes_another_call(monkeypatch):
    sabotage.share_leased_sessions(monkeypatch)
    assert is_noticed(Promise.LEASED)


def test_the_model_fails_if_a_cancelled_call_counts_as_finished(monkeypatch):
    sabotage.forget_cancelled_calls(monkeypatch)
    assert is_noticed(Promise.OWN_CALL)


def test_the_model_fails_if_an_uncertain_owner_is_guessed(monkeypatch):
    sabotage.guess_owners(monkeypatch)
    assert is_noticed(Promise.OWN_CALL)
