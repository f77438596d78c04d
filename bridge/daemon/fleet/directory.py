"""Claims and deleted session ids, in Valkey or Redis. Only this file needs the `directory` extra.

Format 1: a claim is `mcp-bridge:1:claim:KEY`, whose value is its holder's run in hex, a space, and the
holder's sealed node. A deleted session is `mcp-bridge:1:ended:NONCE`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import coredis
import structlog
import trio
from coredis.exceptions import RedisError
from coredis.retry import NoRetryPolicy

from bridge.core.node import Node
from bridge.core.tasks import contained
from bridge.core.tokens import Sealer
from bridge.daemon.fleet.claim import Claim, DirectoryError

_PURPOSE = "directory"
_CLAIM, _ENDED = "mcp-bridge:1:claim:", "mcp-bridge:1:ended:"
_TTL = 5  # seconds. It outlasts the children of a holder that is killed.
_RENEW_EVERY = 1
_TIMEOUT = 1
_MAX_CLAIMS = 16_384

# For each key: take or renew it if it is free or ours, and give its value. With a TTL of 0, let it go.
_SETTLE = """
local values = {}
for index, key in ipairs(KEYS) do
  local value = redis.call('GET', key)
  if not value or value:sub(1, #ARGV[1]) == ARGV[1] then
    value = ARGV[1] .. ARGV[2]
    if ARGV[3] == '0' then redis.call('DEL', key) else redis.call('SET', key, value, 'EX', ARGV[3]) end
  end
  values[index] = value
end
return values
"""


class Directory:
    def __init__(self, url: str, node: Node, sealer: Sealer) -> None:
        self._url = url
        self._node = node
        self._sealer = sealer
        self._own = node.run.hex() + " "
        self._client: coredis.Redis[str] | None = None
        self._claims: dict[str, Claim] = {}
        self._failed_at = -math.inf
        self._log = structlog.get_logger()

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        while True:
            with contained("keeping the directory"):
                options: dict[str, Any] = {"retry_policy": NoRetryPolicy(), "max_connections": 16}
                async with coredis.Redis.from_url(
                    self._url, decode_responses=True, **options
                ) as self._client:
                    task_status.started()
                    task_status = trio.TASK_STATUS_IGNORED
                    while True:
                        await self._renew()
                        await trio.sleep(_RENEW_EVERY)
            self._client = None
            await trio.sleep(_RENEW_EVERY)

    async def _ask(self, command: Callable[[coredis.Redis[str]], Any]) -> Any:
        if self._client is None or trio.current_time() < self._failed_at + _TIMEOUT / 2:
            raise DirectoryError("The directory cannot be reached.")
        try:
            with trio.fail_after(_TIMEOUT):
                answer = await command(self._client)
        except (RedisError, OSError, trio.TooSlowError) as cause:
            if self._failed_at == -math.inf:
                self._log.error("lost the directory", why=type(cause).__name__)
            self._failed_at = trio.current_time()
            raise DirectoryError("The directory cannot be reached.") from None
        if self._failed_at != -math.inf:
            self._log.info("found the directory again")
            self._failed_at = -math.inf
        return answer

    async def _settle(self, keys: Sequence[str], ttl: int) -> list[str]:
        arguments = [self._own, self._sealer.seal(_PURPOSE, self._node), str(ttl)]
        values: list[str] = await self._ask(
            lambda client: client.eval(_SETTLE, [_CLAIM + key for key in keys], arguments)
        )
        return values

    async def claim(self, key: str, claim: Claim, take: bool) -> Claim | Node | None:
        """Ours, or else its holder. If it is free, we take it only if `take`. Raises `DirectoryError`."""
        now = trio.current_time()
        if (held := self._claims.get(key)) and now < held.valid_until:
            held.used_at = now
            return held
        if take and len(self._claims) >= _MAX_CLAIMS:
            raise DirectoryError("This replica holds too many claims in the directory.")
        [value] = (
            await self._settle([key], _TTL)
            if take
            else [await self._ask(lambda client: client.get(_CLAIM + key))]
        )
        if value is None:
            return None
        if value.startswith(self._own):
            held = self._claims.setdefault(key, claim)
            held.used_at, held.valid_until = now, now + _TTL if take else held.valid_until
            return held
        self._lose(key)
        token = value.partition(" ")[2]
        if (holder := self._sealer.open(_PURPOSE, token, Node)) is None:
            raise DirectoryError(f"A claim in the directory {self._sealer.why_unopened(token)}")
        return holder

    def _lose(self, key: str) -> None:
        if claim := self._claims.pop(key, None):
            self._log.warning("another replica has taken over a claim", key=key)
            claim.on_lost()

    async def _renew(self) -> None:
        now = trio.current_time()
        # One that is no longer needed just expires.
        self._claims = {key: claim for key, claim in self._claims.items() if claim.is_needed(now)}
        claims = dict(self._claims)
        try:
            values = await self._settle(list(claims), _TTL)  # with none, it shows that the directory answers
        except DirectoryError:
            return
        for (key, claim), value in zip(claims.items(), values, strict=True):
            if value.startswith(self._own):
                claim.valid_until = now + _TTL
            else:
                self._lose(key)

    async def release(self) -> None:
        """Let go of every claim, so that the next holder need not wait."""
        keys, self._claims = list(self._claims), {}
        if keys:
            await self._settle(keys, 0)

    async def end_session(self, nonce: bytes, seconds: float) -> None:
        await self._ask(lambda client: client.set(_ENDED + nonce.hex(), "", ex=max(round(seconds), 1)))

    async def has_ended(self, nonce: bytes) -> bool:
        return bool(await self._ask(lambda client: client.exists([_ENDED + nonce.hex()])))
