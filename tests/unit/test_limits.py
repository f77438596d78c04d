"""The budgets for streams and descriptors."""

from bridge.core import net
from bridge.core.interface import ANONYMOUS, Caller
from bridge.core.limits import Budget, Descriptors, OverBudget

ADA, BOB = Caller("ada"), Caller("bob")


def take_all(take, *args):
    """Return how many places could be taken, and whether it was the caller's share that ran out."""
    for taken in range(1000):
        try:
            take(*args)
        except OverBudget as full:
            return taken, full.is_share
    raise AssertionError("there is no limit")


def test_the_anonymous_caller_may_take_everything():
    assert take_all(Budget().take, ANONYMOUS, 10) == (10, False)


def test_a_named_caller_may_take_half_and_again_what_it_gives_back():
    budget = Budget()
    assert take_all(budget.take, ADA, 10) == (5, True)
    budget.give_back(ADA)
    assert take_all(budget.take, ADA, 10) == (1, True)
    assert take_all(budget.take, BOB, 10) == (5, False)


def test_servers_share_a_quarter_of_the_descriptors_and_each_leaves_some(monkeypatch):
    monkeypatch.setattr(net, "descriptor_limit", lambda: 1024)
    descriptors = Descriptors()
    assert [take_all(descriptors.take, server, ANONYMOUS)[0] for server in "abcd"] == [224, 28, 4, 0]
    for _ in range(224):
        descriptors.give_back("a", ANONYMOUS)
    assert take_all(descriptors.take, "d", ADA) == (98, True)
