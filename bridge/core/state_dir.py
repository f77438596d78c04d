"""What the bridge keeps between runs. docs/reference/configuration.md gives the formats."""

import fcntl
import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import quote

import msgspec
import structlog

from bridge.core.errors import ConfigError

T = TypeVar("T")

_MIN_SECRET = 32


def read_file(path: Path | None, kind: type[T], is_known: Callable[[T], bool] = lambda _: True) -> T | None:
    """What a JSON file holds, or None if there is no file. Raises `ValueError` if it cannot be read."""
    if path is None:
        return None
    try:
        stored = msgspec.json.decode(path.read_text("utf-8-sig"), type=kind)
    except FileNotFoundError:
        return None
    except (OSError, RecursionError) as cause:
        raise ValueError(str(cause)) from None
    if not is_known(stored):
        raise ValueError("this release does not know its format")
    return stored


def write_file(path: Path, data: bytes, *, replace: bool = True) -> None:
    """Write a file whole or not at all, readable by its owner only."""
    path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", dir=path.parent) as scratch:
        draft = Path(scratch, path.name)
        with draft.open("wb") as file:
            draft.chmod(0o600)
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        if replace:
            draft.replace(path)
        else:
            path.hardlink_to(draft)
    with suppress(OSError), ExitStack() as stack:  # or a power cut could bring the old file back
        stack.callback(os.close, directory := os.open(path.parent, os.O_RDONLY))
        os.fsync(directory)


def lock_usage(state_dir: str) -> BinaryIO | None:
    """Become the only bridge that keeps usage files here, until the file that is returned is closed."""
    try:
        Path(state_dir).mkdir(parents=True, exist_ok=True, mode=0o700)
        with ExitStack() as on_failure:
            descriptor = os.open(Path(state_dir, "usage.lock"), os.O_WRONLY | os.O_CREAT, 0o600)
            file = on_failure.enter_context(os.fdopen(descriptor, "wb"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            on_failure.pop_all()
    except OSError as cause:
        advice = "give each bridge a state_dir of its own that it can write to"
        structlog.get_logger().warning("usage counts will not be kept", why=cause.strerror, advice=advice)
        return None
    return file


def server_file(state_dir: str | None, name: str, suffix: str) -> Path | None:
    return Path(state_dir, "servers", quote(name, safe="") + suffix) if state_dir else None


def load_secrets(secret_file: str | None, state_dir: str | None) -> list[bytes]:
    """The secrets that seal tokens.

    They come from `secret_file`, or else from a file that is created in `state_dir`. With neither, one is
    made up that lasts as long as the process.
    """
    if secret_file is None and state_dir is None:
        return [secrets.token_bytes(32)]
    path = Path(secret_file) if secret_file else Path(state_dir or "", "secret")
    try:
        if secret_file is None and not path.exists():
            text = f"# mcp-bridge secrets, format 1. The first seals; all open.\n{secrets.token_hex(32)}\n"
            with suppress(FileExistsError):  # another instance got there first
                write_file(path, text.encode(), replace=False)
        lines = [line.strip() for line in path.read_text("utf-8-sig").splitlines()]
    except OSError as cause:
        raise ConfigError(f"{path}: {cause.strerror}. Check secret_file and state_dir.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: this is not UTF-8 text. Save it as UTF-8.") from None
    found = [line.encode() for line in lines if line and not line.startswith("#")]
    if not found or min(map(len, found)) < _MIN_SECRET:
        raise ConfigError(
            f"{path}: each line must be a secret of {_MIN_SECRET} characters or more, "
            "such as `openssl rand -hex 32` prints."
        )
    return found
