"""Locks and deleted client sessions, in Valkey or Redis. Only this file needs the `directory` extra.

Format 1: a lock is `mcp-bridge:1:claim:KEY`, whose value is its holder's run in hex, a space, and the
holder's sealed node. A deleted client session is `mcp-bridge:1:ended:NONCE`. `mcp-bridge:1:since` is the time
since which the directory has been in use without a break.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import coredis
import structlog
import trio
from coredis.exceptions import AuthenticationError, AuthorizationError, RedisError
from coredis.retry import NoRetryPolicy

from bridge.core import limits
from bridge.core.concurrency import log_exceptions
from bridge.core.tokens import Node, Sealer
from bridge.fleet.locks import DirectoryError, Lock

_PURPOSE = "directory"
_LOCK, _ENDED, _SINCE = (f"mcp-bridge:1:{name}" for name in ("claim:", "ended:", "since"))
_TTL = 5  # seconds, which is longer than the child processes of a killed holder survive
_RENEW_EVERY = 1
_TIMEOUT = 1
_UNREACHABLE, _REFUSED = "The directory cannot be reached.", "The directory refuses the bridge's credentials."

# This script takes or renews each lock that is free or already this replica's, and returns every lock's
# value. With a TTL of 0 it releases them instead. The first key is `_SINCE`. A break in the directory may
# have lost locks, so for 3 s after one only a former holder may take a free lock. Others get an empty value.
_SETTLE = """
local now = tonumber(redis.call('TIME')[1])
local since = tonumber(redis.call('GET', KEYS[1])) or now
redis.call('SET', KEYS[1], since, 'EX', 3)
local values = {}
for index = 2, #KEYS do
  local key = KEYS[index]
  local value = redis.call('GET', key)
  if not value and ARGV[4] == 'new' and now - since <= 3 then
    value = ''
  elseif not value or value:sub(1, #ARGV[1]) == ARGV[1] then
    value = ARGV[1] .. ARGV[2]
    if ARGV[3] == '0' then redis.call('DEL', key) else redis.call('SET', key, value, 'EX', ARGV[3]) end
  end
  values[index - 1] = value
end
return values
"""


class Directory:
    """This replica's client of the directory. It renews the replica's locks while they are needed."""

    def __init__(self, url: str, node: Node, sealer: Sealer) -> None:
        self._url = url
        self._node = node
        self._sealer = sealer
        self._own = node.run.hex() + " "
        self._client: coredis.Redis[str] | None = None
        self._locks: dict[str, Lock] = {}
        self._failed_at = -math.inf
        self._trouble = _UNREACHABLE
        self._log = structlog.get_logger()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        while True:
            with log_exceptions("keeping the directory"):
                options: dict[str, Any] = {"retry_policy": NoRetryPolicy(), "max_connections": 16}
                client = coredis.Redis.from_url(self._url, decode_responses=True, **options)
                async with client as self._client:
                    task_status.started()
                    task_status = trio.TASK_STATUS_IGNORED
                    while True:
                        await self._renew()
                        await trio.sleep(_RENEW_EVERY)
            self._client = None
            await trio.sleep(_RENEW_EVERY)

    async def _execute(self, command: Callable[[coredis.Redis[str]], Any]) -> Any:
        """Run one command. Raises `DirectoryError`, and does so at once shortly after a failure."""
        if self._client is None or trio.current_time() < self._failed_at + _TIMEOUT / 2:
            raise DirectoryError(self._trouble)
        try:
            with trio.fail_after(_TIMEOUT):
                answer = await command(self._client)
        except (RedisError, OSError, trio.TooSlowError) as cause:
            if self._failed_at == -math.inf:
                self._log.error("lost the directory", why=type(cause).__name__)
            self._failed_at = trio.current_time()
            refused = isinstance(cause, AuthenticationError | AuthorizationError)
            self._trouble = _REFUSED if refused else _UNREACHABLE
            raise DirectoryError(self._trouble) from None
        if self._failed_at != -math.inf:
            self._log.info("found the directory again")
            self._failed_at = -math.inf
        return answer

    async def _settle(self, keys: Sequence[str], ttl: int, new: bool = False) -> list[str]:
        """Run `_SETTLE` on some locks. `new` says that this replica is not their former holder."""
        arguments = [self._own, self._sealer.seal(_PURPOSE, self._node), str(ttl), "new" if new else "held"]
        values: list[str] = await self._execute(
            lambda client: client.eval(_SETTLE, [_SINCE, *(_LOCK + key for key in keys)], arguments)
        )
        return values

    async def acquire(self, key: str, lock: Lock, take: bool, optional: bool = False) -> Lock | Node | None:
        """Return the lock if this replica holds it, the holder's node if another does, or else None.

        A free lock is taken only if `take` is set. Locks that are `optional` may fill only half of the room
        for locks, so that they cannot crowd out the others.
        """
        now = trio.current_time()
        if (own := self._locks.get(key)) and now < own.valid_until:
            own.used_at = now
            return own
        if take and len(self._locks) >= limits.DIRECTORY_LOCKS // (2 if optional else 1):
            raise DirectoryError("This replica holds too many locks in the directory.")
        if take:
            [value] = await self._settle([key], _TTL, new=own is None and not optional)
        else:
            value = await self._execute(lambda client: client.get(_LOCK + key))
        if not value:
            return None
        if value.startswith(self._own):
            own = self._locks.setdefault(key, lock)
            own.used_at, own.valid_until = now, now + _TTL if take else own.valid_until
            return own
        self._lose(key)
        token = value.partition(" ")[2]
        if (holder := self._sealer.open(_PURPOSE, token, Node)) is None:
            raise DirectoryError(f"A lock in the directory {self._sealer.why_unopened(token)}")
        return holder

    def holds(self, key: str) -> bool:
        return key in self._locks and trio.current_time() < self._locks[key].valid_until

    def _lose(self, key: str) -> None:
        if lock := self._locks.pop(key, None):
            self._log.warning("another replica has taken over a lock", key=key)
            lock.lose()

    async def _renew(self) -> None:
        now = trio.current_time()
        # A lock that is no longer needed is left to expire.
        self._locks = {key: lock for key, lock in self._locks.items() if lock.is_needed(now)}
        locks = dict(self._locks)
        try:
            values = await self._settle(list(locks), _TTL)  # even with no locks, to check the directory
        except DirectoryError:
            return
        for (key, lock), value in zip(locks.items(), values, strict=True):
            if value.startswith(self._own):
                lock.valid_until = now + _TTL
            else:
                self._lose(key)

    async def release(self) -> None:
        """Release every lock, so that the next holder need not wait."""
        keys, self._locks = list(self._locks), {}
        if keys:
            await self._settle(keys, 0)

    async def end_session(self, nonce: bytes, seconds: float) -> None:
        await self._execute(lambda client: client.set(_ENDED + nonce.hex(), "", ex=max(round(seconds), 1)))

    async def has_ended(self, nonce: bytes) -> bool:
        return bool(await self._execute(lambda client: client.exists([_ENDED + nonce.hex()])))
