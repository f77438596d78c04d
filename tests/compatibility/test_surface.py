"""A program that was written against a release finds all that it relied on. Additions are fine."""

import json

import pytest

from tests.compatibility import surface


@pytest.mark.parametrize("part", surface.PARTS)
async def test_all_that_a_release_offered_is_still_there(release, workspace, part):
    offered = json.loads((release / "surface.json").read_text())[part]
    assert offered
    assert sorted(set(offered) - set(await surface.PARTS[part](workspace))) == []
