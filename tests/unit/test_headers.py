"""The headers that mirror a call's arguments, and those that say where a request comes from."""

import pytest

from tests.fuzz import targets


@pytest.mark.parametrize("number", [b"1e23", b"121e999"])
def test_a_number_of_any_size_matches_the_header_that_the_bridge_makes_of_it(number):
    tool = b'{"inputSchema":{"properties":{"a":{"type":"integer","x-mcp-header":"A"}}}}'
    targets.header_values(b'\n%s\n{"a":%s}' % (tool, number))


@pytest.mark.parametrize("given", [b"other.example[::1]", b"localhost\nhttp://[::1].other.example"])
def test_a_loopback_address_in_brackets_does_not_vouch_for_the_name_around_it(given):
    targets.host_and_origin(given)
