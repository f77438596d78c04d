"""The promises, under seeded interleavings of all that clients, servers and rollouts of both eras may do.

MCP_BRIDGE_MODEL_SEEDS=2000 runs more seeds, at a few a second, and 1234:2000 starts at that one. A failure
prints the run's whole history.
"""

import os

import pytest

from tests.model import sabotage
from tests.model.events import EVENTS
from tests.model.history import Promise
from tests.model.simulation import simulate

USUAL_SEEDS = range(200)
SPARE_SEEDS = 300
CHOSEN = os.environ.get("MCP_BRIDGE_MODEL_SEEDS")
SEEDS = range(*map(int, CHOSEN.split(":"))) if CHOSEN else USUAL_SEEDS


def events_of(seed):
    history = simulate(seed)
    if history.breaches:
        pytest.fail(history.report(), pytrace=False)
    return history.events.keys()


@pytest.mark.timeout(len(SEEDS) + SPARE_SEEDS)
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
    for seed in range(10):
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


def test_the_model_fails_if_an_answer_does_not_wait_for_its_turn(monkeypatch):
    sabotage.answer_out_of_turn(monkeypatch)
    assert is_noticed(Promise.LEASED)


def test_the_model_fails_if_an_answered_call_still_counts_as_waiting(monkeypatch):
    sabotage.answer_without_taking_the_turn(monkeypatch)
    assert is_noticed(Promise.OWN_CALL)


def test_the_model_fails_if_a_call_that_withdraws_its_question_still_counts_as_waiting(monkeypatch):
    sabotage.overlook_withdrawals(monkeypatch)
    assert is_noticed(Promise.OWN_CALL)


def test_the_model_fails_if_two_legacy_clients_share_an_upstream_session(monkeypatch):
    sabotage.share_legacy_clients_sessions(monkeypatch)
    assert is_noticed(Promise.OWN_SESSION)


def test_the_model_fails_if_a_modern_servers_round_is_sent_twice(monkeypatch):
    sabotage.send_rounds_twice(monkeypatch)
    assert is_noticed(Promise.ONCE)


def test_the_model_fails_if_a_call_changes_era_on_the_word_of_an_error(monkeypatch):
    sabotage.trust_the_words_of_a_refusal(monkeypatch)
    assert is_noticed(Promise.ONCE)


def test_the_model_fails_if_a_legacy_client_is_told_not_run_after_a_round(monkeypatch):
    sabotage.say_not_run_after_a_round(monkeypatch)
    assert is_noticed(Promise.ONCE)


def test_the_model_fails_if_a_cancel_never_reaches_the_server(monkeypatch):
    sabotage.swallow_cancels(monkeypatch)
    assert is_noticed(Promise.ANSWERED)


def test_the_model_fails_if_a_request_keeps_its_room_in_memory(monkeypatch):
    sabotage.keep_the_room_of_requests(monkeypatch)
    assert is_noticed(Promise.BOUNDED)


def test_the_model_fails_if_a_retry_goes_to_the_other_side_of_a_rollout(monkeypatch):
    sabotage.send_retries_to_the_current_side(monkeypatch)
    assert is_noticed(Promise.SIDE)


def test_the_model_fails_if_a_named_caller_changes_sides(monkeypatch):
    sabotage.draw_a_side_for_every_call(monkeypatch)
    assert is_noticed(Promise.SIDE)


def test_the_model_fails_if_a_side_is_stopped_while_its_round_is_open(monkeypatch):
    sabotage.stop_sides_with_open_rounds(monkeypatch)
    assert is_noticed(Promise.ANSWERED)
