"""The fuzzer's targets, over their seeds."""

import pytest

from tests.fuzz import commands, http_targets, operations, sign_in, targets  # noqa: F401 (they add targets)


@pytest.mark.parametrize("name", targets.TARGETS)
def test_each_parser_keeps_its_promises_over_the_seeds(name):
    check, seeds = targets.TARGETS[name]
    assert seeds
    for seed in seeds:
        check(seed)
