"""The files that hold sign-ins, and the locks under which processes change them.

Each record is a JSON file with a `version`, named by a digest of its key, and replaced whole or not at all.
So reading needs no lock, and nothing is cached: every process sees a refresh or a logout at its next request.

The daemon seals its records with a storage key, and that key with the bridge's secret. To rotate the secret
then rewrites one small file, and a predecessor that knows only the old secret goes on sharing the records.
"""

import fcntl
import hashlib
import os
import secrets
import shutil
from collections.abc import AsyncIterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Literal, TypeVar
from weakref import WeakValueDictionary

import msgspec
import structlog
import trio
from msgspec import Raw, Struct

from bridge.core import limits
from bridge.core.cache import BoundedDict
from bridge.core.state_dir import read_file, write_file
from bridge.core.tokens import Sealer
from bridge.oauth.errors import OAuthError

T = TypeVar("T", bound=Struct)

POLL = 0.05  # seconds between looks at what another process may change
_LOCK_WAIT = 45  # seconds, which outlasts any refresh
_KEYS = "storage key"  # the purpose under which those are sealed, and the key of their lock


class _RecordFile(Struct, omit_defaults=True):
    version: Literal[1]
    record: Raw = Raw()
    sealed: str = ""  # in place of `record`


class _KeyFile(Struct):
    version: Literal[1]
    sealed: list[str]


class _StorageKey(Struct):
    key: bytes


class SignInStore:
    """Keeps records in a directory. Without one, or if it cannot be written to, they are kept in memory."""

    def __init__(self, directory: Path | None = None) -> None:
        self.directory = directory
        self._sealer: Sealer | None = None
        self._has_saved_key = True
        # Each record that is only in memory, after what its file held then. A newer file outranks it.
        self._unsaved: dict[str, tuple[bytes, bytes]] = {}
        self._locks: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self._unreadable: BoundedDict[str, None] = BoundedDict(limits.KNOWN_ACCOUNTS)

    def read(self, key: str, kind: type[T]) -> T | None:
        data = self._on_disk(key)
        if key in self._unsaved and self._unsaved[key][0] == data:
            data = self._unsaved[key][1]
        if not data:
            return None
        try:
            file = msgspec.json.decode(data.decode("utf-8-sig"), type=_RecordFile)
            if not self._sealer:
                return msgspec.json.decode(file.record, type=kind)
            if found := self._sealer.open(key, file.sealed, kind):
                return found
            why = "it was altered, or sealed under a secret that the bridge no longer has"
        except (ValueError, RecursionError):
            why = "it is damaged, or from a later release"
        self._warn_unreadable(key, why)
        return None

    async def write(self, key: str, record: Struct | None) -> bool:
        """Replace or remove a record, and return whether that is on disk. Hold the key's lock."""
        data = b""
        if record and self._sealer:
            data = msgspec.json.encode(_RecordFile(1, sealed=self._sealer.seal(key, record)))
        elif record:
            data = msgspec.json.encode(_RecordFile(1, Raw(msgspec.json.encode(record))))
        return await self._put(key, data)

    def is_only_in_memory(self, key: str) -> bool:
        return key in self._unsaved

    async def retry_writes(self) -> None:
        """Try again to store what is only in memory, since a restart would lose it."""
        for key in list(self._unsaved) if self.directory else ():
            with suppress(OAuthError):
                async with self.lock(key, wait=1):
                    before, data = self._unsaved.get(key, (None, b""))
                    if before != self._on_disk(key):
                        self._unsaved.pop(key, None)
                    elif not await self._put(key, data):
                        return

    async def _put(self, key: str, data: bytes) -> bool:
        is_saved = (self._has_saved_key or not data) and await self._save(self._path(key), data)
        self._unsaved[key] = on_disk, _ = self._on_disk(key), data
        if on_disk == data:
            del self._unsaved[key]
        return is_saved

    @asynccontextmanager
    async def lock(self, key: str, wait: float = _LOCK_WAIT) -> AsyncIterator[None]:
        """Keep all other tasks and processes out. A process that dies lets go."""
        turn = self._locks.setdefault(key, trio.Lock())
        with ExitStack() as held:
            with trio.move_on_after(wait) as timeout:
                await turn.acquire()
                held.callback(turn.release)
                if path := self._path(key):
                    with suppress(OSError):  # then no write will succeed either, and that is logged
                        await _lock_file(path.with_suffix(".lock"), held)
            if timeout.cancelled_caught:
                raise OAuthError(f"Another process has held this sign-in's lock for {wait:g} s.")
            yield

    @property
    def has_keys(self) -> bool:
        return self.directory is not None and os.path.exists(self.directory / "keys.json")  # noqa: PTH110

    async def seal_with(self, bridge_secrets: Sequence[bytes], former: Sequence[bytes] = ()) -> None:
        """Seal records from now on, and put the storage keys under the first secret. `former` ones may open.

        A key that no secret opens is left in the file, in case its secret comes back.
        """
        if self.directory is None:
            return
        path, first = self.directory / "keys.json", Sealer(bridge_secrets[:1])
        async with self.lock(_KEYS):
            stored, opener = _read_keys(path), Sealer([*bridge_secrets, *former])
            opened = {token: opener.open(_KEYS, token, _StorageKey) for token in stored or ()}
            known = [each.key for each in opened.values() if each]
            keys = list(dict.fromkeys(known + (self._sealer.keys if self._sealer else [])))
            if not keys and stored != []:
                advice = "restore the file, or the secret that sealed it, and reload; or sign in again"
                structlog.get_logger().warning("cannot open the sign-ins", path=str(path), advice=advice)
            keys = keys or [secrets.token_bytes(32)]
            self._sealer, self._has_saved_key = Sealer(keys), keys[0] in known
            current = [each.key for token in stored or () if (each := first.open(_KEYS, token, _StorageKey))]
            if stored is not None and current != keys:
                sealed = [first.seal(_KEYS, _StorageKey(key)) for key in keys]
                sealed += [token for token, key in opened.items() if key is None]
                self._has_saved_key |= await self._save(path, msgspec.json.encode(_KeyFile(1, sealed)))

    def _path(self, key: str) -> Path | None:
        return self.directory and self.directory / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"

    def _on_disk(self, key: str) -> bytes:
        try:
            return path.read_bytes() if (path := self._path(key)) else b""
        except (FileNotFoundError, NotADirectoryError):
            return b""
        except OSError as cause:
            self._warn_unreadable(key, str(cause.strerror))
            return b""

    def _warn_unreadable(self, key: str, why: str) -> None:
        if key not in self._unreadable:
            self._unreadable[key] = None
            structlog.get_logger().warning(
                "ignored an unreadable sign-in", path=str(self._path(key)), why=why
            )

    async def _save(self, path: Path | None, data: bytes) -> bool:
        if path is None:
            return False
        try:
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(_replace, path, data)
        except OSError as cause:
            structlog.get_logger().warning("could not store a sign-in", path=str(path), why=cause.strerror)
            return False
        return True


def _replace(path: Path, data: bytes) -> None:
    for draft in path.parent.glob(f".{path.name}.*"):  # a crash may have left tokens in one
        shutil.rmtree(draft, ignore_errors=True)
    if data:
        write_file(path, data)
    else:
        path.unlink(missing_ok=True)


def _read_keys(path: Path) -> list[str] | None:
    """The sealed keys, or None for a file that cannot be read, and so must not be replaced."""
    try:
        stored = read_file(path, _KeyFile)
    except ValueError:
        return None
    return stored.sealed if stored else []


async def _lock_file(path: Path, held: ExitStack) -> None:
    for directory in path.parent.parent, path.parent:
        directory.mkdir(parents=True, exist_ok=True, mode=0o700)
    held.callback(os.close, descriptor := os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))
    while True:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        await trio.sleep(POLL)
