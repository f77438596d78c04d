"""The runtime of a puppet that runs on Trio. `tests.support.puppet.threads` is its counterpart."""

import trio


class TrioCondition:
    def __init__(self):
        self._waiters = trio.lowlevel.ParkingLot()

    def notify(self):
        self._waiters.unpark_all()

    async def until(self, predicate):
        """This never gives up, so that a test may advance the clock as far as it likes."""
        await trio.lowlevel.checkpoint()
        while not predicate():
            await self._waiters.park()
        return True


GATES = TrioCondition()  # notified when a test opens any gate


class TrioRuntime:
    condition = TrioCondition

    def __init__(self, nursery):
        self.nursery = nursery

    def spawn(self, function, *args):
        self.nursery.start_soon(function, *args)

    async def sleep(self, seconds):
        await trio.sleep(seconds)

    async def until_exists(self, path):
        await GATES.until(path.exists)
