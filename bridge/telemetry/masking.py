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
_NUMBER = re.compile(r"[\d.eE+-]+")
_STRUCTURE = re.compile(_OPEN_STRING + r"|[\[\]{}]", re.DOTALL)
_SCALAR = re.compile(_OPEN_STRING + r"|-?\d[\d.eE+-]*+", re.DOTALL)
_HALF_ESCAPE = re.compile(r"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u\w{0,3})?)?\Z")

_WORDS = (
    r"pass(?:word|wd|phrase)|pwd|secret(?!ar[iy])|(?:api|access|private)[-_ ]?key"
    r"|authorization|credential|cookie"
    r"""|(?<!progress)(?<!progress_)token(?!i[sz]|s?[-_]?(?:count|limit|type|usage)|s['"]?\s*+[:=]\s*+\d)"""
)
# The patterns that ignore case are slow, and cannot match a text that has none of these.
_HINTS = ("pass", "pwd", "secret", "key", "authorization", "credential", "cookie", "token", "bearer")
# The second form is that of a list of headers or variables: {"name": "X-Api-Key", "value": ...}
_MEMBER = re.compile(rf'(?:{_WORDS})[^"\\]{{0,32}}+"\s*+(?:,\s*+"value"\s*+)?:\s*+', re.IGNORECASE)
# The schema of an argument such as `api_key` holds no secret, unless it gives a value.
_SCHEMA = re.compile(r'"type"\s*+:\s*+"(?:string|integer|number|boolean|array|object)"|"\$ref"')
_SCHEMA_KEYS = {"type", "title", "description", "anyOf", "oneOf", "$ref", "items", "format", "pattern"}
_SCHEMA_KEYS |= {"minLength", "maxLength", "minimum", "maximum", "writeOnly", "default", "x-mcp-header"}
_GIVES_VALUE = re.compile(r'"(?:default|const|enum|examples?|value)"\s*+:\s*+(?!null|true|false|"")')
# In prose, a query string, an environment, a command line or Python's repr of a dict
_NAME = rf"(?:{_WORDS})(?:key)?(?:[-_][\w-]{{0,32}}+)?"
_ASSIGNED = (
    rf"""((?:{_NAME}%s[ \t]{{0,32}}+(?::|=(?!=))[ \t]{{0,32}}+"""
    rf"|--[a-z-]{{0,16}}?(?:{_WORDS}) (?!-))"
    r"""(?:basic |bearer |token )?)(?:'[^'"\\]*+'?|[^\s"'\\&,;]++%s)"""
)
# The blanks are what may close the name, and more forms of value. Double quotes count only within a string.
_ASSIGNMENT = re.compile(_ASSIGNED % ("'?", ""), re.IGNORECASE)
_ASSIGNMENT_IN_STRING = re.compile(
    _ASSIGNED % ("""(?:'|"(?= ?=))?""", r'|"[^"\s,:}\]][^"]*+"?'), re.IGNORECASE
)
# In a list of arguments, as JSON or as Python's repr: ["--token", "abc"]. What follows the flag is left if it
# is another flag, or an object's next key.
_FLAG = rf"--?[\w-]{{0,32}}?(?:{_WORDS})(?:[-_]?key)?"
_ARGUMENT = re.compile(
    rf'("{_FLAG}"\s*+,\s*+)(?!"--)(?:{_SCALAR.pattern})(?!\s*+:)', re.IGNORECASE | re.DOTALL
)
_ARGUMENT_IN_REPR = re.compile(rf"""('{_FLAG}', ?')(?!--)[^'"\\]++""", re.IGNORECASE)
_COOKIES = re.compile(r'(cookie: ?)[\w.-]++=[^\r\n"\\]*+', re.IGNORECASE)
# In these, `\Z` is the end of a text that is cut.
_BEARER = re.compile(r"(bearer )(?:[\w.~+/=-]{8,}+|[\w.~+/=-]++\Z)", re.IGNORECASE)
_JWT = re.compile(r"eyJ(?<![\w-]eyJ)[\w-]++(?:\.[\w.-]*+|\Z)")
_URL_PASSWORD = re.compile(r"""(://[^\s"\\/:@]*+:)(?!\d++[?#])(?:[^\s"\\/]+(?=@)|[^\s"\\/@]++\Z)""")
_PRIVATE_KEY = re.compile(r'(BEGIN [A-Z ]{0,16}PRIVATE KEY-----\s)[^"\\]+?(?=\s-----END|["\\]|\Z)')
# The keys of GitHub, GitLab, Slack, Stripe, AWS and several providers of models say what they are.
_ISSUED = re.compile(
    r"(?<![\w-])(?:gh[opsur]_|github_pat_|glpat-|xox[abp]-|sk-|sk_live_|AKIA)(?:[\w-]{16,}+|[\w-]++\Z)"
)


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
            if secret in text:
                text = _without(secret, text)
        if is_cut and (length := max((_overlap(text, secret) for secret in self._secrets), default=0)):
            text = text[:-length] + _MASK
        for pattern in self._sealed.values():
            text = pattern.sub(_fingerprint, text)
        end = "" if is_cut else " "  # which keeps a whole text from being taken for one that is cut
        text = _ISSUED.sub(_MASK, _JWT.sub(_MASK, text + end))
        text = _URL_PASSWORD.sub(_AFTER_GROUP, text).removesuffix(end)
        lower = text.lower()
        if any(hint in lower for hint in _HINTS):
            text = _BEARER.sub(_AFTER_GROUP, _mask_members(text) + end).removesuffix(end)
            text = _COOKIES.sub(_AFTER_GROUP, _PRIVATE_KEY.sub(_AFTER_GROUP, text))
            text = _ARGUMENT_IN_REPR.sub(_AFTER_GROUP, _ARGUMENT.sub(rf'\1"{_MASK}"', text))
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


def _without(secret: str, text: str) -> str:
    """A number with the secret in it becomes a string, so that JSON stays JSON."""

    def masked(scalar: re.Match[str]) -> str:
        return f'"{_MASK}"' if scalar[0][0] != '"' and secret in scalar[0] else scalar[0]

    if _NUMBER.fullmatch(secret) and text.lstrip().startswith(("{", "[")):
        text = _SCALAR.sub(masked, text)
    return text.replace(secret, _MASK)


def _overlap(text: str, secret: str) -> int:
    """The length of the longest start of `secret` with which `text` ends."""
    at = max(len(text) - len(secret), 0) - 1
    while (at := text.find(secret[:_SHORTEST], at + 1)) >= 0:
        if secret.startswith(text[at:]):
            return len(text) - at
    return next((length for length in range(_SHORTEST - 1, 0, -1) if text.endswith(secret[:length])), 0)


def _fingerprint(token: re.Match[str]) -> str:
    """A sealed token is too random for a digest to give it away, and that lets a reader follow it."""
    return f"[sealed:{hashlib.sha256(token[0].encode()).hexdigest()[:6]}]"


def _mask_members(text: str) -> str:
    """Mask the value of each member whose key speaks of a credential, however much that value holds."""
    parts, done = [], 0
    while key := _MEMBER.search(text, done):
        end = _end_of_value(text, key.end())
        value = text[key.end() : end]
        parts += [text[done : key.end()], f'"{_MASK}"' if value and not _is_schema(value) else value]
        done = end
    return "".join(parts) + text[done:]


def _is_schema(value: str) -> bool:
    if not value.startswith("{") or not _SCHEMA.search(value) or _GIVES_VALUE.search(value):
        return False
    try:
        return bool(json.loads(value).keys() <= _SCHEMA_KEYS)
    except (ValueError, RecursionError):
        return False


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
