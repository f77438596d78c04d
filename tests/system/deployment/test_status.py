"""What `status` tells an operator of a server in trouble."""

import re


async def test_a_failing_server_is_named_with_its_cause_and_for_how_long(site):
    site.add("a")
    client = site.start().client("a")
    for _ in range(3):
        await client.call(["exit"])
    done = await site.run("status", "--admin", site.admin)
    assert done.returncode == 1
    assert re.search(r"^a +failing", done.stdout, re.MULTILINE)
    assert re.match(r"a: failing for \d+ seconds?: Its calls keep failing\. .* status 3", done.stderr)
    assert (await client.call()).report
    assert (await site.run("status", "--admin", site.admin)).returncode == 0
