"""Masks the credentials in a message, for `tap`.

It works on text, since a message may be cut short or may not be JSON at all. A string with escapes is decoded
and masked like a message of its own, which finds secrets however they are escaped, and JSON inside JSON.
Every pattern takes time in proportion to the text, which comes from clients and servers.
"""

import bisect
import hashlib
import json
import re
from collections.abc import Iterable
from functools import partial
from urllib.parse import quote

from bridge.core import limits
from bridge.core.cache import BoundedDict

_MASK = "[secret]"
_AFTER_GROUP = rf"\1{_MASK}"
_SHORTEST = 4  # characters of a secret that is worth masking
_DEEPEST = 4  # strings within strings

_OPEN_STRING = r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)'  # a string, which may run to the end of the text
_STRING = re.compile(_OPEN_STRING, re.DOTALL)
_STRUCTURE = re.compile(_OPEN_STRING + r"|[\[\]{}]", re.DOTALL)
_SCALAR = re.compile(_OPEN_STRING + r"|-?\d[\d.eE+-]*+", re.DOTALL)
_HALF_ESCAPE = re.compile(r"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?\Z")

_WORDS = (
    r"pass(?:word|wd|phrase)|secret|(?:api|access|private)[-_ ]?key|authorization|credential|cookie"
    r"|(?<!progress)token"
)
# The patterns that ignore case are slow, and cannot match a text that has none of these.
_HINTS = ("pass", "secret", "key", "authorization", "credential", "cookie", "token", "bearer")
# A number of tokens, as in maxTokens, is no secret.
_MEMBER = re.compile(rf'(?:{_WORDS})(?!s"\s*+:\s*+\d)[\w-]{{0,32}}+"\s*+:\s*+', re.IGNORECASE)
# In prose, a query string, an environment or Python's repr of a dict
_ASSIGNED = rf"""((?:{_WORDS})(?:[-_]?key)?'? ?[:=] ?(?:basic |bearer )?)(?:'[^'"\\]*+'?|[^\s"'\\&,;]++%s)"""
_ASSIGNMENT = re.compile(_ASSIGNED % "", re.IGNORECASE)
_ASSIGNMENT_IN_STRING = re.compile(_ASSIGNED % r'|"[^"\s,:}\]][^"]*+"?', re.IGNORECASE)
_BEARER = re.compile(r"(bearer )(?:[\w.~+/=-]{8,}+|[\w.~+/=-]++\Z)", re.IGNORECASE)
_JWT = re.compile(r"eyJ(?<![\w-]eyJ)[\w-]++(?:\.[\w.-]*+|\Z)")
_URL_PASSWORD = re.compile(r"""(://[^\s"\\/:@]*+:)[^\s"\\/@]++(?=@|\Z)""")


class Masker:
    """Masks the secrets that it has been told of, and whatever looks like a credential."""

    def __init__(self) -> None:
        self._spellings: BoundedDict[str, set[str]] = BoundedDict(limits.MASKED_SECRETS)
        self._secrets: list[str] = []  # every spelling, shortest first
        self._sealed: dict[str, re.Pattern[str]] = {}  # by the way that such a token begins

    def learn(self, secrets: Iterable[str], sealed_prefixes: Iterable[str]) -> None:
        """Add to what it masks. A secret that has been withdrawn may yet be in a message, so it stays."""
        has_news = False
        for secret in secrets:
            if secret in self._spellings:
                self._spellings.move_to_end(secret)
            elif len(secret) >= _SHORTEST:
                has_news = True
                self._spellings[secret] = {
                    secret,
                    json.dumps(secret)[1:-1],
                    quote(secret, "", errors="replace"),
                }
        if has_news:
            self._secrets = sorted(set().union(*self._spellings.values()), key=len)
        for prefix in sealed_prefixes:
            self._sealed[prefix] = re.compile(re.escape(prefix) + r"[\w-]*+")

    def mask(self, text: str, is_cut: bool, depth: int = 0) -> str:
        """If the text `is_cut`, it may end in the first part of a secret."""
        if is_cut:
            text = text[:-16] + _HALF_ESCAPE.sub("", text[-16:].rstrip("\ufffd"))
        if "\\" in text and depth < _DEEPEST:
            text = _STRING.sub(partial(self._mask_string, is_cut, depth + 1), text)
        fitting = self._secrets[: bisect.bisect(self._secrets, len(text), key=len)]
        for secret in reversed(fitting):
            text = text.replace(secret, _MASK)
        if is_cut and (length := max((_overlap(text, secret) for secret in self._secrets), default=0)):
            text = text[:-length] + _MASK
        for pattern in self._sealed.values():
            text = pattern.sub(_fingerprint, text)
        text = _URL_PASSWORD.sub(_AFTER_GROUP, _JWT.sub(_MASK, text))
        lower = text.lower()
        if any(hint in lower for hint in _HINTS):
            text = _BEARER.sub(_AFTER_GROUP, _mask_members(text))
            text = (_ASSIGNMENT_IN_STRING if depth else _ASSIGNMENT).sub(_AFTER_GROUP, text)
        return text

    def _mask_string(self, is_cut: bool, depth: int, found: re.Match[str]) -> str:
        if "\\" not in (literal := found[0]):
            return literal
        for closing in "", '"':
            try:
                value = json.loads(literal + closing, strict=False)
            except ValueError:
                continue
            masked = self.mask(value, is_cut and bool(closing), depth)
            return literal if masked == value else json.dumps(masked).removesuffix(closing)
        return literal


def _overlap(text: str, secret: str) -> int:
    """The length of the longest start of `secret` with which `text` ends."""
    at = max(len(text) - len(secret), 0) - 1
    while (at := text.find(secret[0], at + 1)) >= 0:
        if secret.startswith(text[at:]):
            return len(text) - at
    return 0


def _fingerprint(token: re.Match[str]) -> str:
    """A sealed token is too random for a digest to give it away, and that lets a reader follow it."""
    return f"[sealed:{hashlib.sha256(token[0].encode()).hexdigest()[:6]}]"


def _mask_members(text: str) -> str:
    """Mask the value of each member whose key speaks of a credential, however much that value holds."""
    parts, done = [], 0
    while key := _MEMBER.search(text, done):
        end = _end_of_value(text, key.end())
        parts += [text[done : key.end()], f'"{_MASK}"' if end > key.end() else ""]
        done = end
    return "".join(parts) + text[done:]


def _end_of_value(text: str, start: int) -> int:
    """Where the value at `start` ends. For true, false and null, which hide nothing, that is `start`."""
    if not text.startswith(("{", "["), start):
        return scalar.end() if (scalar := _SCALAR.match(text, start)) else start
    depth = 0
    for token in _STRUCTURE.finditer(text, start):
        depth += (token[0] in "{[") - (token[0] in "]}")
        if not depth:
            return token.end()
    return len(text)
