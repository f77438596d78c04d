"""The era, and so the pool, for one call.

Theory of operation
-------------------

A client has a *home* era: the usual one for its kind. Where it may have state, it keeps the home that it has
for as long as it has an upstream session, whatever is learned meanwhile.

A call for a tool that has shown that it needs the other era goes there, and the client's other calls stay at
home. That takes two sessions, and some settings promise one: `single`, a handle, or a `sticky` process. There
the client moves as a whole, and only if no call has yet left state behind. So it starts in the era that the
tools are known to need, if they agree.

A legacy client may have state on its own session under any setting. So a tool that has worked there stays
there for that client, whatever other calls of it show.
"""

from collections.abc import Mapping
from weakref import WeakKeyDictionary

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.interface import Call, Client
from bridge.protocol.revisions import LEGACY_TASK_REQUESTS, Era
from bridge.upstream.context import UpstreamContext
from bridge.upstream.known_eras import other_era, subject_of
from bridge.upstream.pool.key import PoolKey
from bridge.upstream.pool.queue import Pool
from bridge.upstream.session import UpstreamSession


class EraChoice:
    """Chooses between a client's legacy pool and its modern one. Each `key` here is the legacy pool's."""

    def __init__(self, context: UpstreamContext, pools: Mapping[PoolKey, Pool]) -> None:
        self._context = context
        self._eras = context.eras
        self._pools = pools
        self._homes: BoundedDict[PoolKey, Era] = BoundedDict(limits.KNOWN_HOMES)
        # The sessions on which calls have run. A legacy client's own has the tools that worked on it.
        self._used: WeakKeyDictionary[UpstreamSession, set[str]] = WeakKeyDictionary()
        # The key that a client moved with. It has the roots that were asked for up front, if any were.
        self._moved_with: BoundedDict[PoolKey, PoolKey] = BoundedDict(limits.KNOWN_HOMES)

    def for_call(self, key: PoolKey, call: Call) -> Era:
        """The era for a call that is about to be placed. This may move its client."""
        home = self.home(key, call.client)
        if self._may_have_state(key):
            self._homes[key] = home
        if call.client.era == "legacy" and call.method in LEGACY_TASK_REQUESTS:
            return "legacy" if self._sessions(key, "legacy") else home
        follows_up = call.resumes or call.method.startswith("tasks/")
        needed = "modern" if follows_up else self._eras.needed_by(call)
        if needed in (None, home) or not self._is_usable(key, needed := other_era(home)):
            return home
        if self.is_bound(key, home) if follows_up else self.keeps(key, home, call):
            return home
        if self.has_one_session(key):
            for session in self._sessions(key, home):
                session.discard()
            self.set_home(key, needed)
            self._moved_with[self._context.offers.legacy_key(call.client)] = key
            self._eras.announce()
        return needed

    def home(self, key: PoolKey, client: Client) -> Era:
        usual = self._eras.usual(client.era)
        if self._may_have_state(key):
            has_legacy, has_modern = self._is_active(key), self._is_active(key.in_era("modern"))
            if self.has_one_session(key) and not (key.handle or self.is_bound(key, usual)):
                usual = self._eras.needed_by_all(client.era) or usual
            if has_legacy and key.client_session and self._context.settings.max_sessions == 1:
                usual = "legacy"  # its own session has the only place
            elif has_legacy or has_modern:
                usual = self._homes.get(key) or ("legacy" if has_legacy else usual)
        # An era that is only doubted is still better than one that is known to be refused.
        stays = self._is_usable(key, usual) or not self._eras.is_possible(other_era(usual))
        return usual if stays else other_era(usual)

    def home_of(self, client: Client) -> Era:
        key = self._context.offers.legacy_key(client)
        moved = self._moved_with.get(key)
        return self.home(moved if moved and self._is_active(moved) else key, client)

    def set_home(self, key: PoolKey, era: Era) -> None:
        self._homes[key] = era

    def is_dedicated(self, client: Client) -> bool:
        """Whether `client` is at home on an upstream session of its own."""
        return self._context.offers.has_own_session(client) and self.home_of(client) == "legacy"

    def has_one_session(self, key: PoolKey) -> bool:
        """Whether a client's calls must all reach one upstream session."""
        return bool(key.handle) or (self._context.connector.runs_server and self._is_kept)

    def is_bound(self, key: PoolKey, era: Era) -> bool:
        """Whether state keeps a client's calls in `era`."""
        sessions = self._sessions(key, era)
        if key.handle:
            return bool(sessions)
        if not self._is_kept or (era == "modern" and not self._context.connector.runs_server):
            return False
        return any(session in self._used or session.leases.working for session in sessions)

    def keeps(self, key: PoolKey, era: Era, call: Call) -> bool:
        """Whether state keeps a client's calls of this one tool in `era`."""
        worked = (self._used.get(session, ()) for session in self._sessions(key, era))
        return self.is_bound(key, era) or any(subject_of(call) in each for each in worked)

    def note_use(self, session: UpstreamSession, call: Call, worked: bool) -> None:
        """A call has run on `session`, and may have left state there."""
        subjects = self._used.setdefault(session, set())
        has_room = len(subjects) < limits.KNOWN_NEEDS
        if worked and session.client_session and has_room and (subject := subject_of(call)):
            subjects.add(subject)

    @property
    def _is_kept(self) -> bool:
        return self._context.settings.sessions != "pooled"

    def _may_have_state(self, key: PoolKey) -> bool:
        return bool(key.client_session) or self._is_kept

    def _is_usable(self, key: PoolKey, era: Era) -> bool:
        eras = self._eras
        return eras.is_possible(era) and (not eras.is_doubted(era) or bool(self._sessions(key, era)))

    def _is_active(self, key: PoolKey) -> bool:
        return key in self._pools and self._pools[key].is_in_use

    def _sessions(self, key: PoolKey, era: Era) -> list[UpstreamSession]:
        pool = self._pools.get(key.in_era(era))
        return list(pool.sessions) if pool else []
