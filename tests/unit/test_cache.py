"""Tables that cannot grow without bound."""

import math

import trio
from hypothesis import given
from hypothesis import strategies as st

from bridge.core.cache import BoundedDict, ExpiringCache

SIZE = 100_000  # beside which an entry's own overhead is small
ROOM_FOR_THREE = 350_000


def kept(cache, keys):
    return "".join(key for key in keys if cache.get(key))


def fill(cache, keys, owner="ada", until=math.inf):
    for key in keys:
        cache.put(key, key.upper(), owner, SIZE, until)
        cache.shrink_to(ROOM_FOR_THREE)


@given(st.integers(1, 5), st.lists(st.integers(0, 8)))
def test_a_bounded_dict_keeps_the_keys_that_were_set_last(limit, keys):
    table = BoundedDict(limit)
    for position, key in enumerate(keys):
        table[key] = position
    latest = [(key, position) for position, key in enumerate(keys) if key not in keys[position + 1 :]]
    assert list(table.items()) == latest[-limit:]


def test_reading_a_key_does_not_keep_it_longer():
    table = BoundedDict(2)
    table["a"], table["b"] = 1, 2
    table["c"] = table["a"]
    assert list(table) == ["b", "c"]


async def test_a_value_is_kept_until_it_expires_and_its_room_is_then_free(mock_clock):
    cache = ExpiringCache()
    fill(cache, "a")
    fill(cache, "bc", until=trio.current_time() + 10)
    mock_clock.jump(9)
    assert [cache.get(key) for key in "abcd"] == ["A", "B", "C", None]
    mock_clock.jump(1)
    fill(cache, "de")
    assert kept(cache, "abcde") == "ade"


async def test_past_the_limit_the_owner_who_holds_most_loses_its_oldest():
    cache = ExpiringCache()
    fill(cache, "a", "ada")
    fill(cache, "xyz", "bob")
    assert kept(cache, "axyz") == "ayz"
    fill(cache, "m", "cyd")
    assert kept(cache, "axyzm") == "azm"


async def test_a_value_larger_than_the_cache_is_not_kept_and_costs_other_owners_nothing():
    cache = ExpiringCache()
    fill(cache, "a")
    cache.put("x", "X", "bob", ROOM_FOR_THREE, math.inf)
    assert cache.shrink_to(ROOM_FOR_THREE) == ["bob"]
    assert kept(cache, "ax") == "a"


async def test_a_value_that_is_replaced_counts_once():
    cache = ExpiringCache()
    fill(cache, "abbbc")
    assert kept(cache, "abc") == "abc"


async def test_empty_values_are_bounded_too_and_still_expire_after_many_were_dropped(mock_clock):
    cache = ExpiringCache()
    for key in range(500):
        cache.put(key, True, "ada", 0, trio.current_time() + 10)
        cache.shrink_to(10 * 1024)
    assert [key for key in range(500) if cache.get(key)] == list(range(490, 500))
    mock_clock.jump(10)
    assert not any(map(cache.get, range(500)))


async def test_a_value_that_is_replaced_has_its_own_expiry(mock_clock):
    cache = ExpiringCache()
    cache.put("key", 1, "ada", 0, until=10)
    cache.put("key", 2, "ada", 0, until=100)
    mock_clock.jump(11)
    assert cache.get("key") == 2
    mock_clock.jump(90)
    assert cache.get("key") is None
