"""Budgets, and the reservations that large requests hold in them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bridge.core.interface import ANONYMOUS, Caller
from bridge.core.limits import SMALL_MESSAGE_BYTES, Budget, OverBudget, Reservation

ADA, BOB = Caller("ada"), Caller("bob")
LARGE = SMALL_MESSAGE_BYTES + 1


def refusal(budget, caller, amount):
    """Take the amount and return None, or return the scope that had no room."""
    try:
        budget.take(caller, amount)
    except OverBudget as full:
        return full.scope
    return None


def assert_free(budget, amount):
    assert refusal(budget, ANONYMOUS, amount + 1)
    budget.take(ANONYMOUS, amount)
    budget.give_back(ANONYMOUS, amount)


def test_the_anonymous_caller_may_take_everything():
    budget = Budget(10, "server")
    assert [refusal(budget, ANONYMOUS, amount) for amount in (5, 5, 1)] == [None, None, "server"]


def test_a_named_caller_may_take_half_and_again_what_it_gives_back():
    budget = Budget(10, "server")
    assert [refusal(budget, ADA, amount) for amount in (3, 2, 1)] == [None, None, "caller"]
    assert refusal(budget, BOB, 5) is None
    budget.give_back(ADA, 2)
    assert refusal(budget, ADA, 2) is None


def test_a_named_caller_may_take_one_item_of_any_size_that_fits():
    budget = Budget(10, "server")
    assert [refusal(budget, ADA, amount) for amount in (11, 9, 1)] == ["server", None, "caller"]


def test_a_lowered_limit_refuses_until_enough_has_been_given_back():
    (budget := Budget(10, "server")).take(ANONYMOUS, 8)
    budget.limit = 4
    assert refusal(budget, ANONYMOUS, 1) == "server"
    budget.give_back(ANONYMOUS, 5)
    assert_free(budget, 1)


def test_a_refusal_by_the_outer_budget_names_it_and_takes_nothing():
    process = Budget(10, "process")
    one, other = Budget(8, "server", process), Budget(8, "server", process)
    one.take(ANONYMOUS, 8)
    assert refusal(other, ANONYMOUS, 3) == "process"
    one.give_back(ANONYMOUS, 8)
    assert_free(other, 8)


@given(
    st.lists(
        st.none() | st.tuples(st.integers(0, 2), st.sampled_from([ANONYMOUS, ADA, BOB]), st.integers(1, 9))
    )
)
def test_in_any_order_of_taking_and_giving_back_no_limit_is_passed_and_nothing_is_lost(steps):
    process, held = Budget(20, "process"), []
    servers = [Budget(12, "server", process) for _ in range(3)]
    for step in steps:
        if step and not refusal(servers[step[0]], *step[1:]):
            held.append((servers[step[0]], *step[1:]))
        elif not step and held:
            Budget.give_back(*held.pop(0))
        assert_free(process, free := 20 - sum(amount for *_, amount in held))
        for server in servers:
            assert_free(server, min(free, 12 - sum(amount for at, _, amount in held if at is server)))
            for caller in ADA, BOB:
                own = [amount for at, who, amount in held if (at, who) == (server, caller)]
                assert sum(own) <= 6 or len(own) == 1


def test_a_small_request_takes_no_room_and_a_large_one_counts_from_its_first_byte():
    room = Reservation(budget := Budget(4 * LARGE, "server"), ANONYMOUS)
    for size, taken in (LARGE - 1, 0), (LARGE, LARGE), (2 * LARGE, 2 * LARGE), (LARGE, 2 * LARGE):
        room.grow_to(size)
        assert_free(budget, 4 * LARGE - taken)


def test_a_reservation_lasts_until_its_last_holder_releases_it():
    room = Reservation(budget := Budget(LARGE, "server"), ADA)
    room.grow_to(LARGE)
    assert room.hold() is room
    room.release()
    assert_free(budget, 0)
    room.release()
    assert_free(budget, LARGE)


def test_a_reservation_that_cannot_grow_gives_back_what_it_had_and_only_once():
    room = Reservation(budget := Budget(2 * LARGE, "server"), ANONYMOUS)
    room.grow_to(LARGE)
    with pytest.raises(OverBudget):
        room.grow_to(2 * LARGE + 1)
    assert_free(budget, 2 * LARGE)
    room.release()
    assert_free(budget, 2 * LARGE)
