"""The promises of a rollout: which side may take a new call, and which a retry."""

import itertools

import trio

from tests.model.history import Promise

_ANY_LOT = (0, 100)
_HANDOVER = 15  # seconds for a removed side's clients to answer, once a new `single` side waits for it
_INSTANT = 1e-6  # for the rounding in sums of seconds


def _identity(call):
    """What keeps a call's side. An anonymous modern call has nothing, and draws its own lot."""
    return call.caller or (call.session and call.session.name)


def judge_first_side(history, attempt, side):
    """A call that waited through a reload may go by the plan of any moment of its wait."""
    call, plans = attempt.call, history.plans_since(attempt.began)
    lots = history.lots.get(who := _identity(call), _ANY_LOT)
    possible = [found for plan in plans if (found := _lots_that_lead_to(side, plan, call.caller, lots))]
    history.require(possible, Promise.SIDE, "a call on the wrong side", call.tag, side.number, lots)
    if not possible or len(plans) > 1 or plans[0].next is None:
        return
    if who:
        history.lots[who] = possible[0]
    if call.caller in plans[0].callers:
        history.note("caller named for next", call.tag)
    elif 0 < plans[0].percent < 100:
        kind = "caller" if call.caller else f"anonymous {'legacy' if call.session else 'modern'} client"
        history.note(f"{kind} drawn for {'next' if side is plans[0].next else 'current'}", call.tag)


def _lots_that_lead_to(side, plan, caller, lots):
    """Narrow the range in which a caller's lot must lie, or return None if no lot leads to this side.

    The model does not know the bridge's hash. It knows only that each caller has one lot from 0 to 100 for
    the whole run, and goes to `next` when that is under `percent`.
    """
    low, high = lots
    if plan.next is None or caller in plan.callers:
        return lots if side is plan.sides[-1] else None
    if side is plan.next:
        high = min(high, plan.percent)
    elif side is plan.current:
        low = max(low, plan.percent)
    else:
        return None
    return (low, high) if low < high else None


def judge_retry_side(history, attempt, side):
    round, plan, tag = attempt.round, history.plan, attempt.call.tag
    if side is not round.side:
        # Outside a rollout, the same command under new settings is still the same server.
        heir = side.command == round.side.command and not round.in_rollout and may_be_gone(history, attempt)
        history.require(heir, Promise.SIDE, "a retry on another side", tag, round.side.number, side.number)
    elif side not in plan.sides:
        history.note(f"{attempt.call.pairing}: retry on a side that has been removed", tag)
    elif plan.next:
        lots = history.lots.get(_identity(attempt.call), _ANY_LOT)
        if not _lots_that_lead_to(side, plan, attempt.call.caller, lots):
            history.note(f"{attempt.call.pairing}: retry on the side that its caller has left", tag)


def may_be_gone(history, attempt):
    """A side that has been removed must stay until its open rounds have each had one retry answered."""
    round = attempt.round
    if round is None or round.side in history.plan.sides:
        return False
    is_done = any(each.over_at is not None and not each.cancelled for each in round.retries)
    return is_done or is_out_of_time(history, round.side)


def is_out_of_time(history, side):
    """Whether a removed side may stop waiting for its clients, so that a `single` one can start."""
    has_begun = False
    for before, plan in itertools.pairwise(history.plans):
        has_begun |= side in before.sides
        is_awaited = any(new.sessions == "single" and new not in before.sides for new in plan.sides)
        if has_begun and is_awaited and side not in plan.sides:
            return trio.current_time() + _INSTANT >= before.until + _HANDOVER
    return False
