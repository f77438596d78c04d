"""Locks and deleted client sessions, in Valkey or Redis. Only this file needs the `directory` extra.

Format 1: a lock is `mcp-bridge:1:claim:KEY`, whose value is its holder's run in hex, a space, and the
holder's sealed node. A deleted client session is `mcp-bridge:1:ended:NONCE`. `mcp-bridge:1:since` is the time
since which the directory has been in use without a break.
"""

import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import coredis
import structlog
import trio
from coredis.exceptions import AuthenticationError, AuthorizationError, ReadOnlyError, RedisError
from coredis.retry import NoRetryPolicy

from bridge.core import limits
from bridge.core.concurrency import WaitGroup, log_exceptions
from bridge.core.errors import ConfigError
from bridge.core.tokens import Node, Sealer
from bridge.fleet.locks import DirectoryError, Lock

_PURPOSE = "directory"
_LOCK, _ENDED, _SINCE = (f"mcp-bridge:1:{name}" for name in ("claim:", "ended:", "since"))
_TTL = 5  # seconds, which is longer than the child processes of a killed holder survive
_RENEW_EVERY = 1
_TIMEOUT = 1
_UNREACHABLE = "The directory cannot be reached."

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


def _tls_context(url: str, ca_file: str | None) -> ssl.SSLContext:
    """The context for a `rediss` URL, whose query may hold coredis's `ssl_*` options.

    By itself, coredis would accept a trusted certificate for any host, and send it the password.
    """
    options = dict(parse_qsl(urlsplit(url).query))
    # `ca_file` adds to the system's authorities, since a managed directory rarely has the replicas' own.
    context = ssl.create_default_context()
    try:
        for path in filter(None, [ca_file, options.get("ssl_ca_certs")]):
            context.load_verify_locations(*((None, path) if Path(path).is_dir() else (path,)))
        if "ssl_certfile" in options:
            context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"), password="")
    except (OSError, ValueError):
        text = "cannot load its ssl_ca_certs, ssl_certfile or ssl_keyfile. Give unencrypted PEM files."
        raise ConfigError(text, key="fleet.directory") from None
    if options.get("ssl_check_hostname", "").lower() in ("0", "f", "false", "n", "no"):
        context.check_hostname = False
    if options.get("ssl_cert_reqs") == "none":
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _explain(cause: Exception) -> tuple[str, str]:
    """What to tell a client of a failure, and what to log."""
    if isinstance(cause.__cause__, ssl.SSLCertVerificationError):
        why = f"{cause.__cause__.verify_message} (check fleet.directory and fleet.ca_file)"
        return "The directory's certificate is refused.", why
    if isinstance(cause, AuthenticationError | AuthorizationError):
        return "The directory refuses the bridge's credentials.", type(cause).__name__
    if isinstance(cause, ReadOnlyError):
        return "The directory is read-only.", type(cause).__name__
    return _UNREACHABLE, type(cause).__name__


class Directory:
    """This replica's client of the directory. It renews the replica's locks while they are needed."""

    def __init__(self, url: str, ca_file: str | None, node: Node, sealer: Sealer) -> None:
        """Raises `ConfigError`."""
        self._url = url
        self._options: dict[str, Any] = {"retry_policy": NoRetryPolicy(), "max_connections": 16}
        if url.startswith("rediss:"):
            self._options["ssl_context"] = _tls_context(url, ca_file)
        try:
            self._client = self._new_client()
        except ValueError:
            raise ConfigError("an option after the ? has a wrong value.", key="fleet.directory") from None
        self._node = node
        self._sealer = sealer
        self._own = node.run.hex() + " "
        self._locks: dict[str, Lock] = {}
        self._commands = WaitGroup()
        self._trouble: str | None = None  # why the directory is lost, from a failure until a renewal succeeds
        self._log = structlog.get_logger()

    def _new_client(self) -> coredis.Redis[str]:
        """It connects at its first command."""
        return coredis.Redis.from_url(self._url, decode_responses=True, **self._options)

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Renew the locks, and after any failure start again with a new client.

        After a failover the address leads to another node, but coredis keeps its connections to the old one,
        be that read-only or silent. Its pool also loses a place each time that connecting times out.
        """
        while True:
            with log_exceptions("keeping the directory"):
                async with self._new_client() as self._client:
                    task_status.started()
                    task_status = trio.TASK_STATUS_IGNORED
                    await self._renew_until_failure()
                continue
            self._trouble = _UNREACHABLE
            await trio.sleep(_RENEW_EVERY)

    async def _renew_until_failure(self) -> None:
        while True:
            await self._renew()
            await trio.sleep(_RENEW_EVERY)
            if self._trouble:
                return await self._commands.wait()

    async def _execute(self, command: Callable[[coredis.Redis[str]], Any], renews: bool = False) -> Any:
        """Run one command. Raises `DirectoryError`. While the directory is lost, only a renewal is tried."""
        lost = self._trouble
        if lost and not renews:
            raise DirectoryError(lost)
        try:
            with self._commands, trio.fail_after(_TIMEOUT):
                answer = await command(self._client)
        except (RedisError, OSError, trio.TooSlowError) as cause:
            trouble, why = _explain(cause)
            if trouble != self._trouble:
                self._log.error("lost the directory", why=why)
            self._trouble = trouble
            raise DirectoryError(trouble) from None
        if lost:
            self._log.info("found the directory again")
            self._trouble = None
        return answer

    async def _settle(
        self, keys: Sequence[str], ttl: int, new: bool = False, renews: bool = False
    ) -> list[str]:
        """Run `_SETTLE` on some locks. `new` says that this replica is not their former holder."""
        arguments = [self._own, self._sealer.seal(_PURPOSE, self._node), str(ttl), "new" if new else "held"]
        values: list[str] = await self._execute(
            lambda client: client.eval(_SETTLE, [_SINCE, *(_LOCK + key for key in keys)], arguments), renews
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
            # This runs even with no locks, to check the directory.
            values = await self._settle(list(locks), _TTL, renews=True)
        except DirectoryError:
            return
        for (key, lock), value in zip(locks.items(), values, strict=True):
            if value.startswith(self._own):
                lock.valid_until = now + _TTL
            else:
                self._lose(key)

    async def release(self, keep: Callable[[str], bool] = lambda _: False) -> None:
        """Release every lock but those to `keep`, so that the next holder need not wait."""
        keys = [key for key in self._locks if not keep(key)]
        for key in keys:
            del self._locks[key]
        if keys:
            await self._settle(keys, 0)

    async def end_session(self, nonce: bytes, seconds: float) -> None:
        await self._execute(lambda client: client.set(_ENDED + nonce.hex(), "", ex=max(round(seconds), 1)))

    async def has_ended(self, nonce: bytes) -> bool:
        return bool(await self._execute(lambda client: client.exists([_ENDED + nonce.hex()])))
