"""Ways to break one rule of the bridge, which the model must notice."""

import random

from msgspec import structs

from bridge.core.errors import BridgeError
from bridge.core.interface import ANONYMOUS
from bridge.http.exchange import Exchange
from bridge.routing.follow_ups import FollowUps
from bridge.routing.rollout import Rollout
from bridge.upstream.connection import Connection
from bridge.upstream.era_recovery import EraRecovery
from bridge.upstream.legacy.question_router import QuestionRouter
from bridge.upstream.legacy.turns import Turns
from bridge.upstream.modern.call import ModernCall
from bridge.upstream.pool.key import Offers
from bridge.upstream.pool.lease import LeaseTable


class _Forgetful(dict):
    def __setitem__(self, key, value):
        pass


def _fix(monkeypatch, attribute, value):
    """Every session's `LeaseTable` has this value, whatever the bridge assigns."""
    assert hasattr(LeaseTable(), attribute)
    monkeypatch.setattr(LeaseTable, attribute, property(lambda _: value, lambda *_: None), raising=False)


def share_leased_sessions(monkeypatch):
    _fix(monkeypatch, "asking", 0)


def forget_cancelled_calls(monkeypatch):
    _fix(monkeypatch, "cancelled", _Forgetful())


def guess_owners(monkeypatch):
    def oldest(leases, params, via_request, may_be_waiting=True):
        unfinished = [*leases.live.values(), *leases.cancelled.values()]
        return next((lease for lease in unfinished if lease.may_ask and lease.running), None)

    monkeypatch.setattr(LeaseTable, "owner", oldest)


def answer_out_of_turn(monkeypatch):
    async def at_once(turns, lease):
        pass

    monkeypatch.setattr(Turns, "wait_to_answer", at_once)


def answer_without_taking_the_turn(monkeypatch):
    real, answered = Turns.wake, set()

    async def at_once(turns, lease):
        answered.add(lease)

    def unless_answered(turns, lease):
        if lease in answered:
            answered.remove(lease)
        else:
            real(turns, lease)

    monkeypatch.setattr(Turns, "wait_to_answer", at_once)
    monkeypatch.setattr(Turns, "wake", unless_answered)


def overlook_withdrawals(monkeypatch):
    real = QuestionRouter.on_cancelled

    def unnoticed(router, notification):
        turns, router.turns = router.turns, None
        real(router, notification)
        router.turns = turns

    monkeypatch.setattr(QuestionRouter, "on_cancelled", unnoticed)


def share_legacy_clients_sessions(monkeypatch):
    real = Offers.legacy_key

    def one_for_all(offers, *args):
        key = real(offers, *args)
        return structs.replace(key, client_session=b"anyone") if key.client_session else key

    monkeypatch.setattr(Offers, "legacy_key", one_for_all)


def send_rounds_twice(monkeypatch):
    real = ModernCall._send

    async def twice(call, retry):
        if retry:
            await real(call, retry)
        return await real(call, retry)

    monkeypatch.setattr(ModernCall, "_send", twice)


def trust_the_words_of_a_refusal(monkeypatch):
    async def always(*arguments):
        return True

    monkeypatch.setattr(EraRecovery, "refuses_all", always)


def say_not_run_after_a_round(monkeypatch):
    monkeypatch.setattr(BridgeError, "as_maybe_run", lambda error: error)


def swallow_cancels(monkeypatch):
    monkeypatch.setattr(Connection, "cancel", lambda connection, pending: None)


def keep_the_room_of_requests(monkeypatch):
    monkeypatch.setattr(Exchange, "release", lambda exchange: None)


def send_retries_to_the_current_side(monkeypatch):
    real = Rollout.source

    def current(rollout, origin):
        found = real(rollout, origin)
        return rollout.current if found is rollout.next else found

    monkeypatch.setattr(Rollout, "source", current)


def draw_a_side_for_every_call(monkeypatch):
    real = Rollout.side_of

    def drawn(rollout, client, lot=None):
        if client.client_session or (rollout.share and client.caller.name in rollout.share.callers):
            return real(rollout, client, lot)
        return real(rollout, structs.replace(client, caller=ANONYMOUS), random.random())

    monkeypatch.setattr(Rollout, "side_of", drawn)


def stop_sides_with_open_rounds(monkeypatch):
    monkeypatch.setattr(FollowUps, "expected", False)
