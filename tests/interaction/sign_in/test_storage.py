"""The daemon's sign-ins on disk."""

import errno
import json
import os
import shutil
import stat

import pytest

from tests.support.sign_in.steps import sign_in, token

OLD, NEW = "o" * 32, "n" * 32


def files(site):
    return sorted((site.directory / "state/sign-ins").glob("*.json"))


async def restart(site):
    await site.daemon.stop()
    site.start()


async def works(site, caller="ada"):
    done = await site.client("a", token(caller)).call()
    assert "result" in done.body or done.why == ("sign_in_required", "not_run")
    return "result" in done.body


@pytest.fixture
def secret(site):
    (path := site.directory / "secret").write_text(OLD)
    site.config["secret_file"] = "secret"
    return path


async def test_files_are_private_sealed_and_versioned_and_outlive_a_restart(protect, site):
    issuer = protect().issuer
    await sign_in(site, "ada")
    issuer.expire()
    assert await works(site)
    await restart(site)
    issuer.expire()
    assert await works(site)
    directory = site.directory / "state/sign-ins"
    assert {stat.S_IMODE(path.stat().st_mode) for path in directory.iterdir()} == {0o600}
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700
    assert [json.loads(path.read_text())["version"] for path in files(site)] == [1, 1]
    assert issuer.leaks_in(*(path.read_text() for path in files(site))) == []


@pytest.mark.parametrize(
    "steps",
    [
        [(f"{NEW}\n{OLD}", "reload"), (NEW, "reload")],
        [(f"{NEW}\n{OLD}", "restart"), (NEW, "restart")],
        [(f"{OLD}\n{NEW}", "restart"), (f"{NEW}\n{OLD}", "reload"), (NEW, "restart")],
        [(NEW, "reload")],
    ],
    ids=["reloads", "restarts", "three steps", "one step"],
)
async def test_a_sign_in_that_nobody_uses_outlives_a_rotation_of_the_secret(protect, site, secret, steps):
    protect()
    await sign_in(site, "ada")
    for text, how in steps:
        secret.write_text(text)
        await (site.reload() if how == "reload" else restart(site))
    await restart(site)
    assert await works(site)


async def test_sign_ins_come_back_with_a_secret_that_was_withdrawn_by_mistake(protect, site, secret):
    protect()
    await sign_in(site, "ada")
    secret.write_text(NEW)
    await restart(site)
    assert not await works(site)
    assert site.daemon.events("cannot open the sign-ins")
    await sign_in(site, "bob")
    secret.write_text(f"{NEW}\n{OLD}")
    await site.reload()
    assert [await works(site, caller) for caller in ("ada", "bob")] == [True, True]


async def test_one_callers_file_is_no_good_as_anothers(protect, site):
    protect()
    await sign_in(site, "ada")
    [adas] = [path for path in files(site) if path.name != "keys.json"]
    await sign_in(site, "bob")
    [bobs] = set(files(site)) - {adas, adas.with_name("keys.json")}
    shutil.copy(adas, bobs)
    assert [await works(site, caller) for caller in ("ada", "bob")] == [True, False]


@pytest.mark.parametrize(
    "content", [b"{", b"\xff", b"[]", b'{"version": 2, "sealed": ""}', b'{"version": 1}']
)
async def test_an_unreadable_file_is_named_once_and_a_new_sign_in_replaces_it(protect, site, content):
    protect()
    await sign_in(site, "ada")
    [path] = [path for path in files(site) if path.name != "keys.json"]
    path.write_bytes(content)
    assert [await works(site), await works(site)] == [False, False]
    assert [event["path"] for event in site.daemon.events("ignored an unreadable sign-in")] == [str(path)]
    await sign_in(site, "ada")
    assert await works(site)


async def test_a_key_file_of_a_later_release_is_left_alone(protect, site):
    protect()
    await sign_in(site, "ada")
    (keys := site.directory / "state/sign-ins/keys.json").write_text('{"version": 2}')
    before = {path: path.read_bytes() for path in files(site)}
    await restart(site)
    assert (await sign_in(site, "ada"))["is_stored"] is False
    assert await works(site)
    assert ({path: path.read_bytes() for path in files(site)}, keys in before) == (before, True)


async def test_a_full_disk_does_not_cost_the_rotated_refresh_token(protect, site, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    issuer = protect().issuer
    await sign_in(site, "ada")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fail)
        for _ in range(2):
            issuer.expire()
            assert await works(site)
    assert site.daemon.events("could not store a sign-in")
    await restart(site)
    assert await works(site)
