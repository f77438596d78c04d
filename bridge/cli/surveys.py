"""Surveying several servers at once, with progress on stderr."""

from collections.abc import Iterable, Mapping

import trio

from bridge.cli.terminal import progress
from bridge.core.settings import ServerSettings
from bridge.core.tokens import Sealer
from bridge.daemon import logs
from bridge.daemon.generation import Shared
from bridge.daemon.state import load_secrets
from bridge.daemon.survey import Survey, survey
from bridge.upstream.reaper import Reaper

_AT_ONCE = 4  # more would slow each other's starts
_REMINDER = 5


def survey_all(servers: Mapping[str, ServerSettings], methods: Iterable[str]) -> dict[str, Survey]:
    logs.configure("critical")
    # With no state directory, so that nothing is taken from a running daemon's findings or added to them.
    shared = Shared(None, Sealer(load_secrets(None, None)), Reaper())
    found: dict[str, Survey] = {}
    starting: list[str] = []

    async def one(name: str, turns: trio.CapacityLimiter) -> None:
        async with turns:
            progress(f"{name}: {'starting' if servers[name].command else 'connecting'}")
            starting.append(name)
            found[name] = await survey(servers[name], shared, methods)
            starting.remove(name)
            progress(f"{name}: {'failed' if found[name].failure else 'ok'} ({len(found)} of {len(servers)})")

    async def remind() -> None:
        while True:
            await trio.sleep(_REMINDER)
            progress(f"waiting for {', '.join(starting)}")

    async def every() -> None:
        turns = trio.CapacityLimiter(_AT_ONCE)
        async with trio.open_nursery() as outer:
            outer.start_soon(remind)
            async with trio.open_nursery() as nursery:
                for name in servers:
                    nursery.start_soon(one, name, turns)
            outer.cancel_scope.cancel()

    try:
        trio.run(every)
    finally:
        shared.reaper.close()
    return {name: found[name] for name in servers}
