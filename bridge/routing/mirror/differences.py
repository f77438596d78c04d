"""Where two servers' results for one call differ, less what belongs to an era or a revision."""

import re
from collections.abc import Iterator, Sequence

import trio

from bridge.core import limits
from bridge.core.interface import Outcome
from bridge.protocol import strictness, to_legacy
from bridge.protocol.raw_json import encode, value_of
from bridge.protocol.revisions import NEWEST_LEGACY, RELATED_TASK, REQUIRED_ARRAY, SERVER_INFO

_Path = tuple[str | int, ...]

_ANY = "*"
_DEEPEST = 16  # below this, values are compared whole
_STEPS_AT_A_TIME = 100  # before other tasks get a turn
_MISSING = object()
# A key that is not like this may be data, such as an address or an id, so it is not shown.
_is_field_name = re.compile(r"[A-Za-z_$][A-Za-z_-]{0,39}\d{0,3}").fullmatch


async def differences(method: str, current: Outcome, copy: Outcome, ignored: Sequence[str]) -> list[str]:
    """The paths at which two successful results differ, such as `content.*.text`. At most a few."""
    one, other = _plain(method, current), _plain(method, copy)
    if not min(current.server.revision, copy.server.revision).structured_content:
        for result in one, other:
            result.pop("structuredContent", None)
    paths: dict[str, None] = {}
    for count, (path, differs) in enumerate(_Comparison(ignored).walk(one, other, ())):
        if not count % _STEPS_AT_A_TIME:
            await trio.lowlevel.checkpoint()
        if differs:
            paths[_shown(path)] = None
        if len(paths) == limits.MIRRORED_PATHS:
            break
    return list(paths)


def _shown(path: _Path) -> str:
    return ".".join(part if isinstance(part, str) and _is_field_name(part) else _ANY for part in path)


def _plain(method: str, outcome: Outcome) -> dict[str, object]:
    """A result as the newest legacy revision has it, without the fields that only spell out a default."""
    reply = to_legacy.reply(
        method, outcome.reply, outcome.server.revision, NEWEST_LEGACY, outcome.wraps_output
    )
    result = {key: value_of(value) for key, value in strictness.without_nulls(reply.body).items()}
    if isinstance(meta := result.get("_meta"), dict):
        result["_meta"] = {key: meta[key] for key in meta.keys() - {RELATED_TASK, SERVER_INFO}}
    # A server of both eras may give a legacy client the modern fields too.
    for key in "resultType", "ttlMs", "cacheScope":
        result.pop(key, None)
    defaults = ("isError", "_meta", REQUIRED_ARRAY[method])
    return {
        key: value for key, value in result.items() if value is not None and (value or key not in defaults)
    }


def _parts_of(pattern: str) -> list[str]:
    """`content[0].text` and `content[].text` are other spellings of `content.0.text` and `content.*.text`."""
    return re.sub(r"\[(\d*|\*)]", lambda found: f".{found[1] or _ANY}", pattern).split(".")


def _is_text_of_block(path: _Path) -> bool:
    return path[:1] in (("content",), ("contents",)) and path[2:3] == ("text",)


def _as_json(text: object) -> object:
    """The object or array that a text holds, if it does."""
    is_json = isinstance(text, str) and text.lstrip().startswith(("{", "["))
    return value_of(str(text).encode(errors="replace")) if is_json else None


def _are_equal(one: object, other: object) -> bool:
    """A quick test, which may miss that they are. Python's own would take true for 1."""
    return one == other and encode(one) == encode(other)


class _Comparison:
    """Walks two values side by side, and leaves out the paths that the operator ignores."""

    def __init__(self, ignored: Sequence[str]) -> None:
        self._ignored = list(map(_parts_of, ignored))

    def walk(self, one: object, other: object, path: _Path) -> Iterator[tuple[_Path, bool]]:
        """Yield each path that is looked at, and whether it is one at which the values differ."""
        yield path, False
        if _are_equal(one, other) or self._is_ignored(path):
            return
        if len(path) == 3 and _is_text_of_block(path):
            # SDKs space their JSON differently, and an operator wants to ignore one field of it.
            parsed = _as_json(one), _as_json(other)
            one, other = (one, other) if None in parsed else parsed
        if path == ("_meta",) and _MISSING in (one, other):  # so that a single key of it can be ignored
            one, other = ({} if each is _MISSING else each for each in (one, other))
        if len(path) < _DEEPEST and isinstance(one, dict) and isinstance(other, dict):
            for key in one | other:
                yield from self.walk(one.get(key, _MISSING), other.get(key, _MISSING), (*path, key))
        elif len(path) < _DEEPEST and isinstance(one, list) and isinstance(other, list):
            if len(one) != len(other):
                yield path, True
            for index, pair in enumerate(zip(one, other, strict=False)):
                yield from self.walk(*pair, (*path, index))
        elif one != other or isinstance(one, bool) != isinstance(other, bool):  # in Python, True == 1
            yield path, True

    def _is_ignored(self, path: _Path) -> bool:
        if not (self._ignored and path):
            return False
        spellings = [path]
        if len(path) > 3 and _is_text_of_block(path):  # SDKs repeat `structuredContent` as text
            spellings.append(("structuredContent", *path[3:]))
        return any(_matches(pattern, each) for pattern in self._ignored for each in spellings)


def _matches(pattern: list[str], path: _Path) -> bool:
    """Whether a pattern names this path. A key that has dots in it takes as many parts of the pattern."""
    for key in map(str, path):
        parts = [_ANY] if pattern[:1] == [_ANY] else key.split(".")
        if pattern[: len(parts)] != parts:
            return False
        pattern = pattern[len(parts) :]
    return not pattern
